"""ATen's calls as calls of the graph builder. A row raises `Unsupported` for what it lacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, get_args

import numpy as np
import torch
from torch import fx

from halfstep.formats.builder import GraphBuilder, Operand, Value, require
from halfstep.ir import arithmetic, maps, ops, reshaping
from halfstep.ir.graph import Op, Shape
from halfstep.ir.passes import MASKED


@dataclass(frozen=True)
class AtenCall:
    node: fx.Node
    name: str
    given: dict[str, Any]
    """The arguments, by their names in the schema."""
    operand: Callable[[Any], Any]
    """Makes a tensor or a number an `Operand`, and leaves None."""

    def __getitem__(self, key: str) -> Any:
        return self.operand(self.given.get(key))

    @property
    def x(self) -> Any:
        return self[next(iter(self.given))]

    @property
    def other(self) -> Any:
        return self[[*self.given][1]]

    @property
    def shape(self) -> Shape:
        """Of the result, or of the first of several."""
        result = self.node.meta["val"]
        return tuple((result[0] if isinstance(result, tuple | list) else result).shape)

    @property
    def axes(self) -> Sequence[int]:
        """Those that it reduces."""
        dim = self.given.get("dim")
        return [dim] if isinstance(dim, int) else dim or range(len(self.x.shape))


Row = Callable[[GraphBuilder, AtenCall], Any]
"""Gives an `Operand`, or a list of the first results of a call that has several."""


def _applying(op: Op) -> Row:
    return lambda b, call: b.apply(op, call.x)


def _arithmetic(b: GraphBuilder, call: AtenCall) -> Operand:
    require(not call.given.get("rounding_mode"))
    left, right = (call.other, call.x) if call.name == "rsub" else (call.x, call.other)
    if (alpha := call.given.get("alpha", 1)) != 1:
        right = b.affine(right, alpha) if isinstance(right, Value) else np.asarray(right * alpha)
    return b.eltwise(_BINARY[call.name], left, right)


def _elu(b: GraphBuilder, call: AtenCall) -> Operand:
    require(call.given["input_scale"] == 1)
    return b.apply(arithmetic.Elu(call.given["alpha"], call.given["scale"]), call.x)


def _softplus(b: GraphBuilder, call: AtenCall) -> Operand:
    require(call.given["threshold"] >= 20)
    beta = call.given["beta"]
    return b.affine(b.apply(ops.Activation("softplus"), b.affine(call.x, beta)), 1 / beta)


def _reduce(b: GraphBuilder, call: AtenCall) -> Operand | list[Operand]:
    if "other" in call.given:
        return b.eltwise(call.name, call.x, call.other)
    result = b.reshape(b.reduce(call.name.removeprefix("a"), call.x, call.axes), call.shape)
    return [result] if call.name in ("max", "min") and "dim" in call.given else result


def _variance(b: GraphBuilder, call: AtenCall) -> Operand:
    count = prod(call.x.shape[axis] for axis in call.axes)
    correction = call.given.get("unbiased", call.given.get("correction"))
    require(count > (correction := 1 if correction is None else correction))
    centred = b.eltwise("difference", call.x, b.reduce("mean", call.x, call.axes))
    squares = b.reduce("mean", b.apply(arithmetic.Power(2.0), centred), call.axes)
    variance = b.reshape(b.affine(squares, count / (count - correction)), call.shape)
    return variance if call.name == "var" else b.apply(arithmetic.Unary("sqrt"), variance)


def _vector_norm(b: GraphBuilder, call: AtenCall) -> Operand:
    require(call.given.get("ord", call.given.get("p")) == 2)
    squares = b.reduce("sum", b.apply(arithmetic.Power(2.0), call.x), call.axes)
    return b.reshape(b.apply(arithmetic.Unary("sqrt"), squares), call.shape)


def _add_product(b: GraphBuilder, call: AtenCall) -> Operand:
    require(call.given["beta"] == 1)
    left, right = (call[key] for key in [*call.given][1:3])
    return b.eltwise("sum", b.affine(b.matmul(left, right), call.given["alpha"]), call.x)


def _attention(b: GraphBuilder, call: AtenCall) -> Operand:
    given, query, key, mask = call.given, call["query"], call["key"], call["attn_mask"]
    require(not given.get("enable_gqa"))
    boolean = mask is not None and given["attn_mask"].meta["val"].dtype == torch.bool
    if given["is_causal"]:
        mask, boolean = np.tri(query.shape[-2], key.shape[-2]), True
    if isinstance(mask, np.ndarray):
        mask = np.where(mask, np.float32(0), MASKED) if boolean else mask.clip(min=MASKED)
        require((mask > MASKED).any(-1).all())  # PyTorch gives zeros for a row with no key.
    require(not (boolean and isinstance(mask, Value)))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    return b.attention(query, key, call["value"], scale, mask)


def _concat(b: GraphBuilder, call: AtenCall) -> Operand:
    parts, axis = list(map(call.operand, call.given["tensors"])), call.given["dim"]
    if call.name == "stack":
        shape = list(call.shape)
        shape[axis] = 1
        parts = [b.reshape(x, shape) for x in parts]
    return b.concat(parts, axis)


def _split(b: GraphBuilder, call: AtenCall) -> list[Operand]:
    x, pieces = call.x, call.node.meta["val"]
    axis = call.given["dim"] % len(x.shape)
    sizes = [1 if call.name == "unbind" else piece.shape[axis] for piece in pieces]
    if call.name != "unbind" and axis == 1 and b.is_map(x) and len(set(sizes)) == 1:
        # Equalisation and INT8 follow channels through this form.
        return [b.on_map(ops.Concat(len(sizes), part), x) for part in range(len(sizes))]
    spans = zip(pairwise(accumulate(sizes, initial=0)), pieces, strict=True)
    return [b.reshape(b.narrow(x, axis, *span), piece.shape) for span, piece in spans]


def _slice(b: GraphBuilder, call: AtenCall) -> Operand:
    given = call.given
    start = given.get("index", given.get("start")) or 0
    start = max(start + call.x.shape[given["dim"]], 0) if start < 0 else start
    stop = given["end"] if "end" in given else start + given.get("length", 1)
    stop = reshaping.END if stop is None else stop
    return b.reshape(b.narrow(call.x, given["dim"], start, stop, given.get("step", 1)), call.shape)


def _roll(b: GraphBuilder, call: AtenCall) -> Operand:
    require(call.given["dims"])
    x = call.x
    for axis, shift in zip(call.given["dims"], call.given["shifts"], strict=True):
        if cut := -shift % x.shape[axis]:
            x = b.concat([b.narrow(x, axis, cut, reshaping.END), b.narrow(x, axis, 0, cut)], axis)
    return x


def _transpose(b: GraphBuilder, call: AtenCall) -> Operand:
    order = list(range(len(call.shape)))
    one, other = call.given.get("dim0", -2), call.given.get("dim1", -1)
    require(len(order) > 1)
    order[one], order[other] = order[other], order[one]
    return b.permute(call.x, order)


def _pad(b: GraphBuilder, call: AtenCall) -> Operand:
    sizes, mode = call.given["pad"], call.given.get("mode", "constant")
    sides = list(zip(sizes[-2::-2], sizes[::-2], strict=True))
    return b.pad(call.x, sides, mode, float(call.given["value"] or 0))


def _pixel_shuffle(b: GraphBuilder, call: AtenCall) -> Operand:
    *outer, _, height, width = call.x.shape
    if block := call.given.get("upscale_factor"):
        sizes, order = (call.shape[-3], block, block, height, width), (0, 1, 4, 2, 5, 3)
    else:
        block, (rows, columns) = call.given["downscale_factor"], call.shape[-2:]
        sizes, order = (call.x.shape[-3], rows, block, columns, block), (0, 1, 3, 5, 2, 4)
    return b.reshape(b.permute(b.reshape(call.x, (prod(outer), *sizes)), order), call.shape)


def _resize(b: GraphBuilder, call: AtenCall) -> Operand:
    given = call.given
    require(not given.get("scales_h") and not given.get("scales_w"))
    factors, corners = given.get("scale_factors"), bool(given.get("align_corners"))
    mode: Any = "bilinear" if "bilinear" in call.name else "nearest"
    size = (1, 1) if factors else _pair(call.shape[2:])
    return b.resize(maps.Resize(mode, size, tuple(factors) if factors else None, corners), call.x)


def _conv(b: GraphBuilder, call: AtenCall) -> Operand:
    """One axis is taken as the width of a map with one row."""
    given, x, weight = call.given, call.x, call["weight"]
    require(len(x.shape) == len(weight.shape) <= 4)
    flat = len(x.shape) == 3
    x, weight = (b.reshape(y, (*y.shape[:2], *[1] * flat, *y.shape[2:])) for y in (x, weight))

    def per_axis(key: str, neutral: int) -> ops.Pair:
        rows, columns = _pair(given[key] or neutral)
        return neutral if flat else rows, columns

    dilation = per_axis("dilation", 1)
    if isinstance(given["padding"], str):
        reach = ops.dilated(_pair(weight.shape[2:]), dilation)
        rows, columns = ((size - 1) * (given["padding"] == "same") for size in reach)
    else:
        rows, columns = (2 * size for size in per_axis("padding", 0))
    padding = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    transposed = given.get("transposed", "transpose" in call.name)
    extra = per_axis("output_padding", 0) if transposed else None
    window = (per_axis("stride", 1), padding, dilation, given["groups"], extra)
    return b.reshape(b.conv(x, weight, call["bias"], *window), call.shape)


def _pool(b: GraphBuilder, call: AtenCall) -> Operand:
    given = call.given
    require(not given.get("divisor_override"))
    kernel, (rows, columns) = _pair(given["kernel_size"]), _pair(given["padding"])
    window = (kernel, _pair(given["stride"] or kernel), (rows, rows, columns, columns))
    mode: Any = "max" if "max" in call.name else "mean"
    op = ops.Pool(mode, *window, dilation=_pair(given.get("dilation", 1)))
    return b.pool(op, call.x, call.shape[-2:], given.get("count_include_pad", False))


def _adaptive_pool(b: GraphBuilder, call: AtenCall) -> Operand | list[Operand]:
    mode: Any = "max" if "max" in call.name else "mean"
    x, count = call.x, len(call.given["output_size"])
    sides = list(zip(x.shape[-count:], call.shape[-count:], strict=True))
    if all(cells == 1 for _, cells in sides):
        x = b.reduce(mode, x, range(-count, 0))
    elif count == 2 and not any(size % cells for size, cells in sides):
        window = _pair([size // cells for size, cells in sides])
        x = x if window == (1, 1) else b.on_map(ops.Pool(mode, window, window), x)
    else:
        require(count == 2 and mode == "mean")
        rows, columns = (
            torch.adaptive_avg_pool1d(torch.eye(size, device="cpu"), cells).numpy()
            for size, cells in sides
        )
        x = b.matmul(rows.T, b.matmul(x, columns))
    return [x] if mode == "max" else x


def _batch_norm(b: GraphBuilder, call: AtenCall) -> Operand | list[Operand]:
    require(not call.given.get("training"))
    statistics = [call[key] for key in ("weight", "bias", "running_mean", "running_var")]
    result = b.batch_norm(call.x, statistics, call.given["eps"])
    return [result] if call.name.startswith("_") else result


def _group_norm(b: GraphBuilder, call: AtenCall) -> Operand | list[Operand]:
    if not call.given.get("use_input_stats", True):
        return _batch_norm(b, call)
    groups = call.given.get("num_groups", call.shape[1])
    return b.group_norm(call.x, groups, call["weight"], call["bias"], call.given["eps"])


def _pair(sizes: int | Sequence[int]) -> ops.Pair:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def _each(names: str, row: Row) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


_BINARY = {
    **{"add": "sum", "sub": "difference", "rsub": "difference", "mul": "product"},
    **{"div": "quotient", "pow": "power", "maximum": "max", "minimum": "min"},
    **{"clamp_min": "max", "clamp_max": "min"},
}
_ACTIVATIONS: dict[str, ops.Function] = {
    **{"relu": "relu", "relu6": "relu6", "silu": "swish", "mish": "mish", "tanh": "tanh"},
    **{"sigmoid": "logistic", "hardswish": "hardswish", "hardsigmoid": "hardsigmoid"},
}
WORTH_A_NODE: dict[str, Row] = {
    **_each("conv1d conv2d conv_transpose1d conv_transpose2d convolution", _conv),
    **_each("matmul bmm mm", lambda b, call: b.matmul(call.x, call.other)),
    **_each("addmm baddbmm", _add_product),
    **_each("avg_pool2d max_pool2d", _pool),
    **_each("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d", _adaptive_pool),
    **_each("upsample_nearest2d upsample_bilinear2d", _resize),
    "linear": lambda b, call: b.linear(call.x, call["weight"], call["bias"]),
    "scaled_dot_product_attention": _attention,
}
"""Any other call stays with PyTorch if all its inputs come from there, which saves copies."""

ATEN: dict[str, Row] = {
    **WORTH_A_NODE,
    **{name: _applying(ops.Activation(function)) for name, function in _ACTIVATIONS.items()},
    **{name: _applying(arithmetic.Unary(name)) for name in get_args(arithmetic.UnaryFunction)},
    "neg": _applying(arithmetic.Power(scale=-1.0)),
    "rsqrt": _applying(arithmetic.Power(-0.5)),
    "square": _applying(arithmetic.Power(2.0)),
    "selu": _applying(arithmetic.Elu(1.6732632423543772, 1.0507009873554805)),
    "elu": _elu,
    "softplus": _softplus,
    "leaky_relu": lambda b, call: b.apply(
        ops.Activation("leaky", call.given["negative_slope"]), call.x
    ),
    "gelu": lambda b, call: b.apply(
        ops.Activation("gelu" if call.given["approximate"] == "tanh" else "gelu_erf"), call.x
    ),
    "prelu": lambda b, call: b.prelu(call.x, b.expand(call.other, call.shape[1:2] or (1,))),
    "hardtanh": lambda b, call: b.clamp(call.x, call["min_val"], call["max_val"]),
    **_each("clamp clip", lambda b, call: b.clamp(call.x, call["min"], call["max"])),
    **dict.fromkeys(_BINARY, _arithmetic),
    "addcmul": lambda b, call: b.eltwise(
        "sum",
        call.x,
        b.affine(b.eltwise("product", call["tensor1"], call["tensor2"]), call.given["value"]),
    ),
    **_each("mean sum amax amin max min", _reduce),
    **_each("var std", _variance),
    **_each("norm linalg_vector_norm", _vector_norm),
    **_each(
        "softmax _softmax log_softmax _log_softmax",
        lambda b, call: b.softmax(call.x, call.given["dim"], "log" in call.name),
    ),
    **_each("batch_norm _native_batch_norm_legit_no_training", _batch_norm),
    **_each("group_norm instance_norm", _group_norm),
    "layer_norm": lambda b, call: b.layer_norm(
        call.x,
        tuple(call.given["normalized_shape"]),
        call["weight"],
        call["bias"],
        call.given["eps"],
    ),
    **_each(
        "contiguous clone detach alias to _to_copy type_as dropout feature_dropout alpha_dropout "
        "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
        lambda b, call: b.reshape(call.x, call.shape),
    ),
    **_each("expand expand_as broadcast_to", lambda b, call: b.expand(call.x, call.shape)),
    "permute": lambda b, call: b.permute(call.x, call.given["dims"]),
    **_each("transpose t mT", _transpose),
    **_each("cat concat concatenate stack", _concat),
    **_each("chunk split split_with_sizes unbind", _split),
    **_each("slice select narrow", _slice),
    "roll": _roll,
    **_each("pad constant_pad_nd", _pad),
    **_each("pixel_shuffle pixel_unshuffle", _pixel_shuffle),
    "channel_shuffle": lambda b, call: b.on_map(maps.ShuffleChannels(call.given["groups"]), call.x),
}
