"""Builds the project above with ONNX Runtime in place of PyTorch, as version `X+slim`.

An extra cannot remove a dependency. The name stays, so that pip replaces either form by the other.
"""

import re
import shutil
import tomllib
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import build_meta

ROOT = Path(__file__).resolve().parents[1]


def without_pytorch(pyproject: str) -> str:
    extra = tomllib.loads(pyproject)["project"]["optional-dependencies"]["onnx"]
    text, count = re.subn(r'"torch>=[^"]*"', ", ".join(f'"{each}"' for each in extra), pyproject)
    if count != 1:
        raise ValueError(f"pyproject.toml requires torch {count} times, not once")
    return re.sub(r' *"huggingface-hub>=.*\n', "", text)  # Only training downloads anything.


def _in_a_copy(hook: Callable[..., str]) -> Callable[..., str]:
    def build(out: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
        target = Path(out).resolve()
        with TemporaryDirectory() as copy, chdir(copy):
            built = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
            for folder in ("src", "native"):
                shutil.copytree(ROOT / folder, folder, ignore=built)
            for file in ("setup.py", "MANIFEST.in", "README.md", "LICENSE"):
                shutil.copy(ROOT / file, file)
            pyproject = without_pytorch((ROOT / "pyproject.toml").read_text("utf-8"))
            Path("pyproject.toml").write_text(pyproject, "utf-8")
            Path("setup.cfg").write_text("[egg_info]\ntag_build = +slim\n")
            return hook(str(target), config_settings)

    return build


prepare_metadata_for_build_wheel = _in_a_copy(build_meta.prepare_metadata_for_build_wheel)
build_wheel = _in_a_copy(build_meta.build_wheel)
build_sdist = _in_a_copy(build_meta.build_sdist)
