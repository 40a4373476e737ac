"""The folder that holds one run: where its files are, and who may write them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from halfstep.data.holdout import RECORD
from halfstep.errors import HalfstepError, NewerVersion, warn
from halfstep.files import WriteError, check_writable, writing
from halfstep.report.log import NAME, LogReader
from halfstep.training.checkpoint import Checkpoint, read_checkpoint

_CHECKPOINTS_KEPT = 2
_LOCK = ".lock"
_SCRATCH = re.compile(r"\.(log|plan|report|model|best|holdout|\d+)\.[0-9a-f]{8}\.part\.\w+")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.log, self.plan = path, path / NAME, path / "plan.json"
        self.report, self.model = path / "report.html", path / "model.safetensors"
        self.best, self.best_record = path / "best.safetensors", path / "best.json"
        self.holdout = path / RECORD
        self.caffemodel = path / "model.caffemodel"
        self.darknet_files = (path / "model.cfg", path / "model.weights", path / "model.names")

    def checkpoint(self, iteration: int) -> Path:
        return self.path / "checkpoints" / f"{iteration:08d}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = self.checkpoint(0).parent.glob("*.safetensors")
        numbered = [path for path in found if path.stem.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.stem), reverse=True)

    def tidy_checkpoints(self, newest: int, good: str | None) -> None:
        """Keeps that one, the one before, and the one named `good`. A later one is damaged."""
        paths = self.checkpoints()
        intact = [path for path in paths if int(path.stem) <= newest]
        for path in set(paths) - set(intact[:_CHECKPOINTS_KEPT]):
            if path.name != good:
                with suppress(OSError):  # It only takes space.
                    path.unlink()

    def go_back_to(self, good: str | None) -> Path:
        """Renames the checkpoints after that one, or after the oldest, out of `--resume`'s way."""
        paths = self.checkpoints()
        kept = next((path for path in paths if path.name == good), paths[-1])
        for path in paths[: paths.index(kept)]:
            with writing(path):
                path.replace(path.with_suffix(".diverged.safetensors"))
        return kept

    def contents(self) -> list[Path]:
        """What is there of the files that a run writes."""
        files = [self.log, self.report, self.plan, self.model, self.caffemodel, *self.darknet_files]
        files += [self.best, self.best_record, self.holdout]
        return [path for path in files if path.exists()] + self.checkpoints()

    def checkpoint_to_resume(self, resume: bool) -> Checkpoint | None:
        """The newest that is intact. None if a run can begin there without overwriting anything."""
        contents = self.contents()
        if not contents:
            return None
        if not self.checkpoints():
            raise HalfstepError(
                f"{self.path}: it already holds {contents[0].name}, and no checkpoint to resume "
                "from. Choose another --out."
            )
        if not resume:
            raise HalfstepError(
                f"{self.path}: it already holds a run. Continue it with --resume, or choose "
                "another --out."
            )
        *newer, oldest = self.checkpoints()
        for path in newer:
            try:
                return read_checkpoint(path)
            except NewerVersion:
                raise
            except HalfstepError as error:
                warn(f"{error} Going back to the checkpoint before it.")
        return read_checkpoint(oldest)

    @contextmanager
    def locked(self, setting: str = "--out") -> Iterator[None]:
        """Makes the folder and keeps other runs out. The system frees the lock of a dead one."""
        lock, is_new = FileLock(self.path / _LOCK), not os.path.exists(self.path)
        try:
            check_writable(self.path)
            lock.acquire(timeout=0.2)  # `halfstep ui` takes it for a moment, to see who runs.
        except Timeout:
            raise HalfstepError(
                f"{self.path}: another process is training into this folder. Wait for it, or "
                f"choose another {setting}."
            ) from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise HalfstepError(
                f"{self.path}: cannot use it as a run folder ({reason}). Choose another {setting}."
            ) from None
        try:
            # Half-written files of a run that was killed.
            for scratch in [*self.path.glob(".*.part.*"), *self.path.glob("checkpoints/.*")]:
                if _SCRATCH.fullmatch(scratch.name):
                    with suppress(OSError):
                        scratch.unlink()
            yield
        except WriteError as error:
            if not (checkpoints := self.checkpoints()):
                raise
            raise WriteError(
                f"{error} The run is safe in {checkpoints[0]}, and --resume goes on from there, "
                "also in a copy of the folder."
            ) from None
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
    # `yolov3-416` may be a run of yolov3-416.cfg, and not the 416th of yolov3.cfg.
    ours = {int(m[1] or 1): root / m[0] for m in matches if m and _model_in(root / m[0]) == name}
    if resume and ours:
        return RunFolder(ours[max(ours)])
    numbers = count(max(ours, default=0) + 1)
    paths = (root / (name if number == 1 else f"{name}-{number}") for number in numbers)
    # A run that was killed as it began has a checkpoint and no log, and can be resumed.
    return RunFolder(
        next(path for path in paths if not path.exists() or (resume and not (path / NAME).exists()))
    )


def _model_in(folder: Path) -> str | None:
    with suppress(HalfstepError, KeyError, TypeError):
        return Path(next(iter(LogReader(folder / NAME)))["request"]["model"]).stem
    return None
