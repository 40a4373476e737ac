"""One node with its operands, as a row of the operator table sees it."""

from collections.abc import Callable, Sequence
from typing import Any

from halfstep.formats.arrays import FP32, Array
from halfstep.formats.builder import GraphBuilder, Operand, Unsupported, Value, require
from halfstep.formats.onnx.reading.file import OnnxNode

_FLOATS = {
    *("alpha", "beta", "bias", "cubic_coeff_a", "epsilon", "extrapolation_value", "gamma"),
    *("max", "min", "momentum", "ratio", "scale", "scales", "softcap", "value"),
}
_FLAGS = {"allowzero", "ceil_mode", "count_include_pad", "keepdims", "transA", "transB"}


class Call:
    """Keeps track of the attributes that are read: any other might change the node's meaning."""

    def __init__(self, node: OnnxNode, operands: Sequence[Operand | None], opset: int) -> None:
        self.node, self.operands, self.opset = node, operands, opset
        self.unread = set(node.attributes)

    def __getitem__(self, index: int) -> Operand:
        if (found := self.optional(index)) is None:
            raise Unsupported
        return found

    def optional(self, index: int) -> Operand | None:
        """A constant of FP16 comes as FP32."""
        found = self.operands[index] if index < len(self.operands) else None
        if found is None or isinstance(found, Value) or found.dtype.name != "float16":
            return found
        return found.astype(FP32)

    @property
    def all(self) -> list[Operand]:
        return [self[index] for index in range(len(self.operands))]

    def constant(self, index: int) -> Array | None:
        if isinstance(found := self.optional(index), Value):
            raise Unsupported
        return found

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self.node.attributes.get(name)
        if value is None:
            return default
        items = value if isinstance(value, tuple) else (value,)
        require(name in _FLOATS or not any(isinstance(each, float) for each in items))
        require(name not in _FLAGS or value in (0, 1))
        return value

    def numbers(self, name: str, index: int, default: Any = None) -> Any:
        """A list that old opsets give as an attribute, and new ones as a constant input."""
        found = self.constant(index)
        return self.get(name, default) if found is None else tuple(found.ravel().tolist())

    def axis(self, default: int | None = None) -> int:
        """The attribute `axis`, counted from the first axis of the first input."""
        return range(len(self[0].shape))[self.get("axis", default)]


Row = Callable[[GraphBuilder, Call], Operand | Sequence[Operand]]
"""Gives a node's outputs, or raises `Unsupported`."""
