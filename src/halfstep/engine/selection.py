"""The fastest back end that proves right on this device, and what happens when none does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from halfstep.engine.backend import Backend, Builder, algorithms_of
from halfstep.engine.check import beyond_range, first_mismatch
from halfstep.engine.plain import PlainBackend
from halfstep.engine.probes import Survey
from halfstep.errors import some_of, warn
from halfstep.policy import FP32
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.layers import role_of
from halfstep.precision.plan import INPUT, Plan
from halfstep.precision.text import label

# Dozens of times what rounding costs one layer. A faulty kernel is off by far more.
_TOLERANCE, _BF16_TOLERANCE = 0.03, 0.15
_FP16_LIMIT = 2.0**15
"""Half of FP16's range, so that the next input that is a little larger does not overflow again."""


class Selection:
    """Holds the back end in use and its plan. It only ever moves towards plain FP32."""

    backend: Backend

    def __init__(
        self,
        reference: nn.Module,
        plan: Plan,
        capabilities: Capabilities,
        builders: Sequence[Builder],
        survey: Survey,
    ) -> None:
        """`builders` are tried in order, then plain PyTorch."""
        self.plan = plan
        self._reference, self._capabilities, self._survey = reference, capabilities, survey
        self._builders = list(builders)
        self._choose()

    @property
    def exact(self) -> bool:
        """Whether nothing plainer is left to fall back to."""
        return not self._builders and not self._narrow()

    def repair(self, x: Any) -> None:
        """Takes one step back: the back end made infinity or NaN of `x`, and FP32 did not."""
        if not self._promote_overflows(x):
            mismatch = first_mismatch(self.backend, self._reference, x, self._tolerance())
            place = f"layer {mismatch.layer}" if mismatch else "an output"
            self._fall_back(f"the {self.backend.name} back end makes {place} infinite or NaN")
        self._choose()

    def _choose(self) -> None:
        while problem := self._try_first():
            self._fall_back(problem)
        chosen = algorithms_of(self.backend).items()
        self.plan = self.plan.with_layers(replace(self.plan[k], algorithm=v) for k, v in chosen)

    def _try_first(self) -> str | None:
        """Builds and checks the first back end that takes the plan. Returns what is wrong."""
        if not self._builders and not self._narrow():
            self.backend = self._plain(self.plan)
            return None
        name = "a fast" if self._builders else "the plain"
        try:
            backend = (self._builders[0] if self._builders else self._plain)(self.plan)
            if backend is None:
                del self._builders[0]
                return self._try_first()
            self.backend, name = backend, f"the {backend.name}"
            mismatch = first_mismatch(
                backend, self._reference, self._survey.probe, self._tolerance()
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers and drivers raise all kinds.
            reason = str(error).strip().partition("\n")[0]
            return f"{name} back end cannot run here ({type(error).__name__}: {reason})"
        if mismatch is None:
            return None
        if self._promote_overflows(self._survey.probe):
            return self._try_first()
        found = f"is off by {mismatch.error:.0%}" if mismatch.error < torch.inf else "is not finite"
        return f"{name} back end failed its check against FP32: layer {mismatch.layer} {found}"

    def _plain(self, plan: Plan) -> Backend:
        return PlainBackend(self._reference, plan, self._capabilities, self._survey.channels_last)

    def _fall_back(self, problem: str) -> None:
        if self._builders:
            del self._builders[0]
            warn(f"{problem}. A slower one runs instead.")
        else:
            self.plan = self.plan.promoting(self._narrow(), problem)
            warn(f"{problem}. The network runs in FP32 instead.")

    def _promote_overflows(self, x: Any) -> bool:
        limited = [
            layer.name
            for layer in self.plan.layers
            if {layer.resolved.forward_type, layer.resolved.forward_math} & {"fp16", INPUT}
        ]
        names = beyond_range(self._reference, x, limited, _FP16_LIMIT)
        if names:
            self.plan = self.plan.promoting(names, "its values do not fit FP16")
            # A module is named with the layers inside it, of which one is the likelier cause.
            culprit = next((name for name in names if self._is_leaf(name)), names[0])
            warn(
                f"layer {label(culprit)} has values too large for FP16. "
                f"From now on these layers run in FP32: {some_of([*map(label, names)])}."
            )
        return bool(names)

    def _is_leaf(self, name: str) -> bool:
        return role_of(self._reference.get_submodule(name)) != "code"

    def _narrow(self) -> list[str]:
        """The layers that round more than FP32 does."""
        exact = {FP32.forward_type, INPUT}
        return [
            layer.name
            for layer in self.plan.layers
            if {layer.resolved.forward_type, layer.resolved.forward_math} - exact
        ]

    def _tolerance(self) -> float:
        settings = [layer.resolved for layer in self.plan.layers]
        coarse = any("bf16" in (each.forward_type, each.forward_math) for each in settings)
        return _BF16_TOLERANCE if coarse else _TOLERANCE
