"""What runs in place of the `forward` of each kind of layer, in each variant.

Each function is bound to its module with `functools.partial`, which survives deepcopy, pickle and
full-graph compilation, and leaves the module's class and `state_dict` alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.policy import FP32, PRESETS, Settings
from halfstep.precision import conv_matmul, fused_layers, layers
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.context import Variant, current
from halfstep.precision.conv_matmul import Choice, Numerics
from halfstep.precision.functional import Functional
from halfstep.precision.plan import INPUT, LayerPlan, Plan, Role
from halfstep.precision.storage import FLOATS, HALVES, TO_FP32, Storage, each_once, each_tensor
from halfstep.torch_compat import BatchNorm, ConvNd, no_torch_function, output_padding_for

Forward = Callable[..., Any]

# These compute in their input's format, beside FP32 statistics where they have any.
_ANY_FORMAT = (
    *(BatchNorm, nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout2d, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.ReLU, nn.LeakyReLU, nn.Hardtanh, nn.SiLU, nn.GELU),
    *(nn.Hardswish, nn.Mish, nn.Tanh),
)


def plain(module: nn.Module, own: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward as it was before any plan."""
    return own(*args, **kwargs) if own else type(module).forward(module, *args, **kwargs)


def in_fp32(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """In FP32, whatever the format of the inputs."""
    cast = each_once(TO_FP32)
    return forward(*each_tensor(cast, args), **{k: each_tensor(cast, kwargs[k]) for k in kwargs})


def linear(module: Any, numerics: Numerics, choice: Choice | None, input: Tensor) -> Tensor:
    with no_torch_function():
        return _watched(conv_matmul.linear(input, module.weight, module.bias, numerics, choice))


def convolution(
    module: Any,
    numerics: Numerics,
    choice: Choice | None,
    input: Tensor,
    output_size: list[int] | None = None,
) -> Tensor:
    with no_torch_function():
        weight = module.weight
        input, window = layers.padded(module, input, weight)
        if output_size is not None:
            sizes = (window.stride, window.padding, weight.shape[2:], weight.dim() - 2)
            extra = output_padding_for(module, input, output_size, *sizes, window.dilation)
            window = window._replace(output_padding=tuple(extra))
        return _watched(conv_matmul.convolve(input, weight, module.bias, numerics, window, choice))


def _watched(result: Tensor) -> Tensor:
    """An overflow is noted where it happens, because `argmax` or a comparison would hide it."""
    context = None if torch.compiler.is_compiling() else current.context
    if context is not None and context.extremes is not None and result.numel():
        context.extremes += [result.amax().float(), result.amin().float()]
    return result


def direct(forward: Forward, storage: Storage | None, /, *args: Any, **kwargs: Any) -> Any:
    """A layer whose code takes any one format. Without `storage`, its first input decides."""
    with no_torch_function():
        if storage is not None:
            return each_tensor(storage, forward(*each_tensor(storage, args), **kwargs))
        if len(args) > 1 and isinstance(args[0], Tensor) and args[0].dtype in FLOATS:
            args = each_tensor(Storage(args[0].dtype, args[0].dtype), args)
        return forward(*args, **kwargs)


def in_place(forward: Forward, storage: Storage | None, input: Tensor) -> Tensor:
    """The caller may ignore the result, so it is the caller's tensor that must change."""
    with no_torch_function():
        result = forward(input)
        return result if storage is None else storage(result)


def stock(
    forward: Forward,
    storage: Storage | None,
    numerics: Numerics | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A layer that is stored as a whole, and whose operations are treated one by one."""
    if storage is None and args and isinstance(args[0], Tensor) and args[0].dtype in HALVES:
        storage = Storage(args[0].dtype, args[0].dtype)
    if storage is not None:
        store = each_once(storage)
        args, kwargs = each_tensor(store, args), each_tensor(store, kwargs)
    result = code(forward, numerics, *args, **kwargs)
    return result if storage is None else each_tensor(storage, result)


def code(forward: Forward, numerics: Numerics | None, /, *args: Any, **kwargs: Any) -> Any:
    """A module's own code. Its inputs are not narrowed: they may be coordinates or time steps."""
    if torch.compiler.is_compiling() or (context := current.context) is None:
        with Functional(numerics):
            return forward(*args, **kwargs)
    before, context.numerics = context.numerics, numerics
    try:
        return forward(*args, **kwargs)
    finally:
        context.numerics = before


@dataclass(frozen=True)
class Builder:
    """Builds the variants of a module's forward from its part of the plan."""

    plan: Plan
    capabilities: Capabilities
    fuses: bool

    def variants(
        self,
        module: nn.Module,
        own: Forward | None,
        role: Role | None,
        layer: LayerPlan | None,
        choice: Choice | None,
    ) -> dict[Variant, Forward]:
        """`own` is a forward that the user set on the instance. No `layer`: a mere container."""
        is_static = isinstance(getattr_static(type(module), "forward"), staticmethod | classmethod)
        original = partial(plain, module, own or (type(module).forward if is_static else None))
        fp32 = partial(in_fp32, partial(code, original, None))
        found: dict[Variant, Forward] = {"plain": original, "fp32": fp32}
        if layer is None:
            return found | {"planned": original, "open": original}
        if own and role in ("stock", "conv_or_linear"):
            role = "exact"  # Stored as a whole, with no shortcut that knows the stock module.
        return found | {
            "planned": self._forward(module, original, role, layer, layer.resolved, choice),
            "open": self._forward(module, original, role, layer, _opened(layer), choice),
        }

    def _forward(
        self,
        module: nn.Module,
        original: Forward,
        role: Role | None,
        layer: LayerPlan,
        settings: Settings,
        choice: Choice | None,
    ) -> Forward:
        storage = Storage.of(settings)
        if role == "conv_or_linear" and isinstance(module, nn.Linear | ConvNd):
            if (numerics := Numerics.of(settings, self.capabilities, self.plan.tf32)) is None:
                return original
            run = linear if isinstance(module, nn.Linear) else convolution
            return partial(run, module, numerics, choice)
        if role == "node" or hasattr(module, "layer_kind"):
            # With a choice, the node's own convolution decides the format.
            return partial(direct, original, None if choice else storage)
        if role == "stock":
            if self.fuses and layer.resolved != FP32 and type(module) in fused_layers.MODULES:
                original = partial(fused_layers.module_forward, module, original)
            if getattr(module, "inplace", False):
                return partial(in_place, original, storage)
            if isinstance(module, _ANY_FORMAT):
                return partial(direct, original, storage)

        numerics = Numerics.of(_without_int16(settings), self.capabilities, self.plan.tf32)
        if role != "code":
            return partial(stock, original, storage, numerics)
        if storage == TO_FP32:
            return partial(in_fp32, partial(code, original, numerics))
        if layer.asked != PRESETS[self.plan.policy.base]:
            return partial(stock, original, storage, numerics)
        return partial(code, original, numerics)


def _opened(layer: LayerPlan) -> Settings:
    """The same arithmetic, on tensors that user code may see.

    No gradient is stored in FP16. A value is rounded to 16 bits only if the user asked for that.
    """
    settings = layer.resolved
    if layer.asked.forward_type == "auto" and settings.forward_type != INPUT:
        settings = replace(settings, forward_type="fp32")
    if settings.backward_type == "fp16":
        math = "fp16" if settings.backward_math == "fp32" else settings.backward_math
        settings = replace(settings, backward_type="fp32", backward_math=math)
    return settings


def _without_int16(settings: Settings) -> Settings:
    if "int16" not in (settings.forward_math, settings.backward_math):
        return settings
    return replace(
        settings, forward_math=settings.forward_type, backward_math=settings.backward_type
    )
