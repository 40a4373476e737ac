"""The outermost call of a prepared model: which variant it runs in, and how it repairs itself.

16 bits stay between the layers only while nothing of the user's can read them. Otherwise the
pass runs open, with FP32 tensors between the layers.
"""

from typing import Any

import torch

from halfstep.errors import warn
from halfstep.kernels.cpu.finite import surely_finite
from halfstep.precision.boundary import behind_boundary
from halfstep.precision.context import Variant, is_checkpoint
from halfstep.precision.diagnosis import culprit, promotion
from halfstep.precision.forward_pass import ForwardPass
from halfstep.precision.hooks import first_hooked
from halfstep.precision.probe import NanTracer, floats_in
from halfstep.precision.self_check import checking
from halfstep.precision.storage import tensors_in
from halfstep.torch_compat import foreach_norm, in_backward, saved_tensor_hooks, version_of


def call(forward: ForwardPass) -> Any:
    runtime, learns = forward.runtime, torch.is_grad_enabled()
    if not (runtime.mixed and runtime.training):
        result = forward.run("planned")
    elif in_backward() or is_checkpoint(saved_tensor_hooks()[0]):
        # Both runs of a checkpoint must save the same tensors, so neither may try again.
        result = forward.run("open")
    else:
        result = _in_training(forward, learns)
    if learns or not runtime.training:
        runtime.plan = runtime.choices.noted(runtime.plan, forward.context.choices)
    return result


def _in_training(forward: ForwardPass, learns: bool) -> Any:
    runtime, step = forward.runtime, forward.step
    begins_round = learns and runtime.count_pass()
    shapes = (forward.layer.name, *((each.shape, each.dtype) for each in forward.tensors))
    variant = "plain" if shapes in runtime.choices.too_small else _variant(forward)
    if step is None and (learns or runtime.holds_fp16):
        result = _guarded(forward, variant)
    else:
        if step and not step.bare and learns and (runtime.scales_loss or begins_round):
            forward.mark()
        result = _attempt(forward, variant)
    if (
        learns
        and variant != "plain"
        and runtime.choices.gain_nothing(forward.context, forward.tensors)
    ):
        runtime.choices.too_small.add(shapes)
    return result


def _variant(forward: ForwardPass) -> Variant:
    runtime, learns = forward.runtime, torch.is_grad_enabled()
    reason = runtime.exposed if learns else ""
    if not reason and (runtime.hides_16_bits or (learns and runtime.scales_loss)):
        hooked = first_hooked(runtime.inside(forward.layer.module))
        reason = "" if hooked is None else f"a {type(hooked).__name__} in it has a hook"
    reason = reason or runtime.choices.need_open()
    if learns:
        runtime.note_open(reason)
    return "open" if reason else "planned"


def _attempt(forward: ForwardPass, variant: Variant, watches: bool = False) -> Any:
    """A pass in this variant, and again in another if it shows that this one does not suit."""
    runtime, bare = forward.runtime, forward.step is not None and forward.step.bare
    closed = variant == "planned" and runtime.scales_loss and torch.is_grad_enabled() and not bare
    result = behind_boundary(forward) if closed else forward.run(variant, watches=watches)
    if not runtime.planar and any(version_of(copy) for copy in forward.context.copies):
        runtime.planar = True
    elif not (closed and runtime.exposed):
        opens = variant == "planned" and forward.snapshot and runtime.choices.need_open()
        if not opens:
            return result
    forward.set_back()
    return _attempt(forward, _variant(forward), watches)


def _guarded(forward: ForwardPass, variant: Variant) -> Any:
    """A pass that no stepper watches."""
    runtime, learns, snapshot = forward.runtime, torch.is_grad_enabled(), forward.mark()
    checks = learns and variant != "plain" and forward.layer.name not in runtime.checked
    with checking(runtime, checks) as wrong:
        result = _attempt(forward, variant, watches=not learns)
    if checks:
        runtime.checked.add(forward.layer.name)
    if wrong:
        runtime.fall_back(wrong)
        forward.set_back()
        return call(forward)
    if _is_finite(forward, result if runtime.holds_fp16 else None):
        return result
    if runtime.holds_fp16 and not any(each.isnan().any() for each in floats_in(forward.tensors)):
        result = _promoted(forward) if learns else _redone(forward)
    if not _is_finite(forward, None):
        snapshot.restore_modules()
        warn("this batch made the running statistics non-finite, so they were set back.")
    return result


def _is_finite(forward: ForwardPass, result: Any) -> bool:
    """The result, the running statistics and what was watched, for one wait for the device."""
    extremes = [*(forward.context.extremes or ())] if result is not None else []
    for each in floats_in(tensors_in(result)):
        extremes.append(each.detach().amax())
        if not forward.runtime.masks:
            extremes.append(each.detach().amin())
    statistics = forward.snapshot.statistics(in_training=True) if forward.snapshot else []
    if statistics and not surely_finite(statistics):
        extremes += foreach_norm(statistics, torch.inf)
    device = forward.runtime.device
    return not extremes or bool(torch.stack([x.to(device) for x in extremes]).isfinite().all())


def _is_fp32s_too(forward: ForwardPass, result: Any) -> bool:
    """Whether a pass in FP32 is not finite either. Its minus infinities are taken for a mask."""
    finite = _is_finite(forward, result)
    forward.runtime.masks |= any(each.isneginf().any() for each in floats_in(tensors_in(result)))
    return not finite


def _redone(forward: ForwardPass) -> Any:
    """For validation, which changes no plan."""
    forward.set_back()
    result = forward.run("fp32")
    if not _is_fp32s_too(forward, result):
        warn("a value overflowed FP16, so this forward pass was redone in FP32.")
    return result


def _promoted(forward: ForwardPass) -> Any:
    runtime = forward.runtime
    reference, result = _probed(forward, "fp32")
    if _is_fp32s_too(forward, result):
        return result
    probe, result = _probed(forward, _variant(forward))
    origin = probe.origin_of(tensors_in(result)) or probe.likeliest
    if (name := culprit({each.name: each for each in runtime.kernels.values()}, origin)) is None:
        return _probed(forward, "fp32")[1]
    repair = promotion(name, origin, reference.peaks, 1.0)
    runtime.use(runtime.plan.promoting([name], f"promoted after a {repair.diagnosis}"))
    warn(str(repair))
    forward.set_back()
    return call(forward)


def _probed(forward: ForwardPass, variant: Variant) -> tuple[NanTracer, Any]:
    forward.set_back()
    probe = NanTracer(forward.runtime.model, forward.runtime.layers)
    with probe.watching(inside=forward.layer.name):
        return probe, forward.run(variant)
