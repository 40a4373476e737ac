"""Checkpoints: a model and the state of its training, in one safetensors file.

`run_folder` picks the one to resume from, and `start_or_resume` builds the run from it.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import HalfstepError
from halfstep.formats import records, tensor_file
from halfstep.formats.model import Definition, Weights
from halfstep.formats.model_file import VERSION, definition_from_json
from halfstep.network.tensors import to_arrays, to_tensors

KIND = "checkpoint"

_TENSOR = "$tensor"
_SPIKE = 10.0
"""How many times the usual level a loss may be."""
_SMOOTHING = 0.02
"""The most that the level moves in a step, so that a blow-up cannot drag it along."""
_REMEMBERED = 8


@dataclass(frozen=True)
class Checkpoint:
    definition: Definition
    weights: Weights
    iteration: int
    state: dict[str, Any]
    """Dictionaries with text keys, lists, JSON's plain values and tensors."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = to_tensors(checkpoint.weights.tensors)

    def reference(tensor: Tensor) -> dict[str, str]:
        tensors[key := f"state/{len(tensors)}"] = tensor.detach().cpu()
        return {_TENSOR: key}

    header = {
        "definition": records.to_json(checkpoint.definition),
        "seen": checkpoint.weights.seen,
        "iteration": checkpoint.iteration,
        "state": json.loads(json.dumps(checkpoint.state, default=reference)),
    }
    header["crc32"] = _crc32(header, tensors)
    tensor_file.write(path, KIND, VERSION, header, to_arrays(tensors))


def read_checkpoint(path: Path) -> Checkpoint:
    header, arrays = tensor_file.read(path, KIND, VERSION)
    tensors = to_tensors(arrays)
    if header.pop("crc32", None) != _crc32(header, tensors):
        raise HalfstepError(f"{path}: it does not match its checksum, so it has been damaged.")
    definition = definition_from_json(header["definition"], path)
    weights = Weights({key: arrays[key] for key in definition.graph.tensors()}, header["seen"])
    state = json.loads(
        json.dumps(header["state"]), object_hook=lambda x: tensors.get(x.get(_TENSOR, ""), x)
    )
    return Checkpoint(definition, weights, header["iteration"], state)


def _crc32(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Safetensors notices a file that is cut off, but not one whose bytes have changed."""
    checksum = zlib.crc32(json.dumps(header).encode())
    for key in sorted(tensors):
        tensor = tensors[key]
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


@dataclass
class LastGoodCheckpoint:
    """Tracks the last checkpoint that is known to be from before a divergence.

    A run can diverge long before its loss stops being finite. The first loss after a checkpoint
    measures exactly the weights in it, so it is good if that loss is at the run's usual level.
    """

    level: float | None = None
    good: list[str] = field(default_factory=list)
    """Oldest first."""
    unproven: list[str] = field(default_factory=list)

    @property
    def name(self) -> str | None:
        return self.good[-1] if self.good else None

    def saved(self, name: str) -> None:
        self.good = [each for each in self.good if each != name]
        self.unproven = [*self.unproven, name][-_REMEMBERED:]

    def update(self, loss: float) -> None:
        size = abs(loss)
        level = self.level or size
        if self.unproven and size <= _SPIKE * level:
            self.good = [*self.good, *self.unproven][-_REMEMBERED:]
        self.unproven = []
        self.level = level + _SMOOTHING * (min(size, 2 * level) - level)
