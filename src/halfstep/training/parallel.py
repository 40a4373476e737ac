"""Data parallelism: how ranks split a batch, and the model under DistributedDataParallel."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.distributed.compression import compress
from halfstep.distributed.link import Choice
from halfstep.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from halfstep.errors import HalfstepError, counted
from halfstep.network.network import Network
from halfstep.recipe import Recipe


@dataclass(frozen=True)
class Parallelism:
    """The ranks, and how their gradients are compressed."""

    group: ProcessGroup = SINGLE_PROCESS
    rule: Literal["halfstep", "darknet", "caffe"] = "halfstep"
    compress: str = "auto"
    clip: float | None = None
    error_feedback: bool = False
    bucket_mb: float | None = None
    reason: str | None = None
    """Why `auto` became this format. A `Replica` settles both."""

    @property
    def format(self) -> str | None:
        """None for one process."""
        return self.compress if self.group.size > 1 else None

    def __str__(self) -> str:
        machines = counted(len(set(self.group.hosts)), "machine")
        sent = "fp32" if self.compress == "none" else self.compress
        clipped = f", clipped to {self.clip:g}" if self.clip else ""
        fed = ", with error feedback" if self.error_feedback and self.compress != "none" else ""
        why = f" ({self.reason})" if self.reason else ""
        return f"{self.group.size} on {machines}; gradients travel in {sent}{why}{clipped}{fed}"


@dataclass(frozen=True)
class Shard:
    """One rank's part of an update."""

    rows: range
    """Of the batch. Rows past its end are those of the batches after it."""
    passes: int
    images: int
    """Of all ranks."""
    stride: int = 1
    """The iterations that one update counts as, and the factor on its rate."""

    @property
    def slices(self) -> list[slice]:
        """This rank's images, pass by pass."""
        bounds = (len(self.rows) * index // self.passes for index in range(self.passes + 1))
        return [slice(*pair) for pair in pairwise(bounds)]

    @property
    def smallest_pass(self) -> int:
        return len(self.rows) // self.passes


def shard_of(recipe: Recipe, parallelism: Parallelism) -> Shard:
    """By Halfstep's rule, Darknet's or NVCaffe's."""
    batch, passes, group = recipe.batch, recipe.subdivisions, parallelism.group
    if parallelism.rule == "darknet":
        rows = range(group.rank * batch, (group.rank + 1) * batch)
        return Shard(rows, passes, group.size * batch, stride=group.size)
    if parallelism.rule == "caffe":
        each = -(-batch // passes // group.size) * passes
        return Shard(range(group.rank * each, (group.rank + 1) * each), passes, group.size * each)
    if batch < group.size:
        raise HalfstepError(
            f"a batch of {batch} cannot be divided among {group.size} ranks. Use a larger --batch, "
            "or fewer ranks."
        )
    # The fewest passes that are no larger than those of one process.
    rows = range(batch)[group.shard(batch)]
    return Shard(rows, -(-len(rows) * passes // batch), batch)


def checksum_of_layers(model: nn.Module) -> int:
    graph = model.graph if isinstance(model, Network) else None
    layers = (graph.inputs, graph.nodes) if graph else [x.shape for x in model.parameters()]
    return zlib.crc32(repr(layers).encode())


class Replica:
    """Every rank makes one. The first rank's weights replace the others'."""

    def __init__(self, network: nn.Module, parallelism: Parallelism, device: torch.device) -> None:
        parallelism.group.check_same(
            {
                "network": checksum_of_layers(network),
                "set of trained weights and their types": [
                    (each.dtype, each.requires_grad) for each in network.parameters()
                ],
                "kind of device": device.type,
                "compression": (
                    parallelism.compress,
                    parallelism.error_feedback,
                    parallelism.bucket_mb,
                ),
            }
        )
        self._wrapper = DistributedDataParallel(
            _Pass(network, device), find_unused_parameters=True, bucket_cap_mb=parallelism.bucket_mb
        )
        # No gradient depends on running statistics, so they travel only to be evaluated.
        self._wrapper.broadcast_buffers = False
        self.compression = compress(
            self._wrapper,
            parallelism.compress,
            parallelism.clip,
            error_feedback=parallelism.error_feedback,
        )
        self._asked = parallelism
        parallelism.group.collectives = self.compression.collectives
        # Only DDP may know it: a step would set its gradient aside, as another model's.
        self._unused = self._wrapper.module.unused
        del self._wrapper.module.unused

    @property
    def parallelism(self) -> Parallelism:
        """With the format that is in use."""
        chosen = self.compression
        return replace(self._asked, compress=chosen.format, reason=chosen.reason)

    def auto_choice(self) -> dict[str, Any] | None:
        """What a checkpoint keeps for `resume_with`. None if the link did not decide."""
        if self._asked.compress != "auto" or self._asked.error_feedback:
            return None
        return {"ranks": self._asked.group.size, "format": self.compression.format}

    def resume_with(self, earlier: dict[str, Any] | None) -> None:
        """On another link too, so that the run goes on bit for bit. Other ranks never would."""
        now = self.auto_choice()
        if earlier and now and earlier != now and earlier["ranks"] == now["ranks"]:
            self.compression.use(Choice(earlier["format"], "as before the run was resumed"))

    def run(self, one_pass: Callable[[], Tensor]) -> Tensor:
        # A parameter without a gradient makes DDP wait for the device, to ask the other ranks.
        self._unused.backward(torch.zeros_like(self._unused))
        return self._wrapper(one_pass)


class _Pass(nn.Module):
    """Returns the loss, from which DDP finds the layers that no gradient reaches in this pass."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = network
        # With no such layer, DDP would print advice that the user cannot follow.
        dtype = next(each.dtype for each in network.parameters() if each.requires_grad)
        self.unused = nn.Parameter(torch.zeros(1, dtype=dtype, device=device))

    def forward(self, one_pass: Callable[[], Tensor]) -> Tensor:
        return one_pass()
