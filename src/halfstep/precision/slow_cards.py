"""Whoever has a GPU expects 16 bits of it, and should hear when the card has none to give."""

from halfstep.errors import warn
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.plan import Plan


def tell_of_fp32_arithmetic(plan: Plan, capabilities: Capabilities) -> None:
    """Warns once if the card multiplies in FP32 where something faster was asked for."""
    reasons = (
        layer.reason
        for layer in plan.layers
        if layer.emulated
        or (layer.kernel == "fp32" and layer.asked.forward_math in ("auto", "tf32"))
    )
    if capabilities.card is not None and (reason := next(reasons, None)):
        warn(f"{reason}.")
