"""Pooling, resizing and padding as calls of the native library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from halfstep.backends.cpu.site import Site
from halfstep.ir import maps, ops, reshaping
from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Operation
from halfstep.kernels.native.assembler import image
from halfstep.kernels.native.views import CHANNELS_LAST, View


def pool(op: ops.Pool, at: Site) -> View | None:
    x = at.x
    if op.dilation != (1, 1) or (op.border and (op.mode == "max" or any(op.padding))):
        return None
    if op.border:
        sides = [(size, size) for size in op.border]
        shape = (*x.shape[:2], *(a + 2 * b for a, b in zip(x.shape[2:], op.border, strict=True)))
        x = _fill_around(at, at.code.new(shape, x.dtype, CHANNELS_LAST), sides, 0.0)
    x, out = at.code.as_rows(x, CHANNELS_LAST), at.result_in_rows(CHANNELS_LAST)
    window = abi.Window(op.kernel, op.stride, op.padding[::2], (1, 1))
    images = image(x, CHANNELS_LAST), image(out, CHANNELS_LAST)
    at.code.emit(Operation.POOL, abi.Pool(*images, window, op.mode == "mean"))
    return out


def upsample(op: ops.Upsample, at: Site) -> View | None:
    places = [np.arange(size) // op.factor for size in at.shape[2:]]
    return _resample(at, places) if op.scale == 1 else None


def resize(op: maps.Resize, at: Site) -> View:
    """In FP32, as PyTorch computes the places, since rounding decides which pixel is nearest."""
    places = []
    exact: NDArray[Any]
    for axis, (old, new) in enumerate(zip(at.x.shape[2:], at.shape[2:], strict=True)):
        steps = np.arange(new, dtype=np.float32)
        scale = (
            np.float32(1 / op.factors[axis]) if op.factors else np.float32(old) / np.float32(new)
        )
        if new == old:
            exact = steps
        elif op.mode == "nearest":
            exact = steps // 2 if new == 2 * old else np.floor(steps * scale)
        elif op.align_corners:
            exact = steps * (np.float32(old - 1) / np.float32(max(new - 1, 1)))
        else:
            exact = (steps + 0.5) * scale - 0.5
        places.append(exact.clip(0, old - 1))
    return _resample(at, places)


def pad(op: reshaping.Pad, at: Site) -> View | None:
    if min(min(pair) for pair in op.sides) < 0 or len(op.sides) >= len(at.shape):
        return None
    if op.mode == "constant":
        return _fill_around(at, at.result(at.x.order), op.sides, op.value)
    if len(at.shape) != 4 or len(op.sides) != 2:
        return None
    axes = zip(at.x.shape[2:], op.sides, strict=True)
    if op.mode == "reflect":
        return _resample(at, [np.pad(np.arange(size), sides, "reflect") for size, sides in axes])
    return _resample(at, [np.pad(np.arange(size), sides, "edge") for size, sides in axes])


def _fill_around(at: Site, out: View, sides: Sequence[ops.Pair], value: float) -> View:
    inner, filling = out, at.code.constant(value)
    for axis, (before, after) in enumerate(sides, len(out.shape) - len(sides)):
        end = out.shape[axis] - after
        for strip in filter(None, (range(before), range(end, end + after))):
            at.code.compute(inner.narrow(axis, strip), filling)
        inner = inner.narrow(axis, range(before, end))
    at.code.compute(inner, at.x)
    return out


def _resample(at: Site, places: Sequence[ArrayLike]) -> View:
    """`places` has, for each row and then each column of the result, where it lies in the input."""
    matrices = [
        np.maximum(0, 1 - abs(np.asarray(exact)[:, None] - np.arange(size)))
        for exact, size in zip(places, at.x.shape[2:], strict=True)
    ]
    x = at.code.as_rows(at.x, CHANNELS_LAST)
    return at.code.resample(at.result_in_rows(CHANNELS_LAST), x, *matrices)
