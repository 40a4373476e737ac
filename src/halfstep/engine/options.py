"""What `compile` was asked for, and the back end that this gives a snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfstep.backends.arguments import Arguments
from halfstep.backends.builders import builders_for, with_packed_weights
from halfstep.backends.exported import exported_builders
from halfstep.backends.exporter import Exporter
from halfstep.backends.int8 import Int8Backend, select_int8, warn_if_slower
from halfstep.backends.reference import PlannedReference, TorchReference
from halfstep.backends.selection import BackendSelection
from halfstep.errors import HalfstepError
from halfstep.formats.model import Definition
from halfstep.network.network import Network
from halfstep.network.onnx_check import noise_for
from halfstep.policy import Policy
from halfstep.precision.capabilities import Capabilities, capabilities_of
from halfstep.precision.layers import find_layers
from halfstep.precision.plan import Plan
from halfstep.precision.planner import make_plan
from halfstep.quantize.calibration_table import calibration_of


@dataclass(frozen=True)
class CompileOptions:
    definition: Definition | None
    policy: Policy
    """With its calibration, if it has INT8."""
    device: torch.device
    threads: int | None
    guard_int8: bool
    """Whether INT8 is compared with `auto` and FP32. The tuner needs it as its file would run."""

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.device)

    def first_plan(self, reference: nn.Module) -> Plan:
        """Before the shapes are known."""
        return make_plan(find_layers(reference), self.policy, self.capabilities, training=False)

    def select(self, model: nn.Module, x: Any, promoted: Mapping[str, str]) -> BackendSelection:
        """`x` is the first input, or None if the model declares its shape."""
        given = None if type(model) is Network else x
        reference = PlannedReference(model, self.device, self.capabilities, given)
        if calibration_of(self.policy) and (integers := self._integers(reference, x)):
            return integers
        return self._floats(reference, self.policy.without_int8(), promoted)

    def eager(self, model: nn.Module, obstacle: str) -> BackendSelection:
        """The model's own code in FP32, once for each call."""
        plan = self.first_plan(model)
        plan = plan.promoting([each.name for each in plan.layers], obstacle)
        return BackendSelection(TorchReference(model, self.device), plan)

    def _floats(
        self, reference: PlannedReference, policy: Policy, promoted: Mapping[str, str]
    ) -> BackendSelection:
        model, capabilities = reference.model, self.capabilities
        layers = find_layers(model, reference.layers)
        plain = make_plan(layers, policy, capabilities, training=False)
        packed = with_packed_weights(plain, layers, capabilities)
        if type(model) is Network:
            builders = builders_for(reference)
        else:
            builders = exported_builders(reference, layers, packed)
        return BackendSelection(reference, packed if builders else plain, builders, promoted)

    def _integers(self, reference: PlannedReference, x: Any) -> BackendSelection | None:
        if isinstance(x, Arguments):
            raise HalfstepError("INT8 is for a model that is called with one tensor. Use auto.")
        if type(model := reference.model) is Network:
            x = next(iter(noise_for(model.definition).values())).to(self.device)
        backend = Int8Backend(Exporter(model), self.policy, self.device)
        if (plan := select_int8(backend, model, self.first_plan(model), x[:1])) is None:
            return None
        selection = BackendSelection(reference, plan, [lambda _: backend])
        selection.exact = not self.guard_int8
        if self.guard_int8:
            warn_if_slower(backend, self._floats(reference, Policy(), {}).backend, x)
        return selection
