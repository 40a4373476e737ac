"""What was asked of each layer, against what a real forward and backward pass did."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.errors import HalfstepError
from halfstep.policy import FP32, Policy, Settings
from halfstep.precision.capabilities import Capabilities, capabilities_of
from halfstep.precision.context import StepState, stepping
from halfstep.precision.layers import find_layers, walk
from halfstep.precision.loss_scale import LossScale
from halfstep.precision.observer import Observer, Side
from halfstep.precision.plan import TRACED, LayerPlan, Plan, Role
from halfstep.precision.planner import kernel_for, make_plan
from halfstep.precision.probe import floats_in
from halfstep.precision.runtime import Runtime, runtime_of
from halfstep.precision.snapshot import Snapshot
from halfstep.precision.storage import DTYPES, Storage, each_tensor
from halfstep.precision.text import columns, label, mention
from halfstep.precision.tf32 import tf32
from halfstep.precision.traced_modules import in_programs
from halfstep.precision.wrappers import device_of, unwrap

_ROUNDS_TO_ZERO = 2.0**-25
"""Half of FP16's smallest subnormal."""


@dataclass(frozen=True)
class Range:
    """The magnitudes that are not zero, as FP32 computes them. Gradients include the loss scale.

    All but the peak are from a sample.
    """

    low: float
    """One in a hundred is smaller."""
    median: float
    peak: float
    underflow: float
    """The share that FP16 would round to zero."""


@dataclass(frozen=True)
class Observed:
    """One direction of one layer."""

    type: str | None
    """What the outputs, or their gradients, were stored in. None: that pass did not reach it."""
    kernels: tuple[str, ...]
    headroom: float | None
    """How many times larger the values could be before they overflow. Below 1, they do."""
    range: Range | None = None
    """None if all are zero, or one is not finite."""

    def __str__(self) -> str:
        return (self.type or "-") + (f" ({', '.join(self.kernels)})" if self.kernels else "")


@dataclass(frozen=True)
class LayerAudit:
    name: str
    kind: str
    asked: Settings
    forward: Observed
    backward: Observed
    emulated: bool
    flushed: float | None
    """The share of its output's gradient that is zero, and is not in FP32."""
    differs: bool
    reason: str


@dataclass(frozen=True)
class Audit:
    policy: str
    device: str
    loss_scale: float
    layers: tuple[LayerAudit, ...]

    def __getitem__(self, name: str) -> LayerAudit:
        return {layer.name: layer for layer in self.layers}[name]

    @property
    def differences(self) -> tuple[LayerAudit, ...]:
        return tuple(layer for layer in self.layers if layer.differs)

    def as_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_with_lists)

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            (
                "layer",
                "kind",
                "asked",
                "forward",
                "headroom",
                "backward",
                "headroom",
                "flushed",
                "note",
            )
        ]
        for layer in self.layers:
            flushed = "" if layer.flushed is None else f"{layer.flushed:.1%}"
            note = ("DIFFERS: " if layer.differs else "") + layer.reason
            sides = [
                cell
                for side in (layer.forward, layer.backward)
                for cell in (str(side), _room(side))
            ]
            rows.append((label(layer.name), layer.kind, str(layer.asked), *sides, flushed, note))
        return (
            f"{columns(rows)}\n{self.policy} on {self.device}, loss scale {self.loss_scale:g}: "
            f"{len(self.differences)} of {len(self.layers)} layers differ from what was asked, "
            f"{sum(layer.emulated for layer in self.layers)} are emulated"
        )


def audit(
    model: nn.Module,
    *inputs: Any,
    loss: Callable[[Any], Tensor] | None = None,
    strict: bool = False,
) -> Audit:
    """Runs `model(*inputs)` forward and backward, as planned and in FP32, and changes nothing.

    loss    from the model's output to a scalar. Give the real one for gradients of the real size;
            the default is the mean of the outputs under random signs.
    strict  raise if any layer did not run as it was asked to
    """
    result = examine(model, inputs, loss or _signed_mean)
    if strict and result.differences:
        first = result.differences[0]
        raise HalfstepError(
            f"{len(result.differences)} layers did not run as asked. The first is "
            f"{mention(first.name)}: asked {first.asked}, ran {first.forward} forward and "
            f"{first.backward} backward ({first.reason}). Give it a rule for what it can do."
        )
    return result


def examine(
    model: nn.Module, inputs: Any, loss: Callable[[Any], Tensor], batch: int | None = None
) -> Audit:
    """`audit`, for inputs that may be only a part of a pass of `batch` samples."""
    model = unwrap(model)
    runtime, device = runtime_of(model), device_of(model)
    if runtime is None:
        capabilities = capabilities_of(device)
        plan = make_plan(find_layers(model), Policy("fp32"), capabilities, training=True)
        layers, scale = {name: (module, role) for name, module, role in walk(model)}, 1.0
    else:
        plan, capabilities, layers = runtime.plan, runtime.capabilities, runtime.layers
        scale = runtime.loss_scale or _first_scale(runtime)
    snapshot = Snapshot(model.modules(), device)

    def run(plan: Plan, watching: AbstractContextManager[None]) -> None:
        flags = tf32(plan.tf32) if runtime and device.type == "cuda" else nullcontext()
        try:
            with flags, torch.enable_grad(), stepping(StepState(bare=True)), watching:
                _both_passes(model, inputs, loss, scale)
        finally:
            snapshot.restore()

    def observe(plan: Plan) -> Observer:
        planned = {x.name: Storage.of(x.resolved) for x in plan.layers}
        observer = Observer(model, layers, planned, batch)
        run(plan, observer.watching())
        return observer

    if runtime is None:
        seen, native = observe(plan), {}
        reference = seen
    else:
        native = in_programs(runtime.traces.values()) if batch else {}
        with runtime.trying(plan):
            if runtime.traces_modules and not native:  # A watched pass is never traced.
                run(plan, nullcontext())
                native = in_programs(runtime.traces.values())
            seen = reference = observe(replace(plan, layers=tuple(runtime.kernels.values())))
            plan = runtime.plan  # With what `auto` chose for these inputs.
            if not plan.plain:
                runtime.use(runtime.in_fp32())
                reference = observe(runtime.plan)

    rows = (
        _row(each, layers[each.name][1], seen, reference, capabilities, plan.open)
        for each in plan.layers
    )
    found = (_as_in_program(row, *native[row.name]) if row.name in native else row for row in rows)
    return Audit(str(plan.policy), plan.device, scale, tuple(found))


def _as_in_program(row: LayerAudit, type: str, kernels: list[tuple[str, str]]) -> LayerAudit:
    ahead, back = (tuple(dict.fromkeys(each[side] for each in kernels)) for side in range(2))
    extent = row.forward.range
    headroom = torch.finfo(DTYPES[type]).max / extent.peak if extent else None
    forward, backward = Observed(type, ahead, headroom, extent), replace(row.backward, kernels=back)
    return replace(row, forward=forward, backward=backward, differs=False, reason=TRACED)


def _first_scale(runtime: Runtime) -> float:
    return LossScale.of(runtime.plan.policy.loss_scale).value if runtime.scales_loss else 1.0


def _both_passes(
    model: nn.Module, inputs: Any, loss: Callable[[Any], Tensor], scale: float
) -> None:
    value = loss(model(*each_tensor(Tensor.clone, inputs)))
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise HalfstepError(
            "the audit's loss must be a scalar tensor. Pass loss=lambda output: ..."
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if trained and value.requires_grad:
        torch.autograd.grad(value.float() * scale, trained, allow_unused=True)


def _signed_mean(output: Any) -> Tensor:
    terms: list[Tensor] = []

    def add(x: Tensor) -> Tensor:
        terms.extend((each * torch.randn_like(each).sign()).mean() for each in floats_in(x))
        return x

    each_tensor(add, output)
    return sum(terms, torch.zeros(()))


def _row(
    layer: LayerPlan,
    role: Role | None,
    seen: Observer,
    reference: Observer,
    capabilities: Capabilities,
    open: str,
) -> LayerAudit:
    sides, differs = [], False
    for direction in ("forward", "backward"):
        side = seen.sides[layer.name, direction]
        extent = _range(reference.sides[layer.name, direction])
        limit = torch.finfo(DTYPES.get(side.type or "", torch.float32)).max
        headroom = limit / extent.peak if extent else None
        sides.append(Observed(side.type, tuple(side.kernels), headroom, extent))
        differs |= _differs(layer, role, direction, side, capabilities)

    kept, wanted = (each.sides[layer.name, "backward"].nonzero for each in (seen, reference))
    flushed = max(1 - kept / wanted, 0.0) if wanted else None
    emulated = any(kernel.endswith("emulated") for side in sides for kernel in side.kernels)
    reason = layer.reason
    if sides[0].type is None and not sides[0].kernels:
        reason = "it was not called, or returned no floats"
    elif differs and open:
        reason = f"its tensors are FP32, since {open}"
    elif differs and not reason:
        reason = "code outside the plan changed its types"
    return LayerAudit(
        layer.name, layer.kind, layer.asked, sides[0], sides[1], emulated, flushed, differs, reason
    )


def _range(side: Side) -> Range | None:
    if not 0 < side.peak < math.inf:
        return None
    sample = np.concatenate([each.numpy() for each in side.sample])
    sample = np.sort(sample[sample > 0]) if (sample > 0).any() else np.array([side.peak])
    low, median = (float(sample[int(len(sample) * share)]) for share in (0.01, 0.5))
    return Range(low, median, side.peak, float((sample <= _ROUNDS_TO_ZERO).mean()))


def _differs(
    layer: LayerPlan, role: Role | None, direction: str, side: Side, capabilities: Capabilities
) -> bool:
    asked = asdict(FP32 if role == "exact" else layer.asked)
    storage, math = (
        getattr(layer.resolved, key) if asked[key] == "auto" else asked[key]
        for key in (f"{direction}_type", f"{direction}_math")
    )
    if storage not in DTYPES:
        return False
    if role == "code":
        # Its operations follow their inputs, so only a promotion can contradict the request.
        return layer.resolved == FP32 and storage != "fp32"
    if side.type not in (None, storage):
        return True
    if not layer.kernel or not side.kernels:
        return False
    if math == "int16":
        return not any(kernel.startswith(("int16", "native")) for kernel in side.kernels)
    return kernel_for(storage, math, capabilities) not in side.kernels


def _room(side: Observed) -> str:
    if side.headroom is None or side.type != "fp16":
        return ""
    return f"{side.headroom:,.0f}x" if side.headroom >= 10 else f"{side.headroom:.2g}x"


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items}
