"""Attention as native calls, forward and backward: as one operation, or as its parts."""

from dataclasses import dataclass
from typing import ClassVar

from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function, Operation
from halfstep.kernels.native.views import FP32, View
from halfstep.tracing.builder import Builder, Op
from halfstep.tracing.trace import Value


@dataclass(eq=False)
class Attention(Op):
    query: Value
    key: Value
    value: Value
    scale: float
    starts: ClassVar[bool] = True
    _TOKENS_FIRST: ClassVar = (0, 2, 1, 3)

    def forward(self, b: Builder) -> None:
        b.code.emit(Operation.ATTENTION, self._call(b, b.result(self.out, self._TOKENS_FIRST)))

    def backward(self, b: Builder) -> None:
        operands = (self.query, self.key, self.value)
        results = [b.code.new(each.shape, FP32, self._TOKENS_FIRST) for each in operands]
        call = abi.AttentionGrad(self._call(b, b.take(self.out).view), *map(_stack, results))
        b.code.emit(Operation.ATTENTION_GRAD, call)
        for value, result in zip(operands, results, strict=True):
            b.give(value, result)

    def _call(self, b: Builder, out: View) -> abi.Attention:
        operands = (_stack(b.read(each)) for each in (self.query, self.key, self.value))
        return abi.Attention(*operands, output=_stack(out), scale=self.scale)


def _stack(view: View) -> abi.Tensor:
    return abi.Tensor(
        view.address, abi.TYPES[view.dtype], (1, 1, *view.shape), (0, 0, *view.strides)
    )


@dataclass(eq=False)
class MatMul(Op):
    """Of two stacks of matrices."""

    left: Value
    right: Value

    def forward(self, b: Builder) -> None:
        out = b.result(self.out, tuple(range(len(self.out.shape))))
        _multiply(b, out, b.read(self.left), b.read(self.right))

    def backward(self, b: Builder) -> None:
        g = b.take(self.out).view
        if self.left in b.wanted:
            out = b.code.new(self.left.shape, FP32, b.order_of(self.left))
            b.give(self.left, _multiply(b, out, g, _transposed(b.read(self.right))))
        if self.right in b.wanted:
            out = b.code.new(self.right.shape, FP32, b.order_of(self.right))
            b.give(self.right, _multiply(b, out, _transposed(b.read(self.left)), g))


def _transposed(x: View) -> View:
    return x.permute((*range(len(x.shape) - 2), -1, -2))


def _multiply(b: Builder, out: View, left: View, right: View) -> View:
    b.code.emit_stack(Operation.MATMUL, abi.MatMul(), {"output": out, "left": left, "right": right})
    return out


@dataclass(eq=False)
class Softmax(Op):
    x: Value
    axis: int

    def forward(self, b: Builder) -> None:
        x = b.read(self.x)
        views = {"input": x, "output": b.result(self.out, x.order)}
        b.code.emit_columns(Operation.SOFTMAX, abi.Softmax(), views, self.axis)

    def backward(self, b: Builder) -> None:
        g, y = b.take(self.out).view, b.read(self.out)
        shape = tuple(1 if axis == self.axis else size for axis, size in enumerate(y.shape))
        out = b.code.compute(b.code.new(y.shape, FP32, y.order), g, addend=b.sums(shape, y, g, -1))
        b.give(self.x, b.code.compute(out, out, Function.PRODUCT, y))
