"""Cross-layer equalisation: rescales channels to one size, and leaves the function as it is.

A value has one INT8 scale, and around depthwise convolutions its channels differ a hundredfold, so
the small ones get a level or two. But a layer can divide any of its output channels by a factor
if the next one multiplies by it, as long as only positively homogeneous operations lie between.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.ir import ops
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.ssd import PriorBox
from halfstep.quantize.calibration_table import has_int8_weights
from halfstep.quantize.statistics import ChannelStatistics

_HOMOGENEOUS = ("linear", "relu", "leaky", "ramp")
_FIXED = 0
"""The class of the channels whose factor has to be 1."""
_QUIET = 0.25
"""No channel counts as smaller than this share of its layer's median. One that slept through the
calibration images may wake on others."""
_RATIOS = 2 ** torch.tensor(sorted(np.arange(-3, 3.5, 0.5), key=abs), dtype=torch.float32)[:, None]
"""1 comes first, and wins where the results say nothing."""

Classes = NDArray[np.int64]


def channel_sizes(
    sums: ChannelStatistics, result: ChannelStatistics, activation: ops.Activation
) -> Tensor:
    """What to divide each channel by, so that all fit one range from -ratio to 1.

    A leaky ReLU is quantised before and after. A low ratio suits the channels that are mostly
    positive and a high one the others, so the ratio is the one that costs the results least.
    """
    above, below = sums.highs.amax(0).relu(), (-sums.lows.amin(0)).relu()
    if activation.function == "relu":
        return above
    slope = abs(activation.slope) if activation.function == "leaky" else 1.0
    sizes = above.maximum(below / _RATIOS)
    noise = sums.weight * (1 + _RATIOS) ** 2 + result.weight * (1 + slope * _RATIOS) ** 2
    return sizes[(noise * sizes.square()).sum(1).argmin()]


def factors_for(graph: Graph, sizes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each value, given each layer's `channel_sizes`. BF16 holds them exactly."""
    classes = {name: torch.from_numpy(each) for name, each in _tied_channels(graph).items()}
    factors = torch.zeros(1 + max(int(each.max()) for each in classes.values()))
    for node in graph.nodes:
        if node.name in classes and (has_int8_weights(node.op) or _is_sum(node)):
            size = sizes[node.name]
            floor = _QUIET * size[size > 0].median() if size.any() else torch.tensor(1.0)
            factors.scatter_reduce_(0, classes[node.name], size.maximum(floor), "amax")
    factors[_FIXED] = 1
    return {name: factors[each].bfloat16().float() for name, each in classes.items()}


def _is_sum(node: Node) -> bool:
    """Or a maximum: one factor on all its inputs is that factor on the result."""
    if isinstance(op := node.op, ops.Eltwise):
        return op.operation in ("sum", "max") and op.axis is None
    return isinstance(op, ops.Add)


def _is_gated(op: ops.Eltwise, sources: Sequence[Classes]) -> bool:
    gates = op.operation == "product" and op.broadcast and len(sources) == 2
    return gates and len(sources[0]) <= len(sources[1])


def _tied_channels(graph: Graph) -> dict[str, Classes]:
    """For each channel of each value, a number that it shares with those of the same factor."""
    shapes, parents = graph.shapes(), [_FIXED]

    def root(number: int) -> int:
        while parents[number] != number:
            number = parents[number]
        return number

    def tie(some: Classes, others: Classes) -> None:
        for pair in zip(some.tolist(), others.tolist(), strict=True):
            low, high = sorted(map(root, pair))
            parents[high] = low

    def fixed(shape: Shape) -> Classes:
        return np.full(shape[0] if shape else 1, _FIXED)

    ids = {name: fixed(shape) for name, shape in graph.inputs.items()}
    for node in graph.needed_for(graph.outputs):
        op, sources = node.op, [ids[name] for name in node.inputs]
        own, unseen = None, []
        if has_int8_weights(op):
            own = np.arange(len(parents), len(parents) + shapes[node.name][0])
            parents += own.tolist()
        elif op.channelwise:
            own = sources[0]
        elif isinstance(op, ops.Concat) and op.axis == 1:
            own = np.concatenate([np.split(each, op.parts)[op.part] for each in sources])
        elif isinstance(op, ops.Eltwise) and _is_gated(op, sources):
            own, unseen = sources[1], list(node.inputs[:1])
        elif _is_sum(node) and len({len(each) for each in sources}) == 1:
            own = sources[0]
            for each in sources[1:]:
                tie(own, each)
        elif not isinstance(op, PriorBox):
            unseen = list(node.inputs)
        ids[node.name] = fixed(shapes[node.name]) if own is None else own
        if ops.activation_of(op).function not in _HOMOGENEOUS or node.name in graph.outputs:
            unseen.append(node.name)
        for name in unseen:
            tie(ids[name], fixed(shapes[name]))
    roots = np.array([root(number) for number in range(len(parents))])
    return {name: roots[each] for name, each in ids.items()}
