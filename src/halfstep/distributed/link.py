"""Collectives that keep count of the bytes that they send and the time that they cost."""

import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Link:
    """Each verb starts a collective and returns its work, for `wait`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        self.started = 0
        """Collectives so far."""
        self.bytes_sent = 0
        self._seconds = 0.0
        self._stalls: deque[tuple[Any, Any]] = deque()

    @property
    def seconds_waited(self) -> float:
        self._count_stalls()
        return self._seconds

    def all_to_all(self, messages: Tensor) -> tuple[Tensor, Any]:
        """Row r goes to rank r. Row r of the result comes from it."""
        self._count(messages[0].nbytes * (self.size - 1))
        received = torch.empty_like(messages)
        return received, dist.all_to_all_single(
            received, messages, group=self._group, async_op=True
        )

    def all_gather(self, message: Tensor) -> tuple[Tensor, Any]:
        """One row from each rank."""
        self._count(message.nbytes * (self.size - 1))
        received = message.new_empty((self.size, message.shape[1]))
        return received, dist.all_gather([*received], message[0], self._group, async_op=True)

    def all_reduce(self, values: Tensor) -> Any:
        """Sums in place. The bytes are those of a ring."""
        payload = values._values() if values.is_sparse else values
        self._count(2 * payload.nbytes * (self.size - 1) // self.size)
        return dist.all_reduce(values, group=self._group, async_op=True)

    def wait(self, work: Any, device: torch.device) -> None:
        if device.type != "cuda":
            began = time.perf_counter()
            work.wait()
            self._seconds += time.perf_counter() - began
            return
        # NCCL holds up the stream and not the host, so only the stream can tell for how long.
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record(torch.cuda.current_stream(device))
        work.wait()
        after.record(torch.cuda.current_stream(device))
        self._stalls.append((before, after))
        self._count_stalls()

    def _count(self, size: int) -> None:
        self.started += 1
        self.bytes_sent += size

    def _count_stalls(self) -> None:
        while self._stalls and self._stalls[0][1].query():
            before, after = self._stalls.popleft()
            self._seconds += before.elapsed_time(after) / 1000
