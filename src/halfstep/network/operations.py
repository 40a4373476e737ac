"""The reference back end: each operation in plain PyTorch. Every other is tested against it.

The operations that have submodules are in `layers`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.detection.decode import head_output
from halfstep.errors import HalfstepError
from halfstep.ir import arithmetic, decoded, heads, losses, maps, ops, reshaping, ssd
from halfstep.ir.graph import Op
from halfstep.ir.opaque import Opaque
from halfstep.network import ssd as on_priors
from halfstep.network.activations import activate, at_least_fp32
from halfstep.network.losses import measure

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    # `maximum` would split the gradient of a tie, and ties are the rule after a ReLU.
    "max": lambda best, x: torch.where((x >= best) | x.isnan(), x, best),
    "min": torch.minimum,
    "difference": torch.sub,
    "quotient": torch.div,
    "power": torch.pow,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def pool(op: ops.Pool, x: Tensor) -> Tensor:
    if op.border is not None:
        return _bordered_pool(op, op.border, x)
    top, bottom, left, right = op.padding
    for ceil_mode in (False, True):
        if op.is_plain and _own_padding_serves(op, x.shape[1:], ceil_mode):
            window = (op.kernel, op.stride, (top, left))
            if op.mode == "max":
                return F.max_pool2d(x, *window, ceil_mode=ceil_mode)
            return F.avg_pool2d(x, *window, ceil_mode=ceil_mode, count_include_pad=False)
    sides = (left, right, top, bottom)
    if op.mode == "max":
        return F.max_pool2d(F.pad(x, sides, value=-torch.inf), op.kernel, op.stride, 0, op.dilation)
    means, inside = (
        F.avg_pool2d(F.pad(each, sides), op.kernel, op.stride)
        for each in (x, torch.ones_like(x[:1, :1]))
    )
    return means / inside


def _own_padding_serves(op: ops.Pool, shape: Sequence[int], ceil_mode: bool) -> bool:
    """Whether PyTorch's even padding, which needs no copy, gives the same windows."""
    for axis in (0, 1):
        size, kernel, stride = shape[1 + axis], op.kernel[axis], op.stride[axis]
        before, after = op.padding[2 * axis : 2 * axis + 2]
        last = (size + 2 * before - kernel + (stride - 1 if ceil_mode else 0)) // stride
        if ceil_mode and last * stride >= size + before:
            last -= 1  # PyTorch drops a window that starts in the padding.
        if 2 * before > kernel or last != (size + before + after - kernel) // stride:
            return False
    return True


def _bordered_pool(op: ops.Pool, border: ops.Pair, x: Tensor) -> Tensor:
    rows, columns = border
    x = F.pad(x, (columns, columns, rows, rows))
    pooled = pool(replace(op, border=None), x)
    # The windows that start past the end, which can only be the last of a row or column.
    (down, across), (height, width) = op.stride, pooled.shape[2:]
    inside = pooled[:, :, : -(-x.shape[2] // down), : -(-x.shape[3] // across)]
    if inside.shape == pooled.shape:
        return pooled
    missing = (0, width - inside.shape[3], 0, height - inside.shape[2])
    return F.pad(inside, missing, value=torch.finfo(x.dtype).min if op.mode == "max" else 0)


def pool_indices(op: maps.PoolIndices, x: Tensor) -> Tensor:
    top, bottom, left, right = op.pool.padding
    padded = F.pad(x.detach(), (left, right, top, bottom), value=-torch.inf)
    best, found = F.max_pool2d(padded, op.pool.kernel, op.pool.stride, return_indices=True)
    row, column = found // padded.shape[3] - top, found % padded.shape[3] - left
    return torch.where(best == -torch.inf, -1, row * x.shape[3] + column).float()


def local_response(op: maps.LocalResponse, x: Tensor) -> Tensor:
    wide = at_least_fp32(x)  # The square of anything above 256 overflows FP16.
    squares, reach = wide.square(), op.size // 2
    if op.across_channels:
        padded = F.pad(squares, (0, 0, 0, 0, reach, reach))
        shifted = (padded.narrow(1, start, x.shape[1]) for start in range(op.size))
        means = reduce(torch.add, shifted) / op.size
    else:
        means = F.avg_pool2d(squares, op.size, stride=1, padding=reach)
    return (wide * (op.k + op.alpha * means) ** -op.beta).to(x.dtype)


def blur(op: maps.Antialiased, x: Tensor) -> Tensor:
    if op.taps == 3:  # [1, 2, 1] / 4 is two means of neighbours in a row.
        x = F.avg_pool2d(x, 2, stride=1, padding=1)
    return F.avg_pool2d(x, 2, op.stride)


def channel_max(op: maps.ChannelMax, x: Tensor) -> Tensor:
    if short := -x.shape[1] % op.channels:
        x = F.pad(x, (0, 0, 0, 0, 0, short), value=-torch.inf)
    # max, unlike amax, sends the gradient of a tie to one channel.
    return in_layout_of(x, x.unflatten(1, (-1, op.channels)).max(1).values)


def add(inputs: Sequence[Tensor]) -> Tensor:
    """The sum in the first input's shape, over the channels and pixels that each other shares."""
    total = inputs[0]
    for x in inputs[1:]:
        if x.shape[1] > total.shape[1]:
            x = x[:, : total.shape[1]]
        if x.shape == total.shape:
            total = total + x
            continue
        skip, spread = max(x.shape[2] // total.shape[2], 1), max(total.shape[2] // x.shape[2], 1)
        rows, columns = min(x.shape[2], total.shape[2]), min(x.shape[3], total.shape[3])
        total = total.to(torch.promote_types(total.dtype, x.dtype), copy=True)
        target = total[:, : x.shape[1], : rows * spread : spread, : columns * spread : spread]
        target += x[:, :, : rows * skip : skip, : columns * skip : skip]
    return total


def upsample(op: ops.Upsample, x: Tensor) -> Tensor:
    scaled = x if op.scale == 1 else x * op.scale
    return F.interpolate(scaled, size=(x.shape[2] * op.factor, x.shape[3] * op.factor))


def space_to_depth(op: maps.SpaceToDepth, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, op.block
    rows, columns = (height, width) if op.reinterpret else (height // block, width // block)
    moved = x.reshape(batch, -1, rows, block, columns, block).permute(0, 3, 5, 1, 2, 4)
    shape = (batch, channels * block**2, height // block, width // block)
    return in_layout_of(x, moved.reshape(shape))


def depth_to_space(op: maps.DepthToSpace, x: Tensor) -> Tensor:
    (batch, channels, height, width), block = x.shape, op.block
    rows, columns = (height * block, width * block) if op.reinterpret else (height, width)
    moved = x.reshape(batch, block, block, -1, rows, columns).permute(0, 3, 4, 1, 5, 2)
    shape = (batch, channels // block**2, height * block, width * block)
    return in_layout_of(x, moved.reshape(shape))


def crop(op: maps.Crop, x: Tensor, training: bool = False) -> Tensor:
    spare = (x.shape[2] - op.size[0], x.shape[3] - op.size[1])
    top, left = (int(torch.randint(room + 1, ())) if training else room // 2 for room in spare)
    window = x[:, :, top : top + op.size[0], left : left + op.size[1]]
    if training and op.flip and torch.rand(()) < 0.5:
        window = window.flip(3)
    return window * op.scale + op.shift


def shuffle_channels(op: maps.ShuffleChannels, x: Tensor) -> Tensor:
    return in_layout_of(x, x.unflatten(1, (op.groups, -1)).transpose(1, 2).flatten(1, 2))


def resize(op: maps.Resize, x: Tensor) -> Tensor:
    size = None if op.factors else op.size
    return F.interpolate(x, size, op.factors, op.mode, op.align_corners or None)


def local(op: maps.Local, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    patches = F.unfold(x, op.kernel, padding=op.padding, stride=op.stride)
    sums = torch.einsum("nip,pfi->nfp", patches, weight.to(x.dtype))
    return activate(
        in_layout_of(x, sums.reshape(-1, *bias.shape) + bias.to(x.dtype)), op.activation
    )


def weighted_add(op: maps.WeightedAdd, *inputs: Tensor, terms: Tensor) -> Tensor:
    weights = at_least_fp32(terms).view(len(inputs), -1, 1, 1)
    if op.normalization != "none":
        fixed, relu = weights.detach(), op.normalization == "relu"
        sizes = fixed.clamp(min=0.001) if relu else (fixed - fixed.amax(0)).exp()
        # Darknet hands each raw weight the gradient of its normalised value.
        weights = sizes / (1e-4 + sizes.sum(0)) + (weights - fixed)
    weighted = [
        x[:, : inputs[0].shape[1]] * weight[: x.shape[1]].to(x.dtype)
        for x, weight in zip(inputs, weights, strict=True)
    ]
    return activate(add(weighted), op.activation)


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    channels_last = x.stride(1) == 1
    return result.contiguous(memory_format=torch.channels_last) if channels_last else result


def dropout(op: ops.Dropout, x: Tensor) -> Tensor:
    """On a CPU, PyTorch draws 64 bits for each value, on one thread. Here four share them."""
    levels = 1 << 16
    dropped = round(op.probability * levels)
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < dropped < levels:
        return F.dropout(x, op.probability)
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    bits = x.new_empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    kept = (bits.view(torch.int16)[: x.numel()] >= dropped - levels // 2).view(torch.uint8)
    gains = kept.to(x.dtype).mul_(levels / (levels - dropped))
    return x * gains.view([x.shape[axis] for axis in order]).movedim([*range(x.dim())], order)


def eltwise(op: ops.Eltwise, *inputs: Tensor) -> Tensor:
    if op.axis is not None:
        inputs = inputs[0], lined_up(inputs[1], inputs[0], op.axis)
    if op.factors:
        inputs = tuple(x * factor for x, factor in zip(inputs, op.factors, strict=True))
    if op.broadcast and op.operation == "product":
        inputs = inputs[::-1]  # The result takes the layout of the first, and a gate has none.
    return activate(reduce(_BINARY[op.operation], inputs), op.activation)


def concat(op: ops.Concat, *inputs: Tensor) -> Tensor:
    if op.parts > 1:
        inputs = tuple(x.chunk(op.parts, 1)[op.part] for x in inputs)
    return torch.cat(inputs, op.axis) if len(inputs) > 1 else inputs[0]


def softmax(op: ops.Softmax, x: Tensor) -> Tensor:
    function, wide = F.log_softmax if op.log else F.softmax, at_least_fp32(x)
    if op.axis is not None:
        return function(wide if op.temperature == 1 else wide / op.temperature, op.axis)
    return function(wide.reshape(x.shape[0], op.groups, -1) / op.temperature, 2).reshape(x.shape)


def piece(op: reshaping.Slice, x: Tensor) -> Tensor:
    span = op.span(x.shape[op.axis])
    return x.narrow(op.axis, span.start, len(span))


def narrow(op: reshaping.Narrow, x: Tensor) -> Tensor:
    return x[(*[slice(None)] * op.axis, slice(op.start, op.stop, op.step))]


def crop_like(op: reshaping.CropLike, x: Tensor, model: Tensor) -> Tensor:
    for axis, offset in enumerate(op.offsets, start=-len(op.offsets)):
        x = x.narrow(axis, offset, model.shape[axis])
    return x


def pad(op: reshaping.Pad, x: Tensor) -> Tensor:
    return F.pad(x, [size for pair in reversed(op.sides) for size in pair], op.mode, op.value)


def reduced(op: arithmetic.Reduce, x: Tensor) -> Tensor:
    return _REDUCTIONS[op.function](x, op.axes, keepdim=True)


def dense(op: arithmetic.Dense, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight.T if op.transposed else weight
    # In FP32, since PyTorch's 16-bit matmuls are many times slower on most CPUs.
    wide = x.flatten(op.axis).to(weight.dtype) if x.is_cpu else x.flatten(op.axis)
    bias = None if bias is None else bias.to(wide.dtype)
    return activate(F.linear(wide, weight.to(wide.dtype), bias), op.activation).to(x.dtype)


def scale(
    op: arithmetic.Scale, x: Tensor, factor: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    x = x if factor is None else x * lined_up(factor, x, op.axis)
    return x if bias is None else x + lined_up(bias, x, op.axis)


def lined_up(part: Tensor, whole: Tensor, axis: int) -> Tensor:
    """`part` in the type of `whole`, shaped to broadcast over it starting at `axis`."""
    if part.shape != whole.shape[axis : axis + part.dim()]:
        raise HalfstepError(
            f"cannot line sizes {list(part.shape)} up with {list(whole.shape)} from axis {axis} "
            "on. Use the batch sizes that the network declares."
        )
    trailing = (1,) * (whole.dim() - axis - part.dim())
    return part.reshape((*part.shape, *trailing)).to(whole.dtype)


REFERENCE: dict[type[Op], Callable[..., Tensor]] = {
    **dict.fromkeys((ops.Identity, ops.Dropout, ops.Cost), lambda _, x: x),
    ops.Activation: lambda op, x: activate(x, op),
    ops.GlobalPool: lambda op, x: (
        x.mean((2, 3), keepdim=True) if op.mode == "mean" else F.max_pool2d(x, x.shape[2:])
    ),
    ops.Concat: concat,
    ops.Add: lambda op, *inputs: activate(add(inputs), op.activation),
    ops.Eltwise: eltwise,
    ops.Upsample: upsample,
    ops.Softmax: softmax,
    maps.PoolIndices: pool_indices,
    maps.LocalResponse: local_response,
    maps.ShuffleChannels: shuffle_channels,
    maps.Local: local,
    maps.Antialiased: lambda op, x: blur(op, pool(op.op, x)),
    maps.SumPool: lambda op, x: F.avg_pool2d(x, op.factor) * (op.factor**2 * op.scale),
    maps.ChannelMax: channel_max,
    maps.WeightedAdd: weighted_add,
    maps.SpaceToDepth: space_to_depth,
    maps.DepthToSpace: depth_to_space,
    maps.Crop: crop,
    reshaping.Reshape: lambda op, x: x.reshape(op.applied_to(tuple(x.shape))),
    reshaping.Permute: lambda op, x: x.permute(op.axes(x.dim() - 1)),
    reshaping.Slice: piece,
    reshaping.CropLike: crop_like,
    arithmetic.Dense: dense,
    arithmetic.Scale: scale,
    arithmetic.PRelu: lambda _, x, slope: F.prelu(x, slope.to(x.dtype)),
    arithmetic.Elu: lambda op, x: op.gain * F.elu(x, op.alpha),
    arithmetic.Power: lambda op, x: ((op.shift + op.scale * at_least_fp32(x)) ** op.power).to(
        x.dtype
    ),
    arithmetic.Detach: lambda _, x: x.detach(),
    arithmetic.Unary: lambda op, x: getattr(torch, op.function)(x),
    arithmetic.Reduce: reduced,
    arithmetic.MatMul: lambda _, left, right: left @ right,
    arithmetic.Attention: lambda op, q, k, v, mask=None: F.scaled_dot_product_attention(
        q, k, v, mask, scale=op.scale
    ),
    arithmetic.Constant: lambda op, x, value: value.expand(len(x), *op.size),
    reshaping.Narrow: narrow,
    reshaping.Expand: lambda op, x: x.expand(*map(max, op.sizes, x.shape)),
    reshaping.Pad: pad,
    maps.Resize: resize,
    arithmetic.LayerNorm: lambda op, x, weight, bias: F.layer_norm(
        x.to(weight.dtype), op.size, weight, bias, op.eps
    ).to(x.dtype),
    arithmetic.GroupNorm: lambda op, x: F.group_norm(x, op.groups, eps=op.eps),
    ssd.Normalize: on_priors.normalize,
    ssd.PriorBox: on_priors.priors,
    ssd.JoinPriors: lambda _, *inputs: torch.cat(inputs, 2),
    ssd.MultiBoxLoss: on_priors.loss,
    ssd.Ssd: on_priors.detections,
    heads.AnchorFree: head_output,
    **dict.fromkeys((heads.Yolo, heads.GaussianYolo, heads.Region, heads.Grid), head_output),
    **dict.fromkeys(
        (losses.CrossEntropy, losses.SquaredError, losses.Accuracy),
        lambda op, x, targets: measure(op, at_least_fp32(x), targets),
    ),
    decoded.DecodedBoxes: lambda _, first, *others: first,
    Opaque: lambda op, *inputs: op.function(*inputs),
}
"""Functions of the operation, its inputs and, by name, its tensors."""

IN_TRAINING: dict[type[Op], Callable[..., Tensor]] = {
    **REFERENCE,
    ops.Dropout: dropout,
    maps.Crop: partial(crop, training=True),
}
