"""Builds a graph from array operations with NumPy's meaning, for readers of whole programs.

Shapes and axes here are the program's own, batch included. At a batch of 1 any tensor can be one
sample of a node, so the graph is the program mapped over the batch. At a larger batch each value
has to keep the samples along its first axis, and anything else raises `Unsupported`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from halfstep.formats.arrays import FP32, Array
from halfstep.ir import arithmetic, maps, ops, reshaping
from halfstep.ir.graph import Graph, Node, Op, Shape, checked_shape
from halfstep.ir.names import node_name
from halfstep.ir.opaque import Opaque


class Unsupported(Exception):
    """No operation expresses this form of a call. Nodes that it has left behind are dropped."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the inputs."""

    node: str
    """It holds the same numbers in the same order. A `Reshape` is added only where needed."""
    shape: Shape


Operand = Value | Array
"""An array is a constant."""


class GraphBuilder:
    def __init__(self, batch: int = 1) -> None:
        self.batch = batch
        self.name = "node"
        """What the next nodes are called. Repeats get a number."""
        self.nodes: dict[str, Node] = {}
        self.shapes: dict[str, Shape] = {}
        """Of one sample of each input and node."""
        self._inputs: dict[str, Shape] = {}
        self._tensors: dict[str, Array] = {}
        self._reshapes: dict[tuple[str, Shape], str] = {}

    def input(self, name: str, shape: Shape) -> Value:
        name = node_name(name, self.shapes)
        self._inputs[name] = self.shapes[name] = self.sample(shape)
        return Value(name, shape)

    def finish(self, outputs: Sequence[str]) -> tuple[Graph, dict[str, Array]]:
        """The nodes that `outputs` need, and their tensors."""
        graph = Graph(self._inputs, tuple(self.nodes.values()), tuple(outputs))
        graph = replace(graph, nodes=graph.needed_for(outputs))
        return graph, {key: self._tensors[key] for key in graph.tensors()}

    def sample(self, shape: Shape, *axes: int) -> Shape:
        """The shape in which a node holds a tensor, for an operation along `axes`."""
        if 0 in shape:
            raise Unsupported
        if len(shape) > 1 and shape[0] == self.batch and 0 not in axes:
            return shape[1:]
        if self.batch > 1 and (axes or shape != (self.batch,)):
            raise Unsupported
        return shape if self.batch == 1 and shape else (1,)

    def node(self, x: Operand, sample: Shape | None = None) -> str:
        """The node that has `x` in samples of this shape, by default `self.sample(x.shape)`."""
        sample = self.sample(x.shape) if sample is None else sample
        if isinstance(x, Value):
            if prod(sample) != prod(held := self.shapes[x.node]):
                raise Unsupported
            if sample != held and (x.node, sample) not in self._reshapes:
                op = reshaping.Reshape(sample, 1, len(held))
                self._reshapes[x.node, sample] = self.add(op, [x.node], name=f"{x.node}_reshaped")
            return self._reshapes.get((x.node, sample), x.node)
        rows = x.reshape(-1, *sample)
        if not (rows[1:] == rows[0]).all():
            raise Unsupported
        return self.add(arithmetic.Constant(sample), [next(iter(self._inputs))], {"value": rows[0]})

    def add(
        self, op: Op, inputs: Sequence[str], tensors: Mapping[str, Any] = {}, name: str = ""
    ) -> str:
        """A node, in the graph's own terms. Tensors that are None are left out."""
        name, shapes = node_name(name or self.name, self.shapes), [self.shapes[x] for x in inputs]
        given = {key: x for key, x in tensors.items() if x is not None}
        if {key: getattr(x, "shape", None) for key, x in given.items()} != op.tensors(shapes):
            raise Unsupported
        if any(isinstance(x, Value) for x in given.values()):
            raise Unsupported
        self.shapes[name] = checked_shape(op, shapes)
        self.nodes[name] = Node(name, op, tuple(inputs))
        self._tensors |= {f"{name}.{key}": np.asarray(x, FP32, "C") for key, x in given.items()}
        return name

    def opaque(self, function: Callable[..., Any], inputs: Sequence[Value], shape: Shape) -> Value:
        """`function` gets each input in its node's shape, and gives samples of `self.sample`."""
        op = Opaque(function, tuple(self.shapes[x.node] for x in inputs), self.sample(shape))
        return Value(self.add(op, [x.node for x in inputs]), shape)

    # Rearranging

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        if not isinstance(x, Value):
            return x.reshape(shape)
        self.sample(tuple(shape))
        return Value(x.node, tuple(shape))

    def permute(self, x: Operand, order: Sequence[int]) -> Operand:
        if not isinstance(x, Value):
            return x.transpose(order)
        order = [axis % len(order) for axis in order]
        shape, long = tuple(x.shape[axis] for axis in order), [a for a in order if x.shape[a] > 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        sample = self.sample(x.shape, *(axis for axis, old in enumerate(order) if axis != old))
        first = len(order) - len(sample)
        op = reshaping.Permute(tuple(axis - first for axis in order[first:]))
        return Value(self.add(op, [self.node(x, sample)]), shape)

    def narrow(self, x: Operand, axis: int, start: int, stop: int, step: int = 1) -> Operand:
        """Python's `start:stop:step`."""
        axis %= len(x.shape)
        kept = range(x.shape[axis])[start:stop:step]
        if kept == range(x.shape[axis]):
            return x
        if not kept or step < 0:
            raise Unsupported
        return self._along(x, axis, lambda at: reshaping.Narrow(at, kept.start, kept.stop, step))

    def concat(self, parts: Sequence[Operand], axis: int) -> Operand:
        parts = [x for x in parts if 0 not in x.shape]
        if len(parts) == 1:
            return parts[0]
        first, axis = parts[0].shape, axis % len(parts[0].shape)
        shape = (*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :])
        samples = [self._as_map(x.shape, axis) for x in parts]
        axis += len(self.sample(shape, axis)) + 1 - len(shape)
        op = ops.Concat(axis=axis, of_maps=axis == 1 and len(samples[0]) == 3)
        return Value(self.add(op, list(map(self.node, parts, samples))), shape)

    def expand(self, x: Operand, shape: Shape) -> Operand:
        x = self._with_rank(x, len(shape))
        if x.shape == shape:
            return x
        if not isinstance(x, Value):
            return np.broadcast_to(x, shape)
        sample = self.sample(shape)
        source = self.node(x, x.shape[-len(sample) :])
        return Value(self.add(reshaping.Expand((1, *sample)), [source]), shape)

    def pad(self, x: Operand, sides: Sequence[ops.Pair], mode: Any, value: float = 0.0) -> Operand:
        """`sides` are before and after each of the last axes. Negative ones cut."""
        for axis, (before, after) in enumerate(sides, -len(sides)):
            if min(before, after) < 0 and mode != "constant":
                raise Unsupported
            x = self.narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        added = [(max(before, 0), max(after, 0)) for before, after in sides]
        if not (padded := [axis for axis, each in enumerate(added, -len(added)) if any(each)]):
            return x
        sample = self.sample(x.shape, len(x.shape) + padded[0])
        count = -padded[0] if mode == "constant" else 2
        if mode != "constant" and (
            mode not in ("reflect", "replicate") or len(sample) not in (2, 3) or padded[0] < -2
        ):
            raise Unsupported
        op = reshaping.Pad(tuple([(0, 0), *added][-count:]), mode, value)
        return self._result(self.add(op, [self.node(x, sample)]), len(x.shape))

    # Element by element

    def apply(self, op: Op, x: Operand) -> Value:
        """An operation on single elements, such as an `Activation` or a `Unary`."""
        return Value(self.add(op, [x.node if isinstance(x, Value) else self.node(x)]), x.shape)

    def affine(self, x: Operand, scale: float = 1.0, shift: float = 0.0) -> Operand:
        if np.float32(scale) == 1 and shift == 0:
            return x
        return self.apply(arithmetic.Power(1.0, float(scale), float(shift)), x)

    def clamp(self, x: Operand, low: Operand | None, high: Operand | None) -> Operand:
        if _number(low) == 0 and _number(high) == 6:
            return self.apply(ops.Activation("relu6"), x)
        x = x if low is None else self.eltwise("max", x, low)
        return x if high is None else self.eltwise("min", x, high)

    def eltwise(self, operation: Any, left: Operand, right: Operand) -> Operand:
        """Any of `Eltwise`'s operations, with broadcasting."""
        shape = np.broadcast_shapes(left.shape, right.shape)
        left, right = (self._with_rank(x, len(shape)) for x in (left, right))
        if not isinstance(left, Value) and operation in ("sum", "product", "max", "min"):
            left, right = right, left
        if not isinstance(left, Value) and operation == "difference":
            return self.eltwise("sum", self.affine(right, -1), left)
        found = self._with_constant(operation, left, right) if left.shape == shape else None
        if found is not None:
            return found
        sample, operands = self._as_map(shape), [left, right]
        if operation == "product" and left.shape == shape != right.shape:
            operands.reverse()  # Back ends and equalisation expect a gate first.
        rank = len(self.sample(shape))
        samples = [(*(x.shape or (1,))[-rank:], 1, 1)[: len(sample)] for x in operands]
        adds = operation == "sum" and samples[0] == samples[1]
        op = ops.Add() if adds else ops.Eltwise(operation, broadcast=True)
        return Value(self.add(op, list(map(self.node, operands, samples))), shape)

    def _with_constant(self, operation: str, x: Operand, constant: Operand) -> Operand | None:
        """As an operation with one input, if there is one."""
        if isinstance(constant, Value):
            return None
        if operation == "difference":
            operation, constant = "sum", -constant
        elif operation == "quotient" and constant.all():
            operation, constant = "product", 1 / constant.astype(np.float64)
        number, scales = _number(constant), operation == "product"
        if number is not None and operation == "power":
            return self.apply(arithmetic.Power(number), x)
        if number == 0 and operation == "max":
            return self.apply(ops.Activation("relu"), x)
        if operation not in ("sum", "product") or not np.isfinite(constant).all():
            return None
        if number is not None:
            return self.affine(x, number) if scales else self.affine(x, shift=number)
        long = [axis for axis, size in enumerate(constant.shape) if size > 1]
        size = x.shape[long[0] : long[-1] + 1]
        if prod(size) != constant.size or (self.batch > 1 and long[0] == 0):
            return None
        axis = long[0] + len(self.sample(x.shape)) + 1 - len(x.shape)
        op, key = arithmetic.Scale(size, axis, scales, not scales), "factor" if scales else "bias"
        source = self.node(x, self._as_map(x.shape))
        return Value(self.add(op, [source], {key: constant.reshape(size)}), x.shape)

    # Reductions and normalisation

    def reduce(self, function: Any, x: Operand, axes: Sequence[int]) -> Operand:
        """The axes stay, with size 1."""
        axes = sorted({axis % len(x.shape) for axis in axes})
        if function in ("mean", "max") and axes == [2, 3] and self.is_map(x):
            return self.on_map(ops.GlobalPool(function), x)
        if not (axes := [axis for axis in axes if x.shape[axis] > 1]):
            return x
        return self._along(
            x,
            axes[0],
            lambda at: arithmetic.Reduce(function, tuple(a + at - axes[0] for a in axes)),
        )

    def softmax(self, x: Operand, axis: int, log: bool = False) -> Value:
        return self._along(x, axis % len(x.shape), lambda at: ops.Softmax(axis=at, log=log))

    def layer_norm(self, x: Operand, size: Shape, weight: Any, bias: Any, eps: float) -> Value:
        """Over the last axes, which have `size`. The weight and the bias may be None."""
        source = self.node(x, self.sample(x.shape, len(x.shape) - len(size)))
        tensors = {"weight": _or(weight, size, 1), "bias": _or(bias, size, 0)}
        return Value(self.add(arithmetic.LayerNorm(size, eps), [source], tensors), x.shape)

    def batch_norm(self, x: Operand, statistics: Sequence[Any], eps: float) -> Operand:
        """Along axis 1, given the weight or None, the bias or None, the mean and the variance."""
        weight, bias, mean, variance = statistics
        weight, bias = _or(weight, mean.shape, 1), _or(bias, mean.shape, 0)
        if any(isinstance(each, Value) for each in statistics):
            raise Unsupported
        if x.shape[0] != self.batch:
            factor = weight / np.sqrt(variance.astype(np.float64) + eps)
            return self.scale_channels(x, factor, bias - mean * factor)
        op = ops.BatchNorm(eps)
        tensors = zip(op.tensors([mean.shape]), (weight, bias, mean, variance), strict=True)
        return self._on_channels(op, x, dict(tensors))

    def group_norm(self, x: Operand, groups: int, weight: Any, bias: Any, eps: float) -> Operand:
        normalized = self._on_channels(arithmetic.GroupNorm(groups, eps), x)
        return self.scale_channels(normalized, weight, bias)

    def scale_channels(self, x: Operand, factor: Operand | None, bias: Operand | None) -> Operand:
        for operation, each in (("product", factor), ("sum", bias)):
            if each is not None:
                shape = (1, x.shape[1], *[1] * (len(x.shape) - 2))
                x = self.eltwise(operation, x, self.reshape(each, shape))
        return x

    def prelu(self, x: Operand, slope: Operand) -> Value:
        """With one slope, or one for each channel."""
        if (number := _number(slope)) is not None:
            return self.apply(ops.Activation("leaky", number), x)
        return self._on_channels(
            arithmetic.PRelu(), x, {"slope": self.reshape(slope, x.shape[1:2])}
        )

    # Matrix products

    def linear(self, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
        """x weightᵀ + bias"""
        if bias is not None and (isinstance(bias, Value) or bias.shape != weight.shape[:1]):
            return self.eltwise("sum", self.linear(x, weight), bias)
        if isinstance(weight, Value) or weight.ndim != 2:
            sums = self.matmul(x, self.permute(weight, range(len(weight.shape))[::-1]))
            return sums if bias is None else self.eltwise("sum", sums, bias)
        sample, shape = self.sample(x.shape, len(x.shape) - 1), (*x.shape[:-1], len(weight))
        if len(sample) > 1:
            op: Op = arithmetic.Dense(len(weight), len(sample), bias is not None)
            tensors = {"weight": weight, "bias": bias}
        else:
            held = self.shapes[x.node] if isinstance(x, Value) else ()
            sample = held if len(held) == 3 and held[0] > 1 else (*sample, 1, 1)
            op = ops.Linear(len(weight), bias is not None)
            tensors = {"linear.weight": weight, "linear.bias": bias}
        return Value(self.add(op, [self.node(x, sample)], tensors), shape)

    def matmul(self, left: Operand, right: Operand) -> Operand:
        if not isinstance(right, Value) and right.ndim == 2:
            return self.linear(left, right.T)
        if len(right.shape) == 1:
            sums = self.matmul(left, self.reshape(right, (*right.shape, 1)))
            return self.reshape(sums, sums.shape[:-1])
        if len(left.shape) == 1:
            sums = self.matmul(self.reshape(left, (1, *left.shape)), right)
            return self.reshape(sums, (*sums.shape[:-2], sums.shape[-1]))
        stack, inputs = self._stacked(left, right)
        return self._result(self.add(arithmetic.MatMul(), inputs), len(stack) + 2)

    def attention(
        self, query: Operand, key: Operand, value: Operand, scale: float, mask: Operand | None
    ) -> Value:
        """softmax(scale · query keyᵀ + mask) value"""
        stack, inputs = self._stacked(query, key, value)
        if mask is not None:
            rank = len(self.shapes[inputs[0]])
            inputs.append(self.node(mask, self._with_rank(mask, len(stack) + 2).shape[-rank:]))
        return self._result(self.add(arithmetic.Attention(float(scale)), inputs), len(stack) + 2)

    def _stacked(self, *matrices: Operand) -> tuple[Shape, list[str]]:
        """The axes before the last two, and nodes in which all have them in full."""
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in matrices))
        full = [self.expand(x, (*stack, *x.shape[-2:])) for x in matrices]
        return stack, [self.node(x, self.sample(x.shape, len(stack))) for x in full]

    # Feature maps

    def on_map(self, op: Op, x: Operand, tensors: Mapping[str, Any] = {}) -> Value:
        """Any operation on (batch, channels, height, width)."""
        if not self.is_map(x):
            raise Unsupported
        return self._result(self.add(op, [self.node(x)], tensors), 4)

    def conv(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None,
        stride: ops.Pair,
        padding: ops.Padding,
        dilation: ops.Pair,
        groups: int,
        output_padding: ops.Pair | None = None,
    ) -> Value:
        """With an `output_padding` it is the transposed convolution."""
        (top, bottom, left, right), (first, second, *kernel) = padding, weight.shape
        if (top, left) != (bottom, right):
            if output_padding is not None:
                raise Unsupported
            x, top, left = self.pad(x, [(top, bottom), (left, right)], "constant"), 0, 0
        window: Any = (tuple(kernel), stride, (top, left), dilation, groups, bias is not None)
        if output_padding is None:
            tensors = {"conv.weight": weight, "conv.bias": bias}
            return self.on_map(ops.Conv(first, *window), x, tensors)
        op = replace(maps.Deconv(second * groups, *window), output_padding=output_padding)
        return self.on_map(op, x, {"deconv.weight": weight, "deconv.bias": bias})

    def pool(self, op: ops.Pool, x: Operand, size: Shape, counts_padding: bool = False) -> Value:
        """`size` is the result's height and width: the last windows may overhang the padding."""
        top, bottom, left, right = op.padding
        axes = zip(
            x.shape[-2:], size, op.reach, op.stride, (top + bottom, left + right), strict=True
        )
        below, beside = (max((out - 1) * s + k - side - p, 0) for side, out, k, s, p in axes)
        if not counts_padding or not any(op.padding):
            return self.on_map(replace(op, padding=(top, bottom + below, left, right + beside)), x)
        if (top, left) != (bottom, right):
            x, top, left = self.pad(x, [(top, bottom), (left, right)], "constant"), 0, 0
        return self.on_map(replace(op, padding=(0, below, 0, beside), border=(top, left)), x)

    def resize(self, op: maps.Resize, x: Operand) -> Operand:
        if len(x.shape) != 4:
            raise Unsupported
        (height, width), size = x.shape[2:], op.shape([x.shape[1:]])[1:]
        factor = size[0] // height
        # A scale of 2.1 may double a small map too, but picks other pixels.
        whole = size == (height * factor, width * factor) and op.factors in (None, (factor, factor))
        if whole and factor == 1:
            return x
        return self.on_map(ops.Upsample(factor) if whole and op.mode == "nearest" else op, x)

    def is_map(self, x: Operand) -> bool:
        return len(x.shape) == 4 and x.shape[0] == self.batch

    def _on_channels(self, op: Op, x: Operand, tensors: Mapping[str, Any] = {}) -> Value:
        """For (batch, channels, ...) of any rank."""
        height, *rest = x.shape[2:] or (1,)
        as_map = self.reshape(x, (*x.shape[:2], height, prod(rest)))
        return Value(self.on_map(op, as_map, tensors).node, x.shape)

    def _as_map(self, shape: Shape, *axes: int) -> Shape:
        """`sample`, with a vector as the 1x1 map that a `Linear` gives."""
        sample = self.sample(shape, *axes)
        return (*sample, 1, 1) if len(sample) == 1 else sample

    def _along(self, x: Operand, axis: int, op: Callable[[int], Op]) -> Value:
        """`op` is given the graph's number for `axis`."""
        sample = self.sample(x.shape, axis)
        node = self.add(op(axis + len(sample) + 1 - len(x.shape)), [self.node(x, sample)])
        return self._result(node, len(x.shape))

    def _result(self, node: str, rank: int) -> Value:
        return Value(node, (self.batch, *self.shapes[node])[-rank:])

    def _with_rank(self, x: Operand, rank: int) -> Operand:
        return self.reshape(x, (*[1] * (rank - len(x.shape)), *x.shape))


def _number(x: Operand | None) -> float | None:
    return None if x is None or isinstance(x, Value) or x.size != 1 else float(x.item())


def _or(x: Any, shape: Shape, neutral: float) -> Any:
    return np.full(shape, neutral, FP32) if x is None else x
