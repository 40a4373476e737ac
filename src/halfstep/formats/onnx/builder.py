"""An ONNX graph while it is being put together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.errors import HalfstepError
from halfstep.formats.arrays import FP32, Array, DType
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.reading.runtime import described
from halfstep.formats.onnx.reading.tensors import CODES, to_proto
from halfstep.ir.graph import Op, Shape

_IR_VERSION = 8
_SHARED_SIZE = 16
"""Equal constants up to this size are stored once."""

Operand = str | float | Sequence[int] | Array
"""A value's name, or a constant. A list holds int64, and floats take the builder's type."""
Dimensions = Sequence[int | str | None]


@dataclass(frozen=True)
class Call:
    """What one node is given."""

    inputs: Sequence[str]
    shapes: Sequence[Shape]
    output_shape: Shape
    tensors: Mapping[str, Operand]
    """Weights and biases of convolutions and linear layers may be values. All others are arrays."""

    @property
    def x(self) -> str:
        return self.inputs[0]

    def array(self, key: str) -> Array:
        array = self.tensors[key]
        assert isinstance(array, np.ndarray)
        return array


class Builder:
    """Call it to add a node. Values are named `LAYER.N`, which is how a profile finds a layer."""

    opset = 18
    """The first that has Mish as one operator."""

    def __init__(self) -> None:
        self._onnx = libraries.schema()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._shared: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._public: dict[str, str] = {}
        self.layer = ""
        self.dtype: DType = FP32
        """What the current layer computes in."""

    def __call__(self, kind: str, *operands: Operand, **attributes: object) -> str:
        return self.several(1, kind, *operands, **attributes)[0]

    def several(self, count: int, kind: str, *operands: Operand, **attributes: object) -> list[str]:
        """A node with `count` outputs. Attributes that are None are left out."""
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        outputs = [self._name() for _ in range(count)]
        node = self._onnx.NodeProto(op_type=kind, input=inputs, output=outputs, name=outputs[0])
        for key, value in sorted(attributes.items()):
            if value is not None:
                node.attribute.add(name=key, **_attribute(value))
        self._nodes.append(node)
        return outputs

    def constant(self, value: float | Sequence[int] | Array) -> str:
        if isinstance(value, Sequence):
            return self.stored(np.array(value, np.int64))
        if isinstance(value, np.ndarray) and value.dtype.kind != "f":
            return self.stored(value)
        with np.errstate(over="ignore"):  # The check of the file reports it.
            return self.stored(np.asarray(value, self.dtype))

    def stored(self, array: Array) -> str:
        """A constant in the type that it has."""
        key = array.size <= _SHARED_SIZE and (array.dtype, array.shape, array.tobytes())
        if key in self._shared:
            return self._shared[key]
        self._constants.append(to_proto(name := self._name(), array))
        if key:
            self._shared[key] = name
        return name

    def cast(self, x: str, dtype: DType) -> str:
        return self("Cast", x, to=CODES[dtype])

    def reshape(self, x: str, *sample: int) -> str:
        """Gives each sample of a batch another shape."""
        return self("Reshape", x, [0, *sample])

    def narrow(self, x: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self("Slice", x, [start], [stop], [axis], *([[step]] if step != 1 else []))

    def join(self, parts: Sequence[str], axis: int) -> str:
        return self("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def affine(self, x: str, factor: float, shift: float = 0.0) -> str:
        x = x if factor == 1 else self("Mul", x, factor)
        return x if shift == 0 else self("Add", x, shift)

    def no_form(self, op: Op) -> HalfstepError:
        return HalfstepError(f"layer {self.layer}: ONNX has no form for its {op.kind}. Replace it.")

    def input(self, name: str, dimensions: Dimensions) -> None:
        self._inputs.append(described(name, FP32, dimensions))

    def output(self, name: str, value: str, dimensions: Dimensions) -> None:
        if value in self._public or not any(value in node.output for node in self._nodes):
            value = self("Identity", value)
        self._public[value] = name
        self._outputs.append(described(name, FP32, dimensions))

    def model(self, metadata: Mapping[str, str]) -> Any:
        model = self._onnx.ModelProto(ir_version=_IR_VERSION, producer_name="halfstep")
        model.opset_import.add(domain="", version=self.opset)
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=value)
        for node in self._nodes:
            node.input[:] = [self._public.get(name, name) for name in node.input]
            node.output[:] = [self._public.get(name, name) for name in node.output]
        graph = model.graph
        graph.name = "model"
        graph.node.extend(self._nodes)
        graph.initializer.extend(self._constants)
        graph.input.extend(self._inputs)
        graph.output.extend(self._outputs)
        return model

    def _name(self) -> str:
        self._counts[self.layer] += 1
        return f"{self.layer}.{self._counts[self.layer]}"


class HalfBuilder(Builder):
    """For a file with FP16 layers: takes the operators of opset 18, and writes those of 15.

    From opsets 16 and 18, ONNX defines LeakyRelu, Relu and their kin as functions of simpler
    operators. ONNX Runtime has no FP16 kernels for them on a CPU, so it expands those functions,
    and a `Where` then takes several times as long as the convolution before it. An operator without
    such a definition is cast to FP32 and fused with its convolution.
    """

    opset = 15

    def several(self, count: int, kind: str, *operands: Operand, **attributes: Any) -> list[str]:
        x = operands[0]
        match kind:
            case "ReduceMax" | "ReduceMin" | "ReduceMean":
                return super().several(count, kind, x, axes=operands[1], **attributes)
            case "Split":
                attributes.pop("num_outputs", None)
            case "Mish":
                return [self("Mul", x, self("Tanh", self("Softplus", x)))]
            case "LayerNormalization":
                axes = list(range(attributes["axis"], 0))
                x = self("Sub", x, self("ReduceMean", x, axes))
                variance = self("ReduceMean", self("Pow", x, 2), axes)
                x = self("Div", x, self("Sqrt", self("Add", variance, attributes["epsilon"])))
                for step, operand in zip(("Mul", "Add"), operands[1:], strict=False):
                    x = self(step, x, operand)
                return [x]
        return super().several(count, kind, *operands, **attributes)


def _attribute(value: Any) -> dict[str, Any]:
    """Its fields. `onnx.helper` would triple the time that a session takes to open a `.cfg`."""
    if isinstance(value, str):
        return {"type": "STRING", "s": value.encode()}
    if isinstance(value, Sequence):
        return {"type": "INTS", "ints": value}
    if isinstance(value, int | np.integer):
        return {"type": "INT", "i": int(value)}
    return {"type": "FLOAT", "f": value}
