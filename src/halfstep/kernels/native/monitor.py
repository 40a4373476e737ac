"""What an engine measures on every call: its input's statistics, and FP16 overflow.

The processor raises a flag for free where an overflow happens. PyTorch's FP32 softmax and sigmoid
raise the same flag harmlessly, so FP32 code can be excused.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfstep.kernels.native import abi, library

T = TypeVar("T")


class _Thread(threading.local):
    overflowed = False


_thread = _Thread()


def samples_and_channels(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0] if len(shape) > 1 else 1, shape[1] if len(shape) > 2 else 1


def statistics(x: NDArray[Any]) -> NDArray[np.float32] | None:
    """[sample][channel][3], as `hs_statistics` has them. None if `x` is not finite."""
    x = x if _is_dense(x) else np.ascontiguousarray(x, np.float32)
    call, found = _layout(x)
    arguments = x.ctypes.data, call.runs, call.pixels, call.channels, call.statistics
    return found if library.handle().hs_statistics(library.threads(), *arguments) else None


class Monitor:
    """Compares one thread's FP32 inputs, of one shape and dense layout, with known ones."""

    def __init__(self, x: NDArray[np.float32], known: NDArray[np.float32]) -> None:
        """Each known row is the statistics of one sample, then a radius."""
        call, found = _layout(x)
        call.known, call.known_count = known.ctypes.data, len(known)
        self._call, self._kept, native = byref(call), (found, known), library.handle()
        self._covered, self._overflowed = native.hs_covered, native.hs_overflowed

    @classmethod
    def knowing(cls, x: NDArray[Any], rows: Mapping[int, NDArray[np.float32]]) -> "Monitor | None":
        """`rows` are by their number of statistics."""
        known = rows.get(3 * samples_and_channels(x.shape)[1])
        return cls(x, known) if known is not None and _is_dense(x) else None

    def run(self, work: Callable[[Any], T], x: Any, address: int) -> T | None:
        """None unless `x` is finite and near known rows, and nothing overflows.

        It calls few Python functions. With cold caches, each costs a small network 0.1%.
        """
        if not self._covered(threads := library.threads(), c_void_p(address), self._call):
            return None
        outer, _thread.overflowed = _thread.overflowed, False
        result = work(x)
        overflowed, _thread.overflowed = self._overflowed(threads) or _thread.overflowed, outer
        return None if overflowed else result


def _is_dense(x: NDArray[Any]) -> bool:
    channels_last = x.ndim == 4 and x.transpose(0, 2, 3, 1).flags.c_contiguous
    return x.dtype == np.float32 and (x.flags.c_contiguous or channels_last)


def _layout(x: NDArray[np.float32]) -> tuple[abi.Monitor, NDArray[np.float32]]:
    """The arguments for measuring `x`, and the array that they have filled."""
    samples, channels = samples_and_channels(x.shape)
    found, pixels = np.empty((samples, channels, 3), np.float32), x.size // (samples * channels)
    runs, interleaved = (samples * channels, 1) if x.flags.c_contiguous else (samples, channels)
    return abi.Monitor(samples, runs, pixels, interleaved, 0, found.ctypes.data), found


def note_overflow(found: bool) -> None:
    """For one that has not raised the flag."""
    _thread.overflowed |= found


def watched(work: Callable[..., T], *args: Any) -> tuple[T, bool]:
    """The result, and whether anything that is not excused overflowed on the way."""
    outer, _thread.overflowed = _thread.overflowed, False
    result = counted(work, *args)
    overflowed, _thread.overflowed = _thread.overflowed, outer
    return result, overflowed


def counted(work: Callable[..., T], *args: Any) -> T:
    """For 16-bit work in the middle of what is excused."""
    library.overflowed()
    result = work(*args)
    _thread.overflowed |= library.overflowed()
    return result


def excused(work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    _thread.overflowed |= library.overflowed()
    result = work(*args, **kwargs)
    library.overflowed()
    return result
