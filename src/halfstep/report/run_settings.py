"""A run's settings and hardware, and which of them affect its speed and its score."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from halfstep.report.formatting import file_name
from halfstep.report.log import Record

_BOTH = ("precision", "network", "training data", "batch", "augmentation")
AFFECTING = {
    "speed": (*_BOTH, "hardware", "threads", "processes", "software"),
    "score": (
        *_BOTH,
        "starting weights",
        "scoring data",
        "length",
        "recipe",
        "clip before transfer",
    ),
}
"""The rows in which two runs must agree, for a difference to be the precision's."""
_NOT_RECIPE = ("batch", "subdivisions", "iterations", "augmentation", "training_feed", "test_feed")
"""These have rows of their own, or say where the data is and not what is done with it."""
_FITTED = ("burn_in", "steps", "step", "gamma", "cycle")
"""The schedule's fields that follow the length. A timed run logs them for its first guess."""


@dataclass(frozen=True)
class EvalSet:
    """Its size, its overlap with the training set, and what was left out of it."""

    images: int = 0
    shared: int = 0
    """Those of them that the run trains on."""
    unknown_class: int = 0
    """Others, which were left out because the model lacks their class."""
    unknown_format: int = 0

    @classmethod
    def of(cls, opening: Record) -> "EvalSet":
        images, checksums = opening["images"], opening["checksums"]
        count, same = int(images["held_out"]), checksums["training"] == checksums["held_out"]
        missing = (int(images.get(key, 0)) for key in ("unknown_class", "unknown_format"))
        return cls(count, int(images.get("shared", count * same)), *missing)

    @property
    def kind(self) -> str:
        if not self.shared:
            return "held-out images"
        return "training images" if self.shared == self.images else "training images and others"

    def __str__(self) -> str:
        if 0 < self.shared < self.images:
            return f"{self.images:,} images, {self.shared:,} of them training images"
        return f"{self.images:,} {self.kind}"

    def caveats(self, scored: int, unreadable: bool) -> list[str]:
        """For a score that took in `scored` of the images."""
        sentences = []
        if self.shared:
            sentences.append(f"Its data set is {self}, so expect a lower one on new images.")
        if scored < self.images:
            reason = ", which are unreadable. They are listed under Repairs" if unreadable else ""
            sentences.append(
                f"It leaves out {self.images - scored:,} of the {self.images:,} images{reason}."
            )
        if self.unknown_class:
            sentences.append(
                f"It leaves out the images of classes that the model lacks: {self.unknown_class:,}."
            )
        if self.unknown_format:
            sentences.append(
                "It leaves out the pictures in a format that Halfstep does not read: "
                f"{self.unknown_format:,}."
            )
        return sentences


@dataclass(frozen=True)
class RunSettings:
    """From the record with which a run was last started."""

    model: str = ""
    data: str = ""
    asked: str = ""
    iterations: int = 0
    is_timed: bool = False
    names: tuple[str, ...] = ()
    multiply_adds: dict[str, int] = field(default_factory=dict)
    rows: dict[str, str] = field(default_factory=dict)
    identities: dict[str, Any] = field(default_factory=dict)
    """For some rows, what runs are compared by in place of their text."""
    eval_set: EvalSet = field(default_factory=EvalSet)

    @classmethod
    def of(cls, opening: Record) -> "RunSettings":
        request, checksums = opening["request"], opening["checksums"]
        return cls(
            model=file_name(request["model"]),
            data=file_name(request["data"]) or "its own data",
            asked=file_name(request.get("precision")),
            iterations=int(opening["iterations"]),
            is_timed=bool(request.get("minutes")),
            names=tuple(map(str, opening["names"])),
            multiply_adds={name: int(count) for name, count in opening["multiply_adds"].items()},
            rows=_rows(opening),
            identities={
                "network": checksums["network"],
                "training data": checksums["training"],
                "scoring data": checksums["held_out"],
                "recipe": {k: x for k, x in opening["recipe"].items() if k not in _NOT_RECIPE},
            },
            eval_set=EvalSet.of(opening),
        )

    def class_name(self, label: int) -> str:
        return self.names[label] if 0 <= label < len(self.names) else str(label)

    def differences(self, other: "RunSettings") -> list[str]:
        """The names of the rows."""
        ours: dict[str, Any] = self.rows | self.identities
        theirs: dict[str, Any] = other.rows | other.identities
        if ours and theirs and (self.is_timed or other.is_timed):
            for each in (ours, theirs):
                schedule = each["recipe"]["schedule"] | dict.fromkeys(_FITTED)
                each["recipe"] = each["recipe"] | {"schedule": schedule}
            if self.iterations == other.iterations:
                del ours["length"]
        return [name for name in ours if ours[name] != theirs.get(name)]


def _rows(opening: Record) -> dict[str, str]:
    request, recipe, images = opening["request"], opening["recipe"], opening["images"]
    model, size = file_name(request["model"]), " × ".join(map(str, opening["input"]))
    passes = f" in {recipe['subdivisions']} passes" if recipe["subdivisions"] > 1 else ""
    schedule, solver = recipe["schedule"], recipe["solver"]
    rule = solver["method"] if solver else recipe["update"]["rule"]
    transfer, minutes = opening.get("compress"), request.get("minutes")
    fed = ", with error feedback" if transfer and request.get("error_feedback") else ""
    digest = zlib.crc32(json.dumps(recipe["augmentation"], sort_keys=True).encode())
    return {
        "network": f"{model}: {opening['parameters']:,} parameters, input {size}",
        "starting weights": _starting_weights(request),
        "training data": f"{images['training']:,} images of {len(opening['names'])} classes",
        "scoring data": str(EvalSet.of(opening)),
        "length": f"{minutes:g} min" if minutes else f"{opening['iterations']:,} iterations",
        "batch": f"{recipe['batch']} images{passes}",
        "recipe": f"{rule}, rate {schedule['rate']:g}, {schedule['policy']}",
        "augmentation": f"settings {digest:08x}",
        "seed": str(request["seed"]),
        "hardware": str(opening["hardware"]),
        "threads": str(opening["threads"]),
        "processes": str(opening.get("ranks") or 1),
        "gradient transfer": "fp32" if transfer == "none" else f"{transfer or 'none'}{fed}",
        "clip before transfer": str((transfer and request.get("compress_clip")) or "none"),
        "software": f"Halfstep {opening['halfstep']}, PyTorch {opening['torch']}",
    }


def _starting_weights(request: Record) -> str:
    if request["weights"] or request["model"] not in ("detector", "classifier"):
        return file_name(request["weights"]) or "random"
    return file_name(request.get("backbone")) or "the default backbone"
