"""Convolutions, norms and pooling as native calls, forward and backward."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from numpy.typing import NDArray

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, algorithms
from halfstep.kernels.native.abi import Algorithm, Function, Operation
from halfstep.kernels.native.assembler import image, pitch
from halfstep.kernels.native.views import CHANNELS_LAST, FP16, FP32, View
from halfstep.tracing.builder import Builder, Gradient, Op, Probe
from halfstep.tracing.trace import Running, Value

_FEW_ROWS = 64
"""So few do not repay scaling the weights."""
_SPARE = 16
"""The kernels read the choices of a maximum a whole vector at a time."""


def _map(view: View | None) -> abi.Image:
    return image(view, CHANNELS_LAST) if view else abi.Image()


def _in_order(value: Value) -> tuple[int, ...]:
    return tuple(range(len(value.shape)))


@dataclass(eq=False)
class Conv(Op):
    """Also a linear layer, and the transpose of `geometry`."""

    x: Value
    weight: Value
    bias: Value | None
    geometry: Geometry
    layer: str
    transposed: bool = False
    activation: abi.Activation | None = None
    """One whose slope shows in its result."""
    starts: ClassVar[bool] = True

    @property
    def is_linear(self) -> bool:
        return len(self.weight.shape) == 2

    @property
    def operand_shape(self) -> tuple[int, ...]:
        """That of the convolution which `geometry` describes."""
        if self.is_linear:
            return (self.x.size // self.geometry.channels, self.geometry.channels, 1, 1)
        return (self.out if self.transposed else self.x).shape

    @property
    def in_fp32(self) -> bool:
        rows = self.x.size // self.geometry.channels
        return algorithms.is_pointwise(self.geometry) and not self.transposed and rows < _FEW_ROWS

    @property
    def kernels(self) -> tuple[str, str]:
        """What multiplies in the forward and in the backward pass."""
        if self.in_fp32:
            return "native fp32", "native fp32"
        choices = (
            algorithms.input_grad if self.transposed else algorithms.forward,
            algorithms.weight_grad,
        )
        forward, backward = (
            algorithms.NAMES[each(self.geometry, self.operand_shape)] for each in choices
        )
        return forward, backward

    def forward(self, b: Builder) -> None:
        x, out = self._operand(b), self._as_map(b.result(self.out, self._order))
        bias = b.dense(b.read(self.bias)) if self.bias else None
        if self.in_fp32:
            sums = b.code.new(out.shape, FP32, CHANNELS_LAST) if bias or self.activation else out
            _multiply(b, sums, _matrix(x), _matrix(self._weights(b)).permute((1, 0)))
            if sums is not out:
                shift = bias and bias.split((*bias.shape, 1, 1))
                b.code.compute(out, sums, addend=shift, activation=self.activation)
            return
        call = self._call(b, x, out, self.transposed)
        call.bias, call.activation = bias and bias.address, self.activation or abi.Activation()
        b.code.emit(Operation.CONVOLVE, call)

    def backward(self, b: Builder) -> None:
        gradient = b.take(self.out, self._order)
        if self.activation:
            out = (
                b.code.new(self.out.shape, FP32, self._order)
                if not gradient.owned
                else gradient.view
            )
            gradient = Gradient(
                b.code.compute(
                    out, gradient.view, Function.CHAIN, b.read(self.out), activation=self.activation
                )
            )
        g, geometry = self._as_map(gradient.view), self.geometry
        if self.bias in b.wanted:
            b.give(self.bias, b.sums((g.shape[1], 1, 1), g))
        x = (
            b.rows(self._as_map(b.read(self.x), b), CHANNELS_LAST)
            if self.weight in b.wanted
            else None
        )
        weights = self._weights(b) if self.x in b.wanted else None
        algorithm = algorithms.weight_grad(geometry, self.operand_shape)
        if not (self.in_fp32 or self.transposed or algorithm == Algorithm.DEPTHWISE):
            shared = x if algorithm != Algorithm.NARROW else None
            b.probes.append(
                Probe(b.code.time, self.layer, g, shared, weights if geometry.groups == 1 else None)
            )
        if x:
            shape = (geometry.filters, geometry.channels // geometry.groups, *geometry.kernel)
            result = b.code.new(shape, FP32, CHANNELS_LAST)
            if self.in_fp32:
                _multiply(b, result, _matrix(g).permute((1, 0)), _matrix(x))
            else:
                operands = map(_map, (g, x) if self.transposed else (x, g))
                call = abi.WeightGrad(
                    *operands, abi.window(geometry), geometry.groups, algorithm, result.address
                )
                b.code.emit(Operation.WEIGHT_GRAD, call)
            b.give(self.weight, result)
        if weights and self.in_fp32:
            result = b.code.new(self.x.shape, FP32, self._order)
            _multiply(b, self._as_map(result), _matrix(g), _matrix(weights))
            b.give(self.x, result)
        elif weights:
            result, addend = b.target(self.x, self._order)
            step = self._call(b, g, self._as_map(result), not self.transposed, weights)
            step.residual = _map(addend and self._as_map(addend))
            b.code.emit(Operation.CONVOLVE, step)

    @property
    def _order(self) -> tuple[int, ...]:
        return _in_order(self.x) if self.is_linear else CHANNELS_LAST

    def _as_map(self, view: View, b: Builder | None = None) -> View:
        """With `b`, it is copied if need be."""
        view = b.rows(view, self._order) if b else view
        return view.split((prod(view.shape[:-1]), view.shape[-1], 1, 1)) if self.is_linear else view

    def _operand(self, b: Builder) -> View:
        x, g = b.read(self.x), self.geometry
        planes = (
            not (self.is_linear or self.transposed or self.in_fp32)
            and pitch(x, (0, 1, 2, 3)) == x.shape[3]
        )
        return (
            x
            if planes and algorithms.forward(g, x.shape) == Algorithm.NARROW
            else self._as_map(x, b)
        )

    def _weights(self, b: Builder) -> View:
        weight = b.read(self.weight)
        return b.dense(
            weight.split((*weight.shape, 1, 1)) if self.is_linear else weight, CHANNELS_LAST
        )

    def _call(
        self, b: Builder, x: View, out: View, transposed: bool, weights: View | None = None
    ) -> abi.Conv:
        g, planar = self.geometry, not pitch(x, CHANNELS_LAST)
        choose = algorithms.input_grad if transposed else algorithms.forward
        source = _map(View.dense(x.address, x.dtype, x.shape, CHANNELS_LAST) if planar else x)
        call = abi.Conv(
            source,
            _map(out),
            abi.window(g),
            g.groups,
            choose(g, self.operand_shape),
            transposed,
            planar,
        )
        call.weights = (weights or self._weights(b)).address
        return call


def _matrix(maps: View) -> View:
    """A row for each pixel."""
    return maps.permute(CHANNELS_LAST).split((prod(maps.shape) // maps.shape[1], maps.shape[1]))


def _multiply(b: Builder, out: View, left: View, right: View) -> None:
    operands = {"left": left, "right": right, "output": _matrix(out)}
    b.code.emit_stack(Operation.MATMUL, abi.MatMul(), operands)


@dataclass(eq=False)
class MaxPool(Op):
    x: Value
    window: abi.Window

    def forward(self, b: Builder) -> None:
        x = b.rows(b.read(self.x), CHANNELS_LAST)
        self.select(b, x, b.result(self.out, CHANNELS_LAST))

    def select(self, b: Builder, x: View, out: View, signs: int | None = None) -> None:
        b.notes[self] = choices = b.code.new((-(-(self.out.size + _SPARE) // 2),), FP16).address
        b.code.emit(
            Operation.POOL, abi.Pool(_map(x), _map(out), self.window, False, choices, signs)
        )

    def spreading(self, b: Builder, gradient: View, out: View) -> abi.Pool:
        return abi.Pool(_map(out), _map(gradient), self.window, False, b.notes[self])

    def backward(self, b: Builder) -> None:
        gradient, out = (
            b.take(self.out, CHANNELS_LAST),
            b.code.new(self.x.shape, FP32, CHANNELS_LAST),
        )
        b.code.emit(Operation.POOL_BACKWARD, self.spreading(b, gradient.view, out))
        b.give(self.x, out)


@dataclass(eq=False)
class Norm(Op):
    """after(activation(batch or group norm of x) + residual), or the maximum of that."""

    x: Value
    weight: Value | None
    bias: Value | None
    eps: float
    running: Running | None = None
    mean: Value | None = None
    variance: Value | None = None
    """With `mean`, in place of the batch's own."""
    groups: int = 0
    activation: abi.Activation | None = None
    residual: Value | None = None
    after: abi.Activation | None = None
    pool: MaxPool | None = None
    starts: ClassVar[bool] = True

    @property
    def is_cheap(self) -> bool:
        return self.residual is None

    def forward(self, b: Builder) -> None:
        if not b.recomputing:
            self._measure(b)
        out = b.result(self.out, CHANNELS_LAST)
        residual = b.rows(b.read(self.residual), CHANNELS_LAST) if self.residual else None
        for call, sample in self._calls(b, self._source(b)):
            call.output, call.residual = _map(sample(out)), _map(residual and sample(residual))
            call.after = self.after or abi.Activation()
            if not b.recomputing and (copy := self._copy(b)):
                call.copy = _map(sample(copy))
            b.code.emit(Operation.NORM, call)

    def backward(self, b: Builder) -> None:
        g, owned = gradient = b.take(self.out, CHANNELS_LAST)
        if self.after:
            g, owned = (
                b.code.compute(
                    b.over(gradient), g, Function.CHAIN, b.read(self.out), activation=self.after
                ),
                True,
            )
            g = b.rows(g, CHANNELS_LAST)
        if not b.wanted.isdisjoint((self.x, self.weight, self.bias)):
            self._gradients(b, g, owned and not self.pool and self.residual not in b.wanted)
        b.give(self.residual, g, owned)

    def _gradients(self, b: Builder, g: View, in_place: bool) -> None:
        x, channels = self._input(b), self.x.shape[1]
        sums = [b.code.new((self._count, channels)) for _ in range(2)]
        out = g if in_place else b.code.new(x.shape, FP32, CHANNELS_LAST)
        # Only the values that pooling chose have a gradient, so the sums need no others.
        for call, sample in self._calls(b, self._source(b) if self.pool else x):
            call.gradient, call.fixed = _map(sample(g)), self.mean is not None
            call.weight_grad, call.bias_grad = (sample(each).address for each in sums)
            b.code.emit(Operation.NORM_SUMS, call)
            if self.x in b.wanted:
                call = abi.Norm.from_buffer_copy(call)
                call.input, call.output = _map(sample(x)), _map(sample(out))
                if self.pool:
                    call.pool = self.pool.spreading(b, g, out)
                b.code.emit(Operation.NORM_BACKWARD, call)
        for value, each in zip((self.weight, self.bias), sums, strict=True):
            if value in b.wanted:
                b.give(value, each if self._count == 1 else b.sums((channels,), each))
        b.give(self.x, out)

    @property
    def _count(self) -> int:
        """Of its sets of statistics."""
        return self.x.shape[0] if self.groups else 1

    def _measure(self, b: Builder) -> None:
        x, channels = b.rows(b.read(self.x), CHANNELS_LAST), self.x.shape[1]
        if self.mean is None:
            b.notes[self] = mean, variance = [
                b.new_statistics(self._count, channels) for _ in range(2)
            ]
            for call, _ in self._calls(b, x):
                b.code.emit(Operation.NORM_STATISTICS, call)
            if self.running:
                b.notes[id(self.running)] = mean, variance, self.x.size // channels
        if self.pool:
            b.notes[self.out] = chosen = b.code.new(self.out.shape, x.dtype, CHANNELS_LAST)
            self.pool.select(b, x, chosen, b.vector(self.weight, channels, 1))
        elif self.x in b.narrow and x.dtype == FP32 and not b.wanted.isdisjoint(self.inputs):
            b.notes[self, "copy"] = b.code.new(x.shape, FP16, CHANNELS_LAST)

    def _copy(self, b: Builder) -> View | None:
        """Of its input, standardized, so that FP16 holds it whatever its size and offset."""
        return b.notes.get((self, "copy"))

    def _input(self, b: Builder) -> View:
        return (self._copy(b) if b.recomputing else None) or b.rows(b.read(self.x), CHANNELS_LAST)

    def _source(self, b: Builder) -> View:
        return b.notes[self.out] if self.pool else self._input(b)

    def _calls(self, b: Builder, x: View) -> list[tuple[abi.Norm, Any]]:
        """For each set of statistics: a call, and a function that takes its samples of a view."""
        channels, calls = x.shape[1], []
        weight, bias = b.vector(self.weight, channels, 1), b.vector(self.bias, channels, 0)
        for index in range(self._count):

            def sample(view: View, span: range = range(index, index + 1)) -> View:
                return view.narrow(0, span) if self.groups else view

            call = abi.Norm(_map(sample(x)), weight=weight, bias=bias, eps=self.eps)
            call.activation = self.activation or abi.Activation()
            call.standardized, call.quick = x is self._copy(b), self.x in b.narrow
            call.group = self.groups and channels // self.groups
            if self.mean is None:
                call.mean, call.variance = (sample(each).address for each in b.notes[self])
            else:
                call.mean, call.variance = (
                    b.vector(each, channels, 0) for each in (self.mean, self.variance)
                )
            calls.append((call, sample))
        return calls


@dataclass(eq=False)
class LayerNorm(Op):
    x: Value
    weight: Value | None
    bias: Value | None
    eps: float
    starts: ClassVar[bool] = True
    is_cheap: ClassVar[bool] = True

    def forward(self, b: Builder) -> None:
        size, order = self.x.shape[-1], _in_order(self.x)
        call = abi.LayerNorm(
            weight=b.vector(self.weight, size, 1), bias=b.vector(self.bias, size, 0), eps=self.eps
        )
        views = {"input": b.read(self.x), "output": b.result(self.out, order)}
        b.code.emit_rows(Operation.LAYER_NORM, call, views)

    def backward(self, b: Builder) -> None:
        size, order = self.x.shape[-1], _in_order(self.x)
        views = (b.rows(b.read(self.x), order), b.take(self.out, order).view)
        out, addend = (
            b.target(self.x, order) if self.x in b.wanted else (b.code.new(self.x.shape), None)
        )
        images = (
            image(each.split((self.x.size // size, size)), (0, 1)) if each else abi.Image()
            for each in (*views, addend, out)
        )
        sums = b.code.new((2, size))
        call = abi.LayerNormGrad(*images, b.vector(self.weight, size, 1), sums.address, self.eps)
        b.code.emit(Operation.LAYER_NORM_GRAD, call)
        for row, value in enumerate((self.weight, self.bias)):
            b.give(value, sums.narrow(0, range(row, row + 1)))


@dataclass(eq=False)
class Resample(Op):
    """rows @ x @ columns.T: resizing, padding or mean pooling."""

    x: Value
    rows: NDArray[Any]
    columns: NDArray[Any]

    @property
    def is_cheap(self) -> bool:
        return self.out.size > self.x.size

    def forward(self, b: Builder) -> None:
        x = b.rows(b.read(self.x), CHANNELS_LAST)
        b.code.resample(b.result(self.out, CHANNELS_LAST), x, self.rows, self.columns)

    def backward(self, b: Builder) -> None:
        g, out = b.take(self.out, CHANNELS_LAST).view, b.code.new(self.x.shape, FP32, CHANNELS_LAST)
        b.give(self.x, b.code.resample(out, g, self.rows.T, self.columns.T))
