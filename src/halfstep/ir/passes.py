"""The passes for a graph that was read from a program, and the order in which they run.

Each finds a computation that the program spelt out, and puts one operation in its place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import pi, sqrt
from typing import Any

import numpy as np

from halfstep.ir import ops
from halfstep.ir.arithmetic import (
    Attention,
    Constant,
    Dense,
    LayerNorm,
    MatMul,
    Power,
    Reduce,
    Scale,
    Unary,
)
from halfstep.ir.folding import Array, fold_factors, fuse_activations, fuse_batch_norm
from halfstep.ir.graph import Graph, Node
from halfstep.ir.maps import ShuffleChannels
from halfstep.ir.ops import Activation, Add, Conv, Eltwise, Softmax
from halfstep.ir.reshaping import Pad, Permute, Reshape
from halfstep.ir.rewriter import Pass, Pattern, Rewriter, Tensors, either, near, node, on, scaled

MASKED = np.float32(-1e30)
"""As good as minus infinity before a softmax, and a model file can store it."""

_SUM, _DIFFERENCE, _PRODUCT, _QUOTIENT, _MINIMUM = (
    Eltwise(name, broadcast=True) for name in ("sum", "difference", "product", "quotient", "min")
)


def _activation(function: ops.Function, pattern: Pattern, expected: float = 1.0) -> Pass:
    """`pattern` is that function of "x", if its free factors come to `expected`."""

    @on(scaled(pattern))
    def rewrite(g: Rewriter, _: Node, x: str, factor: float) -> str | None:
        return g.become(Activation(function), x) if near(factor, expected) else None

    return rewrite


def _gated(gate: Pattern, plus: float = 0.0) -> Pattern:
    return node(_PRODUCT, scaled("x"), scaled(gate, plus=plus))


def _square(x: Pattern) -> Pattern:
    return either(node(Power(2.0), x), node(_PRODUCT, x, x))


_RAMP = node(Activation("relu6"), scaled("x", by=1, plus=3))
_CUBE = either(node(Power(3.0), "x"), node(_PRODUCT, _square("x"), "x"))
_CUBIC = scaled(node(Add(), "x", scaled(_CUBE, by=0.044715)), by=sqrt(2 / pi))
_ACTIVATIONS = (
    _activation("swish", _gated(node(Activation("logistic"), "x"))),
    _activation("mish", _gated(node(Activation("tanh"), node(Activation("softplus"), "x")))),
    _activation("gelu", _gated(node(Activation("tanh"), _CUBIC), plus=1), 1 / 2),
    _activation("gelu_erf", _gated(node(Unary("erf"), scaled("x", by=sqrt(0.5))), plus=1), 1 / 2),
    _activation("hardsigmoid", _RAMP, 1 / 6),
    _activation("hardswish", _gated(node(Activation("hardsigmoid"), "x"))),
    _activation("hardswish", _gated(_RAMP), 1 / 6),
)


@on(
    either(
        node(_MINIMUM, node(Activation("relu"), "x"), node(Constant, name="top")),
        node(Activation("relu"), node(_MINIMUM, "x", node(Constant, name="top"))),
    )
)
def relu6(g: Rewriter, root: Node, x: str, top: str) -> str | None:
    fits = (g.tensors[top]["value"] == 6).all() and g.shapes[x] == g.shapes[root.name]
    return g.become(Activation("relu6"), x) if fits else None


def _centred(mean: str) -> Pattern:
    return node(_DIFFERENCE, "x", node(Reduce, "x", name=mean))


_SQUARES = either(node(Power(2.0), _centred("b")), node(_PRODUCT, _centred("b"), _centred("c")))
_VARIANCE = node(Power, node(Reduce, _SQUARES, name="d"), name="eps")
_SPREAD = either(node(Unary("sqrt"), _VARIANCE), node(Power(0.5), _VARIANCE))
_INVERSE = either(node(Power(-0.5), _VARIANCE), node(Unary("reciprocal"), _SPREAD))


@on(either(node(_QUOTIENT, _centred("a"), _SPREAD), node(_PRODUCT, _centred("a"), _INVERSE)))
def layer_norm(g: Rewriter, _: Node, x: str, eps: str, **means: str) -> str | None:
    """Over axes other than the last, it stands between two permutations."""
    axes, shift, shape = g.op(means["a"]).axes, g.op(eps).shift, g.shapes[x]
    if {*map(g.op, means.values())} != {Reduce("mean", axes)} or g.op(eps) != Power(shift=shift):
        return None
    size = tuple(shape[axis - 1] for axis in axes)
    order = sorted(range(len(shape)), key=lambda axis: axis + 1 in axes)
    neutral = {"weight": np.ones(size, np.float32), "bias": np.zeros(size, np.float32)}
    if order == sorted(order):
        return g.become(LayerNorm(size, shift), x, **neutral)
    normalized = g.add(LayerNorm(size, shift), g.add(Permute(tuple(order)), x), **neutral)
    return g.become(Permute(tuple(map(order.index, range(len(order))))), normalized)


_WEIGHTS = node(Softmax, name="weights", alone=True)


@on(either(node(MatMul, _WEIGHTS, "v"), node(MatMul, "v", node(Permute, _WEIGHTS, name="turn"))))
def attention(g: Rewriter, _: Node, weights: str, v: str, turn: str = "") -> str | None:
    """softmax(q kᵀ) v, with any fixed factors and masks. With `turn`, all is transposed."""
    rank = len(g.shapes[weights])
    swap = Permute((*range(rank - 2), rank - 1, rank - 2))
    if g.op(weights) != Softmax(axis=rank) or (turn and g.op(turn) != swap):
        return None
    scores, scale, mask = _before_constants(g, g.nodes[weights].inputs[0])
    if not isinstance(g.op(scores), MatMul) or g.shapes[scores] != g.shapes[weights]:
        return None
    (q, first), (k, second) = (_unscaled(g, each) for each in g.nodes[scores].inputs)
    inputs = [q, g.add(swap, k), g.add(swap, v) if turn else v]
    if mask.any():
        mask = mask.clip(min=MASKED)
        inputs.append(g.add(Constant(mask.shape), next(iter(g.inputs)), value=mask))
    op = Attention(scale * first * second)
    return g.become(swap, g.add(op, *inputs)) if turn else g.become(op, *inputs)


def _before_constants(g: Rewriter, name: str) -> tuple[str, float, Array]:
    """The value that `name` is a fixed multiple of, plus a fixed array. And those two."""
    total: Array = np.zeros([1] * len(g.shapes[name]), np.float32)
    scale, term = 1.0, total
    while op := g.op(name):
        source, *others = g.nodes[name].inputs
        if isinstance(op, Power) and op.power == 1:
            scale, term = scale * op.scale, np.array(scale * op.shift, np.float32)
        elif isinstance(op, Scale) and not op.factor:
            trailing = [1] * (total.ndim + 1 - op.axis - len(op.size))
            term = scale * g.tensors[name]["bias"].reshape(*op.size, *trailing)
        elif op in (Add(), _SUM) and len(others) == 1 and isinstance(g.op(others[0]), Constant):
            term = scale * g.tensors[others[0]]["value"]
        else:
            break
        name, total = source, total + term
    return name, scale, total


def _unscaled(g: Rewriter, name: str) -> tuple[str, float]:
    """A value without its last fixed factor, and that factor."""
    op = g.op(name)
    if isinstance(op, Power) and op == Power(scale=op.scale):
        return g.nodes[name].inputs[0], op.scale
    if isinstance(op, Reshape | Permute):
        source, scale = _unscaled(g, *g.nodes[name].inputs)
        return (name if scale == 1 else g.add(op, source)), scale
    return name, 1.0


@on(node(Reshape, node(Permute((1, 0, 2, 3)), node(Reshape, "x", name="blocks"))))
def channel_shuffle(g: Rewriter, root: Node, x: str, blocks: str) -> str | None:
    fits = g.shapes[root.name] == g.shapes[x] and g.shapes[blocks][2:] == g.shapes[x][1:]
    return g.become(ShuffleChannels(g.shapes[blocks][0]), x) if fits else None


@on(node(Conv, node(Pad, "x", name="pad")))
def pad_into_conv(g: Rewriter, root: Node, x: str, pad: str) -> str | None:
    op, sides = g.op(root.name), [(0, 0), *g.op(pad).sides]
    *outer, rows, columns = sides
    even = rows[0] == rows[1] and columns[0] == columns[1] and not any(map(any, outer))
    if not even or g.op(pad) != Pad(g.op(pad).sides):
        return None
    padding = (op.padding[0] + rows[0], op.padding[1] + columns[0])
    return g.become(replace(op, padding=padding), x, **g.tensors[root.name])


@on(node(Permute, node(Permute, "x", name="first")))
def merge_permutations(g: Rewriter, root: Node, x: str, first: str) -> str | None:
    before, after = (g.op(name).axes(len(g.shapes[x])) for name in (first, root.name))
    if before[0] or after[0]:
        return None
    order = tuple(before[axis] - 1 for axis in after[1:])
    return x if order == tuple(sorted(order)) else g.become(Permute(order), x)


@on(node(Power, node(Power, "x", name="first")))
def merge_powers(g: Rewriter, root: Node, x: str, first: str) -> str | None:
    inner, outer = g.op(first), g.op(root.name)
    if inner.power != 1:
        return None
    op = Power(outer.power, outer.scale * inner.scale, outer.shift + outer.scale * inner.shift)
    return x if op == Power() else g.become(op, x)


@on(node(Scale, node(Permute, "x", name="turn", alone=True)))
def scale_before_permutation(g: Rewriter, root: Node, x: str, turn: str) -> str | None:
    """So that it can fold into the layer that made `x`."""
    op, axes = g.op(root.name), g.op(turn).axes(len(g.shapes[x]))
    if len(op.size) != 1 or axes[0]:
        return None
    moved = g.add(replace(op, axis=axes[op.axis]), x, **g.tensors[root.name])
    g.readers[x] -= 1
    return g.become(g.op(turn), moved)


@on(node(Add(), node(Permute, node(Dense, name="x", alone=True), name="turn", alone=True), "other"))
def add_before_permutation(g: Rewriter, _: Node, x: str, turn: str, other: str) -> str | None:
    """So that a linear layer on permuted maps can add its residual as it stores."""
    op = g.op(turn)
    axes = op.axes(len(g.shapes[x]))
    if op.mixes_samples or g.shapes[other] != g.shapes[turn]:
        return None
    back = Permute(tuple(axes.index(axis) - 1 for axis in range(1, len(axes))))
    return g.become(op, g.add(Add(), x, g.add(back, other)))


PASSES = (
    *(relu6, *_ACTIVATIONS, layer_norm, attention, channel_shuffle, pad_into_conv),
    *(merge_permutations, merge_powers, scale_before_permutation),
    *(fold_factors, fuse_batch_norm, fold_factors),
    fuse_activations(*ops.FUSABLE),
    add_before_permutation,
)


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    tensors: Tensors
    hosts: Mapping[str, str]
    """For each original node, the one that does its work. Those inside a pattern are left out."""
    holders: Mapping[str, str]
    """For each original value that still exists, the node that has it."""


def optimize(
    graph: Graph, tensors: Mapping[str, Any], passes: Sequence[Pass] = PASSES
) -> Rewritten:
    """The same outputs in eval mode. Tensors that do not change are not copied."""
    g = Rewriter(graph, tensors)
    for each in passes:
        g.run(each)
        g.prune()
    names = [*graph.inputs, *g.nodes]
    return Rewritten(
        Graph(graph.inputs, tuple(g.nodes.values()), g.outputs),
        {f"{name}.{key}": x for name in g.nodes for key, x in g.tensors[name].items()},
        {old: name for name in names for old in g.work[name]},
        {old: name for name in names for old in g.values[name]},
    )
