"""What each layer of one model runs in on one device, as plain data. It needs no PyTorch."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from halfstep.errors import HalfstepError, check_version
from halfstep.kernels.geometry import Geometry
from halfstep.policy import FP32, MATHS, PRESETS, TYPES, Policy, Rule, Settings
from halfstep.precision.text import columns, label

VERSION = 1
INPUT = "input"
"""In place of a format: the layer keeps whichever one arrives."""
FOLLOW = Settings.of(INPUT)
TRACED = "in a native program"
"""The fusion of a layer in a traced module."""

Role = Literal["conv_or_linear", "stock", "code", "node", "exact"]
"""
conv_or_linear  a stock convolution or linear layer
stock           any other module of torch.nn that has no layers inside
code            a module with a forward of its own; the layer is the functional operations in it
node            a module that declares a `layer_kind`; it is one layer, children included
exact           a module that needs FP32's range or precision
"""


@dataclass(frozen=True)
class LayerInfo:
    """A layer as the planner sees it."""

    name: str
    kind: str
    role: Role = "node"
    geometry: Geometry | None = None
    """Of its linear map or 2-D convolution, if it has one."""
    shape: tuple[int, ...] | None = None
    """(N, C, H, W) of its input, once known."""


@dataclass(frozen=True)
class LayerPlan:
    name: str
    kind: str
    asked: Settings
    resolved: Settings
    kernel: str = ""
    """What multiplies in the forward pass. Empty for a layer without a convolution or matmul."""
    reason: str = ""
    """Why it is not what was asked for, or why `auto` chose it."""
    pending: bool = False
    """The choice waits for the shape of the first input. Until then the layer runs in FP32."""
    fused: str = ""
    """`TRACED`, or the operations that run as one with its batch norm. Known after a step."""
    algorithm: str = ""
    """Which of the int16 kernels it gets, where that is known and the same for every input."""

    @property
    def note(self) -> str:
        notes = [self.reason, self.algorithm, self.fused and f"fused: {self.fused}"]
        return "; ".join(filter(None, notes))

    @property
    def promoted(self) -> bool:
        """Whether it is in FP32 for good, and `auto` does not choose for it again."""
        return self.reason.startswith(("promoted", "this device's", "the model is in"))

    @property
    def arithmetic(self) -> str:
        """What it multiplies in, for a summary. The thinnest native kernels use FP32."""
        if self.pending:
            return "chosen at the first call"
        thin = self.kernel == "int16" and "fp32" in self.algorithm
        return "in native fp32" if thin else f"in {self.kernel}"

    @property
    def emulated(self) -> bool:
        return self.kernel.endswith("emulated")


@dataclass(frozen=True)
class Plan:
    policy: Policy
    device: str
    layers: tuple[LayerPlan, ...]
    open: str = field(default="", compare=False)
    """Why the latest pass had FP32 tensors between its layers, if the plan has 16 bits there."""
    untraced: str = field(default="", compare=False)
    """The first module that `auto` could not run as a native program, and why."""

    def __getitem__(self, name: str) -> LayerPlan:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, LayerPlan]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def pending(self) -> bool:
        return any(layer.pending for layer in self.layers)

    @cached_property
    def plain(self) -> bool:
        """Whether nothing in it uses 16 bits."""
        return not self.pending and all(
            {*asdict(layer.resolved).values()} <= {"fp32", "tf32", INPUT} for layer in self.layers
        )

    @cached_property
    def tf32(self) -> bool:
        """Whether TF32 may be on throughout, because no layer is meant to be strict FP32."""
        maths = {
            math
            for layer in self.layers
            if layer.kernel
            for math in (layer.resolved.forward_math, layer.resolved.backward_math)
        }
        return "tf32" in maths and "fp32" not in maths

    def with_layers(self, changed: Iterable[LayerPlan]) -> "Plan":
        by_name = self._by_name | {layer.name: layer for layer in changed}
        return replace(self, layers=tuple(by_name.values()))

    def promoting(self, names: Iterable[str], reason: str) -> "Plan":
        """The plan with these layers in FP32."""
        return self.with_layers(
            replace(
                self[name],
                resolved=FP32,
                kernel=self[name].kernel and "fp32",
                reason=reason,
                pending=False,
                fused="",
                algorithm="",
            )
            for name in names
        )

    def summary(self) -> str:
        counts = Counter(layer.arithmetic for layer in self.layers if layer.kernel)
        kernels = ", ".join(f"{count} {each}" for each, count in counts.most_common()) or "none"
        note = self.open and f"; FP32 tensors between layers, since {self.open}"
        if traced := sum(layer.fused == TRACED for layer in self.layers):
            note += f"; {traced} of {len(self.layers)} layers in native programs"
        note += self.untraced and f"; {self.untraced}"
        return f"{self.policy} on {self.device}; convolutions and matmuls: {kernels}{note}"

    def __str__(self) -> str:
        rows = [
            (label(x.name), x.kind, str(x.asked), str(x.resolved), x.kernel, x.note)
            for x in self.layers
        ]
        header = ("layer", "kind", "asked", "resolved", "kernel", "note")
        return f"{columns([header, *rows])}\n{self.summary()}"

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "policy": self.policy.as_json(),
            "device": self.device,
            "layers": [asdict(layer) for layer in self.layers],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Plan":
        try:
            check_version("the plan", stored["version"], VERSION)
            layers = tuple(map(_stored_layer, stored["layers"]))
            return cls(Policy.from_json(stored["policy"]), stored["device"], layers)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise HalfstepError(
                f"the stored plan is damaged ({error!r}). Use an earlier checkpoint."
            ) from None


def asked_settings(layers: Sequence[LayerInfo], policy: Policy) -> dict[str, Settings]:
    kinds = {layer.name: layer.kind for layer in layers}
    asked = dict.fromkeys(kinds, PRESETS[policy.base])
    for rule in policy.rules:
        asked |= {name: rule.apply(asked[name]) for name in kinds if _covers(rule, name, kinds)}
    return asked


def unmatched_rules(layers: Sequence[LayerInfo], policy: Policy) -> list[Rule]:
    kinds = {layer.name: layer.kind for layer in layers}
    return [rule for rule in policy.rules if not any(_covers(rule, n, kinds) for n in kinds)]


def _covers(rule: Rule, name: str, kinds: Mapping[str, str]) -> bool:
    """Whether the rule selects this layer or a module around it."""
    parts = name.split(".")
    lineage = (".".join(parts[:depth]) for depth in range(len(parts) + 1))
    return any(rule.selects(each, kinds.get(each, "")) for each in lineage)


def _stored_layer(stored: Mapping[str, Any]) -> LayerPlan:
    asked, resolved = Settings(**stored["asked"]), Settings(**stored["resolved"])
    for key, value in asdict(resolved).items():
        if value not in (*(TYPES if key.endswith("type") else MATHS), INPUT):
            raise ValueError(f"{key} is {value}")
    return LayerPlan(**{**stored, "asked": asked, "resolved": resolved})
