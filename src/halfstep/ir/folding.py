"""The passes that merge a node into the layer before it: fixed factors, batch norm, activations."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.ir.arithmetic import CountedBatchNorm, Dense, LayerNorm, Power, Scale
from halfstep.ir.graph import Graph, Node, Op, Shape
from halfstep.ir.losses import targets_of
from halfstep.ir.ops import (
    LINEAR,
    Activation,
    Add,
    BatchNorm,
    Conv,
    Identity,
    Linear,
    activation_of,
)
from halfstep.ir.rewriter import Pass, Rewriter, Tensors, node, on

Array = NDArray[Any]

_KEYS: dict[type[Op], tuple[str, str]] = {
    Conv: ("conv.weight", "conv.bias"),
    Linear: ("linear.weight", "linear.bias"),
    Scale: ("factor", "bias"),
}


def weight_keys(op: Op) -> tuple[str, str]:
    """The names of an operation's weight and bias."""
    return _KEYS.get(type(op), ("weight", "bias"))


def factor_and_shift(op: Op, tensors: Mapping[str, Array]) -> tuple[Array, Array]:
    """What a batch norm in eval mode, a `Scale` or a linear `Power` does to each channel.

    In float64, because β - μ · factor cancels where the mean is large and the variance small.
    """
    if isinstance(op, Power):
        return np.array(op.scale), np.array(op.shift)
    keys = weight_keys(op) if isinstance(op, Scale) else ("norm.weight", "norm.bias")
    factor, shift = (
        np.asarray(tensors.get(k, x), float) for k, x in zip(keys, (1, 0), strict=True)
    )
    if not isinstance(op, BatchNorm | CountedBatchNorm) or op.mixes_samples:
        return factor, shift
    factor = factor / np.sqrt(tensors["norm.running_var"].astype(float) + op.eps)
    return factor, shift - tensors["norm.running_mean"] * factor


def with_norm_folded(op: Any, own: Tensors) -> Tensors:
    """The weight and the bias of a convolution or linear layer that has a batch norm."""
    return _folded(own, weight_keys(op), *factor_and_shift(op.norm, own))


def _folded(own: Tensors, keys: tuple[str, str], factor: Array, shift: Array) -> Tensors:
    """A weight and a bias that include the factor and the shift. The channels come first."""
    weight = own[keys[0]].astype(np.float32, copy=False)
    size = np.broadcast_shapes(weight.shape[:1], factor.shape, shift.shape)
    bias = np.broadcast_to(shift + factor * own.get(keys[1], np.zeros(())).astype(float), size)
    if (factor != 1).any():
        weight = weight * factor.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
    return {keys[0]: weight, keys[1]: bias.astype(np.float32)}


def _channels(op: Op, shape: Shape) -> tuple[int, Shape] | None:
    """The axis from which an operation's factors or filters lie in its result, and their sizes."""
    if isinstance(op, Dense | LayerNorm):
        simple = not op.transposed if isinstance(op, Dense) else len(op.size) == 1
        return (len(shape), shape[-1:]) if simple else None
    return (op.axis, op.size) if isinstance(op, Scale) else (1, shape[:1])


def _fold(g: Rewriter, root: Node, host: str) -> str | None:
    op, stage, own = g.op(host), root.op, g.tensors[host]
    where = _channels(op, g.shapes[host])
    uniform = isinstance(stage, Power) or (isinstance(stage, Scale) and not stage.size)
    fits = uniform or where == _channels(stage, g.shapes[host])
    if not fits or not where or len(where[1]) != 1 or activation_of(op) != LINEAR:
        return None
    if stage.mixes_samples or getattr(stage, "power", 1) != 1:
        return None
    keys = ("norm.weight", "norm.bias") if getattr(op, "norm", None) else weight_keys(op)
    if isinstance(op, Scale):
        op, own = replace(op, factor=True, bias=True), {"factor": np.ones(op.size)} | own
    elif keys == weight_keys(op) and not isinstance(op, LayerNorm):
        op = replace(op, bias=True)
    return g.extend(host, op, **_folded(own, keys, *factor_and_shift(stage, g.tensors[root.name])))


fold_factors = Pass(
    node(Scale | Power, node(Conv | Linear | Dense | LayerNorm | Scale, name="host", alone=True)),
    _fold,
)
"""Fixed factors and offsets go into the weights before them."""


@on(node(BatchNorm, node(Conv | Linear, name="host", alone=True)))
def fuse_batch_norm(g: Rewriter, root: Node, host: str) -> str | None:
    """As a stage of the layer, which copies no weights."""
    if (op := g.op(host)).norm or op.activation != LINEAR:
        return None
    return g.extend(host, replace(op, norm=root.op), **g.tensors[root.name])


def fuse_activations(*functions: str) -> Pass:
    """These become the last stage of the layer before them."""

    @on(node(Activation, node(Conv | Linear | Dense | Add, name="host", alone=True)))
    def fuse(g: Rewriter, root: Node, host: str) -> str | None:
        if (op := g.op(host)).activation != LINEAR or activation_of(
            root.op
        ).function not in functions:
            return None
        return g.extend(host, replace(op, activation=root.op))

    return fuse


def fold_batchnorm(
    graph: Graph, tensors: Mapping[str, Array], but: Collection[str] = ()
) -> tuple[Graph, Tensors]:
    """The same function as `graph` in eval mode, with its tensors in FP32.

    Nodes keep their names: a batch norm or a scale that was a node of its own becomes an
    `Identity`. No node of the result shares tensors, since two users of one weight may normalise
    it differently. Tensors that do not change are not copied. Labels that no output needs are
    dropped, with the losses that read them. The layers named in `but` stay as they are.
    """

    @on(node(Conv | Linear))
    def own_norm(g: Rewriter, root: Node) -> str | None:
        op, own = g.op(root.name), g.tensors[root.name]
        if not op.norm or root.name in but:
            return None
        return g.become(
            replace(op, bias=True, norm=None), *root.inputs, **with_norm_folded(op, own)
        )

    @on(node(BatchNorm | CountedBatchNorm | Scale, node(Conv | Linear, name="host", alone=True)))
    def next_norm(g: Rewriter, root: Node, host: str) -> str | None:
        return None if host in but else _fold(g, root, host)

    g = Rewriter(graph, tensors)
    needed = {name for each in graph.needed_for(graph.outputs) for name in each.inputs}
    idle = set(targets_of(graph)) - needed
    for each in graph.depending_on(idle):
        del g.nodes[each.name]
    kept = list(g.nodes.values())
    g.run(own_norm)
    g.run(next_norm)
    nodes = tuple(replace(each, op=g.op(each.name) or Identity()) for each in kept)
    inputs = {name: shape for name, shape in graph.inputs.items() if name not in idle}
    names = {*inputs, *(each.name for each in nodes)}
    aliases = {alias: name for alias, name in graph.aliases.items() if name in names}
    return Graph(inputs, nodes, graph.outputs, aliases=aliases), {
        f"{name}.{key}": array.astype(np.float32, copy=False)
        for name in g.nodes
        for key, array in g.tensors[name].items()
    }
