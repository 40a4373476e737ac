"""Keeping the ranks of DistributedDataParallel on one path through a step.

Every pass communicates, so a rank that replayed a batch alone would wait for ever. All decisions
are therefore made from values that every rank has.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


class Ranks:
    """Without a wrapper, a single process."""

    def __init__(self, wrapper: DistributedDataParallel | None) -> None:
        self.wrapper = wrapper

    @contextmanager
    def discovering(self, model: nn.Module) -> Iterator[None]:
        """Notices a wrapper that was put around the model after `prepare`, when it is called."""

        def notice(*_: object) -> None:
            if self.wrapper is None:
                self.wrapper = DistributedDataParallel._get_active_ddp_module()

        with model.register_forward_pre_hook(notice):
            yield

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext() if self.wrapper is None else self.wrapper.no_sync()

    def any_(self, flags: Tensor) -> None:
        if self.wrapper is not None:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self.wrapper.process_group)

    def gather(self, value: T) -> list[T]:
        if self.wrapper is None:
            return [value]
        values: list[Any] = [None] * dist.get_world_size(self.wrapper.process_group)
        dist.all_gather_object(values, value, self.wrapper.process_group)
        return values
