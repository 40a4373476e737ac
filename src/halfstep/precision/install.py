"""Putting a plan on a model, and what each module's `forward` then does."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from halfstep.files import StrPath
from halfstep.kernels.cpu import saved
from halfstep.policy import Policy, as_policy
from halfstep.precision.calls import call
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.context import Context, Variant, current, traced
from halfstep.precision.forward_pass import ForwardPass
from halfstep.precision.functional import Functional, follow_checkpoints
from halfstep.precision.hooks import has_users_hook
from halfstep.precision.layout import in_plain_layout, is_channels_last, make_contiguous
from halfstep.precision.runtime import RUNTIME, PatchedModule, Runtime, restore, runtime_of
from halfstep.precision.storage import TO_FP32, each_tensor, tensors_in
from halfstep.precision.traced_modules import (
    NOT_RUN,
    is_wrapper,
    note_wrapper,
    run_traced,
    while_tracing,
)
from halfstep.precision.wrappers import distributed_wrapper, unwrap
from halfstep.torch_compat import autocast_depth, hooks_of, in_function_transform


def install(
    model: nn.Module,
    policy: StrPath | Policy,
    *,
    training: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    capabilities: Capabilities | None = None,
) -> Runtime:
    """Plans for the model and changes it in place. A second call replaces the first one's plan."""
    # Every stepper on a model shares its runtime, and so sees the others' repairs.
    runtime = runtime_of(model) or Runtime(unwrap(model), _enter)
    retypes = distributed_wrapper(model) is None
    runtime.plan_for(as_policy(policy), training, shapes, capabilities, retypes)
    vars(runtime.model)[RUNTIME] = runtime
    return runtime


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        if runtime := vars(module).pop(RUNTIME, None):
            runtime.stop()
        restore(module)


def _enter(layer: PatchedModule, /, *args: Any, **kwargs: Any) -> Any:
    """The outermost call is usually the model's, but `model.encode` may call layers directly."""
    if torch.compiler.is_compiling():
        return _traced(layer, args, kwargs)
    if current.tracer:
        return while_tracing(current.tracer, layer, args, kwargs)
    context = current.context
    if context is None or context.runtime is not layer.runtime:
        return _outermost(layer, args, kwargs)
    return _inner(context, layer, args, kwargs)


def _outermost(layer: PatchedModule, args: Any, kwargs: Any) -> Any:
    runtime, transformed = layer.runtime, _is_transformed(args)
    if traces := layer.may_be_traced and torch.is_grad_enabled() and not transformed:
        if is_wrapper(layer, args, kwargs):
            return layer.variants["plain"](*args, **kwargs)
        result = run_traced(layer, args, kwargs, None, lambda: not runtime.change_in(layer.module))
        if result is not NOT_RUN:
            runtime.count_pass()
            return result
    forward = ForwardPass(layer, args, kwargs)
    if transformed:
        return forward.run("fp32" if runtime.has_16_bit_weights else "plain")
    change = runtime.change_in(layer.module) if runtime.mixed and runtime.training else ""
    if change == "type":  # The user has cast the model since, and gets what was asked for.
        return forward.run("plain")
    if change:
        runtime.plan_again()
        return layer.module.forward(*args, **kwargs)
    result = call(forward)
    if traces:
        note_wrapper(layer, args, kwargs, forward.context)
    return result


def _is_transformed(args: Any) -> bool:
    """Whether `torch.func`, forward-mode AD or a tracer is running, which need plain operations."""
    return (
        in_function_transform()
        or torch.jit.is_tracing()
        or any(isinstance(each, torch.fx.Proxy) for each in args)
    )


def _inner(context: Context, layer: PatchedModule, args: Any, kwargs: Any) -> Any:
    follow_checkpoints(context)
    if context.variant == "plain":
        return layer.variants["plain"](*args, **kwargs)
    module = layer.module
    context.calls += 1
    context.skipped_gradients |= not torch.is_grad_enabled()
    if type(module) is nn.Dropout and module.training and module.p:
        args = each_tensor(lambda x: in_plain_layout(x, context, module.inplace), args)
    variant, result = "fp32" if context.in_own_autocast() else context.variant, NOT_RUN
    # Between the layers of a loaded network lie FP16 tensors, and a loss scale.
    between_fp32 = layer.may_be_traced and variant == "planned" and not layer.runtime.holds_fp16
    if between_fp32 and torch.is_grad_enabled() and not context.recomputing:
        result = run_traced(layer, args, kwargs, context)
    if result is NOT_RUN:
        result = layer.variants[variant](*args, **kwargs)
    _, after_forward, _, after_backward = hooks_of(module)
    if layer.runtime.planar or ((after_forward or after_backward) and has_users_hook(module)):
        for each in tensors_in(result):
            saved.forget(each)  # A hook may change it, or watch its gradient.
        result = each_tensor(make_contiguous, result) if context.contiguous else result
    return each_tensor(TO_FP32, result) if layer.returns_fp32 else result


def _traced(layer: PatchedModule, args: Any, kwargs: Any) -> Any:
    """Under `torch.compile` nothing can be checked or run again, and an export is in FP32."""
    runtime = layer.runtime
    if torch.compiler.is_exporting():
        return layer.variants["fp32" if runtime.has_16_bit_weights else "plain"](*args, **kwargs)
    variant: Variant = "open" if runtime.scales_loss and torch.is_grad_enabled() else "planned"
    if layer.module is not runtime.model:
        result = layer.variants["fp32" if autocast_depth() > traced.depth else variant](
            *args, **kwargs
        )
        return each_tensor(TO_FP32, result) if layer.returns_fp32 else result

    device = runtime.device.type
    with (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    ):
        traced.depth = autocast_depth()
        with Functional(None) if runtime.mixed else nullcontext():
            result = each_tensor(TO_FP32, layer.variants[variant](*args, **kwargs))
    if runtime.changes_layout and not any(map(is_channels_last, (*args, *kwargs.values()))):
        return each_tensor(make_contiguous, result)
    return result
