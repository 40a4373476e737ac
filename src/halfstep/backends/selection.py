"""The fastest back end that proves right on this device, and what happens when none does."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from halfstep.backends.accuracy import first_faulty_layer
from halfstep.backends.base import Backend, Builder, Reference
from halfstep.errors import some_of, warn
from halfstep.fast_path import FastPath, Mismatch
from halfstep.precision.plan import INPUT, Plan
from halfstep.precision.text import label

# Dozens of times what rounding costs one layer. A faulty kernel is off by far more.
_LAYER_TOLERANCE, _BF16_LAYER_TOLERANCE = 0.03, 0.15
# What all the layers together may cost an output.
_TOLERANCE, _BF16_TOLERANCE, _INT8_TOLERANCE = 0.01, 0.1, 0.3
FP16_LIMIT = 2.0**15
"""Half of FP16's range, so that the next input that is a little larger does not overflow again."""


class BackendSelection:
    """Holds the back end in use and its plan. It only ever moves towards plain FP32."""

    backend: Backend
    exact: bool
    """Whether its results go unchecked, as when nothing plainer is left to fall back to."""

    def __init__(
        self,
        reference: Reference,
        plan: Plan,
        builders: Sequence[Builder] = (),
        promoted: Mapping[str, str] | None = None,
    ) -> None:
        """`builders` are tried in order, then `reference.plain`. `promoted` is an earlier one's."""
        self.reference, self.plan, self._builders = reference, plan, list(builders)
        self.promoted: dict[str, str] = {}
        """The layers that have been moved to FP32, with the reasons."""
        for name in (layer.name for layer in plan.layers):
            if promoted and name in promoted:
                self._promote([name], promoted[name])
        self._choose()

    @property
    def tolerance(self) -> float:
        """The relative error that an output may have."""
        if self.backend.quantized:
            return _INT8_TOLERANCE
        return _BF16_TOLERANCE if self._layers_in({"bf16"}) else _TOLERANCE

    def promote_overflows(self, x: Any) -> bool:
        """Whether any layer's values for `x` came near FP16's limit."""
        if found := not self.backend.quantized and self._promote_overflows(x):
            self._choose()
        return found

    def drop_if_it_makes_nan(self, x: Any) -> bool:
        """Whether a layer makes infinity or NaN where FP32, on the same values, does not."""
        fault = None if self.exact else self._first_fault(self.backend, x)
        if fault is None or math.isfinite(fault[1]):
            return False
        problem = f"the {self.backend.name} back end makes layer {fault[0]} infinite or NaN"
        self._fast_path().disable(problem)
        self._choose()
        return True

    def promote_around(self, culprit: str | None, reach: int) -> list[str]:
        """Moves the layers from `reach` matrix products before `culprit` to one fewer after it.

        An error shows in or after the layer that rounds too much. None stands for the output.
        """
        called, graph, narrow = list(self.reference.layers), self.reference.graph, self._narrow()
        end = called.index(culprit) + 1 if culprit in called else len(called)
        earlier = called[:end]
        if graph is not None and culprit in called:
            earlier = [node.name for node in graph.needed_for((culprit,))]
        before = self._up_to_product([x for x in reversed(earlier) if x in narrow], reach)
        after = self._up_to_product([x for x in called[end:] if x in narrow], reach - 1)
        names = [*reversed(before), *after] or narrow
        self._promote(names, "its rounding error is too large on these inputs")
        if not names:
            self._builders.clear()
        self._choose()
        return names

    def give_up(self, problem: str) -> None:
        self._builders.clear()
        self._fast_path().disable(problem)
        self._choose()

    def _up_to_product(self, names: Sequence[str], count: int) -> list[str]:
        products = [index + 1 for index, name in enumerate(names) if self.plan[name].kernel]
        return list(names[: [0, *products, len(names)][min(count, len(products) + 1)]])

    def _promote(self, names: Sequence[str], reason: str) -> None:
        self.plan = self.plan.promoting(names, reason)
        self.promoted |= dict.fromkeys(names, reason)

    def _choose(self) -> None:
        with self.reference.building():
            while (backend := self._try_first()) is None:
                pass
        chosen = backend.algorithms.items()
        self.plan = self.plan.with_layers(replace(self.plan[k], algorithm=v) for k, v in chosen)
        self.backend = backend
        self.exact = not self._narrow() and (not self._builders or backend.name == "plain")

    def _try_first(self) -> Backend | None:
        """Builds and checks the first back end. None: it has been dropped, or the plan changed."""
        if not self._builders and not self._narrow():
            return self.reference.plain(self.plan)
        path, backend = self._fast_path(), None
        trying = partial(path.checking, but=(self.reference.out_of_memory,))
        with trying(f"{'a fast' if self._builders else 'the plain'} back end cannot run here"):
            backend = (self._builders[0] if self._builders else self.reference.plain)(self.plan)
        if backend is None:
            del self._builders[: 0 if path.failure else 1]
            return None
        if backend.quantized or (probe := self.reference.probe()) is None:
            return backend
        with trying(f"the {backend.name} back end cannot run here"):
            if (fault := self._first_fault(backend, probe)) is None:
                return backend
        if not path.failure and fault and not self._promote_overflows(probe):
            mismatch = Mismatch(f"layer {fault[0]} is", fault[1])
            path.disable(f"the {backend.name} back end failed its check against FP32: {mismatch}")
        return None

    def _first_fault(self, backend: Backend, x: Any) -> tuple[str, float] | None:
        tolerance = _BF16_LAYER_TOLERANCE if self._layers_in({"bf16"}) else _LAYER_TOLERANCE
        return first_faulty_layer(backend, self.reference, x, tolerance)

    def _fast_path(self) -> FastPath:
        """The back end in use. After the last of them come the plan's 16 bits."""
        if self._builders:
            return FastPath("A slower one runs instead.", lambda _: self._builders.pop(0))
        promote_all = partial(self._promote, self._narrow())
        return FastPath("The network runs in FP32 instead.", promote_all)

    def _promote_overflows(self, x: Any) -> bool:
        names = self.reference.beyond(x, self._layers_in({"fp16", INPUT}), FP16_LIMIT)
        if names:
            self._promote(names, "its values do not fit FP16")
            warn(
                f"layer {label(names[0])} has values too large for FP16. "
                f"From now on these layers run in FP32: {some_of([*map(label, names)])}."
            )
        return bool(names)

    def _narrow(self) -> list[str]:
        """The layers that round more than FP32 does."""
        return self._layers_in({"fp16", "bf16", "tf32", "int16", "int8"})

    def _layers_in(self, formats: Collection[str]) -> list[str]:
        return [
            layer.name
            for layer in self.plan.layers
            if layer.resolved.forward_type in formats or layer.resolved.forward_math in formats
        ]
