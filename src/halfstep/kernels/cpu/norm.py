"""Training's batch norm, activation and residual or pooling, as one differentiable unit.

The unit keeps only its input. Its result can be made again from that in one pass, so the next
convolution need not keep the result either: see `keep`.
"""

from collections.abc import Callable
from ctypes import pointer
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from halfstep.kernels.cpu import abi, library
from halfstep.kernels.cpu.abi import Operation
from halfstep.kernels.cpu.pool import MAX_TAPS, Pooling


@dataclass(frozen=True)
class Tail:
    """What follows the norm: an activation, then a residual and perhaps ReLU, or else pooling."""

    function: str = "linear"
    slope: float = 0.0
    relu_after_residual: bool = False
    pooling: Pooling | None = None

    @property
    def supported(self) -> bool:
        if self.pooling is None:
            return abi.activation(self.function) is not None
        # Pooling goes first, on the raw values, which is right only if the activation never falls.
        rising = self.function in ("linear", "relu", "leaky") and self.slope >= 0
        return rising and self.pooling.kernel[0] * self.pooling.kernel[1] <= MAX_TAPS


def can_fuse(x: Tensor, norm: nn.BatchNorm2d) -> bool:
    """Whether `norm_unit` takes this input and this module as it now is."""
    tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return (
        x.dtype == torch.float16
        and norm.training
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dim() == 4
        and x.numel() > x.shape[1] == norm.num_features
        and norm.momentum is not None
        and all(t is not None and t.dtype == torch.float32 for t in tensors)
        and library.status().isa is not None
    )


def norm_unit(
    x: Tensor, norm: nn.BatchNorm2d, tail: Tail, residual: Tensor | None = None
) -> Tensor:
    """As `norm(x)` and then `tail`, running statistics included."""
    y, source, statistics = _NormUnit.apply(x, norm.weight, norm.bias, residual, norm.eps, tail)
    count = x.numel() // x.shape[1]
    running: Any = norm
    with torch.no_grad():
        running.running_mean.lerp_(statistics[0], norm.momentum)
        running.running_var.lerp_(statistics[1] * (count / (count - 1)), norm.momentum)
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
    if residual is None and y.requires_grad:
        ingredients = (source, norm.weight, norm.bias, statistics)
        y._halfstep_origin = (y._version, ingredients, partial(_apply, eps=norm.eps, tail=tail))
    return y


def keep(x: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
    """The tensors to save for a backward pass that needs `x`, and the way from them to `x`."""
    version, ingredients, remake = getattr(x, "_halfstep_origin", (None, (), _itself))
    return (ingredients, remake) if ingredients and version == x._version else ((x,), _itself)


def _itself(x: Tensor) -> Tensor:
    return x


def bias_grad(x: Tensor) -> Tensor:
    """The FP32 sum of each channel."""
    if not x.numel():
        return x.new_zeros(x.shape[1], dtype=torch.float32)
    return _statistics(abi.dense(x))[0] * (x.numel() // x.shape[1])


def _statistics(x: Tensor) -> Tensor:
    """The mean and the biased variance of each channel."""
    statistics = torch.empty(2, x.shape[1], dtype=torch.float32, device="cpu")
    call = abi.Norm(abi.image(x))
    call.mean, call.variance = _rows(statistics)
    library.run(Operation.NORM_STATISTICS, call)
    return statistics


def _rows(pair: Tensor) -> tuple[int, int]:
    return pair.data_ptr(), pair.data_ptr() + 4 * pair.shape[1]


def _call(
    x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, eps: float, tail: Tail
) -> abi.Norm:
    call = abi.Norm(abi.image(x), eps=eps, activation=abi.activation(tail.function, tail.slope))
    call.weight, call.bias = weight.data_ptr(), bias.data_ptr()
    call.mean, call.variance = _rows(statistics)
    return call


def _apply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float,
    tail: Tail,
) -> Tensor:
    y = abi.empty(x.shape, x.dtype)
    call = _call(x, weight, bias, statistics, eps, tail)
    call.output = abi.image(y)
    if residual is not None:
        residual = abi.dense(residual)
        call.other = abi.image(residual)
        call.after = abi.activation("relu" if tail.relu_after_residual else "linear")
    library.run(Operation.NORM, call)
    return y


class _NormUnit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        eps: float,
        tail: Tail,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = abi.dense(x)
        statistics = _statistics(x)
        source, choices = tail.pooling.select(x, weight) if tail.pooling else (x.detach(), None)
        y = _apply(source, weight, bias, statistics, residual, eps=eps, tail=tail)
        gate = y if tail.relu_after_residual else None
        ctx.save_for_backward(x, source, choices, gate, weight, bias, statistics)
        ctx.eps, ctx.tail = eps, tail
        ctx.mark_non_differentiable(source, statistics)
        ctx.set_materialize_grads(False)
        return y, source, statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        x, source, choices, gate, weight, bias, statistics = ctx.saved_tensors
        grad = abi.dense(grad)
        if gate is not None:
            grad = abi.dense(torch.ops.aten.threshold_backward(grad, gate, 0))
        sums = torch.empty(2, x.shape[1], dtype=torch.float32, device="cpu")
        x_grad = abi.empty(x.shape, x.dtype)

        # Only the values that pooling chose have a gradient, so the sums need no others.
        reduce = _call(source, weight, bias, statistics, ctx.eps, ctx.tail)
        reduce.other = abi.image(grad)
        reduce.weight_grad, reduce.bias_grad = _rows(sums)
        spread = abi.Norm.from_buffer_copy(reduce)
        spread.input, spread.output = abi.image(x), abi.image(x_grad)
        if choices is not None:
            spread.pool = pointer(ctx.tail.pooling.call(spread.input, spread.other, choices))
        library.Steps([(Operation.NORM_SUMS, reduce), (Operation.NORM_BACKWARD, spread)])()
        return x_grad, sums[0], sums[1], grad if ctx.needs_input_grad[3] else None, None, None
