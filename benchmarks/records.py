"""A benchmark's result as a file that says where it was measured, and as a table."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from halfstep.files import write_atomically
from halfstep.kernels.native import library, tuning

RESULTS = Path(__file__).with_name("results")
_PACKAGES = re.compile(
    r"halfstep|torch|numpy|onnx|onnxruntime|openvino|nncf|ncnn|opencv-.*|torchvision|timm|ultralytics"
)


def write_record(path: Path, **results: Any) -> None:
    versions = {each.name: each.version for each in metadata.distributions()}
    record = {
        "version": 1,
        "date": date.today().isoformat(),
        "hardware": _hardware(),
        "versions": {"python": platform.python_version()}
        | {name: versions[name] for name in sorted(versions) if _PACKAGES.fullmatch(name)},
    }
    write_atomically(path, json.dumps(record | results, indent=1) + "\n")


def earlier_rows(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `models` that a partial run adds to: none from another machine, PyTorch or settings."""
    if not path.exists():
        return {}
    record = json.loads(path.read_text())
    then = record["hardware"], record["versions"]["torch"], record["settings"]
    if then == (_hardware(), metadata.version("torch"), settings):
        return record["models"]
    print(f"{path} was measured under other conditions, and will be replaced", file=sys.stderr)
    return {}


def _hardware() -> dict[str, Any]:
    return {
        "cpu": tuning.cpu_name(),
        "cores": len(os.sched_getaffinity(0)),
        "instruction_sets": list(library.supported_isas()),
        "pytorch_capability": torch.backends.cpu.get_cpu_capability(),
    }


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown. Nothing if it would have no figures."""
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"{title}:", "", *lines]) if len(lines) > 2 and len(header) > 1 else ""
