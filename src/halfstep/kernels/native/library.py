"""Loading the native library, choosing its instruction set and running steps on it."""

import ctypes
import itertools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi
from halfstep.kernels.native.pages import empty_bytes

_PATH = Path(__file__).with_name("libhalfstep.so")
_thread = threading.local()
_forced: list[str] = []


class _Choice(threading.local):
    threads = 0


_chosen = _Choice()


@dataclass(frozen=True)
class Status:
    isa: str | None
    """The instruction set in use. None: the kernels cannot run."""
    reason: str


@cache
def handle() -> ctypes.CDLL:
    """Where PyTorch has been imported, the library binds to its OpenMP runtime and its threads."""
    library = ctypes.CDLL(str(_PATH))
    if library.hs_version() != abi.VERSION:
        raise OSError("it was built from another version")
    library.hs_run.argtypes = (POINTER(abi.Context), POINTER(abi.Step), c_int32)
    library.hs_packed_bytes.argtypes = (c_int32, POINTER(abi.Conv))
    library.hs_isa_name.restype = c_char_p
    library.hs_statistics.argtypes = (c_int32, c_void_p, c_int64, c_int64, c_int32, c_void_p)
    library.hs_run.restype = library.hs_packed_bytes.restype = c_int64
    return library


@cache
def built_isas() -> tuple[str, ...]:
    """The library's instruction sets, in the order of their codes. Empty if it does not load."""
    try:
        names = map(handle().hs_isa_name, itertools.count())
    except OSError:
        return ()
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def supported_isas() -> list[str]:
    """Those that this CPU can run, the fastest last."""
    return [name for code, name in enumerate(built_isas()) if handle().hs_supports(code)]


@cache
def _best() -> Status:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return Status(None, f"the int16 kernels need an x86-64 CPU, not {platform.machine()}")
    if not _PATH.exists() and sys.platform != "linux":
        return Status(None, f"the int16 kernels are built for Linux, not {platform.system()}")
    if not _PATH.exists():
        return Status(
            None, "the native library was not built; install g++, then reinstall Halfstep"
        )
    try:
        handle()
    except OSError as error:
        way_out = "install libgomp" if "libgomp" in str(error) else "reinstall Halfstep"
        return Status(None, f"the native library does not load ({error}); {way_out}")
    isas = supported_isas()
    if not isas:
        return Status(None, "the int16 kernels need AVX2, which this CPU lacks")
    # A user who holds PyTorch to AVX2 means us as well.
    isa = "avx2" if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else isas[-1]
    return Status(isa, f"native int16 kernels for {isa}")


def status() -> Status:
    return Status(_forced[-1], f"held to {_forced[-1]}") if _forced else _best()


@contextmanager
def using_isa(isa: str) -> Iterator[None]:
    """Holds the whole process to one instruction set, to test or to time it."""
    _forced.append(isa)
    try:
        yield
    finally:
        _forced.pop()


def threads() -> int:
    """How many the calling thread's kernels use."""
    if chosen := _chosen.threads:
        return chosen
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads() if torch else os.cpu_count() or 1)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """The calling thread's kernels use this many of the library's own, in place of PyTorch's.

    They survive a fork, and a run does not wait for one that another process has displaced.
    """
    before, _chosen.threads = _chosen.threads, count
    _use_own_threads(count)
    try:
        yield
    finally:
        _chosen.threads = before
        _use_own_threads(before)


def _use_own_threads(count: int) -> None:
    if _best().isa:
        handle().hs_use_own_threads(count)


@contextmanager
def logging_tasks(most: int = 100_000) -> Iterator[list[abi.Task]]:
    """Gives a list that, after the block, holds the first tasks that this thread's calls ran."""
    room = (abi.Task * most)()
    log, tasks = abi.Log(room, most), list[abi.Task]()
    _context().log = ctypes.pointer(log)
    try:
        yield tasks
    finally:
        _context().log = None
        tasks += room[: log.count]


def _checked(result: int) -> int:
    if result < 0:
        raise RuntimeError(f"the native library refused a call: bad {abi.FAULTS[-1 - result]}")
    return result


def _code(isa: str | None) -> int:
    isa = isa or status().isa
    if isa is None:
        raise RuntimeError(status().reason)
    return built_isas().index(isa)


class Steps:
    """Calls that run one after another without returning to Python."""

    def __init__(
        self, calls: Sequence[tuple[abi.Operation, Structure]], isa: str | None = None
    ) -> None:
        self._calls = calls  # owns the memory that `_steps` points to
        self._steps = (abi.Step * len(calls))(
            *(abi.Step(operation, ctypes.addressof(arguments)) for operation, arguments in calls)
        )
        self._isa = _code(isa)

    def __call__(self) -> None:
        _run(self._isa, self._steps, len(self._steps))


def _context() -> abi.Context:
    # Each calling thread keeps one workspace: fresh memory would cost a page fault a page.
    if not hasattr(_thread, "context"):
        _thread.context = abi.Context()
    context: abi.Context = _thread.context
    return context


def _run(isa: int, steps: object, count: int) -> None:
    context = _context()
    context.isa, context.threads = isa, threads()
    while needed := handle().hs_run(context, steps, count):
        # NumPy would hand a smaller block out again with the sanitizer's fences still in it.
        needed = max(_checked(needed), 4096)
        _thread.workspace = empty_bytes(needed)
        context.workspace, context.workspace_bytes = _thread.workspace.ctypes.data, needed


def drop_workspace() -> None:
    """Frees the calling thread's, which is as large as its largest call needed."""
    vars(_thread).clear()


def share(count: int, work: Callable[[int], None]) -> None:
    """Calls `work` with each index, on the kernels' threads. It must not raise."""
    handle().hs_share(threads(), count, ctypes.CFUNCTYPE(None, c_int32)(work))


def run(operation: abi.Operation, arguments: Structure) -> None:
    _run(_code(None), abi.Step(operation, ctypes.addressof(arguments)), 1)


def run_at(address: int, count: int) -> None:
    """Steps that the caller has laid out in memory."""
    if count:
        _run(_code(None), abi.Step.from_address(address), count)


def overflowed() -> bool:
    """Whether this thread or its workers have overflowed a float since the last call."""
    return bool(handle().hs_overflowed(threads()))


def pack(
    weight: NDArray[Any],
    g: Geometry,
    shape: Sequence[int],
    algorithm: abi.Algorithm,
    transposed: bool = False,
) -> tuple[abi.Conv, NDArray[np.uint8]]:
    """A call for inputs of `shape` that lacks only their addresses, and its packed weights.

    `weight` is [filters][rows][columns][channels / groups].
    """
    batch, _, height, width = shape
    source = abi.Image(None, abi.FLOAT16, batch, height, width, g.channels, g.channels)
    size = g.output_size(height, width)
    target = abi.Image(None, abi.FLOAT16, batch, *size, g.filters, g.filters)
    images = (target, source) if transposed else (source, target)
    call = abi.Conv(*images, abi.window(g), g.groups, algorithm, transposed)
    packed = empty_bytes(_checked(handle().hs_packed_bytes(_code(None), call)))
    weight = np.require(weight, np.float32, ["C", "A"])
    call.weights, call.packed = weight.ctypes.data, packed.ctypes.data
    run(abi.Operation.PACK, call)
    call.weights = None
    return call, packed
