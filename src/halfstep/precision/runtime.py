"""A plan installed on a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel

from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.policy import FP32, PRESETS, Policy, as_policy
from halfstep.precision import forwards, fusion, layers
from halfstep.precision.capabilities import Capabilities, capabilities_of
from halfstep.precision.forwards import Boundary, Forward
from halfstep.precision.plan import LayerPlan, Plan, Role, make_plan, resolve, unmatched_rules
from halfstep.precision.products import Numerics, Window
from halfstep.precision.self_check import checking
from halfstep.precision.storage import DTYPES, FLOATS, WIDE, Storage
from halfstep.precision.text import mention

_RUNTIME = "_halfstep_runtime"
_OWN_FORWARD = "_halfstep_own_forward"
_FUSES = "fuses"  # Tells a node that it may use the native unit.
_INSTALLED: "WeakSet[Runtime]" = WeakSet()
# These compute in their input's format, beside FP32 statistics where they have any.
_ANY_FORMAT = (
    *(_BatchNorm, nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout2d, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.ReLU, nn.LeakyReLU, nn.Hardtanh, nn.SiLU, nn.GELU),
    *(nn.Hardswish, nn.Mish, nn.Tanh),
)


def install(
    model: nn.Module,
    policy: StrPath | Policy,
    *,
    training: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    capabilities: Capabilities | None = None,
) -> "Runtime":
    """Plans for the model and changes it in place. A second call replaces the first one's plan."""
    policy, module = as_policy(policy), unwrap(model)
    device = device_of(module)
    infos = layers.find_layers(module, shapes)
    for rule in unmatched_rules(infos, policy):
        names = ", ".join(f"{info.name} ({info.kind})" for info in infos[1:6] or infos)
        warn(f"the rule for {rule} matches no layer. The model has layers such as {names}.")

    capabilities = capabilities or capabilities_of(device)
    plan = make_plan(infos, policy, capabilities, training)
    if any(tensor.dtype == torch.float64 for tensor in module.parameters()):
        if policy.rules or policy.base not in ("auto", "fp32"):
            raise HalfstepError(f"the model has float64 weights. Call model.float() for {policy}.")
        plan = plan.promoting([info.name for info in infos], "the model is in float64")

    # Every stepper on a model shares its runtime, and so sees the others' repairs.
    runtime = runtime_of(module) or Runtime(module)
    runtime.device, runtime.capabilities, runtime.training = device, capabilities, training
    runtime.layers = {name: (each, role) for name, each, role in layers.walk(module)}
    runtime.retype_weights(plan, allowed=distributed_wrapper(model) is None)
    runtime.use(plan)
    module.__dict__[_RUNTIME] = runtime
    _INSTALLED.add(runtime)
    return runtime


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        _restore(module)
        module.__dict__.pop(_RUNTIME, None)


def runtime_of(model: nn.Module) -> "Runtime | None":
    return unwrap(model).__dict__.get(_RUNTIME)


def runtime_around(module: nn.Module) -> "Runtime | None":
    """That of the model which the module is, or is a layer of."""
    if _OWN_FORWARD not in vars(module):
        return None
    live = (each for each in _INSTALLED if runtime_of(each.model) is each)
    around = (each for each in live if module in each.model.modules())
    return vars(module).get(_RUNTIME) or next(around, None)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and DDP, so that they do not change its layers' names."""
    return [*_wrappers(model)][-1]


def distributed_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in _wrappers(model) if isinstance(m, DistributedDataParallel)), None)


class Runtime:
    """Owns the stand-in forwards of one model, and replaces them when the plan changes."""

    plan: Plan
    device: torch.device
    capabilities: Capabilities
    training: bool
    layers: dict[str, tuple[nn.Module, Role | None]]

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.loss_scale: float | None = None
        """That of the latest step."""

    def use(self, plan: Plan) -> None:
        self.plan, self._fuses = plan, fusion.applies_to(plan)
        for module in self.model.modules():
            _restore(module)
        if plan.plain and (plan.tf32 or not _asks_tf32(plan)) and not self._has_16_bit_weights():
            whole = partial(forwards.widened, _original(self.model))
            _replace(self.model, partial(forwards.enter, self._boundary(""), True, whole))
            return
        for name in self.layers:
            self._install(name)

    @contextmanager
    def trying(self, plan: Plan) -> Iterator[None]:
        """Runs under another plan, then returns to the present one."""
        before, keys = (self.plan, self._fuses), ("forward", _OWN_FORWARD, _FUSES)
        installed = {m: {k: vars(m)[k] for k in keys if k in vars(m)} for m in self.model.modules()}
        if plan is not self.plan:
            self.use(plan)
        try:
            yield
        finally:
            self.plan, self._fuses = before
            for module, attributes in installed.items():
                _restore(module)
                vars(module).update(attributes)

    def in_fp32(self) -> Plan:
        return self.plan.promoting([layer.name for layer in self.plan.layers], "")

    def self_check(self, run: Callable[[], object]) -> None:
        """Calls `run`, and moves to FP32 each product that the device gets wrong in it."""
        with checking(self) as wrong:
            run()
        self.fall_back(wrong)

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
            again = self._resolve(replace(layer, asked=layer.resolved), None)
            if (again.resolved, again.kernel) == (layer.resolved, layer.kernel):
                adopted.append(layer)
            else:
                adopted.append(replace(again, asked=layer.asked))
        if changed := sum(a is not b for a, b in zip(adopted, stored.layers, strict=True)):
            warn(f"{changed} layers of a plan made for {stored.device} use other kernels here.")
        return Plan(stored.policy, str(self.capabilities), tuple(adopted))

    def retype_weights(self, plan: Plan, allowed: bool) -> None:
        """FP32 masters, also for a model that was cast to half; or 16 bits for a pure policy."""
        narrow = DTYPES[plan.policy.weight_type]
        pure = PRESETS[plan.policy.base].forward_type
        narrowed = {
            parameter
            for layer in plan.layers
            if layer.resolved.forward_type == pure
            for parameter in self._weights_of(layer.name)
        }
        changes = []
        for name, tensor in chain(self.model.named_parameters(), self.model.named_buffers()):
            dtype = narrow if tensor in narrowed else torch.float32
            if tensor.dtype not in FLOATS or tensor.dtype == dtype:
                continue
            if not allowed:
                raise HalfstepError(
                    f"{name} must change type for {plan.policy}, and DistributedDataParallel has "
                    "fixed it. Call prepare first, then wrap the model."
                )
            if dtype.itemsize == 2 and tensor.detach().to(dtype).isinf().any():
                raise HalfstepError(
                    f"{name} reaches {tensor.detach().abs().max():.3g}, which {pure} cannot hold. "
                    f'Use "{pure}", which keeps FP32 weights, or a rule that keeps it in fp32.'
                )
            changes.append((tensor, dtype))
        for tensor, dtype in changes:
            tensor.grad = None
            tensor.data = tensor.data.to(dtype)

    def _weights_of(self, name: str) -> list[nn.Parameter]:
        """A norm's few parameters stay FP32 like its statistics, as its kernels require."""
        module, role = self.layers[name]
        if role == "node":
            return [p for product in layers.products_in(module) for p in product.parameters()]
        return [] if isinstance(module, _NormBase) else [*module.parameters(role != "code")]

    def _has_16_bit_weights(self) -> bool:
        return any(parameter.dtype.itemsize == 2 for parameter in self.model.parameters())

    def _boundary(self, name: str) -> Boundary:
        has_nodes = any(role == "node" for _, role in self.layers.values())
        return Boundary(
            self.device.type,
            self.plan.tf32,
            widens=self._returns_to_fp32_code(name),
            contiguous=not self.plan.plain and not has_nodes,
        )

    def _returns_to_fp32_code(self, name: str) -> bool:
        while name:
            name = name.rpartition(".")[0]
            parent, role = self.layers[name]
            if role == "code":
                return self.plan[name].resolved == FP32
            if isinstance(parent, nn.Sequential):
                return False
        return False

    def _install(self, name: str) -> None:
        module, role = self.layers[name]
        if role is None and type(module).forward is nn.Module.forward:
            return
        forward = _original(module) if role is None else self._forward(name, module, role)
        # A node is only ever called by its network, and its calls are many.
        if name == "" or not hasattr(module, "layer_kind"):
            forward = partial(forwards.enter, self._boundary(name), name == "", forward)
        _replace(module, forward)

    def _forward(self, name: str, module: nn.Module, role: Role) -> Forward:
        layer, own = self.plan[name], _original(module)
        storage = Storage.of(layer.resolved)
        if role == "product" and not _has_own_forward(module):
            return self._product(layer, module)
        if role == "node" or hasattr(module, "layer_kind"):
            for product in layers.products_in(module):
                _replace(product, self._product(layer, product))
            module.__dict__[_FUSES] = self._fuses
            return partial(forwards.direct, own, None if layer.pending else storage)
        if role == "stock" and not _has_own_forward(module):
            if self._fuses and type(module) in fusion.MODULES:
                own = partial(fusion.module_forward, module, own)
            if getattr(module, "inplace", False):
                return partial(forwards.in_place, own, storage)
            if isinstance(module, _ANY_FORMAT):
                return partial(forwards.direct, own, storage)

        numerics = self._numerics(layer, int16=False)
        if role != "code":
            return partial(forwards.stock, own, storage, numerics)
        if storage == WIDE:
            return partial(forwards.widened, partial(forwards.code, own, numerics))
        if layer.asked != PRESETS[self.plan.policy.base]:
            return partial(forwards.stock, own, storage, numerics)
        return partial(forwards.code, own, numerics)

    def _numerics(self, layer: LayerPlan, int16: bool) -> Numerics | None:
        settings = layer.resolved
        if not int16 and "int16" in (settings.forward_math, settings.backward_math):
            settings = replace(
                settings, forward_math=settings.forward_type, backward_math=settings.backward_type
            )
        return Numerics.of(settings, self.capabilities, self.plan.tf32)

    def _product(self, layer: LayerPlan, module: Any) -> Forward:
        numerics, geometry = self._numerics(layer, int16=True), layers.geometry_of(module)
        if numerics is None:
            return _original(module)
        if isinstance(module, nn.Linear):
            forward = partial(forwards.linear, module, numerics, geometry)
        else:
            padding = layers.own_padding(module)
            window = Window(
                *(module.stride, padding or (0,) * len(module.stride), module.dilation),
                *(module.transposed, module.output_padding, module.groups),
            )
            pads_first = padding is None
            forward = partial(forwards.convolution, module, numerics, geometry, window, pads_first)
        return partial(_first_call, self, layer.name, module, forward) if layer.pending else forward

    def _resolve(self, layer: LayerPlan, shape: Sequence[int] | None) -> LayerPlan:
        module, role = self.layers[layer.name]
        info = layers.describe(layer.name, module, role or "code", shape)
        return resolve(info, layer.asked, self.capabilities, self.training)

    def choose(self, name: str, product: nn.Module, shape: Sequence[int]) -> Forward:
        """Resolves a waiting layer for this input shape, and returns its product's forward."""
        self.plan = self.plan.with_layers([self._resolve(self.plan[name], tuple(shape))])
        self._install(name)
        if self.plan.plain:
            self.use(self.plan)
        return self._product(self.plan[name], product)


def _first_call(
    runtime: Runtime, name: str, module: nn.Module, meanwhile: Forward, input: Tensor
) -> Tensor:
    # A validation pass must not decide how training runs, and a trace cannot change the model.
    if torch.compiler.is_compiling() or (runtime.training and not torch.is_grad_enabled()):
        return meanwhile(input)
    with torch._C.DisableTorchFunction():
        forward = runtime.choose(name, module, input.shape)
    return forward(input)


def _asks_tf32(plan: Plan) -> bool:
    return any(
        "tf32" in (layer.resolved.forward_math, layer.resolved.backward_math)
        for layer in plan.layers
    )


def _own_forward(module: nn.Module) -> Forward | None:
    """A forward that the user set on this instance."""
    return module.__dict__.get(_OWN_FORWARD, module.__dict__.get("forward"))


def _has_own_forward(module: nn.Module) -> bool:
    return _own_forward(module) is not None


def _original(module: nn.Module) -> Forward:
    return partial(forwards.plain, module, _own_forward(module))


def _replace(module: nn.Module, forward: Forward) -> None:
    module.__dict__.update({_OWN_FORWARD: _own_forward(module), "forward": forward})


def _restore(module: nn.Module) -> None:
    if _OWN_FORWARD in module.__dict__:
        del module.__dict__["forward"]
        module.__dict__.pop(_FUSES, None)
        if own := module.__dict__.pop(_OWN_FORWARD):
            module.__dict__["forward"] = own


def _wrappers(model: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(model, nn.Module):
        raise HalfstepError(f"the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(model, nn.DataParallel):
        raise HalfstepError("nn.DataParallel cannot copy a plan. Use DistributedDataParallel.")
    yield model
    if isinstance(model, DistributedDataParallel):
        yield from _wrappers(model.module)
    elif (inner := model._modules.get("_orig_mod")) is not None:
        yield from _wrappers(inner)


def device_of(model: nn.Module) -> torch.device:
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise HalfstepError(f"{name} has no shape yet. Call the model once first.")
    devices = [tensor.device for tensor in tensors.values()]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
