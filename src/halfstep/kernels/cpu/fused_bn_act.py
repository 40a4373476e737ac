"""Training's batch norm, activation and max pooling fused into one autograd node.

It keeps only the norm's input, in FP16: as it came, or standardized if it came in FP32. Its
result is remembered, so that

- an activation or a pooling that follows extends the fusion, from the same input. The backward
  pass skips the value in between, unless someone could ask for its gradient;
- the next convolution saves nothing of its own, and has its input made again.

No structure has to be known beforehand, and a result that is changed in place is forgotten.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.kernels.cpu import memory, norm, pool, saved
from halfstep.kernels.cpu.pool import MAX_TAPS, Pooling
from halfstep.kernels.cpu.saved import Saved, anchor_for, is_traced, takes
from halfstep.kernels.native import abi
from halfstep.torch_compat import gradient_hooks_of, in_backward

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": torch.positive,
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": torch.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "tanh": torch.tanh,
    "gelu": partial(F.gelu, approximate="tanh"),
    "gelu_erf": F.gelu,
}


@dataclass(frozen=True)
class Fusion:
    """The settings of a batch norm, and of the activation and pooling that are fused with it."""

    eps: float
    function: str = "linear"
    slope: float = 0.0
    pooling: Pooling | None = None

    def __str__(self) -> str:
        activation = [] if self.function == "linear" else [self.function]
        return " + ".join(["batch norm", *activation, *(["max pool"] if self.pooling else [])])

    def apply(self, out: Tensor, x: Tensor, *tensors: Tensor, copy: Tensor | None = None) -> Tensor:
        return norm.forward(out, copy, x, *tensors, self.eps, self.function, self.slope)

    def remake(self, dtype: torch.dtype, source: Tensor, *tensors: Tensor) -> Tensor:
        return self.apply(memory.empty(source.shape, dtype), source, *tensors)

    def activate(self, y: Tensor) -> Tensor:
        return F.leaky_relu(y, self.slope) if self.function == "leaky" else _PLAIN[self.function](y)


class _NormInput(NamedTuple):
    module: nn.BatchNorm2d
    fusion: Fusion
    anchor: Tensor
    """Stands for the norm's input in the graph."""
    kept: Tensor
    """That input in FP16."""
    tensors: tuple[Tensor, ...]
    """Weight, bias and statistics."""


last_fused: weakref.WeakKeyDictionary[nn.Module, Fusion] = weakref.WeakKeyDictionary()
"""For the plan to report: what each norm was last fused with."""


def batch_norm(
    x: Tensor, module: Any, function: str = "linear", slope: float = 0.0
) -> Tensor | None:
    """An `nn.BatchNorm2d` in training and then an activation. None if PyTorch must do it."""
    if not (takes(x) and module.training and module.momentum is not None and module.eps > 0):
        return None
    tensors = (module.weight, module.bias, module.running_mean, module.running_var)
    count = x.numel() // x.shape[1]
    usual = all(t is not None and t.dtype == torch.float32 and t.is_contiguous() for t in tensors)
    if not usual or count < 2 or x.shape[1] != len(tensors[0]) or not abi.activation(function):
        return None
    x = memory.dense(x)
    statistics = norm.channel_statistics(x.detach())
    if module.track_running_stats:
        (mean, variance), momentum = statistics.unbind(), module.momentum
        tensors[2].lerp_(mean, momentum)
        tensors[3].lerp_(variance * (count / (count - 1)), momentum)
        if (batches := module.num_batches_tracked) is not None:
            batches.add_(1)
    fusion, parameters = Fusion(module.eps, function, slope), (*tensors[:2], statistics)
    kept = x.detach() if x.dtype == torch.float16 else memory.empty(x.shape, torch.float16)
    origin = _NormInput(module, fusion, anchor_for(x), kept, parameters)
    return _remembered(_Norm.apply(x, *parameters, origin), origin, kept)


def activation(y: Tensor, function: str, slope: float, in_place: bool) -> Tensor | None:
    """None if PyTorch must do it."""
    origin = _norm_input_of(y)
    if origin is None or origin.fusion != Fusion(origin.fusion.eps) or not abi.activation(function):
        return saved.relu(y, in_place) if function == "relu" else None
    fusion = replace(origin.fusion, function=function, slope=slope)
    return _extended(y, origin._replace(fusion=fusion), in_place)


def max_pool(y: Tensor, pooling: Pooling) -> Tensor | None:
    """None if PyTorch must do it."""
    if not takes(y) or pooling.kernel[0] * pooling.kernel[1] > MAX_TAPS:
        return None
    if min(pooling.output_shape(y.shape)) < 1:
        return None
    origin = _norm_input_of(y)
    if origin and origin.fusion.pooling is None:
        # Pooling first is right only if what follows never falls.
        rises = origin.fusion.function in ("linear", "relu", "leaky") and origin.fusion.slope >= 0
        if rises:
            return _extended(y, origin._replace(fusion=replace(origin.fusion, pooling=pooling)))
    return _MaxPool.apply(y, pooling)


def _norm_input_of(y: Tensor) -> _NormInput | None:
    found = saved.recall(y) if takes(y) and torch.is_grad_enabled() else None
    return None if found is None or y.retains_grad or gradient_hooks_of(y) else found.origin


def _extended(y: Tensor, origin: _NormInput, in_place: bool = False) -> Tensor:
    result, source = _Extended.apply(y, origin.anchor, *origin.tensors, origin, in_place)
    return _remembered(result, origin, source)


def _remembered(y: Tensor, origin: _NormInput, source: Tensor) -> Tensor:
    """`source` is what pooling chose of the kept input, else all of it."""
    if not in_backward():  # A checkpoint's second run may stop half-way.
        last_fused[origin.module] = origin.fusion
    if y.requires_grad:
        remake = partial(origin.fusion.remake, y.dtype)
        saved.remember(y, Saved((source, *origin.tensors), remake, origin=origin))
    return y


@lru_cache(maxsize=256)
def _identity(channels: int) -> tuple[Tensor, ...]:
    """The weight, bias and statistics of a norm that changes nothing."""
    zeros = torch.zeros(channels, dtype=torch.float32, device="cpu")
    return zeros + 1, zeros, torch.stack([zeros, zeros + 1])


def _gradients(
    ctx: Any, grad: Tensor, wanted: tuple[bool, ...], of_previous: bool = False
) -> list[Tensor | None]:
    """Of the norm's input, weight and bias; or only of the value before the last operation."""
    (kept, choices, source, *tensors), fusion, anchor = ctx.saved_tensors, ctx.fusion, ctx.anchor
    if not (of_previous or is_traced(grad)):
        pooling = fusion.pooling.numbers if fusion.pooling else ()
        x_grad, sums = norm.backward(
            grad,
            kept,
            choices,
            pooling,
            source,
            *tensors,
            fusion.eps,
            fusion.function,
            fusion.slope,
        )
        return [x_grad, sums[0], sums[1]]

    again = torch.is_grad_enabled()
    with torch.enable_grad():
        x = kept.detach().float()
        if anchor.dtype == torch.float32:
            x = x * norm.spread(tensors[2], fusion.eps)
        x = (x + anchor).requires_grad_()
        previous = F.batch_norm(x, None, None, tensors[0], tensors[1], True, eps=fusion.eps)
        y = fusion.activate(previous)
        if fusion.pooling:
            previous, y = y, fusion.pooling.gather(y, choices)
        inputs = [previous] if of_previous else list(compress((x, *tensors[:2]), wanted))
        found = iter(torch.autograd.grad(y, inputs, grad.float(), create_graph=again))
    return [next(found)] if of_previous else [next(found) if each else None for each in wanted]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        *tensors, origin = rest
        ctx.save_for_backward(origin.kept, None, origin.kept, *tensors)
        ctx.fusion, ctx.anchor = origin.fusion, origin.anchor
        ctx.set_materialize_grads(False)
        copy = origin.kept if x.dtype == torch.float32 else None
        return origin.fusion.apply(memory.empty(x.shape, x.dtype), x, *tensors, copy=copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        return *_gradients(ctx, grad, ctx.needs_input_grad[:3]), None, None


class _Extended(torch.autograd.Function):
    """An activation or pooling whose backward pass goes straight to the batch norm's input."""

    @staticmethod
    def forward(ctx: Any, previous: Tensor, anchor: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        *tensors, origin, in_place = rest
        fusion, source, choices = origin.fusion, origin.kept.detach(), None
        if fusion.pooling:
            source, choices = pool.select(source, tensors[0], fusion.pooling.numbers)
        if fusion.pooling and previous.dtype == torch.float32:
            # Rounding keeps the order of values, so `source` holds these same cells.
            y, choices = pool.select(previous, None, fusion.pooling.numbers)
        else:
            y = previous if in_place else memory.empty(source.shape, previous.dtype)
            if previous.dtype == torch.float16:
                fusion.apply(y, source, *tensors)
            else:
                replace(fusion, eps=0.0).apply(y, previous, *_identity(previous.shape[1]))
        ctx.observed = bool if in_place else _observed(previous)
        if in_place:
            ctx.mark_dirty(previous)
        ctx.save_for_backward(origin.kept, choices, source, *tensors)
        ctx.fusion, ctx.anchor = fusion, anchor
        ctx.mark_non_differentiable(source)
        ctx.set_materialize_grads(False)
        return y, source

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        if ctx.observed():
            return *_gradients(ctx, grad, (), of_previous=True), *(None,) * 6
        return None, *_gradients(ctx, grad, ctx.needs_input_grad[1:4]), None, None, None


def _observed(y: Tensor) -> Callable[[], bool]:
    """Tells, later, whether anyone still holds `y` or has put a hook on it."""
    y.register_hook(torch.positive).remove()  # This makes the table that later hooks go into.
    alive, hooks = weakref.ref(y), gradient_hooks_of(y)
    return lambda: alive() is not None or bool(hooks)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pooling: Pooling) -> Tensor:
        pooled, choices = pool.select(x, None, pooling.numbers)
        ctx.save_for_backward(choices)
        ctx.pooling, ctx.shape = pooling, x.shape
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not is_traced(grad):
            return pool.spread(grad, *ctx.saved_tensors, ctx.pooling.numbers, ctx.shape), None
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            x = torch.zeros(ctx.shape, dtype=grad.dtype, requires_grad=True)
            y = ctx.pooling.gather(x, *ctx.saved_tensors)
            return torch.autograd.grad(y, x, grad, create_graph=again)[0], None
