"""The pass that gives each node its type for deployment, and the INT8 ones their scales."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from halfstep.formats.arrays import named_type, narrowed
from halfstep.formats.model import layer_of
from halfstep.ir.graph import Graph
from halfstep.ir.ops import activation_of
from halfstep.ir.precision import NodePrecision, QuantParams
from halfstep.quantize.calibration_table import Calibration, equalized, has_int8_weights, keys_of
from halfstep.quantize.rounding import CLAMPS, quant_params, quantize_weights

Precisions = dict[str, NodePrecision]

_HALVES = ("fp16", "bf16")


def assign_types(
    graph: Graph, tensors: Mapping[str, Tensor], asked: Mapping[str, str]
) -> Precisions:
    """For every node of a folded graph, given its `forward_type`."""
    shapes, heads = graph.shapes(), graph.last_of(graph.macs())
    halves = {key: named_type(x) for key in tensors if (x := asked[layer_of(key)]) in _HALVES}
    unfit = {layer_of(k) for k, x in halves.items() if narrowed(tensors[k].numpy(), x).dtype != x}
    types = dict.fromkeys(graph.inputs, NodePrecision("fp32"))
    for node in graph.nodes:
        op, wanted = node.op, asked[node.name]
        inputs = [shapes[name] for name in node.inputs]
        arriving = {types[name].name for name in node.inputs}
        follows = arriving.pop() if len(arriving) == 1 else "fp32"
        name, reason = "fp32", ""
        if op.passes_through:
            name = follows
        elif op.fp32_math or activation_of(op).fp32_math:
            reason = "it needs FP32's range and precision"
        elif node.name in unfit:
            reason = f"its weights do not fit {wanted.upper()}"
        elif wanted == "int8" and node.name in heads:
            reason = "the last weights before an output are never INT8"
        elif wanted == "int8" and has_int8_weights(op):
            name = "int8"
        elif wanted == "int8" and op.macs(inputs):
            reason = "only plain convolutions and linear layers have an INT8 form"
        elif wanted in ("int8", "auto") and not op.tensors(inputs):
            name = follows if follows != "int8" or op.int8(inputs) else "fp32"
        elif wanted in _HALVES:
            name = wanted
        types[node.name] = NodePrecision(name, reason)
    return {node.name: types[node.name] for node in graph.nodes}


def quantize(
    graph: Graph,
    tensors: Mapping[str, Tensor],
    types: Precisions,
    calibration: Calibration,
    symmetric: bool = False,
) -> tuple[dict[str, Tensor], Precisions]:
    """The equalised tensors, and `types` with the scales and weights of the INT8 nodes.

    ONNX Runtime runs a node on integers only if it lies between a DQ and a Q, so an INT8 node
    quantises its output as well as its input. TensorRT fuses a convolution with what follows it
    unless a Q is in the way, so `symmetric` quantises only what meets INT8 weights.
    """
    calibration.check(graph, tensors, [name for name in types if types[name].name == "int8"])
    tensors = equalized(graph, tensors, calibration.layers)
    shapes, annotated = graph.shapes(), dict(types)
    outputs: dict[str, QuantParams | None] = {}

    def params(name: str) -> QuantParams:
        return outputs.get(name) or quant_params(calibration.range_of(name), symmetric)

    for node in graph.needed_for(graph.outputs):
        op, found = node.op, types[node.name]
        form = op.int8([shapes[name] for name in node.inputs])
        if op.passes_through:
            outputs[node.name] = outputs.get(node.inputs[0])
        elif found.name == "int8" and (form == "weights" or not symmetric):
            found = replace(found, inputs=tuple(map(params, node.inputs)))
            if form == "weights":
                (weight, bias), means = keys_of(node), calibration.layers[node.name].means
                floats = tensors[weight], tensors.get(bias)
                found = replace(found, weights=quantize_weights(op, *floats, means, *found.inputs))
            if not symmetric:
                outputs[node.name] = found.inputs[0] if form == "select" else params(node.name)
                found = replace(found, output=outputs[node.name])
                activation = activation_of(op)
                if activation is not op and activation.function not in CLAMPS:
                    found = replace(found, sums=params(f"{node.name}.sums"))
            annotated[node.name] = found
    return tensors, annotated
