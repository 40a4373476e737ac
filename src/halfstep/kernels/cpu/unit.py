"""Training's batch norm, activation and max pooling as one differentiable unit.

A unit keeps only the norm's input. Its result remembers where it came from, so that

- an activation or a pooling that follows makes a longer unit from the same input, and the shorter
  one drops out of the backward pass unless something else used it;
- the next convolution saves nothing of its own, and has its input made again: see `keep`.

No structure has to be known beforehand, and a result that is changed in place forgets its origin.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.kernels.cpu import abi, library, norm, pool
from halfstep.kernels.cpu.pool import MAX_TAPS, Pooling

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": torch.positive,
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": torch.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
}


@dataclass(frozen=True)
class Unit:
    eps: float
    function: str = "linear"
    slope: float = 0.0
    pooling: Pooling | None = None

    def __str__(self) -> str:
        activation = [] if self.function == "linear" else [self.function]
        return " + ".join(["batch norm", *activation, *(["max pool"] if self.pooling else [])])

    def apply(self, source: Tensor, *parameters: Tensor, out: Tensor | None = None) -> Tensor:
        out = abi.empty(source.shape, source.dtype) if out is None else out
        return norm.forward(out, source, *parameters, self.eps, self.function, self.slope)

    def remake(self, x: Tensor, source: Tensor, *parameters: Tensor) -> Tensor:
        # In a backward pass, grad mode is on only for a second derivative.
        if torch.is_grad_enabled():
            return _Unit.apply(None, x, *parameters, self)[0]
        return self.apply(source, *parameters)

    def plainly(self, x: Tensor, weight: Tensor, bias: Tensor, choices: Tensor | None) -> Tensor:
        """The same in PyTorch's operations, which have second derivatives."""
        y = F.batch_norm(x.float(), None, None, weight, bias, True, eps=self.eps)
        y = F.leaky_relu(y, self.slope) if self.function == "leaky" else _PLAIN[self.function](y)
        return self.pooling.gather(y, choices) if self.pooling and choices is not None else y


class _Origin(NamedTuple):
    module: nn.BatchNorm2d
    x: Tensor
    parameters: tuple[Tensor, Tensor, Tensor]
    """Weight, bias and statistics."""
    unit: Unit
    source: Tensor | None = None
    """What pooling chose of `x`, else `x`."""
    stamp: tuple[int, ...] = ()
    """Changes when the result or `x` does."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # A saved or copied tensor has no origin.


longest_units: WeakKeyDictionary[nn.Module, Unit] = WeakKeyDictionary()
"""For the plan to report: what each norm was last a part of."""


def _takes(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.dtype == torch.float16
        and x.is_cpu
        and x.dim() == 4
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and library.status().isa is not None
    )


def batch_norm(
    x: Tensor, module: Any, function: str = "linear", slope: float = 0.0
) -> Tensor | None:
    """An `nn.BatchNorm2d` in training and then an activation. None if PyTorch must do it."""
    if not (_takes(x) and module.training and module.momentum is not None):
        return None
    tensors = (module.weight, module.bias, module.running_mean, module.running_var)
    count = x.numel() // x.shape[1]
    usual = all(t is not None and t.dtype == torch.float32 and t.is_contiguous() for t in tensors)
    if not usual or count < 2 or x.shape[1] != len(tensors[0]) or not abi.activation(function):
        return None
    x = abi.dense(x)
    statistics = norm.channel_statistics(x.detach())
    if module.track_running_stats:
        (mean, variance), momentum = statistics.unbind(), module.momentum
        tensors[2].lerp_(mean, momentum)
        tensors[3].lerp_(variance * (count / (count - 1)), momentum)
        if (batches := module.num_batches_tracked) is not None:
            batches.add_(1)
    return _run(_Origin(module, x, (*tensors[:2], statistics), Unit(module.eps, function, slope)))


def activation(y: Tensor, function: str, slope: float, in_place: bool) -> Tensor | None:
    """None unless `y` is a bare batch norm's result."""
    origin = _origin_of(y)
    if origin is None or origin.unit != Unit(origin.unit.eps) or not abi.activation(function):
        return None
    unit = replace(origin.unit, function=function, slope=slope)
    return _run(origin._replace(unit=unit), y if in_place else None)


def max_pool(y: Tensor, pooling: Pooling) -> Tensor | None:
    """None if PyTorch must do it."""
    if not _takes(y) or pooling.kernel[0] * pooling.kernel[1] > MAX_TAPS:
        return None
    if min(pooling.output_shape(y.shape)) < 1:
        return None
    origin = _origin_of(y)
    if origin and origin.unit.pooling is None:
        # The unit pools the raw values, which is right only if what follows never falls.
        rises = origin.unit.function in ("linear", "relu", "leaky") and origin.unit.slope >= 0
        if rises:
            return _run(origin._replace(unit=replace(origin.unit, pooling=pooling)))
    return _MaxPool.apply(y, pooling)


def keep(y: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor] | None]:
    """The tensors to save for a backward pass that needs `y`, and the way from them back to it."""
    origin = getattr(y, "_halfstep_origin", None)
    if not isinstance(origin, _Origin) or origin.source is None or not _unchanged(y, origin):
        return (y,), None
    return (origin.x, origin.source, *origin.parameters), origin.unit.remake


def _stamp(y: Tensor, x: Tensor) -> tuple[int, ...]:
    return (y._version, y.data_ptr(), y.requires_grad, x._version)


def _unchanged(y: Tensor, origin: _Origin) -> bool:
    return origin.stamp == _stamp(y, origin.x)


def _origin_of(y: Tensor) -> _Origin | None:
    origin = getattr(y, "_halfstep_origin", None) if _takes(y) else None
    if not isinstance(origin, _Origin) or not _unchanged(y, origin):
        return None
    # Whoever watches this tensor's gradient must still get one.
    watched = y.retains_grad or y._backward_hooks
    return None if watched or not torch.is_grad_enabled() else origin


def _run(origin: _Origin, overwritten: Tensor | None = None) -> Tensor:
    longest_units[origin.module] = origin.unit
    y, source = _Unit.apply(overwritten, origin.x, *origin.parameters, origin.unit)
    if y.requires_grad:
        y._halfstep_origin = origin._replace(source=source, stamp=_stamp(y, origin.x))
    return y


def _differentiably(y: Tensor, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(y, inputs, grad, create_graph=True)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        overwritten: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        statistics: Tensor,
        unit: Unit,
    ) -> tuple[Tensor, Tensor]:
        source, choices = x.detach(), None
        if unit.pooling:
            source, choices = pool.select(x, weight, unit.pooling.numbers)
        y = unit.apply(source, weight, bias, statistics, out=overwritten)
        if overwritten is not None:
            ctx.mark_dirty(y := overwritten)
        ctx.save_for_backward(x, choices, source, weight, bias, statistics)
        ctx.unit = unit
        ctx.mark_non_differentiable(source)
        ctx.set_materialize_grads(False)
        return y, source

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (x, choices, *tensors), unit = ctx.saved_tensors, ctx.unit
        if torch.is_grad_enabled():
            inputs, wanted = (x, *tensors[1:3]), ctx.needs_input_grad[1:4]
            y = unit.plainly(x, tensors[1], tensors[2], choices)
            found = iter(_differentiably(y, list(compress(inputs, wanted)), grad.float()))
            return None, *(next(found) if each else None for each in wanted), None, None
        pooling = unit.pooling.numbers if unit.pooling else ()
        x_grad, sums = norm.backward(
            grad, x, choices, pooling, *tensors, unit.eps, unit.function, unit.slope
        )
        return None, x_grad, sums[0], sums[1], None, None


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pooling: Pooling) -> Tensor:
        pooled, choices = pool.select(x, None, pooling.numbers)
        ctx.save_for_backward(choices)
        ctx.pooling, ctx.shape = pooling, x.shape
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            x = grad.new_zeros(ctx.shape, requires_grad=True)
            return _differentiably(ctx.pooling.gather(x, *ctx.saved_tensors), [x], grad)[0], None
        return pool.spread(grad, *ctx.saved_tensors, ctx.pooling.numbers, ctx.shape), None
