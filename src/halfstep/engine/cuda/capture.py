"""Every call into CUDA's streams, graphs and pinned memory. The rest also runs on a CPU."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

Result = TypeVar("Result")
Replay = Callable[[], None]

# Waiting for a whole device is an error while any thread captures on it.
_one_at_a_time = threading.RLock()


class Recorder(Protocol):
    def warm_up(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, so that whatever it compiles, measures or sets up once is done."""

    def record(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        """A function that repeats `work` on the same memory, and the tensors that it fills.

        Recordings share scratch memory: a result is valid until the next replay of any of them.
        The caller keeps alive every tensor that `work` reads.
        """


class GraphRecorder:
    """Records CUDA graphs on one side stream, into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def warm_up(self, work: Callable[[], Result]) -> Result:
        with self._on_side_stream(), fastest_convolutions():
            return work()

    def record(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        # A pool dies with its last graph, and capturing into a dead one trips an assertion.
        sibling = next(iter(self._graphs), None)
        try:
            graph, result = self._capture(work, None if sibling is None else sibling.pool())
        except RuntimeError:
            # A failed capture can leave the random generator in capture mode. A whole one ends it.
            with suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._device), None)
            raise
        self._graphs.add(graph)
        return graph.replay, result

    def _capture(
        self, work: Callable[[], Result], pool: Any
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets a data loader pin memory meanwhile. The outer stream context is for
        # a failed capture, after which `torch.cuda.graph` does not restore the stream.
        with (
            self._on_side_stream(),
            fastest_convolutions(),
            _collector_paused(),
            _cublas_workspace_in_the_pool(),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph, result

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with _one_at_a_time:
            torch.cuda.synchronize(self._device)
            try:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    yield
            finally:
                # After a failure too: the caller puts back buffers that this stream may be writing.
                torch.cuda.synchronize(self._device)


@contextmanager
def fastest_convolutions() -> Iterator[None]:
    """Has cuDNN time its algorithms for each new shape, unless the user wants repeatable runs."""
    # Not `cudnn.flags`, which also resets the TF32 settings.
    before = torch.backends.cudnn.benchmark
    repeatable = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = before or not repeatable
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def _collector_paused() -> Iterator[None]:
    # Collecting an old graph calls into the driver, which invalidates a capture in progress.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _cublas_workspace_in_the_pool() -> Iterator[None]:
    # PyTorch frees a stream's workspace when any graph recorded on it dies, and the others would
    # replay into freed memory. One that is allocated while capturing belongs to the graphs' pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def current(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` the current one. Triton launches there, wherever its arguments lie."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. The host does not wait for a copy to a GPU."""
    if x.device.type == "cpu" and device.type == "cuda":
        dense = x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()
        # PyTorch keeps a pinned block out of reuse until the copy from it has finished.
        return dense.pin_memory().to(device, non_blocking=True)
    return x.to(device)
