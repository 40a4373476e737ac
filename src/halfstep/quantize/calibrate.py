"""Runs INT8 calibration: a pass for statistics and equalisation, then one for the ranges."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Literal

import torch
from torch import Tensor

from halfstep.errors import HalfstepError
from halfstep.ir.graph import Graph
from halfstep.ir.ops import LINEAR, Activation, activation_of
from halfstep.quantize.calibration_table import (
    Calibration,
    LayerCalibration,
    has_int8_weights,
    weight_of,
)
from halfstep.quantize.equalization import channel_sizes, factors_for
from halfstep.quantize.ranges import least_error, min_max, percentile
from halfstep.quantize.statistics import FoldedNetwork, Statistics, channel_statistics

Progress = Callable[[int, int], object]
"""Takes the steps done and their total."""
Method = Literal["least-error", "percentile", "min-max"]
_After = dict[str, tuple[Activation, str]]

_JUDGED = 40
"""The inputs on which `least-error` tries its ranges, at a backward pass each."""


@torch.no_grad()
def calibrate(
    folded: FoldedNetwork,
    inputs: Sequence[Tensor],
    method: Method = "least-error",
    progress: Progress = lambda *_: None,
) -> Calibration:
    """`inputs` are batches of one."""
    graph = folded.graph
    if len(graph.inputs) > 1:
        raise HalfstepError("the model has several inputs, and INT8 takes one. Use fp16.")
    if not any(has_int8_weights(node.op) for node in graph.needed_for(graph.outputs)):
        raise HalfstepError("the model has no convolution or linear layer for INT8. Use fp16.")

    again = {"least-error": inputs[:_JUDGED], "percentile": inputs, "min-max": []}[method]

    def one_pass(some: Sequence[Tensor], first: int) -> Iterator[Tensor]:
        for done, x in enumerate(some, first):
            yield x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            progress(done + 1, len(inputs) + len(again))

    seen, after = channel_statistics(folded, one_pass(inputs, 0)), _activations_after(graph)
    after = {name: each for name, each in after.items() if name in seen and each[1] in seen}
    scaled, second = _equalized(graph, seen, after), one_pass(again, len(inputs))
    if method == "least-error" and len(inputs) > 1:
        parts = (
            {name: x.of(slice(first, None, 2)) for name, x in seen.items()} for first in (0, 1)
        )
        leaks = {
            name: (result, activation.slope)
            for name, (activation, result) in after.items()
            if activation.function in ("relu", "leaky")
        }
        halves = [_equalized(graph, part, after) for part in parts]
        ranges = least_error(folded, second, scaled, halves, leaks)
    else:
        ranges = percentile(folded, second, scaled) if method == "percentile" else min_max(scaled)
    for name, (activation, _) in after.items():
        if activation.function in ("relu", "relu6"):
            ranges[name] = 0.0, min(ranges[name][1], 6 if activation.function == "relu6" else inf)

    factors = {name: each.factors for name, each in scaled.items()}
    tensors = folded.state_dict()
    layers = {
        node.name: LayerCalibration(
            factors[source := node.inputs[0]],
            factors[node.name],
            (seen[source].mean / factors[source]).bfloat16().float(),
            float(weight_of(node, tensors).norm()),
        )
        for node in graph.nodes
        if node.name in seen and has_int8_weights(node.op)
    }
    return Calibration(ranges, layers)


def _equalized(graph: Graph, seen: Statistics, after: _After) -> Statistics:
    sizes = {}
    for node in (node for node in graph.nodes if node.name in seen):
        sums = f"{node.name}.sums" if f"{node.name}.sums" in seen else node.name
        activation, result = after.get(sums, (LINEAR, sums))
        sizes[node.name] = channel_sizes(seen[sums], seen[result], activation)
    factors = factors_for(graph, sizes)
    return {k: replace(x, factors=factors[k.removesuffix(".sums")]) for k, x in seen.items()}


def _activations_after(graph: Graph) -> _After:
    """For each value that nothing but an activation reads: that, and the value that it gives."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    after = {f"{node.name}.sums": (activation_of(node.op), node.name) for node in graph.nodes}
    for node in reversed(graph.nodes):
        if len(readers[node.name]) == 1 and node.name not in graph.outputs:
            (reader,) = readers[node.name]
            if isinstance(reader.op, Activation):
                after[node.name] = reader.op, reader.name
            elif reader.op.passes_through and reader.name in after:
                after[node.name] = after[reader.name]
    return after
