"""A graph's layers as ONNX nodes, with the casts and Q/DQ pairs that their annotations ask for."""

from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np

from halfstep.formats.arrays import FP16, FP32, Array, DType, bf16
from halfstep.formats.onnx.builder import Builder, Call, Operand
from halfstep.formats.onnx.operations import add_operation
from halfstep.ir import arithmetic, maps, ops
from halfstep.ir.folding import with_norm_folded
from halfstep.ir.graph import Graph, Node
from halfstep.ir.precision import NodePrecision, QuantizedTensor, QuantParams
from halfstep.ir.ssd import PriorBox


class Body:
    """The values of the layers added so far."""

    def __init__(
        self,
        b: Builder,
        graph: Graph,
        tensors: Mapping[str, Array],
        precisions: Mapping[str, NodePrecision],
    ) -> None:
        self._b, self._shapes = b, graph.shapes()
        self._tensors, self._precisions = tensors, precisions
        self._forms: dict[str, dict[str | QuantParams, str]] = {
            name: {FP32.name: name} for name in graph.inputs
        }
        """For each value, what holds it in a float type or quantised. The first is its own."""

    def value(self, name: str, dtype: DType = FP32) -> str:
        forms = self._forms[name]
        if dtype.name not in forms:
            x = next(iter(forms.values()))
            dequantized = self._is_quantized(name) and dtype == FP32
            forms[dtype.name] = x if dequantized else self._b.cast(x, dtype)
        return forms[dtype.name]

    def add(self, node: Node) -> None:
        b, op, precision = self._b, node.op, self._precisions[node.name]
        if op.passes_through:
            self._forms[node.name] = self._forms[node.inputs[0]]
            return
        b.layer, b.dtype = node.name, FP16 if precision.name == "fp16" else FP32
        shapes, result = [self._shapes[name] for name in node.inputs], self._shapes[node.name]
        call = Call(self._inputs(node), shapes, result, self._weights(node))
        y = add_operation(b, op, call, partial(self._quantized, precision.sums))
        y = self._quantized(precision.output, y)
        if isinstance(op, ops.Linear):
            y = self._quantized(precision.output, b.reshape(y, *result))
        self._forms[node.name] = {precision.output or b.dtype.name: y}

    def _inputs(self, node: Node) -> list[str]:
        b, op, source = self._b, node.op, node.inputs[0]
        params = self._precisions[node.name].inputs
        if isinstance(op, PriorBox):  # It reads only their shapes.
            return []
        on_vectors = isinstance(op, ops.Linear) or (
            isinstance(op, arithmetic.Dense) and op.axis == 1
        )
        if on_vectors and len(self._shapes[source]) > 1:
            x = b.reshape(self.value(source, b.dtype), prod(self._shapes[source]))
            return [self._quantized(params[0], x) if params else self._fenced(source, x)]
        if params:
            return list(map(self._quantized_value, node.inputs, params))
        values = [self.value(name, b.dtype) for name in node.inputs]
        if op.macs([self._shapes[name] for name in node.inputs]):
            values[0] = self._fenced(source, values[0])
        return values

    def _fenced(self, source: str, x: str) -> str:
        """ONNX Runtime quantises the float weights of a layer that lies between a DQ and a Q."""
        if self._b.dtype == FP32 and self._is_quantized(source):
            return self._b("Clip", x, float(np.finfo(FP32).min))
        return x

    def _weights(self, node: Node) -> Mapping[str, Operand]:
        b, op, precision = self._b, node.op, self._precisions[node.name]
        if precision.weights:
            return dict(
                zip(("weight", "bias"), map(self._dequantized, precision.weights), strict=True)
            )
        shapes = [self._shapes[name] for name in node.inputs]
        own = {key: self._tensors[f"{node.name}.{key}"] for key in op.tensors(shapes)}
        if isinstance(op, maps.Antialiased) and getattr(op.op, "norm", None):  # No pass folds it.
            own = with_norm_folded(op.op, own)
        if precision.name == "bf16" and op.macs(shapes) and not isinstance(op, maps.Local):
            return {key: b.cast(b.stored(x.astype(bf16())), FP32) for key, x in own.items()}
        return own

    def _dequantized(self, tensor: QuantizedTensor) -> Operand:
        values, scales = tensor.values, tensor.scales
        if scales is None:
            return values
        zeros = [np.zeros(len(values), np.int8)] if values.dtype == np.int8 else []
        return self._b("DequantizeLinear", values, scales, *zeros, axis=0)

    def _is_quantized(self, name: str) -> bool:
        return isinstance(next(iter(self._forms[name])), QuantParams)

    def _quantized_value(self, name: str, params: QuantParams) -> str:
        if params not in (forms := self._forms[name]):
            forms[params] = self._quantized(params, self.value(name))
        return forms[params]

    def _quantized(self, params: QuantParams | None, x: str) -> str:
        if params is None:
            return x
        b, zero = self._b, np.array(params.zero_point, np.int8 if params.signed else np.uint8)
        return b("DequantizeLinear", b("QuantizeLinear", x, params.scale, zero), params.scale, zero)
