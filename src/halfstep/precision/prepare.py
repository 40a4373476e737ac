"""`prepare`: checks what it is given, installs the plan, and makes the stepper."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.optim.average import MovingAverage, widen_average
from halfstep.optim.pure import widen_state
from halfstep.policy import Policy, as_policy
from halfstep.precision.ranks import Ranks
from halfstep.precision.repair import check_weights
from halfstep.precision.runtime import distributed_wrapper, install, unwrap
from halfstep.precision.slow_devices import tell_of_fp32_arithmetic
from halfstep.precision.stepper import Stepper, needs_closure


def prepare(
    model: nn.Module,
    optimizer: Optimizer,
    precision: StrPath | Policy = "auto",
    *,
    clip_norm: float | None = None,
    scheduler: Any = None,
    ema: Any = None,
    loss_scale: str | float | None = None,
    rounding: str | None = None,
) -> Stepper:
    """Changes `model` in place to run in `precision`, and returns the stepper that trains it.

    precision   a preset, a policy file or a `Policy`
    clip_norm   the largest norm of all gradients together
    scheduler   stepped once after each applied update
    ema         the decay of a moving average of the weights, or an `AveragedModel` to update
    loss_scale  "dynamic", "off" or a number, in place of the policy's
    rounding    "kahan" or "stochastic" for the pure presets, in place of the policy's
    """
    policy = as_policy(precision, loss_scale=loss_scale, rounding=rounding)
    _check_arguments(optimizer, policy, clip_norm, scheduler, ema)
    check_weights(unwrap(model))
    runtime = install(model, policy, training=True)
    tell_of_fp32_arithmetic(runtime.plan, runtime.capabilities)
    widen_state(optimizer)
    if isinstance(ema, int | float):
        ema = MovingAverage(runtime.model, ema)
    elif isinstance(ema, nn.Module):
        widen_average(ema)
    ranks = Ranks(distributed_wrapper(model))
    return Stepper(runtime, optimizer, ranks, clip_norm, scheduler, ema)


def _check_arguments(
    optimizer: Optimizer, policy: Policy, clip_norm: object, scheduler: Any, ema: Any
) -> None:
    if not isinstance(optimizer, Optimizer):
        raise HalfstepError(
            f"the optimiser is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, as in "
            'prepare(model, optimizer, "auto").'
        )
    if policy.weight_type != "fp32" and needs_closure(optimizer):
        raise HalfstepError(
            f"{type(optimizer).__name__} searches with steps too fine for 16-bit weights. Use "
            f'"{policy.weight_type}", which keeps FP32 weights.'
        )
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise HalfstepError(f"clip_norm is {clip_norm!r}. Use a positive number, or None.")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise HalfstepError("ReduceLROnPlateau needs a metric. Leave it out, and step it yourself.")
    if scheduler is not None and not hasattr(scheduler, "step"):
        raise HalfstepError(f"scheduler is {scheduler!r}. Pass one from torch.optim.lr_scheduler.")
    decay = isinstance(ema, int | float) and 0 <= ema < 1
    if not (ema is None or decay or hasattr(ema, "update_parameters")):
        raise HalfstepError(f"ema is {ema!r}. Pass a decay such as 0.999, or an AveragedModel.")
