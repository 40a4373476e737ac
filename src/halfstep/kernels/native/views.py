"""Strided views of memory that may not have been allocated yet."""

from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.ir.graph import Shape, ShapeError, describe

Order = tuple[int, ...]
"""Axes, from the one with the largest stride to the contiguous one."""

CHANNELS_LAST = (0, 2, 3, 1)
FP32: np.dtype[Any] = np.dtype(np.float32)
FP16: np.dtype[Any] = np.dtype(np.float16)


class View(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    shape: Shape
    """With the batch axis."""
    strides: tuple[int, ...]
    """In elements."""

    @classmethod
    def dense(cls, address: int, dtype: np.dtype[Any], shape: Shape, order: Order) -> "View":
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], step = step, step * shape[axis]
        return cls(address, dtype, shape, tuple(strides))

    @classmethod
    def of(cls, array: NDArray[Any]) -> "View":
        """The caller keeps `array` alive."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return cls(array.ctypes.data, array.dtype, array.shape, strides)

    def array(self) -> NDArray[Any]:
        """It does not keep the memory alive."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        interface = {"data": (self.address, False), "typestr": self.dtype.str, "version": 3}
        interface |= {"shape": self.shape, "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    @property
    def spread(self) -> list[int]:
        """The axes along which it has different values."""
        return [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]

    @property
    def order(self) -> Order:
        """An axis that says nothing about the layout keeps its place."""
        spread = self.spread
        by_stride = iter(sorted(spread, key=lambda axis: -self.strides[axis]))
        return tuple(next(by_stride) if a in spread else a for a in range(len(self.shape)))

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple(each[axis] for axis in axes) for each in self[2:])
        return View(self.address, self.dtype, shape, strides)

    def narrow(self, axis: int, span: range) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        start = self.address + span.start * strides[axis] * self.dtype.itemsize
        shape[axis], strides[axis] = len(span), strides[axis] * span.step
        return View(start, self.dtype, tuple(shape), tuple(strides))

    def expand(self, shape: Shape) -> "View":
        """As NumPy broadcasts."""
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ShapeError(f"it cannot spread {describe(self.shape)} over {describe(shape)}.")
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return View(
            self.address, self.dtype, shape, (0,) * (len(shape) - len(self.shape)) + (*own,)
        )

    def reshape(self, shape: Shape) -> "View | None":
        """None if that needs a copy."""
        if prod(shape) != prod(self.shape):
            raise ShapeError(f"it cannot take {describe(self.shape)} as {describe(shape)}.")
        (flat,) = _joined([self])
        runs = list(zip(flat.shape, flat.strides, strict=True))
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return View(self.address, self.dtype, shape, tuple(reversed(strides)))

    def split(self, shape: Shape) -> "View":
        """A `reshape` that only cuts axes up, or adds or drops those of size 1."""
        result = self.reshape(shape)
        assert result is not None
        return result

    def with_axis(self, place: int, size: int, stride: int) -> "View":
        shape = (*self.shape[:place], size, *self.shape[place:])
        strides = (*self.strides[:place], stride, *self.strides[place:])
        return View(self.address, self.dtype, shape, strides)


def simplified(views: Sequence[View]) -> list[View]:
    """Views of one shape with as few axes as they can all have, in the order of the first."""
    order = views[0].order
    return _joined([view.permute(order) for view in views])


def _joined(views: Sequence[View]) -> list[View]:
    """Drops axes of size 1, and joins neighbours that are contiguous in every view."""
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        if size > 1:
            inner = [view.strides[axis] for view in views]
            if strides and strides[-1] == [stride * size for stride in inner]:
                size *= sizes.pop()
                strides.pop()
            sizes.append(size)
            strides.append(inner)
    return [
        View(view.address, view.dtype, tuple(sizes), tuple(each[i] for each in strides))
        for i, view in enumerate(views)
    ]


def order_after_reshape(view: View, shape: Shape) -> Order:
    """A layout for `shape` that can be viewed in the old one, and is as like `view`'s as any."""
    groups: list[tuple[int, list[int]]] = []
    old, new, ends = list(range(len(view.shape))), [], 1
    for axis, size in enumerate(shape):
        new.append(axis)
        ends *= size
        taken = [a for a in old if prod(view.shape[: a + 1]) <= ends]
        if taken and prod(view.shape[: taken[-1] + 1]) == ends:
            strides = [view.strides[a] for a in taken if a in view.spread]
            groups.append((min(strides, default=1 << 62), new))
            old, new = old[len(taken) :], []
    groups.sort(key=lambda group: -group[0])
    return (*new, *(axis for _, axes in groups for axis in axes))


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
