"""Fusing a program's operations, and choosing how and where each value is stored."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from halfstep.tracing.arrays import Activation, Arithmetic, Concat, Reshape, Select, Sum
from halfstep.tracing.attention import Attention, MatMul, Softmax
from halfstep.tracing.builder import Op
from halfstep.tracing.layers import Conv, LayerNorm, MaxPool, Norm
from halfstep.tracing.trace import Value

SMALL = 4096
"""Values. Fewer stay in the first-level cache, and gain nothing from 16 bits."""


def fused(ops: Sequence[Op], outputs: Collection[Value]) -> list[Op]:
    """An operation whose result only the next one reads joins that, and runs in its turn."""
    uses = Counter([*(x for op in ops for x in op.inputs), *outputs])
    makers: dict[Value, Op] = {}
    result: list[Op] = []
    for op in ops:
        if isinstance(op, Concat):
            op = _with_wholes(op, makers)
        for value in op.inputs:
            if uses[value] == 1 and value in makers and (both := _joined(makers[value], op)):
                result.remove(makers[value])
                op = both
                break
        result.append(op)
        makers.update(dict.fromkeys(op.outputs, op))
    return result


def _joined(first: Op, second: Op) -> Op | None:
    relu = isinstance(second, Activation) and second.shows_slope
    match first, second:
        case Conv(activation=None), Activation() if relu:
            return replace(first, out=second.out, activation=second.function)
        case Norm(activation=None, residual=None, pool=None), Activation():
            return replace(first, out=second.out, activation=second.function)
        case Norm(residual=Value(), after=None), Activation() if relu:
            return replace(first, out=second.out, after=second.function)
        case Norm(residual=None, pool=None, groups=0), MaxPool() if _never_falls(first):
            return replace(first, out=second.out, pool=second)
        case Norm(residual=None, pool=None), Arithmetic() if first.out.shape == second.out.shape:
            return _into_norm(first, second)
        case Arithmetic(addend=None), Arithmetic(factor=None):
            other = second.addend if second.x is first.out else second.x
            return replace(first, out=second.out, addend=other)
    return None


def _never_falls(norm: Norm) -> bool:
    """Then pooling may come first."""
    return norm.activation is None or Activation(norm.out, norm.x, norm.activation).shows_slope


def _into_norm(norm: Norm, op: Arithmetic) -> Op | None:
    """A residual sum, or the factor and the bias of Caffe's Scale layer."""
    others = [x for x in (op.x, op.factor, op.addend) if x is not None and x is not norm.out]
    if len(others) > 1 or not isinstance(other := others[0], Value):
        return None
    if op.factor is None and other.shape == norm.out.shape:
        return replace(norm, out=op.out, residual=other)
    by_channel = other.shape[-3:] == (other.size, 1, 1) and other.size == norm.out.shape[1]
    if not by_channel or norm.activation or norm.bias or (op.factor is not None and norm.weight):
        return None
    return replace(norm, out=op.out, **{"bias" if op.factor is None else "weight": other})  # type: ignore[arg-type]


def _with_wholes(op: Concat, makers: dict[Value, Op]) -> Concat:
    """The pieces of a split that are joined again, in their order, are the value that was split."""
    parts = list(op.parts)
    for split in dict.fromkeys(makers.get(each) for each in op.parts):
        if isinstance(split, Select) and len(pieces := split.outputs) > 1 and pieces[0] in parts:
            span = slice(start := parts.index(pieces[0]), start + len(pieces))
            shapes = [each.shape for each in (split.x, *pieces)]
            along = {len(shape) for shape in shapes} == {len(op.out.shape)} and shapes[0][
                op.axis
            ] == sum(shape[op.axis] for shape in shapes[1:])
            if along and parts[span] == pieces:
                parts[span] = [split.x]
    return replace(op, parts=parts)


def narrow_values(ops: Sequence[Op], wide: Collection[Value], forward: bool = False) -> set[Value]:
    """Those to save in FP16: all that a convolution rounds anyway, and what leads up to that.

    With `forward`, those that the forward pass may read in FP16 too. That is only so around linear
    layers: a stack of convolutions and batch norms would amplify the rounding.
    """
    makers = {value: op for op in ops for value in op.outputs}
    readers: dict[Value, list[Op]] = defaultdict(list)
    narrow: set[Value] = set()

    def rounds(reader: Op, value: Value) -> bool:
        if forward and isinstance(reader, Conv | Norm) and not _is_linear(reader):
            return False
        if isinstance(reader, Conv):
            return value is reader.x and not reader.in_fp32
        if isinstance(reader, Norm | LayerNorm) and value is reader.x:
            # A transformer's residual stream has a few values that dwarf the rest.
            return isinstance(reader, Norm) or not isinstance(_source(value, makers), Arithmetic)
        # A product may be tiny, as behind a layer scale, until it is added to something.
        if (
            isinstance(reader, Arithmetic)
            and isinstance(maker := makers[value], Arithmetic)
            and maker.addend is None
        ):
            return False
        return isinstance(reader, Attention) or (
            not isinstance(reader, Sum | MatMul | Softmax) and not narrow.isdisjoint(reader.outputs)
        )

    for op in reversed(ops):
        for value in op.outputs:
            views = [
                x
                for each in readers[value]
                if isinstance(each, Select | Reshape)
                for x in each.outputs
            ]
            cornered = forward and any(map(_has_corner, (op, *readers[value])))
            if value in wide or cornered or any(x in wide for x in views):
                wide = {*wide, value}
            elif value.size >= SMALL and any(rounds(reader, value) for reader in readers[value]):
                narrow.add(value)
        for value in op.inputs:
            readers[value].append(op)
    return narrow


def _is_linear(op: Op) -> bool:
    return isinstance(op, Conv) and op.is_linear


def _has_corner(op: Op) -> bool:
    """Where rounding can move a value to another slope."""
    if isinstance(op, Activation):
        return op.shows_slope
    return isinstance(op, MaxPool | Norm) or (isinstance(op, Conv) and op.activation is not None)


def _source(value: Value, makers: dict[Value, Op]) -> Op | None:
    maker = makers.get(value)
    return _source(maker.x, makers) if isinstance(maker, Select | Reshape) else maker


def parts_of(ops: Sequence[Op], *kinds: Collection[Value]) -> dict[Value, tuple[Value, int, range]]:
    """The values that can be computed inside a concatenation, being of the same `kinds` as it."""
    made = {op.out for op in ops if not isinstance(op, Select | Reshape | Sum)}
    parts: dict[Value, tuple[Value, int, range]] = {}
    for op in ops:
        for value, span in op.spans if isinstance(op, Concat) else ():
            if value in made and all((value in each) == (op.out in each) for each in kinds):
                parts.setdefault(value, (op.out, op.axis, span))  # type: ignore[attr-defined]
    return parts
