"""The calibrations that version 0.1.0 stored for PyTorch modules, applied to today's graph.

It named a node `PLACE:CALL`, fused less, and left all but a few operations to PyTorch in FP32.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from halfstep.ir import ops
from halfstep.ir.folding import fuse_activations, fuse_batch_norm
from halfstep.ir.graph import Graph
from halfstep.ir.reshaping import Reshape
from halfstep.quantize.calibration_table import Calibration

PASSES = (fuse_batch_norm, fuse_activations("relu", "relu6", "leaky", "logistic", "swish", "mish"))

_NAME = re.compile(r"\d+:(\w+)")
_WITHOUT_WEIGHTS = (
    *(ops.Activation, ops.Add, ops.BatchNorm, ops.Concat),
    *(ops.Eltwise, ops.GlobalPool, ops.Pool, ops.Upsample),
)


def is_numbered(calibration: Calibration) -> bool:
    return any(map(_NAME.fullmatch, calibration.layers))


def migrated(
    old: Calibration, graph: Graph, calls: Mapping[str, str], asked: Mapping[str, str]
) -> tuple[Calibration, dict[str, str]]:
    """The calibration under today's names, and `asked` with FP32 for what was in FP32 then.

    `graph` is the result of `PASSES`, and `calls` gives the node for each call of the program.
    """
    convolutions = {node.name for node in graph.nodes if isinstance(node.op, ops.Conv)}
    norms = [node for call, node in calls.items() if call.startswith("batch_norm")]
    named = (calls.get(name.partition(":")[2]) for name in old.ranges if ":batch_norm" in name)
    if not convolutions.isdisjoint(named):  # Those after a convolution were folded before tracing.
        others = enumerate(node for node in norms if node not in convolutions)
        calls = {**calls, **{f"batch_norm_{k}" if k else "batch_norm": node for k, node in others}}

    def renamed(name: str) -> str:
        return _NAME.sub(lambda found: calls.get(found[1], found[0]), name)

    ranges = {renamed(name): old.ranges[name] for name in reversed([*old.ranges])}
    layers = {renamed(name): each for name, each in old.layers.items()}
    known = {x.name for x in graph.nodes if x.name in ranges and isinstance(x.op, _WITHOUT_WEIGHTS)}
    for node in graph.nodes:
        if isinstance(node.op, Reshape) and node.inputs[0] in ranges:
            ranges[node.name] = ranges[node.inputs[0]]
    if not layers.keys() <= asked.keys():  # It is another model's, which its check will say.
        return old, dict(asked)
    last = {name for name in graph.last_of(layers) if asked[name] == "int8"}
    kept = known.union(layers) - last
    types = {name: kind if name in kept else "fp32" for name, kind in asked.items()}
    return replace(old, ranges=ranges, layers=layers), types
