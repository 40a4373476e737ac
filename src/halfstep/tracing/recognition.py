"""The native operation for a traced call. A call that has none stays with PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, algorithms
from halfstep.torch_compat import base_of
from halfstep.tracing.arrays import Activation, Arithmetic, Concat, Reshape, Select, Selection, Sum
from halfstep.tracing.attention import Attention, MatMul, Softmax
from halfstep.tracing.builder import Op
from halfstep.tracing.layers import Conv, LayerNorm, MaxPool, Norm, Resample
from halfstep.tracing.trace import Call, Value, normalized

_MOST_SCORES = 1 << 22
"""Of one head. Its backward pass keeps them twice, in each thread."""
_LONGEST_SIDE = 512
"""Of a matrix in a stack. Larger ones outgrow a core's caches, and BLAS is faster."""
_LARGEST_MAP = 1 << 18
"""Pixels. Finding the weights of a resizing takes a map for each row and column."""


def recognise(call: Call) -> Op | None:
    floats = all(each.dtype == torch.float32 and each.shape for each in call.outputs)
    rule = _RULES.get(call.function)
    if rule is None or not floats or any(each.dtype != torch.float32 for each in call.inputs):
        return None
    try:
        return rule(call, *call.args, **call.kwargs)
    except TypeError:  # Another of the function's signatures.
        return None


def _pair(sizes: Any) -> Any:
    return tuple(sizes) * (2 // len(sizes)) if isinstance(sizes, tuple | list) else (sizes, sizes)


def _conv(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Op | None:
    kernel, dilation = _pair(weight.shape[2:]), _pair(dilation)
    if isinstance(padding, str):
        padding = [
            (size - 1) * step * (padding == "same") / 2
            for size, step in zip(kernel, dilation, strict=True)
        ]
    if len(input.shape) != 4 or any(each % 1 for each in _pair(padding)):
        return None
    window: Any = (kernel, _pair(stride), tuple(map(int, _pair(padding))), dilation, groups)
    geometry = Geometry(weight.shape[1] * groups, weight.shape[0], *window)
    op = Conv(call.outputs[0], input, weight, bias, geometry, call.layer, transposed)
    fits = not transposed or geometry.output_size(*op.out.shape[2:]) == input.shape[2:]
    return op if fits and not algorithms.slower_in_a_program(geometry) else None


def _transposed_conv(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Op | None:
    return _conv(call, input, weight, bias, stride, padding, dilation, groups, transposed=True)


def _linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Op | None:
    if len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    return Conv(call.outputs[0], input, weight, bias, Geometry(*weight.shape[::-1]), call.layer)


def _batch_norm(call: Call, x: Value, weight: Any, bias: Any, eps: float) -> Op | None:
    usual = len(x.shape) == 4 and all(each.strides == (1,) for each in (call.running or ())[:2])
    return Norm(call.outputs[0], x, weight, bias, eps, call.running) if usual else None


def _frozen_norm(call: Call, x: Value, mean: Value, variance: Value, *rest: Any) -> Op | None:
    weight, bias, _, _, eps = rest
    return (
        Norm(call.outputs[0], x, weight, bias, eps, None, mean, variance)
        if len(x.shape) == 4
        else None
    )


def _group_norm(
    call: Call,
    input: Value,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Op | None:
    return (
        Norm(call.outputs[0], input, weight, bias, eps, groups=num_groups)
        if len(input.shape) == 4
        else None
    )


def _layer_norm(
    call: Call,
    input: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Op | None:
    return (
        LayerNorm(call.outputs[0], input, weight, bias, eps) if len(normalized_shape) == 1 else None
    )


def _activation(
    name: str, call: Call, input: Value, inplace: bool = False, slope: float = 0.0
) -> Op:
    function = abi.activation(name, slope)
    assert function is not None
    return Activation(call.outputs[0], input, function)


def _leaky(call: Call, input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Op:
    return _activation("leaky", call, input, slope=negative_slope)


def _gelu(call: Call, input: Value, approximate: str = "none") -> Op:
    return _activation("gelu_erf" if approximate == "none" else "gelu", call, input)


def _hardtanh(
    call: Call, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Op | None:
    return _activation("relu6", call, input) if (min_val, max_val) == (0, 6) else None


def _add(call: Call, input: Value, other: Value | float) -> Op | None:
    return Arithmetic(call.outputs[0], input, addend=other) if isinstance(input, Value) else None


def _subtract(call: Call, input: Value, other: Value | float) -> Op | None:
    if isinstance(other, Value):
        return Arithmetic(call.outputs[0], other, -1.0, input)
    return _add(call, input, -other)


def _multiply(call: Call, input: Value, other: Value | float) -> Op | None:
    return Arithmetic(call.outputs[0], input, other) if isinstance(input, Value) else None


def _divide(call: Call, input: Value, other: Value | float) -> Op | None:
    return None if isinstance(other, Value) or not other else _multiply(call, input, 1 / other)


def _sum(mean: bool, call: Call, input: Value, dim: Any, keepdim: bool = False) -> Op | None:
    axes = {axis % len(input.shape) for axis in ([dim] if isinstance(dim, int) else dim)}
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(input.shape))
    out = call.outputs[0]
    if out.size == input.size:
        return Reshape(out, input)
    return Sum(out, input, shape, out.size / input.size if mean else 1) if axes else None


def _max_pool(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Op | None:
    window = abi.Window(*map(_pair, (kernel_size, stride or kernel_size, padding, dilation)))
    usual = len(input.shape) == 4 and _pair(dilation) == (1, 1) and prod(window.kernel) <= 256
    return MaxPool(call.outputs[0], input, window) if usual else None


def _resample(call: Call, x: Value, *args: Any, **kwargs: Any) -> Op | None:
    """Asks PyTorch what the function makes of each row and column, so every mode is exactly its."""
    out = call.outputs[0]
    if (
        len(x.shape) != 4
        or out.shape[:2] != x.shape[:2]
        or kwargs.get("value")
        or len(call.inputs) > 1
        or (call.function is F.pad and any(args[0][4:]))
    ):
        return None
    height, width = x.shape[2:]
    if out.shape[2:] == (1, 1) and call.function is F.adaptive_avg_pool2d:
        return _sum(True, call, x, (2, 3))
    if max(height * width, prod(out.shape[2:])) > _LARGEST_MAP:
        return None

    def applied(maps: Tensor) -> Tensor:
        return call.function(maps.expand(1, -1, height, width), *args, **kwargs)[0]

    flat = applied(torch.ones(1, 1, 1))[0]
    y, x_ = divmod(int(flat.argmax()), flat.shape[1])
    rows = torch.cat(
        [applied(each)[:, :, x_].clone() for each in torch.eye(height)[:, :, None].split(16)]
    )
    columns = torch.cat(
        [applied(each)[:, y].clone() for each in torch.eye(width)[:, None].split(16)]
    )
    return (
        Resample(out, x, rows.T.numpy(), (columns.T / flat[y, x_]).numpy()) if flat.any() else None
    )


def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Op | None:
    alike = (
        len(query.shape) == len(key.shape) == len(value.shape) == 4
        and query.shape[:2] == key.shape[:2]
        and key.shape[:3] == value.shape[:3]
    )
    if (
        not alike
        or attn_mask
        or dropout_p
        or is_causal
        or query.shape[2] * key.shape[2] > _MOST_SCORES
    ):
        return None
    return Attention(
        call.outputs[0], query, key, value, query.shape[3] ** -0.5 if scale is None else scale
    )


def _matmul(call: Call, input: Value, other: Value) -> Op | None:
    stacks = len(input.shape) > 2 and input.shape[:-2] == other.shape[:-2]
    small = stacks and max(*input.shape[-2:], other.shape[-1]) <= _LONGEST_SIDE
    return MatMul(call.outputs[0], input, other) if small else None


def _softmax(call: Call, input: Value, dim: int | None, *_: Any, **__: Any) -> Op | None:
    return None if dim is None else Softmax(call.outputs[0], input, dim % len(input.shape))


def _concat(call: Call, tensors: list[Value], dim: int = 0) -> Op:
    return Concat(call.outputs[0], list(tensors), dim % len(tensors[0].shape))


def _reshape(call: Call, input: Value, *_: Any, **__: Any) -> Op | None:
    return Reshape(call.outputs[0], input) if len(call.inputs) == 1 and input.shape else None


def _select(call: Call, x: Value, *args: Any, **kwargs: Any) -> Op | None:
    """Applies the function to strides so far apart that each axis can be told in the results'."""
    if len(call.inputs) > 1 or not x.shape:
        return None
    spacing = [*accumulate((2 * size for size in x.shape[:0:-1]), mul, initial=1)][::-1]
    source = torch.empty_strided(x.shape, spacing, device="meta")
    results = call.function(source, *args, **kwargs)
    selections = []
    for out, view in zip(
        call.outputs, [results] if isinstance(results, Tensor) else results, strict=True
    ):
        if view is not source and base_of(view) is not source:
            return None  # Indexed by a list, which copies.
        starts = tuple(
            view.storage_offset() // step % (2 * size)
            for step, size in zip(spacing, x.shape, strict=True)
        )
        steps = []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            axis = next((a for a, step in enumerate(spacing) if step <= stride), 0)
            steps.append((axis, stride // spacing[axis] * (size > 1)))
        selections.append(Selection(out, starts, tuple(steps)))
    return Select(call.outputs[0], x, selections)


def _named(names: str, rule: Callable[..., Op | None]) -> dict[Any, Callable[..., Op | None]]:
    """Each function, method and in-place form by one of these names."""
    forms = (
        getattr(owner, name + end, None)
        for owner in (torch, F, Tensor)
        for name in names.split()
        for end in ("", "_")
    )
    return dict.fromkeys(filter(callable, forms), rule)


_RULES: dict[Any, Callable[..., Op | None]] = {
    F.conv2d: _conv,
    F.conv_transpose2d: _transposed_conv,
    F.linear: _linear,
    normalized: _batch_norm,
    F.batch_norm: _frozen_norm,
    F.group_norm: _group_norm,
    F.layer_norm: _layer_norm,
    F.max_pool2d: _max_pool,
    F.scaled_dot_product_attention: _attention,
    **dict.fromkeys((F.interpolate, F.avg_pool2d, F.adaptive_avg_pool2d, F.pad), _resample),
    **{
        function: rule
        for name in ("relu", "relu6", "mish", "tanh", "hardswish", "hardsigmoid")
        for function, rule in _named(name, partial(_activation, name)).items()
    },
    **_named("silu", partial(_activation, "swish")),
    **_named("sigmoid", partial(_activation, "logistic")),
    **_named("leaky_relu", _leaky),
    **_named("gelu", _gelu),
    **_named("hardtanh", _hardtanh),
    **_named("add __add__ __radd__ __iadd__", _add),
    **_named("sub __sub__ __isub__", _subtract),
    **_named("mul __mul__ __rmul__ __imul__", _multiply),
    **_named("div __truediv__", _divide),
    **_named("mean", partial(_sum, True)),
    **_named("sum", partial(_sum, False)),
    **_named("matmul __matmul__ bmm", _matmul),
    **_named("softmax", _softmax),
    **_named("cat concat", _concat),
    **_named("reshape flatten unflatten squeeze unsqueeze contiguous clone", _reshape),
    **_named(
        "__getitem__ narrow select chunk split unbind permute transpose movedim expand t", _select
    ),
}
