"""Each layer's time and error in each precision, and the candidate plans that follow."""

import glob
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from halfstep.backends.exporter import Exporter
from halfstep.backends.int8 import Int8Backend
from halfstep.bench.layer_times import inference_by_layer
from halfstep.engine.compiler import build_engine
from halfstep.errors import HalfstepError, warn
from halfstep.formats.model import layer_of
from halfstep.formats.onnx import libraries
from halfstep.network.network import Network
from halfstep.network.onnx_session import check_provider
from halfstep.policy import Policy, Rule
from halfstep.precision.capabilities import capabilities_of
from halfstep.tuning.sensitivity import Errors, float_errors, int8_errors

_KEPT = 0.4
"""The share of its error that a plan leaves to the next."""
_MOST_PLANS = 10
_LEAST_GAIN = 0.1
"""Of the mean. Even a layer that gains nothing is not free to widen: its values are converted."""
Goal = Literal["speed", "size"]
Status = Callable[[str], object]
"""Takes what is being done."""

PRECISIONS = ("int8", "int16", "fp16", "bf16", "fp32")
_MOST_MACS = 4e9
"""The multiply-adds that the images for the errors may add up to."""
_FEWEST_IMAGES = 12
_SAFE = 1e-5
"""An error below this, 50 dB under the results, is no reason to widen a layer further."""
_NOTABLE = 0.03
"""The share of a network's time that a layer must lose in INT8 to be tried without it."""


@dataclass(frozen=True)
class Candidates:
    """The plans of one precision, with more and more layers in a wider type."""

    base: Policy
    errors: Mapping[str, float]
    """What each layer adds to the squared error in this precision."""
    gains: Mapping[str, float]
    """The seconds or bytes that it saves each layer."""
    wider: Mapping[str, str]
    """What each layer may run in instead. One that is absent may not."""
    first: tuple[str, ...] = ()
    """The layers that are widened from the start."""

    def __iter__(self) -> Iterator[Policy]:
        """Each step widens the layers with the most error for what they save."""
        overflowing = [name for name, error in self.errors.items() if not math.isfinite(error)]
        widened = [
            name for name in dict.fromkeys([*self.first, *overflowing]) if name in self.wider
        ]
        floor = _LEAST_GAIN * sum(map(abs, self.gains.values())) / max(len(self.gains), 1) or 1.0
        waiting = sorted(
            (name for name in self.errors if name in self.wider and name not in widened),
            key=lambda name: self.errors[name] / max(self.gains.get(name, 0.0), floor),
        )
        for _ in range(_MOST_PLANS):
            rules = [Rule(match=glob.escape(x), forward_type=self.wider[x]) for x in widened]
            yield replace(self.base, rules=rules)
            goal = _KEPT * sum(map(self.errors.__getitem__, waiting))
            while sum(map(self.errors.__getitem__, waiting)) > goal:
                widened.append(waiting.pop())
            if not waiting or not goal:
                return


@dataclass(frozen=True)
class LayerProfile:
    errors: Mapping[str, Errors]
    """By precision."""
    seconds: Mapping[str, Mapping[str, float]]
    """By precision and layer, for the precisions that this device has."""
    candidates: Sequence[tuple[str, Candidates]]
    """With their precisions."""


def allowed_precisions(asked: Sequence[str], goal: Goal, device: torch.device) -> list[str]:
    """Those asked for, or else those that serve the goal on this device."""
    if unknown := [name for name in asked if name not in PRECISIONS]:
        raise HalfstepError(f"--allow has {unknown[0]!r}. Use some of {','.join(PRECISIONS)}.")
    if goal == "size":  # It is an ONNX file's, which has no int16.
        libraries.onnx()
    usual = [x for x in PRECISIONS if not is_emulated(x, device) or (goal, x) == ("size", "fp16")]
    names = [x for x in PRECISIONS if x in (asked or usual) and (goal, x) != ("size", "int16")]
    if not names:
        raise HalfstepError("no file stores int16. With --for size, allow int8, fp16 or bf16.")
    if "int8" in names:
        try:
            libraries.onnx()
            check_provider(device)
        except HalfstepError as error:
            if asked:
                raise
            warn(f"INT8 is left out. {error}")
            names.remove("int8")
    return names


def is_emulated(precision: str, device: torch.device) -> bool:
    if precision in ("int8", "int16"):
        return precision == "int16" and device.type != "cpu"
    return capabilities_of(device).lacks(precision) is not None


def profile_layers(
    net: Network,
    exporter: Exporter,
    inputs: Sequence[Tensor],
    allowed: Sequence[str],
    goal: Goal,
    device: torch.device,
    status: Status,
) -> LayerProfile:
    """`inputs` are the calibration images."""
    folded = exporter(Policy("fp32")).network()
    graph, x = folded.graph, inputs[0].to(device)
    work, last = sum(graph.macs().values()), graph.last_of(graph.macs())
    sample = inputs[: max(_FEWEST_IMAGES, int(_MOST_MACS / max(work, 1)))]
    bases = {name: Policy(name) for name in dict.fromkeys([*allowed, "fp32"])}
    if "int16" in bases and "fp32" in allowed:  # It leaves to FP32 the layers that gain nothing.
        bases["int16"] = Policy("auto")

    status("measuring each layer's error")
    errors = float_errors(folded, [x for x in allowed if x not in ("int8", "fp32")], sample)
    if "int8" in allowed:
        status("calibrating")
        bases["int8"] = exporter.calibrated(bases["int8"], inputs)
        errors = {"int8": int8_errors(exporter(bases["int8"]), sample)} | errors
    status("timing each layer")
    seconds = {
        name: inference_by_layer(build_engine(net, policy, device), x)
        for name, policy in bases.items()
        if not is_emulated(name, device)
    }
    sizes: Counter[str] = Counter()
    for key, tensor in folded.state_dict().items():
        sizes[layer_of(key)] += tensor.numel()

    def candidates(name: str) -> Iterator[Candidates]:
        halves = name == "int8" and (goal == "size" or device.type == "cuda")
        wider = {
            node.name: found
            for node in graph.nodes
            if (found := _wider(node.name, name, allowed, errors, halves))
        }
        plans = Candidates(bases[name], errors.get(name, {}), sizes, wider)
        if goal == "size" or name not in seconds:
            heads = [x for x in wider if x in last and wider[x] != "fp32"]
            yield replace(plans, first=tuple(heads))
            return
        # Beside INT8, float layers run in the same runtime.
        floats = Int8Backend(exporter, bases["fp32"], device)
        before = floats.seconds_by_layer(x) if name == "int8" else seconds["fp32"]
        gains = {layer: before.get(layer, 0.0) - time for layer, time in seconds[name].items()}
        yield (plans := replace(plans, gains=gains))
        loss = _NOTABLE * sum(seconds[name].values())
        if name == "int8" and (slow := [x for x in wider if gains.get(x, 0.0) < -loss]):
            yield replace(plans, first=tuple(slow))

    return LayerProfile(
        errors, seconds, [(name, each) for name in allowed for each in candidates(name)]
    )


def _wider(
    layer: str, precision: str, allowed: Sequence[str], errors: Mapping[str, Errors], halves: bool
) -> str | None:
    """What a layer that is too sensitive for `precision` gets. `halves` prefers 16 bits."""
    floats = [name for name in ("fp16", "bf16") if name in allowed and precision == "int8"]
    best = min(floats, key=lambda name: errors[name].get(layer, 0.0), default=None)
    if "fp32" not in allowed or precision == "fp32":
        return best
    return best if best and halves and errors[best].get(layer, 0.0) < _SAFE else "fp32"
