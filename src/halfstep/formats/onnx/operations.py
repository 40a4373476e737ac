"""The ONNX back end: the nodes that each operation becomes, in the forms that runtimes fuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from halfstep.formats.arrays import FP32, Array
from halfstep.formats.onnx import boxes
from halfstep.formats.onnx.activations import activate
from halfstep.formats.onnx.builder import Builder, Call
from halfstep.ir import arithmetic, maps, ops, reshaping, ssd
from halfstep.ir.folding import factor_and_shift
from halfstep.ir.graph import Op, Shape

_BINARY = {
    **{"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"},
    **{"difference": "Sub", "quotient": "Div", "power": "Pow"},
}
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def add_operation(b: Builder, op: Op, call: Call, on_sums: Callable[[str], str] = str) -> str:
    """`on_sums` is applied to the value before the operation's own activation."""
    if isinstance(op, maps.Antialiased):
        sharp = replace(call, output_shape=op.op.shape(call.shapes))
        return blur(b, op, add_operation(b, op.op, sharp))
    if op.passes_through:
        return call.x
    if type(op) not in ONNX:
        raise b.no_form(op)
    return activate(b, on_sums(ONNX[type(op)](b, op, call)), ops.activation_of(op))


def conv(b: Builder, op: ops.Conv, call: Call) -> str:
    return b("Conv", call.x, *call.tensors.values(), **_window(op))


def deconv(b: Builder, op: maps.Deconv, call: Call) -> str:
    extra = op.output_padding if any(op.output_padding) else None
    return b("ConvTranspose", call.x, *call.tensors.values(), **_window(op), output_padding=extra)


def pool_indices(b: Builder, op: maps.PoolIndices, call: Call) -> str:
    window = _pool_window(op.pool, call.shapes[0], call.output_shape)
    found = b.several(2, "MaxPool", call.x, **window)[1]
    return b.cast(b("Mod", found, [prod(call.shapes[0][1:])]), FP32)


def sum_pool(b: Builder, op: maps.SumPool, call: Call) -> str:
    block = (op.factor, op.factor)
    means = b("AveragePool", call.x, kernel_shape=block, strides=block)
    return b.affine(means, op.factor**2 * op.scale)


def channel_max(b: Builder, op: maps.ChannelMax, call: Call) -> str:
    x = call.x
    if short := -call.shapes[0][0] % op.channels:
        x = b("Pad", x, [0, 0, 0, 0, 0, short, 0, 0], -np.inf)
    return b("ReduceMax", b.reshape(x, -1, *call.output_shape), [1], keepdims=0)


def upsample(b: Builder, op: ops.Upsample, call: Call) -> str:
    scaled = replace(call, inputs=[b.affine(call.x, op.scale)])
    return resize(b, maps.Resize("nearest", factors=(op.factor, op.factor)), scaled)


def resize(b: Builder, op: maps.Resize, call: Call) -> str:
    linear, rule = op.mode == "bilinear", "align_corners" if op.align_corners else "half_pixel"
    settings = {
        "mode": "linear" if linear else "nearest",
        "coordinate_transformation_mode": rule if linear else "asymmetric",
        "nearest_mode": "floor",
    }
    if op.factors:
        return b("Resize", call.x, "", b.stored(np.array([1, 1, *op.factors], FP32)), **settings)
    sizes = b.join([b("Shape", call.x, end=2), b.constant(op.size)], 0)
    return b("Resize", call.x, "", "", sizes, **settings)


def space_to_depth(b: Builder, op: maps.SpaceToDepth, call: Call) -> str:
    (channels, height, width), block = call.shapes[0], op.block
    if not op.reinterpret:
        return b("SpaceToDepth", call.x, blocksize=block)
    spread = b.reshape(call.x, channels // block**2, height * block, width * block)
    return b.reshape(b("SpaceToDepth", spread, blocksize=block), *call.output_shape)


def depth_to_space(b: Builder, op: maps.DepthToSpace, call: Call) -> str:
    if not op.reinterpret:
        return b("DepthToSpace", call.x, blocksize=op.block)
    moved = b("DepthToSpace", b.reshape(call.x, *call.output_shape), blocksize=op.block)
    return b.reshape(moved, *call.output_shape)


def crop(b: Builder, op: maps.Crop, call: Call) -> str:
    starts = [(room - size) // 2 for room, size in zip(call.shapes[0][1:], op.size, strict=True)]
    stops = [start + size for start, size in zip(starts, op.size, strict=True)]
    return b.affine(b("Slice", call.x, starts, stops, [2, 3]), op.scale, op.shift)


def shuffle_channels(b: Builder, op: maps.ShuffleChannels, call: Call) -> str:
    blocks = b.reshape(call.x, op.groups, -1, *call.shapes[0][1:])
    return b.reshape(b("Transpose", blocks, perm=(0, 2, 1, 3, 4)), *call.output_shape)


def blur(b: Builder, op: maps.Antialiased, x: str) -> str:
    if op.taps == 3:
        x = b("AveragePool", x, kernel_shape=(2, 2), pads=(1, 1, 1, 1), count_include_pad=1)
    return b("AveragePool", x, kernel_shape=(2, 2), strides=op.stride)


def _window(op: ops.Conv | maps.Deconv) -> dict[str, object]:
    """Defaults are left out: in a small model they would be a fair share of the file."""
    return {
        "kernel_shape": op.kernel,
        "strides": None if op.stride == (1, 1) else op.stride,
        "pads": None if op.padding == (0, 0) else op.padding * 2,
        "dilations": None if op.dilation == (1, 1) else op.dilation,
        "group": None if op.groups == 1 else op.groups,
    }


def _pool_window(op: ops.Pool, shape: Shape, result: Shape) -> dict[str, Sequence[int] | None]:
    """Without padding that no window reaches, which keeps runtimes from their fast kernels."""
    before, after = list(op.padding[::2]), list(op.padding[1::2])
    if before != after or op.shape([shape]) != result:
        axes = zip(shape[1:], result[1:], op.reach, op.stride, before, strict=True)
        after = [max(0, (out - 1) * s + k - size - p) for size, out, k, s, p in axes]
    window = {"kernel_shape": op.kernel, "strides": op.stride, "pads": (*before, *after)}
    return window | {"dilations": None if op.dilation == (1, 1) else op.dilation}


def pool(b: Builder, op: ops.Pool, call: Call) -> str:
    x, (channels, height, width), result = call.x, call.shapes[0], call.output_shape
    rows, columns = op.border or (0, 0)
    if rows or columns:
        x = b("Pad", x, [0, 0, rows, columns] * 2)
    shape, inside = (channels, height + 2 * rows, width + 2 * columns), result
    if op.border is not None:
        sides = zip(result[1:], shape[1:], op.stride, strict=True)
        inside = (channels, *(min(out, -(-size // stride)) for out, size, stride in sides))
    kind = "MaxPool" if op.mode == "max" else "AveragePool"
    pooled = b(kind, x, **_pool_window(replace(op, border=None), shape, inside))
    if inside == result:
        return pooled
    missing = [out - size for out, size in zip(result, inside, strict=True)]
    filler = float(np.finfo(b.dtype).min) if op.mode == "max" else 0
    return b("Pad", pooled, [0, 0, 0, 0, 0, *missing], filler)


def local(b: Builder, op: maps.Local, call: Call) -> str:
    channels, taps = call.shapes[0][0], prod(op.kernel)
    picks = np.tile(np.eye(taps), (channels, 1)).reshape(-1, 1, *op.kernel)
    window = _window(ops.Conv(channels * taps, op.kernel, op.stride, op.padding, groups=channels))
    patches = b.reshape(b("Conv", call.x, picks, **window), channels * taps, -1)
    sums = b("MatMul", b("Transpose", patches, perm=(2, 0, 1)), call.array("weight").swapaxes(1, 2))
    sums = b.reshape(b("Transpose", sums, perm=(1, 2, 0)), *call.output_shape)
    return b("Add", sums, call.array("bias"))


def add(b: Builder, inputs: Sequence[str], shapes: Sequence[Shape]) -> str:
    terms = (_fitted(b, x, shape, shapes[0]) for x, shape in zip(inputs, shapes, strict=True))
    return reduce(lambda total, term: b("Add", total, term), terms)


def _fitted(b: Builder, x: str, shape: Shape, target: Shape) -> str:
    """`x` in the shape of the sum, with zeros where it adds nothing."""
    if shape == target:
        return x
    skip, spread = max(shape[1] // target[1], 1), max(target[1] // shape[1], 1)
    channels, rows, columns = map(min, shape, target)
    if (channels, rows, columns) != shape:
        stops = [channels, rows * skip, columns * skip]
        x = b("Slice", x, [0, 0, 0], stops, [1, 2, 3], [1, skip, skip])
    if spread > 1:
        gaps = [0] * 9 + [spread - 1, 0, spread - 1]
        x = b("Pad", b.reshape(x, channels, rows, 1, columns, 1), gaps)
        x = b.reshape(x, channels, rows := rows * spread, columns := columns * spread)
    missing = [target[0] - channels, target[1] - rows, target[2] - columns]
    return b("Pad", x, [0, 0, 0, 0, 0, *missing]) if any(missing) else x


def weighted_add(b: Builder, op: maps.WeightedAdd, call: Call) -> str:
    weights = call.array("terms").reshape(len(call.inputs), -1, 1, 1)
    if op.normalization != "none":
        relu = op.normalization == "relu"
        sizes = weights.clip(min=0.001) if relu else np.exp(weights - weights.max(0))
        weights = sizes / (1e-4 + sizes.sum(0))
    terms = [
        b("Mul", _fitted(b, x, shape, call.output_shape), weight)
        for x, shape, weight in zip(call.inputs, call.shapes, weights, strict=True)
    ]
    return add(b, terms, [call.output_shape] * len(terms))


def local_response(b: Builder, op: maps.LocalResponse, call: Call) -> str:
    x = call.x
    if op.across_channels:
        return b(
            "LRN", x, size=op.size, alpha=float(op.alpha), beta=float(op.beta), bias=float(op.k)
        )
    window = {"kernel_shape": (op.size,) * 2, "pads": (op.size // 2,) * 4, "count_include_pad": 1}
    means = b("AveragePool", b("Mul", x, x), **window)
    return b("Mul", x, b("Pow", b.affine(means, op.alpha, op.k), -op.beta))


def dense(b: Builder, op: arithmetic.Dense, call: Call) -> str:
    if op.axis == 1:
        return b("Gemm", call.x, *call.tensors.values(), transB=int(not op.transposed))
    weight, *bias = call.tensors.values()
    rows = b.reshape(call.x, *call.output_shape[:-1], -1)
    sums = b("MatMul", rows, weight if op.transposed else b("Transpose", weight))
    return b("Add", sums, *bias) if bias else sums


def softmax(b: Builder, op: ops.Softmax, call: Call) -> str:
    kind = "LogSoftmax" if op.log else "Softmax"
    if op.axis is not None:
        return b(kind, b.affine(call.x, 1 / op.temperature), axis=op.axis)
    runs = b.affine(b.reshape(call.x, op.groups, -1), 1 / op.temperature)
    return b.reshape(b(kind, runs), *call.output_shape)


def attention(b: Builder, op: arithmetic.Attention, call: Call) -> str:
    (query, key, value, *mask), rank = call.inputs, len(call.shapes[0]) + 1
    turned = b("Transpose", key, perm=(*range(rank - 2), rank - 1, rank - 2))
    scores = b("MatMul", b.affine(query, op.scale), turned)
    return b("MatMul", b("Softmax", b("Add", scores, *mask) if mask else scores), value)


def constant(b: Builder, op: arithmetic.Constant, call: Call) -> str:
    sizes = b.join([b("Shape", call.x, end=1), b.constant(op.size)], 0)
    return b("Expand", call.array("value"), sizes)


def reshape(b: Builder, op: reshaping.Reshape, call: Call) -> str:
    if not op.mixes_samples:
        return b.reshape(call.x, *call.output_shape)
    full = (0, *call.shapes[0])
    return b("Reshape", call.x, [*op.sizes, *(full[op.count :] if op.count else (-1, *full[1:]))])


def concat(b: Builder, op: ops.Concat, call: Call) -> str:
    parts = call.inputs
    if op.parts > 1:
        sizes = zip(parts, (shape[0] // op.parts for shape in call.shapes), strict=True)
        parts = [b.narrow(x, 1, op.part * size, (op.part + 1) * size) for x, size in sizes]
    return b.join(parts, op.axis)


def piece(b: Builder, op: reshaping.Slice, call: Call) -> str:
    if op.axis == 0 and not op.cuts:
        return b.several(op.parts, "Split", call.x, num_outputs=op.parts)[op.part]
    span = op.span(call.shapes[0][op.axis - 1] if op.axis else reshaping.END)
    return b.narrow(call.x, op.axis, span.start, span.stop)


def crop_like(b: Builder, op: reshaping.CropLike, call: Call) -> str:
    offsets = op.offsets[-len(call.shapes[0]) :]
    stops = [at + n for at, n in zip(offsets, call.output_shape[-len(offsets) :], strict=True)]
    return b("Slice", call.x, offsets, stops, range(-len(offsets), 0))


def pad(b: Builder, op: reshaping.Pad, call: Call) -> str:
    before, after = zip(
        *[(0, 0)] * (len(call.shapes[0]) + 1 - len(op.sides)), *op.sides, strict=True
    )
    return b("Pad", call.x, [*before, *after], op.value, mode=_PADDINGS[op.mode])


def eltwise(b: Builder, op: ops.Eltwise, call: Call) -> str:
    terms = list(map(b.affine, call.inputs, op.factors or [1] * len(call.inputs)))
    if op.axis is not None:
        ones = [1] * (len(call.shapes[0]) - op.axis - len(call.shapes[1]))
        terms[1] = b.reshape(terms[1], *call.shapes[1], *ones)
    if op.broadcast and op.operation == "product":
        terms.reverse()  # A gate comes first, and runtimes expect it second.
    return reduce(lambda so_far, term: b(_BINARY[op.operation], so_far, term), terms)


def scale(b: Builder, op: arithmetic.Scale, call: Call) -> str:
    x = call.x
    for key, kind in (("factor", "Mul"), ("bias", "Add")):
        if key in call.tensors:
            x = b(kind, x, lined_up(call.array(key), call, op.axis))
    return x


def power(b: Builder, op: arithmetic.Power, call: Call) -> str:
    base = b.affine(call.x, op.scale, op.shift)
    return base if op.power == 1 else b("Pow", base, op.power)


def normalize(b: Builder, op: ssd.Normalize, call: Call) -> str:
    """OpenVINO knows this spelling and makes one layer of it."""
    axes = range(1, len(call.shapes[0]) + 1 if op.whole_sample else 2)
    norm = b("Sqrt", b("Add", b("ReduceSum", b("Pow", call.x, 2), axes), op.eps))
    return b("Mul", b("Div", call.x, norm), lined_up(call.array("scale"), call)[None])


def group_norm(b: Builder, op: arithmetic.GroupNorm, call: Call) -> str:
    runs, neutral = b.reshape(call.x, op.groups, -1), (np.ones(op.groups), np.zeros(op.groups))
    return b.reshape(b("InstanceNormalization", runs, *neutral, epsilon=op.eps), *call.shapes[0])


def batch_norm(b: Builder, op: ops.BatchNorm | arithmetic.CountedBatchNorm, call: Call) -> str:
    x = call.x
    if op.mixes_samples:
        axes = [0, *range(2, len(call.shapes[0]) + 1)]
        x = b("Sub", x, b("ReduceMean", x, axes))
        x = b("Div", x, b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), axes), op.eps)))
    factor, shift = factor_and_shift(op, {key: call.array(key) for key in call.tensors})
    return b("Add", b("Mul", x, lined_up(factor, call)), lined_up(shift, call))


def lined_up(part: Array, call: Call, axis: int = 1) -> Array:
    """`part` shaped to broadcast over the input from `axis` on."""
    ones = [1] * (len(call.shapes[0]) + 1 - axis - part.ndim)
    return part.reshape(*part.shape, *ones) if part.ndim else part


ONNX: dict[type[Op], Callable[[Builder, Any, Call], str]] = {
    ops.Activation: lambda b, op, call: call.x,
    ops.BatchNorm: batch_norm,
    ops.Conv: conv,
    ops.Linear: lambda b, _, call: b("Gemm", call.x, *call.tensors.values(), transB=1),
    ops.Pool: pool,
    ops.GlobalPool: lambda b, op, call: b(
        "GlobalMaxPool" if op.mode == "max" else "GlobalAveragePool", call.x
    ),
    ops.Concat: concat,
    ops.Add: lambda b, _, call: add(b, call.inputs, call.shapes),
    ops.Eltwise: eltwise,
    ops.Upsample: upsample,
    ops.Softmax: softmax,
    maps.Deconv: deconv,
    maps.PoolIndices: pool_indices,
    maps.LocalResponse: local_response,
    maps.ShuffleChannels: shuffle_channels,
    maps.Local: local,
    maps.SumPool: sum_pool,
    maps.ChannelMax: channel_max,
    maps.WeightedAdd: weighted_add,
    maps.SpaceToDepth: space_to_depth,
    maps.DepthToSpace: depth_to_space,
    maps.Crop: crop,
    reshaping.Reshape: reshape,
    reshaping.Permute: lambda b, op, call: b(
        "Transpose", call.x, perm=op.axes(len(call.shapes[0]))
    ),
    reshaping.Slice: piece,
    reshaping.CropLike: crop_like,
    arithmetic.Dense: dense,
    arithmetic.CountedBatchNorm: batch_norm,
    arithmetic.Scale: scale,
    arithmetic.PRelu: lambda b, _, call: b("PRelu", call.x, lined_up(call.array("slope"), call)),
    arithmetic.Elu: lambda b, op, call: b.affine(b("Elu", call.x, alpha=float(op.alpha)), op.gain),
    arithmetic.Power: power,
    arithmetic.Unary: lambda b, op, call: b(op.function.title(), call.x),
    arithmetic.Reduce: lambda b, op, call: b(f"Reduce{op.function.title()}", call.x, op.axes),
    arithmetic.MatMul: lambda b, _, call: b("MatMul", *call.inputs),
    arithmetic.Attention: attention,
    arithmetic.Constant: constant,
    reshaping.Narrow: lambda b, op, call: b.narrow(call.x, op.axis, op.start, op.stop, op.step),
    reshaping.Expand: lambda b, op, call: b("Expand", call.x, op.sizes),
    reshaping.Pad: pad,
    maps.Resize: resize,
    arithmetic.LayerNorm: lambda b, op, call: b(
        "LayerNormalization", call.x, *call.tensors.values(), axis=-len(op.size), epsilon=op.eps
    ),
    arithmetic.GroupNorm: group_norm,
    ssd.Normalize: normalize,
    ssd.PriorBox: lambda b, op, call: boxes.priors(b, op, *call.shapes),
    ssd.JoinPriors: lambda b, _, call: b.join(call.inputs, 2),
}
"""Each row stops before the operation's activation. Heads are in `boxes`, and losses have none."""
