"""The ONNX operators on feature maps. One with a single spatial axis gets a height of 1."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from halfstep.formats.arrays import Array
from halfstep.formats.builder import GraphBuilder, Operand, require
from halfstep.formats.onnx.reading.call import Call, Row
from halfstep.ir import maps, ops
from halfstep.ir.graph import Shape, ShapeError


class Inconsistent(ShapeError):
    """No runtime could run this node, though ONNX's shape inference lets it pass."""


@dataclass(frozen=True)
class _Window:
    kernel: ops.Pair
    stride: ops.Pair
    dilation: ops.Pair
    padding: ops.Padding


def _pair(values: Any, missing: int) -> ops.Pair:
    first, second = (missing, *values)[-2:]
    return first, second


def _window(call: Call, kernel: Shape) -> _Window:
    sides, rank = call[0].shape[2:], len(kernel)
    stride, dilation = (call.get(name, (1,) * rank) for name in ("strides", "dilations"))
    pads, auto = call.get("pads", (0,) * 2 * rank), call.get("auto_pad") or "NOTSET"
    require(rank in (1, 2) and len(sides) == len(stride) == len(dilation) == rank == len(pads) / 2)
    require(min(*kernel, *stride, *dilation) > 0 and min(pads) >= 0)
    require(max(*stride, *dilation, *pads) < 1 << 12)
    require(auto in ("NOTSET", "SAME_UPPER", "SAME_LOWER") or (auto == "VALID" and not any(pads)))
    if auto.startswith("SAME"):
        needed = [
            (-(-x // s) - 1) * s + k - x for x, s, k in zip(sides, stride, kernel, strict=True)
        ]
        # ONNX Runtime shifts a window that would need to lose more than one cell.
        require(max(dilation) == 1 and min(needed) >= -1 and call.node.kind != "ConvTranspose")
        before = [(max(each, 0) + (auto == "SAME_LOWER")) // 2 for each in needed]
        pads = (*before, *(max(each, 0) - x for each, x in zip(needed, before, strict=True)))
    (top, left), (bottom, right) = _pair(pads[:rank], 0), _pair(pads[rank:], 0)
    return _Window(
        _pair(kernel, 1), _pair(stride, 1), _pair(dilation, 1), (top, bottom, left, right)
    )


def _planar(b: GraphBuilder, x: Operand) -> Operand:
    return b.reshape(x, (*x.shape[:2], *_pair(x.shape[2:], 1)))


def _as_input(b: GraphBuilder, y: Operand, call: Call) -> Operand:
    return y if len(call[0].shape) == 4 else b.reshape(y, (*y.shape[:2], y.shape[3]))


def _conv(b: GraphBuilder, call: Call) -> Operand:
    x, weight, groups = call[0], call[1], call.get("group", 1)
    kernel, transposed = weight.shape[2:], call.node.kind == "ConvTranspose"
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if channels != x.shape[1]:
        raise Inconsistent(f"its weights are for {channels} channels, and it is given {x.shape[1]}")
    if (stated := call.get("kernel_shape", kernel)) != kernel:
        raise Inconsistent(f"its kernel_shape is {list(stated)}, and its weights' {list(kernel)}")
    w, operands = _window(call, kernel), (_planar(b, x), _planar(b, weight), call.optional(2))
    if not transposed:
        return _as_input(b, b.conv(*operands, w.stride, w.padding, w.dilation, groups), call)
    extra = _pair(call.get("output_padding", (0, 0)), 0)
    require(all(0 <= more < step for more, step in zip(extra, w.stride, strict=True)))
    top, bottom, left, right = w.padding
    rows, columns = min(top, bottom), min(left, right)
    y = b.conv(*operands, w.stride, (rows, rows, columns, columns), w.dilation, groups, extra)
    cut = [(rows - top, rows - bottom), (columns - left, columns - right)]
    return _as_input(b, b.pad(y, cut, "constant"), call)


def _pool(b: GraphBuilder, call: Call) -> Operand:
    w, x, ceil = _window(call, call.get("kernel_shape")), _planar(b, call[0]), call.get("ceil_mode")
    is_max = call.node.kind == "MaxPool"
    op = ops.Pool("max" if is_max else "mean", w.kernel, w.stride, w.padding, None, w.dilation)
    call.get("storage_order")  # Of the indices, which no row gives.
    require(is_max or w.dilation == (1, 1))
    require(not ceil or (call.get("auto_pad") or "NOTSET") == "NOTSET")
    size = []
    for axis in (0, 1):
        side, (before, after) = x.shape[2 + axis], w.padding[2 * axis : 2 * axis + 2]
        room, step = side + before + after - op.reach[axis], w.stride[axis]
        require(room >= 0 and max(before, after) < w.kernel[axis])
        last = -(-room // step) if ceil else room // step
        size.append(last + (last * step < side + before))
    return _as_input(b, b.pool(op, x, tuple(size), bool(call.get("count_include_pad"))), call)


def _resize(b: GraphBuilder, call: Call) -> Operand:
    """Its modes are told apart by the pixels that they read, since many coincide at one size."""
    x, old = call[0], call.opset < 11
    axes = [range(4)[axis] for axis in call.get("axes", range(4))]
    factors: Array = np.ones(4, np.float32)
    sizes = np.array(x.shape)
    if scales := call.numbers("scales", 1 if old else 2):
        factors[axes] = np.reshape(scales, len(axes))
        sizes = (sizes.astype(np.float32) * factors).astype(np.int64)
    else:
        sizes[axes] = np.reshape(call.numbers("sizes", 3), len(axes))
        factors = sizes.astype(np.float32) / np.array(x.shape, np.float32)
    require(len(x.shape) == 4 and factors[0] == 1 and sizes.min() > 0 and sizes.max() < 1 << 20)
    require(not call.get("antialias") and not call.get("exclude_outside"))
    require(call.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    call.get("cubic_coeff_a"), call.get("extrapolation_value")
    order = [0, 1, 2, 3] if factors[1] == 1 else [0, 3, 1, 2]
    require(factors[order[1]] == 1)
    transform = call.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    mode, rounding = call.get("mode", "nearest"), call.get("nearest_mode", "round_prefer_floor")
    require(not old or factors.min() >= 1)

    def reads_as(other: str) -> bool:
        for axis in order[2:]:
            side, size = x.shape[axis], int(sizes[axis])
            theirs = _sources(transform, side, size, factors[axis])
            if mode == "nearest":
                theirs = _ROUNDINGS["floor" if old else rounding](theirs)
                ours = np.arange(size) * side // size
                in_floats = np.arange(size, dtype=np.float32) * (
                    np.float32(side) / np.float32(size)
                )
                require((np.floor(in_floats) == ours).all())
            else:
                ours = _sources(other, side, size, np.float32(size / side))
            if np.abs(theirs.clip(0, side - 1) - ours.clip(0, side - 1)).max() > 1e-4:
                return False
        return True

    require(mode in ("nearest", "linear"))
    corners = not reads_as("half_pixel")
    require(not corners or (mode == "linear" and reads_as("align_corners")))
    size = _pair(sizes[order].tolist(), 1)
    op = maps.Resize("nearest" if mode == "nearest" else "bilinear", size, None, corners)
    return b.permute(b.resize(op, b.permute(x, order)), np.argsort(order).tolist())


def _sources(transform: str, side: int, size: int, factor: np.float32) -> Array:
    """Where each place of the output lies in the input, in ONNX Runtime's FP32 arithmetic."""
    at = np.arange(size, dtype=np.float32)
    if factor == 1:
        return at
    return {
        "asymmetric": at / factor,
        "half_pixel": (at + 0.5) / factor - 0.5,
        "pytorch_half_pixel": (at + 0.5) / factor - 0.5 if size > 1 else 0 * at,
        "tf_half_pixel_for_nn": (at + 0.5) / factor,
        "align_corners": at * (side - 1) / max(size - 1, 1),
    }[transform]


_ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _local_response(b: GraphBuilder, call: Call) -> Operand:
    require(call.get("size") % 2 and 0 < call.get("size") < 4096)
    settings = (call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0))
    return b.on_map(maps.LocalResponse(call.get("size"), *settings), call[0])


def _global_pool(function: str) -> Row:
    def row(b: GraphBuilder, call: Call) -> Operand:
        require(len(call[0].shape) > 2)
        return b.reduce(function, call[0], range(2, len(call[0].shape)))

    return row


ROWS: dict[str, Row] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "LRN": _local_response,
}
