"""A run's model files, and `halfstep convert` for the formats that it has not written."""

import json
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halfstep.errors import HalfstepError
from halfstep.files import outside, writing
from halfstep.ui.runs import EXPORTS, last_error, regular_file
from halfstep.ui.settings import argument
from halfstep.ui.status import Status
from halfstep.ui.workspace import Workspace

_FORMATS = {
    ".onnx": ("ONNX", ("fp32", "fp16", "int8")),
    ".safetensors": ("Halfstep", ("fp32", "fp16", "bf16")),
    ".weights": ("Darknet", ("fp32",)),
    ".caffemodel": ("Caffe", ("fp32", "fp16")),
}
_WITH_DARKNET = {"model.cfg": "Darknet's network", "model.names": "Darknet's class names"}
_TYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
_LARGEST_HEADER = 100 << 20


@dataclass(frozen=True)
class Download:
    path: Path
    format: str
    stored: str
    size: int | None = None
    """None if the file is not there yet."""
    is_converting: bool = False
    problem: str = ""


class Downloads:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._turn = workspace, threading.Lock()
        self._converting: set[Path] = set()
        self._problems: dict[Path, str] = {}

    def of(self, status: Status, source: Path) -> list[Download]:
        """`source` in each format and type that it can have."""
        folder, own_type, found = status.run.path, stored_type(source), []
        last = source.name == "model.safetensors"
        for suffix, (name, types) in _FORMATS.items():
            written = folder / f"model{suffix}"
            if suffix in (".weights", ".caffemodel") and not regular_file(written):
                continue
            half = suffix == ".caffemodel" and own_type == "fp16"
            ready = {"fp16" if half else "fp32": written} if last and suffix != ".onnx" else {}
            ready = {own_type: source} if suffix == ".safetensors" else ready
            for stored in dict.fromkeys([*types, *ready]):
                if stored in ready:
                    found.append(self._entry(ready[stored], name, stored))
                elif stored != "int8" or "data" in status.written:
                    path = folder / EXPORTS / f"{source.stem}-{stored}{suffix}"
                    found.append(self._entry(path, name, stored, source))
            for file, what in _WITH_DARKNET.items() if suffix == ".weights" else ():
                if regular_file(folder / file):
                    found.append(self._entry(folder / file, what, "text"))
        return found

    def convert(self, status: Status, source: Path, download: Download) -> None:
        workspace, out = self._workspace, download.path
        if download.size is not None or download.is_converting:
            return
        if out.parent.name != EXPORTS or not workspace.holds(out.parent):
            raise outside(workspace.relative(out), workspace.root)
        words = [argument(source, workspace), "--out", argument(out, workspace)]
        words += ["--precision", download.stored]
        if download.stored == "int8":
            words += ["--calibrate", argument(workspace.path(status.settings()["data"]), workspace)]
        with writing(out):
            out.unlink(missing_ok=True)  # It was made from earlier weights.
        self._problems.pop(out, None)
        self._converting.add(out)
        threading.Thread(target=self._convert, args=(words, out), daemon=True).start()

    def _convert(self, words: list[str], out: Path) -> None:
        try:
            with self._turn:
                streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                process = self._workspace.start("halfstep", "convert", *words, **streams)
                printed = process.communicate()[0].decode(errors="replace")
            if process.returncode:
                self._problems[out] = last_error(printed) or f"Exit code {process.returncode}."
        finally:
            self._converting.discard(out)

    def _entry(self, path: Path, name: str, stored: str, source: Path | None = None) -> Download:
        is_converting = path in self._converting
        file = regular_file(path) if self._workspace.holds(path) else None
        origin = source and regular_file(source)
        if file is None or (origin and file.st_mtime_ns < origin.st_mtime_ns):
            return Download(path, name, stored, None, is_converting, self._problems.get(path, ""))
        return Download(path, name, stored, file.st_size)


def stored_type(path: Path) -> str:
    """The type in which a safetensors file holds most of its weights' bytes."""
    sizes: Counter[str] = Counter()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(path, "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)
            header = json.loads(file.read(length))
        for key, tensor in header.items():
            if not key.startswith(("__", "state/")):
                start, end = tensor["data_offsets"]
                sizes[_TYPES[tensor["dtype"]]] += end - start
        return sizes.most_common(1)[0][0]
    raise HalfstepError(f"{path.name}: it is damaged, or not a model. Resume or repeat the run.")
