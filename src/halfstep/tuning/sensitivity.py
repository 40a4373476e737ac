"""Layer sensitivity: the error of a model's results if one layer alone runs in some precision.

The layer is run in that precision on its FP32 inputs, and the gradient carries the difference to
the results (see `quantize.statistics`). So all layers together cost a few passes an image.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from halfstep.backends.plain import planned
from halfstep.ir import ops
from halfstep.network.export import Export
from halfstep.network.network import Network
from halfstep.policy import FP32, Policy
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.layers import find_layers
from halfstep.precision.planner import make_plan
from halfstep.quantize.annotate import quantize
from halfstep.quantize.calibration_table import keys_of
from halfstep.quantize.rounding import dequantized, fake_quantize
from halfstep.quantize.statistics import values_and_gradients

Errors = dict[str, float]
"""By layer: the squared error as a share of the squared results. Infinite for an overflow."""
_Forms = Mapping[str, Callable[..., Tensor]]


def float_errors(
    folded: Network, precisions: Iterable[str], inputs: Iterable[Tensor]
) -> dict[str, Errors]:
    forms, cpu = {}, Capabilities()
    passing = {node.name for node in folded.graph.nodes if node.op.passes_through}
    for precision in precisions:
        plan = make_plan(find_layers(folded), Policy(precision), cpu, training=False)
        twin = planned(folded, plan, cpu)
        narrow = (x.name for x in plan.layers if x.resolved != FP32 and x.name not in passing)
        forms[precision] = {name: twin.get_submodule(name) for name in narrow}
    return _errors(folded, forms, inputs) if forms else {}


def int8_errors(export: Export, inputs: Iterable[Tensor]) -> Errors:
    """A value's rounding counts against both the layer that gives it and those that take it."""
    assert export.calibration is not None
    graph, shapes = export.definition.graph, export.definition.graph.shapes()
    exact, types = quantize(graph, export.tensors, export.types, export.calibration)
    twin = replace(export, tensors={key: x.clone() for key, x in exact.items()}).network()
    tensors, forms = twin.state_dict(), {}

    def run(name: str, *sources: Tensor) -> Tensor:
        output = twin.get_submodule(name)(*map(fake_quantize, sources, types[name].inputs))
        return fake_quantize(output, params) if (params := types[name].output) else output

    for node in graph.nodes:
        op, found = node.op, types[node.name]
        if found.inputs and op.int8([shapes[name] for name in node.inputs]) != "select":
            forms[node.name] = partial(run, node.name)
        for key, tensor in zip(keys_of(node), found.weights, strict=True) if found.weights else ():
            if key in tensors:
                tensors[key].copy_(dequantized(tensor))
        if found.sums and isinstance(op, ops.Conv | ops.Linear):
            layer = twin.get_submodule(f"{node.name}.{op.kind.lower()}")
            layer.register_forward_hook(lambda _, __, y, sums=found.sums: fake_quantize(y, sums))
    return _errors(replace(export, tensors=exact).network(), {"int8": forms}, inputs)["int8"]


@torch.no_grad()
def _errors(
    folded: Network, forms: Mapping[str, _Forms], inputs: Iterable[Tensor]
) -> dict[str, Errors]:
    sums = {precision: dict.fromkeys(layers, 0.0) for precision, layers in forms.items()}
    generator, total = torch.Generator().manual_seed(2), 0.0
    for x in inputs:
        values, gradients, size = values_and_gradients(folded, x, generator)
        total += size
        for node in (node for node in folded.graph.nodes if node.name in gradients):
            for precision in (each for each in forms if node.name in forms[each]):
                found = forms[precision][node.name](*(values[name] for name in node.inputs))
                moved = float(((found - values[node.name]) * gradients[node.name]).sum())
                sums[precision][node.name] += moved**2 if math.isfinite(moved) else math.inf
    return {
        precision: {name: error / (total or 1.0) for name, error in errors.items()}
        for precision, errors in sums.items()
    }
