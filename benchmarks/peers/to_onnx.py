"""The timed models as ONNX, in the operators that the peers fuse best."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.peers.steps import Step, steps_of
from halfstep.graph import maps, ops
from halfstep.graph.ssd import Normalize
from halfstep.network.network import Network

_OPSET = 18  # The first that has Mish as one operator.
_ACTIVATIONS = {"relu": "Relu", "leaky": "LeakyRelu", "mish": "Mish", "logistic": "Sigmoid"}


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, kind: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        name = f"{kind}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def write_onnx(folded: Network, path: Path) -> list[str]:
    """Returns the names of the outputs."""
    steps, outputs = steps_of(folded)
    writer, values = _Writer(), {"input": "input"}
    for step in steps:
        value = _body(writer, step, [values[name] for name in step.inputs])
        activation = getattr(step.op, "activation", step.op)
        if isinstance(activation, ops.Activation) and activation != ops.LINEAR:
            slope = {"alpha": activation.slope} if activation.function == "leaky" else {}
            value = writer.add(_ACTIVATIONS[activation.function], value, **slope)
        values[step.name] = value

    def declared(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, *shape))

    shapes = {s.name: s.gives[:1] if isinstance(s.op, ops.Linear) else s.gives for s in steps}
    results = [declared(values[name], shapes[name]) for name in outputs]
    source = declared("input", steps[0].takes)
    graph = helper.make_graph(writer.nodes, "model", [source], results, writer.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return [values[name] for name in outputs]


def _body(writer: _Writer, step: Step, inputs: list[str]) -> str:
    """The step up to its activation."""
    add, x = writer.add, inputs[0]
    match op := step.op:
        case ops.Conv():
            window = {"kernel_shape": op.kernel, "strides": op.stride, "pads": op.padding * 2}
            tensors = step.tensors.values()
            return add("Conv", x, *tensors, **window, dilations=op.dilation, group=op.groups)
        case ops.Linear():
            return add("Gemm", add("Flatten", x), *step.tensors.values(), transB=1)
        case ops.Pool():
            top, bottom, left, right = op.padding
            kind = "MaxPool" if op.mode == "max" else "AveragePool"
            pads = (top, left, bottom, right)
            return add(kind, x, kernel_shape=op.kernel, strides=op.stride, pads=pads)
        case ops.GlobalPool():
            return add("GlobalAveragePool", x)
        case ops.Activation():
            return x
        case ops.Add() if len(inputs) == 2:
            return add("Add", *inputs)
        case ops.Concat(parts=1):
            return add("Concat", *inputs, axis=1)
        case ops.Concat() if len(inputs) == 1:
            start = op.part * step.gives[0]
            return add("Slice", x, *(np.array([n]) for n in (start, start + step.gives[0], 1)))
        case ops.Upsample(scale=1):
            scales = np.float32([1, 1, op.factor, op.factor])
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return add("Resize", x, "", scales, mode="nearest", **rule)
        case maps.SpaceToDepth(reinterpret=True):
            (channels, height, width), block = step.takes, op.block
            spread = np.array([1, channels // block**2, height * block, width * block])
            moved = add("SpaceToDepth", add("Reshape", x, spread), blocksize=block)
            return add("Reshape", moved, np.array([1, *step.gives]))
        case Normalize(whole_sample=False, shared=False):
            # OpenVINO knows this spelling and makes one layer of it.
            squares = add("ReduceSum", add("Pow", x, np.array(2, np.float32)), np.array([1]))
            norm = add("Sqrt", add("Add", squares, np.array(op.eps, np.float32)))
            return add("Mul", add("Div", x, norm), step.tensors["scale"].reshape(1, -1, 1, 1))
    raise NotImplementedError(f"no ONNX form for {op}")
