"""Convolutions and linear layers with their weights packed once."""

import zlib
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.formats.arrays import FP16, FP32, DType
from halfstep.ir import ops
from halfstep.ir.arithmetic import Dense
from halfstep.ir.folding import factor_and_shift
from halfstep.ir.graph import Graph, Op, Shape
from halfstep.ir.maps import Deconv
from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, library
from halfstep.kernels.native.tuning import Tuner
from halfstep.precision.plan import INPUT, Plan

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class PackedConv:
    call: abi.Conv
    """Complete but for its images."""
    keeps: tuple[NDArray[Any] | None, ...]
    """The memory that `call` points to."""


def native_geometries(graph: Graph, names: Collection[str]) -> dict[str, Geometry]:
    """Of those of the named nodes that the library can run."""
    shapes = graph.shapes()
    return {
        node.name: geometry
        for node in graph.needed_for(graph.outputs)
        if node.name in names and (geometry := geometry_of(node.op, shapes[node.inputs[0]]))
    }


def pack_weights(
    graph: Graph,
    joined: Mapping[str, abi.Algorithm],
    geometries: Mapping[str, Geometry],
    tensors: Mapping[str, Tensors],
    packed_before: MutableMapping[Any, PackedConv] | None,
) -> dict[str, PackedConv]:
    """For any input size. `joined` has the algorithms of the convolutions in bottlenecks."""
    shapes, tuner, packed, waiting = graph.shapes(), Tuner(), {}, []
    known = {} if packed_before is None else packed_before
    # All timing comes first, so that its trial weights are gone before the real ones are made.
    for node in graph.nodes:
        if g := geometries.get(node.name):
            algorithm, own = joined.get(node.name), tensors[node.name]
            sums = (
                [] if packed_before is None else [zlib.crc32(x.ravel().data) for x in own.values()]
            )
            if found := known.get(key := (node.name, node.op, g, algorithm, *sums)):
                packed[node.name] = found
                continue
            shape = _operand_shape(node.op, g, shapes[node.inputs[0]], shapes[node.name])
            if isinstance(node.op, Deconv):
                algorithm = abi.Algorithm.DIRECT
            elif algorithm is None:
                algorithm = tuner.algorithm(g, shape)
            waiting.append((g, node, key, shape, algorithm))
    tuner.save()
    # Packing makes a passing copy, which for the largest should not come on top of all the rest.
    waiting.sort(key=lambda each: -each[0].channels * each[0].filters)
    for g, node, key, shape, algorithm in waiting:
        packed[node.name] = known[key] = _pack(node.op, g, shape, algorithm, tensors[node.name])
    return packed


def geometry_of(op: Op, shape: Shape) -> Geometry | None:
    """None unless the library computes the whole of `op`. For a `Deconv`, that of its transpose."""
    if abi.activation(ops.activation_of(op).function) is None:
        return None
    match op:
        case Dense(features, axis):
            return Geometry(prod(shape[axis - 1 :]), features)
        case ops.Linear(features):  # On a map, one window that covers it.
            window = (shape[1], shape[2]) if len(shape) == 3 else (1, 1)
            return Geometry(prod(shape) // prod(window), features, window)
        case ops.Conv(filters, kernel, stride, padding, dilation, groups) if len(shape) == 3:
            return Geometry(shape[0], filters, kernel, stride, padding, dilation, groups)
        case Deconv(filters, kernel, stride, padding, dilation, groups, _, extra):
            fits = extra[0] < stride[0] and extra[1] < stride[1]
            transpose = Geometry(filters, shape[0], kernel, stride, padding, dilation, groups)
            return transpose if fits else None
    return None


def _operand_shape(op: Op, g: Geometry, source: Shape, result: Shape) -> Shape:
    if isinstance(op, Dense | ops.Linear):
        rows = prod(result) // g.filters
        return (1, g.channels, rows * g.kernel[0], g.kernel[1])
    return (1, *(result if isinstance(op, Deconv) else source))


def _pack(op: Op, g: Geometry, shape: Shape, algorithm: abi.Algorithm, own: Tensors) -> PackedConv:
    named = {key.rpartition(".")[2]: x for key, x in own.items() if not key.startswith("norm.")}
    weight, bias = named["weight"], named.get("bias")
    weight = weight.T if isinstance(op, Dense) and op.transposed else weight
    weight = weight.reshape(g.filters, -1, *g.kernel).transpose(0, 2, 3, 1)
    if norm := getattr(op, "norm", None):
        factor, shift = factor_and_shift(norm, own)
        bias = shift if bias is None else shift + factor * bias
        weight = np.multiply(weight, factor.astype(np.float32).reshape(-1, 1, 1, 1), order="C")
    call, packed = library.pack(weight, g, shape, algorithm, transposed=isinstance(op, Deconv))
    bias = None if bias is None else np.array(bias, np.float32)
    call.bias = None if bias is None else bias.ctypes.data
    activation = ops.activation_of(op)
    call.activation = abi.activation(activation.function, activation.slope)
    return PackedConv(call, (packed, bias))


def planned_types(graph: Graph, plan: Plan) -> tuple[dict[str, DType], set[str]]:
    """The type that `plan` stores each value in, and its int16 layers. BF16 becomes FP32."""
    types: dict[str, DType] = dict.fromkeys(graph.inputs, FP32)
    for node in graph.nodes:
        storage = plan[node.name].resolved.forward_type
        arriving = max((types[name] for name in node.inputs), default=FP32)
        types[node.name] = arriving if storage == INPUT else FP16 if storage == "fp16" else FP32
    return types, {layer.name for layer in plan.layers if layer.kernel == "int16"}
