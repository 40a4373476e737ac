"""For inference: batch norm folded into the weights and bias of the product before it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfstep.graph.graph import Graph, Node
from halfstep.graph.ops import LINEAR, BatchNorm, Conv, Identity, Linear

Tensors = dict[str, Tensor]


def fold_batchnorm(graph: Graph, tensors: Mapping[str, Tensor]) -> tuple[Graph, Tensors]:
    """The same function as `graph` in eval mode, with its tensors in FP32.

    Nodes keep their names: a batch norm that was a node of its own becomes an `Identity`. No node
    of the result shares tensors, since two users of one weight may normalise it differently.
    Tensors that do not change are not copied.
    """
    owned = _tensors_by_node(graph, tensors)
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Conv | Linear) and op.norm:
            owned[node.name] = _fold(op, owned[node.name], op.norm, owned[node.name])
            op = replace(op, bias=True, norm=None)
        elif type(op) is BatchNorm and readers[node.inputs[0]] == 1 and node.inputs[0] in nodes:
            before = nodes[node.inputs[0]]
            if isinstance(before.op, Conv | Linear) and before.op.activation == LINEAR:
                owned[before.name] = _fold(before.op, owned[before.name], op, owned.pop(node.name))
                nodes[before.name] = replace(before, op=replace(before.op, bias=True))
                op = Identity()
        nodes[node.name] = replace(node, op=op, shares=None)
    return replace(graph, nodes=tuple(nodes.values())), {
        f"{name}.{key}": tensor.float()
        for name, group in owned.items()
        for key, tensor in group.items()
    }


def _tensors_by_node(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[str, Tensors]:
    shapes = graph.shapes()
    owners: dict[str, str] = {}
    owned = {}
    for node in graph.nodes:
        owner = owners[node.name] = node.name if node.shares is None else owners[node.shares]
        keys = node.op.tensors([shapes[name] for name in node.inputs])
        owned[node.name] = {key: tensors[f"{owner}.{key}"].detach() for key in keys}
    return owned


def _fold(op: Conv | Linear, product: Tensors, norm: BatchNorm, stored: Tensors) -> Tensors:
    prefix = "conv" if isinstance(op, Conv) else "linear"
    keys = (f"{prefix}.weight", f"{prefix}.bias")
    statistics = [
        stored[f"norm.{key}"] for key in ("weight", "bias", "running_mean", "running_var")
    ]
    folded = folded_product(product[keys[0]], product.get(keys[1]), statistics, norm.eps)
    return dict(zip(keys, folded, strict=True))


def folded_product(
    weight: Tensor, bias: Tensor | None, statistics: Sequence[Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    """The FP32 weight and bias that include a batch norm, given its γ, β, mean and variance."""
    # In float64, because β - μ·scale cancels where the mean is large and the variance small.
    gamma, beta, mean, variance = (each.double() for each in statistics)
    scale = gamma / torch.sqrt(variance + eps)
    shift = beta + scale * (-mean if bias is None else bias.double() - mean)
    return (weight.double() * scale.view(-1, *[1] * (weight.dim() - 1))).float(), shift.float()
