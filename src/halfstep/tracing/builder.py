"""The state of lowering some operations to native calls: where each value and gradient lies.

What the backward pass needs is saved in FP16. Gradients are FP32, and so need no scale.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function, Operation
from halfstep.kernels.native.assembler import Assembler, image, pitch
from halfstep.kernels.native.views import FP16, FP32, Order, View
from halfstep.tracing.trace import Value


@dataclass(eq=False)
class Op:
    """Its fields that hold a `Value` are its inputs, but for `out`."""

    out: Value
    starts: ClassVar[bool] = False
    """Whether it gains enough to begin a program. The others only continue one."""

    @property
    def inputs(self) -> list[Value]:
        return [x for key, x in vars(self).items() if isinstance(x, Value) and key != "out"]

    @property
    def outputs(self) -> list[Value]:
        return [self.out]

    @property
    def is_cheap(self) -> bool:
        """Whether the backward pass makes its result again, so that it need not be kept."""
        return False

    def forward(self, b: "Builder") -> None:
        raise NotImplementedError

    def backward(self, b: "Builder") -> None:
        raise NotImplementedError


class Gradient(NamedTuple):
    view: View
    owned: bool = True
    """No other value's gradient lies there, so it may be overwritten."""


class Probe(NamedTuple):
    """The operands of a convolution's int16 gradients, as they lie before call number `time`."""

    time: int
    layer: str
    gradient: View
    x: View | None
    weight: View | None


class Builder:
    def __init__(
        self,
        ops: Sequence[Op],
        narrow: Collection[Value],
        rounded: Collection[Value],
        parts: Mapping[Value, tuple[Value, int, range]],
    ) -> None:
        """The backward pass has `narrow` values in FP16, and the forward pass `rounded` ones.

        `parts` are computed inside a concatenation.
        """
        self.code, self.ops, self._parts = Assembler(), ops, parts
        self.narrow, self._rounded = narrow, rounded
        self.copying: dict[View, range] = {}
        """The calls that make each FP16 copy, which are idle unless the backward pass reads it."""
        self._copies: dict[Value, View] = {}
        self.views: dict[Value, View] = {}
        self.wanted: set[Value] = set()
        """Those that need a gradient."""
        self.recomputing = False
        self.statistics = self.code.new((0,))
        """Those of all the norms, end to end."""
        self.notes: dict[object, Any] = {}
        """What an operation's forward pass leaves for its backward pass."""
        self.gradients: dict[Value, Gradient] = {}
        self.probes: list[Probe] = []
        self._makers = {value: op for op in ops for value in op.outputs}
        self._stored = self.views
        self._wholes: dict[Value, View] = {}

    def forward(self) -> None:
        for op in self.ops:
            op.forward(self)
            if not self.wanted.isdisjoint(op.inputs):
                self.wanted.update(op.outputs)
            if op.out in self.narrow and not op.is_cheap and self.views[op.out].dtype == FP32:
                x, start = self.views[op.out], self.code.time
                copy = self.code.compute(self.code.new(x.shape, FP16, x.order), x)
                self._copies[op.out], self.copying[copy] = copy, range(start, self.code.time)

    def backward(self, gradients: Mapping[Value, View]) -> None:
        """Leaves the inputs' gradients in `self.gradients`."""
        self.gradients = {value: Gradient(view, False) for value, view in gradients.items()}
        self.views, self.recomputing, self.probes = {}, True, []
        for op in reversed(self.ops):
            if not self.gradients.keys().isdisjoint(op.outputs):
                op.backward(self)

    def read(self, value: Value) -> View:
        if value not in self.views:
            maker = self._makers.get(value)
            if value in self._parts:
                whole, axis, span = self._parts[value]
                return self.read(whole).narrow(axis, span)
            if maker is None or not maker.is_cheap:
                return self._copies.get(value) or self._stored[value]
            maker.forward(self)
        return self.views[value]

    def order_of(self, value: Value) -> Order:
        return self._stored[value].order

    def type_of(self, value: Value) -> np.dtype[Any]:
        return FP16 if value in (self.narrow if self.recomputing else self._rounded) else FP32

    def result(self, value: Value, order: Order) -> View:
        """Where to compute it. That has a `pitch` in this order."""
        if value in self._parts and not self.recomputing:
            whole, axis, span = self._parts[value]
            if pitch(view := self.whole(whole, order).narrow(axis, span), order):
                return self.views.setdefault(value, view)
        self.views[value] = self.code.new(value.shape, self.type_of(value), order)
        return self.views[value]

    def whole(self, value: Value, order: Order) -> View:
        """The result of a concatenation, in the order of the first part that asks."""
        if value not in self._wholes:
            self._wholes[value] = self.result(value, order)
        return self._wholes[value]

    def rows(self, x: View, order: Order) -> View:
        """`x` or a copy, with a `pitch` in this order."""
        return (
            x if pitch(x, order) else self.code.compute(self.code.new(x.shape, x.dtype, order), x)
        )

    def dense(self, x: View, order: Order | None = None) -> View:
        """`x` or a copy, in FP32 and without gaps."""
        order = order or tuple(range(len(x.shape)))
        if x.dtype == FP32 and pitch(x, order) == x.shape[order[-1]]:
            return x
        return self.code.compute(self.code.new(x.shape, FP32, order), x)

    def vector(self, value: Value | None, size: int, default: float) -> int:
        """The address of a norm's weight or bias."""
        if value is None:
            return self.code.constant(np.full(size, default)).address
        return self.dense(self.code.reshaped(self.read(value), (size,))).address

    def new_statistics(self, *shape: int) -> View:
        start = self.statistics.shape[0]
        self.statistics = self.statistics._replace(shape=(start + prod(shape),), strides=(1,))
        self.code.sizes[0] = 4 * self.statistics.shape[0]
        return self.statistics.narrow(0, range(start, start + prod(shape))).split(shape)

    def take(self, value: Value, order: Order | None = None) -> Gradient:
        """Its whole gradient, which with `order` has a `pitch`."""
        gradient = self.gradients.pop(value)
        if order is None or pitch(gradient.view, order):
            return gradient
        return Gradient(self.rows(gradient.view, order))

    def over(self, gradient: Gradient) -> View:
        """Where to write what is computed from it, value by value."""
        view = gradient.view
        return view if gradient.owned else self.code.new(view.shape, FP32, view.order)

    def give(self, value: Value | None, view: View, owned: bool = True) -> None:
        """Adds to its gradient."""
        if value is None or value not in self.wanted:
            return
        gradient = Gradient(
            view if view.shape == value.shape else self.code.reshaped(view, value.shape), owned
        )
        if earlier := self.gradients.get(value):
            out = self.over(earlier if earlier.owned else gradient)
            gradient = Gradient(self.code.compute(out, earlier.view, Function.SUM, gradient.view))
        self.gradients[value] = gradient

    def target(self, value: Value, order: Order) -> tuple[View, View | None]:
        """For a kernel that can add: where to write its gradient, and what to add, as rows."""
        earlier = self.take(value, order) if value in self.gradients else None
        out = earlier.view if earlier and earlier.owned else self.code.new(value.shape, FP32, order)
        self.gradients[value] = Gradient(out)
        return out, earlier.view if earlier else None

    def sums(
        self, shape: tuple[int, ...], x: View, factor: View | None = None, scale: float = 1
    ) -> View:
        """Of scale x `x` x `factor`, over the axes along which `shape` would be broadcast."""
        first, *rest = x.order
        order = (first, *sorted(rest, key=lambda axis: x.shape[axis] > 1))
        out = self.code.new((1,) * (len(x.shape) - len(shape)) + shape, FP32, order)
        kept = [axis for axis in order if out.shape[axis] > 1]
        factor = factor and factor.expand(x.shape)
        in_rows = all(pitch(each, order) for each in (x, factor) if each)
        if in_rows and kept in ([order[-1]], [order[0], order[-1]]) and len(order) > len(kept):
            call = abi.ChannelSums(result=out.address, scale=scale)
            for name, view in (("input", x), ("factor", factor)):
                if view:
                    images = out.shape[order[0]]
                    setattr(
                        call,
                        name,
                        image(
                            view.permute(order).split(
                                (images, prod(x.shape) // prod(shape), x.shape[order[-1]])
                            ),
                            (0, 1, 2),
                        ),
                    )
            self.code.emit(Operation.CHANNEL_SUMS, call)
            return out.split(shape)
        if factor:
            x = self.code.compute(self.code.new(x.shape, FP32, order), x, Function.PRODUCT, factor)
        self.code.reduce(out, x)
        if scale != 1:
            self.code.compute(out, out, Function.PRODUCT, self.code.constant(scale))
        return out.split(shape)
