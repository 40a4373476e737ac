"""Collects calls of the native library on strided views, and the buffers that they need."""

from collections.abc import Sequence
from ctypes import Structure
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from halfstep.ir.graph import Shape
from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function, Operation
from halfstep.kernels.native.arena import virtual_address
from halfstep.kernels.native.views import (
    CHANNELS_LAST,
    FP32,
    Order,
    View,
    order_after_reshape,
    simplified,
)

Call = tuple[Operation, Structure]

SHORT = 8
"""Along an axis shorter than this, vectors would be mostly empty."""
_SMALL_TILE = 512
"""Values. With fewer in a matrix, finding it takes longer than computing it."""


class Assembler:
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        """Of each buffer, in bytes."""
        self.constants: list[NDArray[Any]] = []
        """The memory that calls point to."""
        self._calls: list[Call] = []
        self._copies: dict[tuple[View, Order, np.dtype[Any]], View] = {}

    def emit(self, operation: Operation, arguments: Structure) -> None:
        self._calls.append((operation, arguments))

    @property
    def time(self) -> int:
        """The number that the next call will have."""
        return len(self._calls)

    def take_calls(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return calls

    def new(self, shape: Shape, dtype: np.dtype[Any] = FP32, order: Order | None = None) -> View:
        self.sizes[buffer := len(self.sizes)] = prod(shape) * dtype.itemsize
        order = order or tuple(range(len(shape)))
        return View.dense(virtual_address(buffer), dtype, shape, order)

    def constant(self, value: ArrayLike, dtype: np.dtype[Any] = FP32) -> View:
        self.constants.append(np.require(value, dtype, ["C", "A"]))
        return View.of(self.constants[-1])

    def copy_in(self, x: View, order: Order, dtype: np.dtype[Any]) -> View:
        """Made once, however many steps ask for it."""
        if (key := (x, order, dtype)) not in self._copies:
            self._copies[key] = self.compute(self.new(x.shape, dtype, order), x)
        return self._copies[key]

    def as_rows(self, x: View, order: Order, dtype: np.dtype[Any] | None = None) -> View:
        """`x` or a copy, with the last axis of `order` contiguous and the rest evenly spaced."""
        dtype = dtype or x.dtype
        return x if x.dtype == dtype and pitch(x, order) else self.copy_in(x, order, dtype)

    def reshaped(self, x: View, shape: Shape) -> View:
        if (view := x.reshape(shape)) is None:
            view = self.new(shape, x.dtype, order_after_reshape(x, shape))
            self.compute(view.split(x.shape), x)
        return view

    def compute(
        self,
        out: View,
        left: View,
        function: Function = Function.COPY,
        right: View | None = None,
        addend: View | None = None,
        activation: abi.Activation | None = None,
    ) -> View:
        """out = activation(function(left, right) + addend), broadcast as in NumPy."""
        named = {"output": out, "left": left, "right": right, "addend": addend}
        given = {name: view.expand(out.shape) for name, view in named.items() if view}
        views = simplified(list(given.values()))
        if (rank := len(shape := views[0].shape)) > 2:
            # The rows of a tile run along the axis that an operand has to be transposed from.
            crossing = [a for view in views for a in range(rank - 1) if view.strides[a] == 1]
            small = shape[-1] * shape[-2] < _SMALL_TILE
            longest = max(range(rank - 1), key=shape.__getitem__)
            rows = crossing[0] if crossing else longest if small else rank - 2
            order = (*(axis for axis in range(rank - 1) if axis != rows), rows, rank - 1)
            views = [view.permute(order) for view in views]
        call = abi.Elementwise(function=function, activation=activation or abi.Activation())
        self.emit_stack(Operation.ELEMENTWISE, call, dict(zip(given, views, strict=True)))
        return out

    def reduce(
        self,
        out: View,
        x: View,
        function: Function = Function.SUM,
        mean: bool = False,
        centre: View | None = None,
    ) -> View:
        """Over the axes that have size 1 in `out`. With `centre`, of (x - centre)²."""
        axes = [axis for axis in x.order if out.shape[axis] < x.shape[axis]]
        kept, count = [a for a in x.order if a not in axes], prod(x.shape[axis] for axis in axes)
        shape = (*(x.shape[axis] for axis in kept), count)
        named = {"input": x.permute((*kept, *axes)), "output": out, "centre": centre}
        views = {"input": self.reshaped(x.permute((*kept, *axes)), shape)} | {
            name: view.permute((*kept, *axes)).split((*shape[:-1], 1))
            for name, view in list(named.items())[1:]
            if view
        }
        call = abi.Reduce(function=function, scale=1 / count if mean else 1)
        self.emit_columns(Operation.REDUCE, call, views, len(kept))
        return out

    def resample(self, out: View, x: View, rows: NDArray[Any], columns: NDArray[Any]) -> View:
        """out = rows @ x @ columns.T, for maps that have a channels-last `pitch`."""
        tables = []
        for matrix in (rows, columns):
            most = max(1, np.count_nonzero(matrix, 1).max())
            sources = np.argsort(matrix == 0, 1, kind="stable")[:, :most]
            taps = np.empty(sources.shape, abi.TAP)
            taps["source"], taps["weight"] = sources, np.take_along_axis(matrix, sources, 1)
            tables.append(self.constant(taps, abi.TAP))
        call = abi.Resample(image(x, CHANNELS_LAST), image(out, CHANNELS_LAST))
        (call.rows, call.row_taps), (call.columns, call.column_taps) = (
            (table.address, table.shape[1]) for table in tables
        )
        self.emit(Operation.RESAMPLE, call)
        return out

    def emit_columns(
        self, operation: Operation, call: Structure, views: dict[str, View], axis: int
    ) -> None:
        """For a kernel that works down the columns of matrices, which are to run along `axis`."""
        lines = list(zip(views.items(), _without(list(views.values()), axis), strict=True))
        shape, contiguous = lines[0][1].shape, lines[0][1].strides[-1] == 1
        last = len(shape) - 1
        if not contiguous or shape[last] < SHORT:
            last = max(range(len(shape)), key=shape.__getitem__)
        order = (*(other for other in range(len(shape)) if other != last), last)
        stacks = {
            name: rest.permute(order).with_axis(-1, view.shape[axis], view.strides[axis])
            for (name, view), rest in lines
        }
        self.emit_stack(operation, call, stacks)

    def emit_rows(self, operation: Operation, call: Structure, views: dict[str, View]) -> None:
        """For a kernel that works along the last axis."""
        rests = _without(list(views.values()), -1)
        stacks = {
            name: rest.with_axis(len(rest.shape), view.shape[-1], view.strides[-1])
            for (name, view), rest in zip(views.items(), rests, strict=True)
        }
        self.emit_stack(operation, call, stacks)

    def emit_stack(self, operation: Operation, call: Structure, views: dict[str, View]) -> None:
        """`call` with these fields, whose last two axes are matrices and whose others agree."""
        shape = next(iter(views.values())).shape
        if len(shape) > abi.RANK:
            for index in range(shape[0]):
                parts = {
                    name: view.narrow(0, range(index, index + 1)) for name, view in views.items()
                }
                inner = {name: part.split(part.shape[1:]) for name, part in parts.items()}
                self.emit_stack(operation, type(call).from_buffer_copy(call), inner)
            return
        for name, view in views.items():
            ones = abi.RANK - len(view.shape)
            sizes, strides = (1,) * ones + view.shape, (0,) * ones + view.strides
            setattr(call, name, abi.Tensor(view.address, abi.TYPES[view.dtype], sizes, strides))
        self.emit(operation, call)


def _without(views: Sequence[View], axis: int) -> list[View]:
    """The other axes, simplified. At least one remains."""
    rests = simplified([view.narrow(axis, range(1)) for view in views])
    return [rest if rest.shape else rest.with_axis(0, 1, 0) for rest in rests]


def pitch(x: View, order: Order) -> int | None:
    """The distance between the rows of `x` in that order. None if it has no such rows."""
    width = x.shape[order[-1]]
    rows = x.permute(order).reshape((prod(x.shape) // width, width))
    if rows is None or (width > 1 and rows.strides[1] != 1):
        return None
    return width if rows.shape[0] == 1 else rows.strides[0] if rows.strides[0] >= width else None


def image(x: View, order: Order) -> abi.Image:
    """Of a view that has a `pitch`. The channels come last in `order`, and the batch first."""
    batch, *sides, channels = (x.shape[axis] for axis in order)
    height, width = (prod(sides[:-1]), sides[-1]) if len(sides) > 1 else (prod(sides), 1)
    return abi.Image(x.address, abi.TYPES[x.dtype], batch, height, width, channels, pitch(x, order))
