"""The folder that holds one run: where its files are, and who may write them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from halfstep.errors import HalfstepError

_DARKNET_SUFFIXES = (".cfg", ".weights", ".names")
_CHECKPOINTS_KEPT = 2
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def darknet_files(self) -> tuple[Path, ...]:
        """The .cfg, the .weights and the .names."""
        return tuple(self.model.with_suffix(suffix) for suffix in _DARKNET_SUFFIXES)

    @property
    def caffemodel(self) -> Path:
        return self.model.with_suffix(".caffemodel")

    def checkpoint(self, iteration: int) -> Path:
        return self.path / "checkpoints" / f"{iteration:08d}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = self.checkpoint(0).parent.glob("*.safetensors")
        numbered = [path for path in found if path.stem.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.stem), reverse=True)

    def tidy_checkpoints(self, newest: int) -> None:
        """Keeps that one and the one before. Any later one was found to be damaged."""
        paths = self.checkpoints()
        intact = [path for path in paths if int(path.stem) <= newest]
        for path in set(paths) - set(intact[:_CHECKPOINTS_KEPT]):
            path.unlink()

    def contents(self) -> list[Path]:
        """What is there of the files that a run writes."""
        files = [self.log, self.plan, self.model, self.caffemodel, *self.darknet_files]
        return [path for path in files if path.exists()] + self.checkpoints()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder and keeps other runs out. The system frees the lock of a dead one."""
        lock, is_new = FileLock(self.path / _LOCK), not os.path.exists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise HalfstepError(
                f"{self.path}: another process is training into this folder. Wait for it, or "
                "choose another --out."
            ) from None
        except OSError as error:
            raise HalfstepError(
                f"{self.path}: cannot use it as a run folder ({error.strerror}). "
                "Choose another --out."
            ) from None
        try:
            # Half-written files of a run that was killed.
            for scratch in [*self.path.glob(".*.part.*"), *self.path.glob("checkpoints/.*")]:
                if re.fullmatch(r"\.(log|plan|model|\d+)\.[0-9a-f]{8}\.part\.\w+", scratch.name):
                    scratch.unlink()
            yield
        finally:
            lock.release()
            if is_new and not self.contents():  # A mistyped command leaves nothing behind.
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()


def default_folder(name: str, *, resume: bool) -> RunFolder:
    """The next of `runs/NAME`, `runs/NAME-2` and so on; to resume, the latest."""
    root = Path("runs")
    pattern = re.compile(rf"{re.escape(name)}(?:-(\d+))?")
    matches = (pattern.fullmatch(path.name) for path in root.glob("*"))
    latest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = latest if resume else latest + 1
    return RunFolder(root / (name if number <= 1 else f"{name}-{number}"))
