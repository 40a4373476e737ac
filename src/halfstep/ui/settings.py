"""The settings of a run as the form has them, and the `halfstep train` command that they equal."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from halfstep.errors import HalfstepError, shortened
from halfstep.ui.workspace import Workspace

Settings = dict[str, str]
"""By the names of `TrainOptions`, without those left at their defaults. Paths are keys."""

PRESETS = ("detector", "classifier")
BUILT_IN = (*PRESETS, "cnn", "mlp")
PRECISIONS = {
    "auto": "the fastest that keeps FP32's results",
    "fp32": "the baseline",
    "int16": "16-bit integers, on a CPU",
    "fp16": "mixed, with a loss scale",
    "bf16": "mixed",
    "tf32": "on a GPU",
    "pure-fp16": "weights in 16 bits too",
    "pure-bf16": "weights in 16 bits too",
}
STORED_TYPES = ("fp32", "fp16", "bf16")
LENGTHS = ("minutes", "epochs", "iterations")

_FLAGS = {
    "backbone": "--backbone",
    "weights": "--weights",
    "precision": "--precision",
    "save_precision": "--save-precision",
    "minutes": "--minutes",
    "epochs": "--epochs",
    "iterations": "--iterations",
    "batch": "--batch",
    "subdivisions": "--subdivisions",
    "rate": "--lr",
    "evaluate_every": "--eval-every",
    "bit_depth": "--bit-depth",
    "seed": "--seed",
}
_NAMES = ("model", "data", "holdout", *_FLAGS)
_DEFAULTS = {"save_precision": "fp32", "seed": "0", "holdout": "True"}
_WORDS: dict[str, Callable[[str], bool]] = {
    "model": BUILT_IN.__contains__,
    "data": lambda _: False,
    "weights": lambda _: False,
    "precision": PRECISIONS.__contains__,
    "backbone": lambda text: not text.lower().endswith(".safetensors"),
}
"""The settings that may be paths, and which of their values are not."""
_WHOLE = {
    **dict.fromkeys(("epochs", "iterations", "batch", "subdivisions"), range(1, 10**9)),
    **dict.fromkeys(("evaluate_every", "seed"), range(2**32)),
    "bit_depth": range(8, 17),
}


def settings_of(fields: Mapping[str, Any]) -> Settings:
    """From a form, a job or a log's request."""
    texts = {name: str(fields[name]) for name in _NAMES if fields.get(name) not in (None, "")}
    return {name: text for name, text in texts.items() if text != _DEFAULTS.get(name)}


def is_path(name: str, text: str) -> bool:
    return name in _WORDS and not _WORDS[name](text)


def relocated(settings: Settings, folders: Sequence[Path], workspace: Workspace) -> Settings:
    """With each path, as it was written in one of `folders`, turned into a key."""

    def key(written: str) -> str:
        paths = [folder / written for folder in folders]
        return workspace.key(next(filter(os.path.exists, paths), paths[0]))

    return {name: key(text) if is_path(name, text) else text for name, text in settings.items()}


def command(settings: Settings, out: Path, workspace: Workspace) -> list[str]:
    """The words after `halfstep`, for the workspace as the working folder. Checks each setting."""
    words = {name: _word(name, text, workspace) for name, text in settings.items()}
    if "model" not in words:
        raise HalfstepError("Choose a model.")
    if "data" not in words and words["model"] in BUILT_IN:
        raise HalfstepError("Choose a data set. Only a Caffe solver can bring its own.")
    if "backbone" in words and words["model"] not in PRESETS:
        raise HalfstepError("A backbone is for the built-in detector and classifier. Clear it.")
    return [
        "train",
        *(words[name] for name in ("model", "data") if name in words),
        *(word for name, flag in _FLAGS.items() if name in words for word in (flag, words[name])),
        *["--no-holdout"] * ("holdout" in words),
        *("--out", argument(out, workspace)),
    ]


def argument(path: Path, workspace: Workspace) -> str:
    """A path that no command can take for an option, a built-in name or the home folder."""
    text = workspace.relative(path)
    is_special = text.startswith(("-", "~")) or text in (*BUILT_IN, *PRECISIONS)
    return f"./{text}" if is_special else text


def _word(name: str, text: str, workspace: Workspace) -> str:
    flag = _FLAGS.get(name, name)
    if is_path(name, text):
        if not os.path.exists(path := workspace.path(text)):
            raise HalfstepError(f"{text}: no such file or folder in {workspace.root}.")
        return argument(path, workspace)
    if name in _WHOLE:
        span = _WHOLE[name]
        is_valid = text.isascii() and text.isdecimal() and len(text) < 20 and int(text) in span
        wanted = f"a whole number from {span.start} to {span.stop - 1:,}"
    elif name in ("minutes", "rate"):
        is_valid, wanted = _is_positive(text), "a number above 0"
    elif name == "save_precision":
        is_valid, wanted = text in STORED_TYPES, ", ".join(STORED_TYPES)
    elif name == "backbone":
        is_valid = text[0].isalnum() and text.isprintable() and ".." not in text
        wanted = "a name on the Hugging Face hub, a .safetensors file or random"
    else:
        return text
    if not is_valid:
        raise HalfstepError(f"{flag} is {shortened(text)!r}. Give {wanted}.")
    return text


def _is_positive(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False
