"""Arithmetic, means, views and concatenation as native calls, forward and backward."""

from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import ClassVar, NamedTuple

from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function
from halfstep.kernels.native.views import FP32, View, order_after_reshape
from halfstep.tracing.builder import Builder, Gradient, Op
from halfstep.tracing.trace import Value


@dataclass(eq=False)
class Activation(Op):
    x: Value
    function: abi.Activation

    @property
    def shows_slope(self) -> bool:
        """Whether the derivative follows from the result, which the next layer keeps anyway."""
        return abi.FUNCTIONS[self.function.function] == "leaky" and self.function.slope >= 0

    @property
    def is_cheap(self) -> bool:
        return not self.shows_slope

    def forward(self, b: Builder) -> None:
        x = b.read(self.x)
        b.code.compute(b.result(self.out, x.order), x, activation=self.function)

    def backward(self, b: Builder) -> None:
        gradient, at = b.take(self.out), b.read(self.out if self.shows_slope else self.x)
        b.give(
            self.x,
            b.code.compute(
                b.over(gradient), gradient.view, Function.CHAIN, at, None, self.function
            ),
        )


@dataclass(eq=False)
class Arithmetic(Op):
    """x times `factor`, plus `addend`, with broadcasting."""

    x: Value
    factor: Value | float | None = None
    addend: Value | float | None = None

    @property
    def is_cheap(self) -> bool:
        return self.addend is None

    def forward(self, b: Builder) -> None:
        x, factor, addend = (self._read(b, each) for each in (self.x, self.factor, self.addend))
        assert x is not None
        views = [each.expand(self.out.shape) for each in (x, factor, addend) if each]
        out = b.result(self.out, max(views, key=lambda each: len(each.spread)).order)
        b.code.compute(out, x, Function.PRODUCT if factor else Function.COPY, factor, addend)

    def backward(self, b: Builder) -> None:
        g, owned = b.take(self.out)
        terms = [(self.factor, self.x), (self.x, self.factor), (self.addend, None)]
        wanted = [(x, other) for x, other in terms if isinstance(x, Value) and x in b.wanted]
        # Sums come first, so that the last term can take over the gradient's memory.
        wanted.sort(key=lambda term: (term[0].size == self.out.size, term[1] is None))
        for index, (value, other) in enumerate(wanted):
            factor, last = self._read(b, other), index == len(wanted) - 1
            if value.size < self.out.size:
                b.give(value, b.sums(value.shape, g, factor))
            elif factor:
                out = b.over(Gradient(g, owned and last))
                b.give(value, b.code.compute(out, g, Function.PRODUCT, factor))
            else:
                b.give(value, g, owned and last)
                owned = False

    @staticmethod
    def _read(b: Builder, term: Value | float | None) -> View | None:
        return (
            b.read(term)
            if isinstance(term, Value)
            else None
            if term is None
            else b.code.constant(term)
        )


@dataclass(eq=False)
class Sum(Op):
    x: Value
    shape: tuple[int, ...]
    """That of the result, with all the axes of `x`."""
    scale: float

    def forward(self, b: Builder) -> None:
        b.views[self.out] = b.sums(self.shape, b.read(self.x), None, self.scale).split(
            self.out.shape
        )

    def backward(self, b: Builder) -> None:
        g = b.code.new(self.shape, FP32, b.order_of(self.x))
        b.code.compute(
            g,
            b.take(self.out).view.split(self.shape),
            Function.PRODUCT,
            b.code.constant(self.scale),
        )
        b.give(self.x, g.expand(self.x.shape), owned=False)


@dataclass(eq=False)
class Reshape(Op):
    x: Value
    is_cheap: ClassVar[bool] = True

    def forward(self, b: Builder) -> None:
        b.views[self.out] = b.code.reshaped(b.read(self.x), self.out.shape)

    def backward(self, b: Builder) -> None:
        g, owned = b.take(self.out)
        if (view := g.reshape(self.x.shape)) is None:
            view, owned = b.code.new(self.x.shape, FP32, order_after_reshape(g, self.x.shape)), True
            b.code.compute(view.split(g.shape), g)
        b.give(self.x, view, owned)


class Selection(NamedTuple):
    """Any view that slices, indexes, permutes or broadcasts."""

    out: Value
    starts: tuple[int, ...]
    """Along each axis of the source."""
    steps: tuple[tuple[int, int], ...]
    """For each axis of the result: one of the source, and the step along it. 0 repeats."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the repeats."""
        return tuple(
            size if step else 1 for size, (_, step) in zip(self.out.shape, self.steps, strict=True)
        )

    def of(self, x: View) -> View:
        offset = sum(start * stride for start, stride in zip(self.starts, x.strides, strict=True))
        strides = tuple(x.strides[axis] * step for axis, step in self.steps)
        return View(x.address + offset * x.dtype.itemsize, x.dtype, self.shape, strides)

    def around(self, part: View, shape: tuple[int, ...]) -> View:
        """The source that would have `part` as this selection."""
        strides = [0] * len(shape)
        for (axis, step), stride in zip(self.steps, part.strides, strict=True):
            strides[axis] += stride // step if step else 0
        return View(part.address, part.dtype, shape, tuple(strides))


@dataclass(eq=False)
class Select(Op):
    """Its results do not overlap."""

    x: Value
    selections: list[Selection]
    is_cheap: ClassVar[bool] = True

    @property
    def outputs(self) -> list[Value]:
        return [each.out for each in self.selections]

    def forward(self, b: Builder) -> None:
        x = b.read(self.x)
        b.views.update((each.out, each.of(x).expand(each.out.shape)) for each in self.selections)

    def backward(self, b: Builder) -> None:
        parts = [(each, b.take(each.out)) for each in self.selections if each.out in b.gradients]
        parts = [
            (each, g if each.shape == each.out.shape else Gradient(b.sums(each.shape, g.view)))
            for each, g in parts
        ]
        covered = sum(prod(each.shape) for each, _ in parts) == self.x.size
        # Such as a permutation, or pieces whose gradients lie side by side in a concatenation's.
        whole = parts[0][0].around(parts[0][1].view, self.x.shape)
        if covered and all(
            each.of(whole).expand(each.shape) == g.view.expand(each.shape) for each, g in parts
        ):
            return b.give(self.x, whole, all(g.owned for _, g in parts))
        out, earlier = b.target(self.x, b.order_of(self.x))
        if earlier != out and (earlier or not covered):
            b.code.compute(out, earlier or b.code.constant(0))
        for each, g in parts:
            b.code.compute(each.of(out), g.view, addend=each.of(out) if earlier else None)
        return None


@dataclass(eq=False)
class Concat(Op):
    parts: list[Value]
    axis: int

    @property
    def inputs(self) -> list[Value]:
        return self.parts

    @property
    def spans(self) -> list[tuple[Value, range]]:
        ends = accumulate(each.shape[self.axis] for each in self.parts)
        return [
            (x, range(end - x.shape[self.axis], end))
            for x, end in zip(self.parts, ends, strict=True)
        ]

    def forward(self, b: Builder) -> None:
        out = b.whole(self.out, b.order_of(max(self.parts, key=lambda each: each.size)))
        for part, span in self.spans:
            if b.read(part) != out.narrow(self.axis, span):
                b.code.compute(out.narrow(self.axis, span), b.read(part))

    def backward(self, b: Builder) -> None:
        g, owned = b.take(self.out)
        for part, span in self.spans:
            b.give(part, g.narrow(self.axis, span), owned)
