"""Whoever asks for speed from 16 bits should hear when the device has none to give."""

from halfstep.errors import warn
from halfstep.kernels import cpu
from halfstep.kernels.geometry import Geometry
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.plan import Plan


def tell_of_fp32_arithmetic(plan: Plan, capabilities: Capabilities) -> None:
    """Warns once if the device multiplies in FP32 where something faster was asked for."""
    if reason := _of_cpu(plan) if capabilities.card is None else _of_card(plan):
        warn(f"{reason}.")


def _of_cpu(plan: Plan) -> str | None:
    wanted = any(x.kernel and x.asked.forward_math in ("auto", "int16") for x in plan.layers)
    obstacle = cpu.unsupported(Geometry(1, 1)) if wanted else None
    return obstacle and f"the products run in FP32: {obstacle}"


def _of_card(plan: Plan) -> str | None:
    reasons = (
        layer.reason
        for layer in plan.layers
        if layer.emulated
        or (layer.kernel == "fp32" and layer.asked.forward_math in ("auto", "tf32"))
    )
    return next(reasons, None)
