"""A plan installed on a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import nn

from halfstep.errors import HalfstepError, warn
from halfstep.policy import FP32, PRESETS, Policy
from halfstep.precision import forwards, layers
from halfstep.precision.capabilities import Capabilities, capabilities_of
from halfstep.precision.choice import Choices
from halfstep.precision.context import Variant
from halfstep.precision.examination import Findings
from halfstep.precision.forwards import Builder, Forward
from halfstep.precision.loss_scale import AutomaticScale
from halfstep.precision.nan_check import GradientGuard
from halfstep.precision.plan import LayerPlan, Plan, Role, unmatched_rules
from halfstep.precision.planner import make_plan, resolve
from halfstep.precision.storage import DTYPES
from halfstep.precision.text import mention
from halfstep.precision.weights import retype_weights
from halfstep.precision.wrappers import device_of, unwrap
from halfstep.torch_compat import children_of, hooks_of
from halfstep.tracing.program import Memory

RUNTIME = "_halfstep_runtime"
_FUSES = "fuses"  # Tells a node that it may use the fused kernels.
_AUTO = PRESETS["auto"]


@dataclass(eq=False)
class PatchedModule:
    """A module whose `forward` has been replaced, and the variants that it can run."""

    runtime: "Runtime"
    name: str
    module: nn.Module
    own: Forward | None
    """A forward that the user had set on this instance."""
    variants: dict[Variant, Forward]
    returns_fp32: bool = False
    """The code around the layer runs in FP32, and is handed FP32."""
    may_be_traced: bool = False


class PatchedForward(partial[Any]):
    """The replacement `forward`. It shows the original's signature, which libraries read."""

    @property
    def layer(self) -> PatchedModule:
        return self.args[0]

    @property
    def _original(self) -> Callable[..., Any]:
        module = self.layer.module
        return self.layer.own or type(module).forward.__get__(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    @property
    def __name__(self) -> str:
        return "forward"

    def __reduce__(self) -> Any:
        """A copy of a part of the model is a plain module, and leaves the rest behind.

        In a copy of the whole model, the runtime's own copy puts the patches back.
        """
        layer = self.layer
        if layer.module is layer.runtime.model or layer.own or layer.runtime.has_16_bit_weights:
            return super().__reduce__()
        return getattr, (layer.module, "forward")


def patch_of(module: nn.Module) -> PatchedForward | None:
    found = vars(module).get("forward")
    return found if isinstance(found, PatchedForward) else None


def runtime_of(model: nn.Module) -> "Runtime | None":
    return unwrap(model).__dict__.get(RUNTIME)


def runtime_around(module: nn.Module) -> "Runtime | None":
    """That of the model which the module is, or is a layer of."""
    return found.layer.runtime if (found := patch_of(module)) else None


class Runtime:
    """Owns the patched forwards of one model, and what its passes have shown about it."""

    plan: Plan
    device: torch.device
    capabilities: Capabilities
    training: bool
    layers: dict[str, tuple[nn.Module, Role | None]]
    kernels: dict[str, LayerPlan]
    """The plan's layers, with 16 bits wherever `auto` may choose them."""
    mixed: bool
    """Whether any layer may use 16 bits."""
    scales_loss: bool
    """Whether a gradient may be stored in FP16."""
    holds_fp16: bool
    """Whether a value of the forward pass may be, and so could overflow."""
    hides_16_bits: bool
    """Whether values are in 16 bits between layers although the user did not ask for that."""

    def __init__(self, model: nn.Module, enter: Forward) -> None:
        """`enter` replaces each module's forward. It gets a `PatchedModule` and the arguments."""
        self.model, self._enter = model, enter
        self._patched: dict[nn.Module, PatchedModule] = {}
        self._guard: GradientGuard | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guard": None, "traces": {}, "memory": Memory(), "_hooks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for module, layer in self._patched.items():
            if _is_default(module, vars(module).get("forward")):  # See `PatchedForward.__reduce__`.
                vars(module)["forward"] = PatchedForward(self._enter, layer)

    def plan_for(
        self,
        policy: Policy,
        training: bool,
        shapes: Mapping[str, Sequence[int]] | None = None,
        capabilities: Capabilities | None = None,
        retypes: bool = True,
    ) -> None:
        """Takes up a new plan, and forgets what the passes under the last one have shown."""
        device, infos = device_of(self.model), layers.find_layers(self.model, shapes)
        for rule in unmatched_rules(infos, policy):
            names = ", ".join(f"{info.name} ({info.kind})" for info in infos[1:6] or infos)
            warn(f"the rule for {rule} matches no layer. The model has layers such as {names}.")
        capabilities = capabilities or capabilities_of(device)
        plan = make_plan(infos, policy, capabilities, training)
        if any(tensor.dtype == torch.float64 for tensor in self.model.parameters()):
            if policy.rules or policy.base not in ("auto", "fp32"):
                raise HalfstepError(
                    f"the model has float64 weights. Call model.float() for {policy}."
                )
            plan = plan.promoting([info.name for info in infos], "the model is in float64")
        planned = {name: (each, role) for name, each, role in layers.walk(self.model)}
        retype_weights(self.model, planned, plan, retypes)

        self.stop()
        self.device, self.capabilities, self.training = device, capabilities, training
        self.layers, self.choices = planned, Choices(training, capabilities.gpu is None)
        self.loss_scale: float | None = None
        """That of the latest step."""
        self.scale = AutomaticScale()
        self.exposed = ""
        """Why the model's training passes must run open."""
        self.planar = False
        """The model's code needs each layer's result to be contiguous."""
        self.masks = False
        """The model returns minus infinity on purpose."""
        self.checked: set[str] = set()
        self.findings: dict[str, Findings] = {}
        """For each module that is traced."""
        self.memory, self._hooks = Memory(), dict[nn.Module, list[Any]]()
        self._children = {each: (*children_of(each).values(),) for each in self.model.modules()}
        self._inside: dict[nn.Module, list[nn.Module]] = {}
        self.use(plan)
        self._cover()

    def stop(self) -> None:
        for module, layer in self._patched.items():
            # The user may have wrapped a patch, and so go on calling it.
            layer.variants = dict.fromkeys(layer.variants, layer.variants["plain"])
            layer.may_be_traced = False
            restore(module)
        self._patched, self.mixed = {}, False
        if self._guard is not None:
            self._guard.remove()

    def use(self, plan: Plan) -> None:
        self.traces: dict[nn.Module, Any] = {}
        self.kernels = {layer.name: self._kernel_for(layer) for layer in plan.layers}
        automatic = [name for name, layer in self.kernels.items() if self._chooses(plan[name])]
        fixed = (self.kernels[x.name] for x in plan.layers if x.pending and x.name not in automatic)
        self.plan = plan.with_layers(fixed) if plan.pending else plan
        self._describe(widest := replace(plan, layers=tuple(self.kernels.values())))
        self.choices.cover(widest, automatic)
        builder = Builder(widest, self.capabilities, self.fuses)
        for name, (module, role) in self.layers.items():
            self._install(builder, name, module, role)

    def go_back_to(self, plan: Plan) -> None:
        """Undoes the promotions since then, unless the model has got other layers meanwhile."""
        if plan is not self.plan and [x.name for x in plan.layers] == [*self.kernels]:
            self.use(plan)

    @contextmanager
    def trying(self, plan: Plan) -> Iterator[None]:
        """Runs under another plan, then returns to the present one and to what it has learned."""
        keys = ("choices", "exposed", "planar", "masks", "traces", "findings")
        before, learned = self.plan, {key: vars(self)[key] for key in keys}
        self.choices, self.findings = Choices(self.training, self.choices.on_cpu), {}
        self.use(plan)
        try:
            yield
        finally:
            vars(self).update(learned)
            self.use(before)
            self.plan, self.traces = before, learned["traces"]

    @property
    def traces_modules(self) -> bool:
        on_kernels = self.training and self.choices.on_cpu and self.fuses
        return on_kernels and self.plan.policy.base == "auto"

    def in_fp32(self) -> Plan:
        return self.plan.promoting([layer.name for layer in self.plan.layers], "promoted")

    def inside(self, module: nn.Module) -> list[nn.Module]:
        """The modules in it, without itself."""
        if module not in self._inside:
            self._inside[module] = [*module.modules()][1:]
        return self._inside[module]

    def hooks_inside(self, module: nn.Module) -> list[Any]:
        """The tables that hold those of the modules in it."""
        if module not in self._hooks:
            self._hooks[module] = [
                table for each in self.inside(module) for table in hooks_of(each)
            ]
        return self._hooks[module]

    def change_in(self, module: nn.Module) -> str:
        """What has happened to this part of the model since it was planned, if anything."""
        if (weight := next(module.parameters(), None)) is not None:
            if weight.dtype not in (torch.float32, DTYPES[self.plan.policy.weight_type]):
                return "type" if weight.is_floating_point() else ""
            if weight.device.type != self.device.type and device_of(self.model) != self.device:
                return "device"
        known, parts = self._children, (module, *self.inside(module))
        same = all((*children_of(each).values(),) == known.get(each) for each in parts)
        return "" if same else "layers"

    def plan_again(self) -> None:
        """After a move to another device, or a change of layers. Promotions stay."""
        promoted = [layer for layer in self.plan.layers if layer.promoted]
        self.plan_for(self.plan.policy, self.training)
        kinds = {layer.name: layer.kind for layer in self.plan.layers}
        if kept := [layer for layer in promoted if kinds.get(layer.name) == layer.kind]:
            self.use(self.plan.with_layers(kept))

    def count_pass(self) -> bool:
        """Whether this training pass begins a round, in which the layers examine their data."""
        begins = self.choices.count_pass()
        if begins or self._guard is None:
            self._cover()
        return begins

    def note_open(self, reason: str) -> None:
        if reason != self.plan.open:
            self.plan = replace(self.plan, open=reason)

    def fall_back(self, wrong: Mapping[str, str]) -> None:
        for name, reason in wrong.items():
            warn(f"{mention(name)} runs in FP32 from now on: {reason}.")
            self.use(self.plan.promoting([name], reason))

    def adopt(self, stored: Plan) -> Plan:
        """A plan that was made elsewhere, as far as this device can follow it."""
        here = {layer.name: layer.kind for layer in self.plan.layers}
        there = {layer.name: layer.kind for layer in stored.layers}
        if odd := sorted(here.items() ^ there.items()):
            raise HalfstepError(
                f"the stored plan is for another model: only one of the two has "
                f"{mention(odd[0][0])} of kind {odd[0][1]}. Load it into the model it came from."
            )
        adopted = []
        for layer in stored.layers:
            if self._chooses(layer) and layer.kernel != "fp32":
                adopted.append(replace(self._kernel_for(layer), fused=layer.fused))
                continue
            again = self._resolve(replace(layer, asked=layer.resolved))
            if (again.resolved, again.kernel) == (layer.resolved, layer.kernel):
                adopted.append(layer)
            else:
                adopted.append(replace(again, asked=layer.asked))
        if changed := sum(
            a.kernel != b.kernel for a, b in zip(adopted, stored.layers, strict=True)
        ):
            warn(f"{changed} layers of a plan made for {stored.device} use other kernels here.")
        return Plan(stored.policy, str(self.capabilities), tuple(adopted))

    def _describe(self, widest: Plan) -> None:
        settings = [layer.resolved for layer in widest.layers]
        self.has_16_bit_weights = any(p.dtype.itemsize == 2 for p in self.model.parameters())
        self.mixed = not widest.plain or self.has_16_bit_weights or _sets_tf32_by_layer(widest)
        self.scales_loss = any(each.backward_type == "fp16" for each in settings)
        self.holds_fp16 = any("fp16" in (x.forward_type, x.forward_math) for x in settings)
        self.hides_16_bits = any(
            layer.asked.forward_type == "auto" and layer.resolved.forward_type == "fp16"
            for layer in widest.layers
        )
        # Emulation is not fused: it is there to round wherever a GPU would.
        self.fuses = any(layer.kernel == "int16" for layer in widest.layers)
        has_nodes = any(role == "node" for _, role in self.layers.values())
        self.changes_layout = not widest.plain and not has_nodes

    def _cover(self) -> None:
        self._guard = self._guard or GradientGuard(self.model)
        if self.training and self.plan.policy.base not in ("fp32", "tf32"):
            self._guard.cover()

    def _is_automatic(self, layer: LayerPlan) -> bool:
        return layer.pending or (self.training and layer.asked == _AUTO and not layer.promoted)

    def _kernel_for(self, layer: LayerPlan) -> LayerPlan:
        return self._resolve(layer) if layer.kernel and self._is_automatic(layer) else layer

    def _chooses(self, layer: LayerPlan) -> bool:
        automatic = layer.kernel and layer.asked == _AUTO and self._is_automatic(layer)
        return bool(automatic) and self._resolve(layer).kernel != "fp32"

    def _resolve(self, layer: LayerPlan) -> LayerPlan:
        module, role = self.layers[layer.name]
        info = layers.describe(layer.name, module, role or "code", None)
        return resolve(info, layer.asked, self.capabilities, self.training, gains=True)

    def _returns_to_fp32_code(self, name: str) -> bool:
        while name:
            name = name.rpartition(".")[0]
            parent, role = self.layers[name]
            if role == "code":
                return self.plan[name].resolved == FP32
            if isinstance(parent, nn.Sequential):
                return False
        return False

    def _install(self, builder: Builder, name: str, module: nn.Module, role: Role | None) -> None:
        if role is None and type(module).forward is nn.Module.forward:
            return
        planned = self.kernels[name] if role and self.mixed else None
        parts = [(module, role)]
        if role == "node" or hasattr(module, "layer_kind"):
            parts += [(each, "conv_or_linear") for each in layers.convs_and_linears_in(module)]
            vars(module)[_FUSES] = self.fuses and self.kernels[name].resolved != FP32
        for part, kind in parts:
            if not (self.mixed or part is self.model or part in self._patched):
                continue
            layer = self._patch(name, part)
            layer.variants = builder.variants(
                part, layer.own, kind, planned, self.choices.layers.get(name)
            )
            layer.returns_fp32 = self.mixed and part is module and self._returns_to_fp32_code(name)
            layer.may_be_traced = (
                self.traces_modules and role in (None, "code") and bool(children_of(module))
            )
            if not self.mixed and part is self.model:
                layer.variants["planned"] = partial(forwards.in_fp32, layer.variants["plain"])

    def _patch(self, name: str, module: nn.Module) -> PatchedModule:
        if module not in self._patched:
            _restore_forward(module)  # It may be a layer of another prepared model.
            self._patched[module] = PatchedModule(
                self, name, module, vars(module).get("forward"), {}
            )
            vars(module)["forward"] = PatchedForward(self._enter, self._patched[module])
        return self._patched[module]


def _sets_tf32_by_layer(plan: Plan) -> bool:
    maths = ((layer.resolved.forward_math, layer.resolved.backward_math) for layer in plan.layers)
    return not plan.tf32 and "tf32" in chain(*maths)


def restore(module: nn.Module) -> None:
    if hasattr(module, "layer_kind"):
        vars(module).pop(_FUSES, None)
    _restore_forward(module)


def _restore_forward(module: nn.Module) -> None:
    found = patch_of(module)
    if found and found.layer.own:
        vars(module)["forward"] = found.layer.own
    elif found or _is_default(module, vars(module).get("forward")):
        del vars(module)["forward"]


def _is_default(module: nn.Module, forward: object) -> bool:
    return forward == MethodType(type(module).forward, module)
