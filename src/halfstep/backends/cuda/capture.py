"""Every call into CUDA's streams, graphs and pinned memory. The rest also runs on a CPU."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from halfstep.fast_path import check_close
from halfstep.network.keep_alive import keeping_constants
from halfstep.precision.global_flag import GlobalFlag
from halfstep.torch_compat import release_graph_pool, set_cudnn_benchmark

Result = TypeVar("Result")
Replay = Callable[[], None]

# Waiting for a whole device is an error while any thread captures on it.
_one_at_a_time = threading.RLock()
_failed: list[torch.cuda.CUDAGraph] = []
"""PyTorch 2.11's allocator of pinned memory keeps a pointer to a graph whose capture failed."""
# Not `cudnn.flags`, which also resets the TF32 settings.
_BENCHMARK = GlobalFlag(
    lambda: partial(set_cudnn_benchmark, torch.backends.cudnn.benchmark),
    set_cudnn_benchmark,
)


class GraphRecorder:
    """Records CUDA graphs on one side stream, into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def warm_up(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, so that whatever it compiles, measures or sets up once is done."""
        # On the caller's stream, so that the side stream gets no cuBLAS workspace outside the pool.
        with _one_at_a_time, torch.cuda.device(self._device), fastest_convolutions():
            return work()

    def record(self, work: Callable[[], Result]) -> tuple[Replay, Result]:
        """A function that repeats `work` on the same memory, and the tensors that it fills.

        Recordings share scratch memory: a result is valid until the next replay of any of them.
        The caller keeps alive every tensor that `work` reads, but for those of `kept_alive`.
        """
        # A pool dies with its last graph, and capturing into a dead one trips an assertion.
        sibling = next(iter(self._graphs), None)
        with self._on_side_stream(), fastest_convolutions(), keeping_constants() as constants:
            self._reset_stream()
            torch.cuda.empty_cache()  # The pool cannot take memory from the cache.
            try:
                graph, result = _capture(work, None if sibling is None else sibling.pool())
            except BaseException:
                with suppress(RuntimeError):
                    self._reset_stream()
                raise
        self._graphs.add(graph)
        return _Graph(graph, constants), result

    def _reset_stream(self) -> None:
        """Records a trivial graph and drops it, for two effects.

        A whole capture ends the capture mode in which a failed one leaves the random generator.
        And where PyTorch frees a stream's cuBLAS workspace with any of its graphs, it does so now,
        so that the next graph gets one in its pool. Freeing all streams' workspaces would break
        the program's own graphs.
        """
        _capture(lambda: torch.zeros(1, device=self._device), None)

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with _one_at_a_time:
            torch.cuda.synchronize(self._device)
            try:
                with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                    yield
            finally:
                torch.cuda.synchronize(self._device)


def check_replay(found: Iterable[Tensor], eager: Iterable[Tensor]) -> None:
    """A replay runs the kernels of the eager pass, of which only the order of sums may differ."""
    check_close("its replay gives other values than the eager pass,", found, eager, 1e-2)


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    constants: list[Tensor]

    def __call__(self) -> None:
        self.graph.replay()


def _capture(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """On the current stream. Not `torch.cuda.graph`, which hides why a capture failed."""
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    with _collector_paused():
        # "thread_local" lets a data loader pin memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)
    return graph, result


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        if torch.__version__ < "2.14" and not _owns_its_pool(graph):
            # These releases never give the pool back, and 2.11 also goes on allocating from it.
            release_graph_pool(pool)
            _failed.append(graph)
        raise


def _owns_its_pool(graph: torch.cuda.CUDAGraph) -> bool:
    """As one does that was captured whole, even if the driver then refused it."""
    with suppress(RuntimeError):
        return bool(graph.pool())
    return False


def fastest_convolutions() -> AbstractContextManager[None]:
    """Has cuDNN time its algorithms for each new shape, unless the user wants repeatable runs."""
    cudnn = torch.backends.cudnn
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return nullcontext() if repeatable else _BENCHMARK.set_to(True)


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
