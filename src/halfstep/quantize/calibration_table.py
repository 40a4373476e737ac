"""The result of INT8 calibration: ranges and equalisation factors, and their form in a policy."""

import base64
import json
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from halfstep.errors import HalfstepError, check_version
from halfstep.ir import ops
from halfstep.ir.folding import weight_keys
from halfstep.ir.graph import Graph, Node, Op
from halfstep.policy import Policy
from halfstep.recipe import Preprocessing

VERSION = 1
_LARGEST = 64 << 20
_DRIFT = 0.01
"""How far a layer's weights may be from those calibrated. Storing them in 16 bits stays below."""
_VECTORS = ("takes", "gives", "means")
_AGAIN = "Make the policy again with `halfstep tune`, or give --calibrate DATA."

Range = tuple[float, float]


@dataclass(frozen=True)
class LayerCalibration:
    """Of one layer with INT8 weights. Equalisation divides each channel of a value by a factor."""

    takes: Tensor
    """The factors of its input."""
    gives: Tensor
    """The factors of its output."""
    means: Tensor
    """Of its input, once equalised."""
    norm: float
    """Of its weights, to know them again."""


@dataclass(frozen=True)
class Calibration:
    ranges: Mapping[str, Range]
    """Of each equalised value. `LAYER.sums` is a layer's value before its activation."""
    layers: Mapping[str, LayerCalibration]
    levels: str = ""
    """The model's `normalization_flags`. Empty for a module, whose inputs come prepared."""

    def check(self, graph: Graph, tensors: Mapping[str, Tensor], int8: Collection[str]) -> None:
        """Refuses another model, or this one with other weights. `int8` names nodes."""
        for node in graph.needed_for(graph.outputs):
            known = self.layers.get(node.name)
            if not has_int8_weights(node.op) or not (known or node.name in int8):
                continue
            weight = weight_of(node, tensors)
            inputs = weight.shape[1] * getattr(node.op, "groups", 1)
            if not (
                known
                and len(known.takes) == len(known.means) > 0
                and (len(known.takes) == inputs or weight.dim() == 2)
                and inputs % len(known.takes) == 0
                and len(known.gives) == len(weight)
                and math.isclose(known.norm, float(weight.norm()), rel_tol=_DRIFT)
            ):
                raise HalfstepError(
                    f"layer {node.name} is not the one that the policy was calibrated for: the "
                    f"model or its weights have changed. {_AGAIN}"
                )

    def range_of(self, value: str) -> Range:
        if value not in self.ranges:
            raise HalfstepError(f"the policy's calibration has no range for {value}. {_AGAIN}")
        return self.ranges[value]

    def as_text(self) -> str:
        """Base64 of zlib of a line of JSON and a safetensors file."""
        layers = self.layers.values()
        sizes = {name: [len(x.takes), len(x.gives), x.norm] for name, x in self.layers.items()}
        fields = {"ranges": self.ranges, "products": sizes, "levels": self.levels}
        header = json.dumps({"version": VERSION} | fields)
        vectors = {key: torch.cat([getattr(x, key) for x in layers]).bfloat16() for key in _VECTORS}
        return base64.b64encode(zlib.compress(f"{header}\n".encode() + save(vectors), 9)).decode()

    @classmethod
    def from_text(cls, text: str) -> "Calibration":
        try:
            unpacked = zlib.decompressobj().decompress(base64.b64decode(text), _LARGEST)
            line, _, rest = unpacked.partition(b"\n")
            header = json.loads(line)
            check_version("the policy's calibration", header["version"], VERSION)
            inputs, outputs, norms = zip(*header["products"].values(), strict=True)
            stored, sizes = load(rest), (inputs, outputs, inputs)
            vectors = [stored[k].float().split(n) for k, n in zip(_VECTORS, sizes, strict=True)]
            layers = map(LayerCalibration, *vectors, map(float, norms))
            ranges = {name: (float(a), float(b)) for name, (a, b) in header["ranges"].items()}
            products = dict(zip(header["products"], layers, strict=True))
            return cls(ranges, products, str(header.get("levels", "")))
        except _DAMAGE:
            raise HalfstepError(f"the policy's calibration is damaged. {_AGAIN}") from None


_DAMAGE = (
    *(ValueError, KeyError, TypeError, AttributeError, RuntimeError),
    *(zlib.error, SafetensorError),
)


def calibration_of(policy: Policy) -> Calibration | None:
    if not policy.uses_int8:
        return None
    if policy.calibration is None:
        raise HalfstepError(
            "int8 needs calibration images, or it would lose accuracy in silence. Give --calibrate "
            "DATA (`calibrate=` to halfstep.compile), or a policy file from `halfstep tune`."
        )
    return Calibration.from_text(policy.calibration)


def check_normalization(settings: Preprocessing, policy: Policy) -> None:
    then = policy.uses_int8 and policy.calibration and Calibration.from_text(policy.calibration)
    if then and then.levels not in ("", now := normalization_flags(settings)):
        raise HalfstepError(
            f"the policy was calibrated with {then.levels}, and the model has {now}. Give the "
            "first, or make the policy again with `halfstep tune`."
        )


def normalization_flags(settings: Preprocessing) -> str:
    """The settings that the ranges depend on, as the flags that give them."""
    mean = ",".join(f"{level:.4g}" for level in settings.mean) if any(settings.mean) else "0"
    mean = "FILE" if settings.mean_image else mean
    return f"--mean {mean} --scale {settings.scale:.4g} --channel-order {settings.order}"


def has_int8_weights(op: Op) -> bool:
    return op.int8(()) == "weights"


def keys_of(node: Node) -> tuple[str, str]:
    """Of a layer's weight and bias."""
    weight, bias = weight_keys(node.op)
    return f"{node.name}.{weight}", f"{node.name}.{bias}"


def weight_of(node: Node, tensors: Mapping[str, Tensor]) -> Tensor:
    return tensors[keys_of(node)[0]]


def by_input_channel(op: Op, weight: Tensor, values: Tensor) -> Tensor:
    """`values`, one for each input channel, lined up with a layer's weight."""
    if isinstance(op, ops.Conv):
        rows = values.view(op.groups, -1).repeat_interleave(op.filters // op.groups, 0)
        return rows[:, :, None, None]
    return values.repeat_interleave(weight.shape[1] // len(values))


def equalized(
    graph: Graph, tensors: Mapping[str, Tensor], layers: Mapping[str, LayerCalibration]
) -> dict[str, Tensor]:
    """Tensors for the same function, with each value's channels divided by their factors."""
    changed = dict(tensors)
    for node in (node for node in graph.nodes if node.name in layers):
        channels, (weight_key, bias_key) = layers[node.name], keys_of(node)
        weight = tensors[weight_key]
        weight = weight * by_input_channel(node.op, weight, channels.takes)
        changed[weight_key] = weight.div_(channels.gives.view(-1, *[1] * (weight.dim() - 1)))
        if bias_key in tensors:
            changed[bias_key] = tensors[bias_key] / channels.gives
    return changed
