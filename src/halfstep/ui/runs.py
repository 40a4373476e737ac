"""A run folder as the server sees it: its job, whether it is running, and which files are its own.

A process holds a lock for as long as it lives, so no process id is stored that could go stale.
"""

import fcntl
import json
import os
import re
import stat
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from halfstep.files import write_atomically, writing
from halfstep.report.log import NAME
from halfstep.ui.settings import Settings

JOB, OUTPUT, EXPORTS = "job.json", "job.log", "exports"
_TRAINING_LOCK = ".lock"

_SCRATCH = r"\..+\.[0-9a-f]{8}\.part\.\w+"
_OWN_FILES = {
    ".": r"log\.jsonl|report\.html|(plan|best|holdout|job)\.json|job\.log|\.lock|best\.safetensors"
    r"|model\.(safetensors|caffemodel|cfg|weights|names)",
    "checkpoints": r"\d+(\.diverged)?\.safetensors",
    "tensorboard": r"events\.out\.tfevents\..*",
    EXPORTS: r"(best|model|\d+)-(fp32|fp16|bf16|int8)\.(onnx|safetensors|caffemodel|weights)",
}
"""What a run and the server write, by folder. Nothing else is ever deleted."""
_OUTPUT_SHOWN = 1 << 16


@dataclass(frozen=True)
class Job:
    """What `job.json` holds."""

    settings: Settings = field(default_factory=dict)
    workspace: str = "../.."
    """The folder that its paths start from, seen from the run folder."""
    queued: float | None = None
    """When it joined the queue, in Unix seconds. None once it has left it."""
    resume: bool = False
    stopped: bool = False
    """Whether the user asked for that."""
    log_bytes: int | None = None
    """The size of the run's log when the job started."""
    twin_of: str = ""
    """The key of the run that it is the FP32 twin of."""
    version: int = 1


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / NAME

    @property
    def output(self) -> Path:
        return self.path / OUTPUT

    @property
    def locks(self) -> tuple[Path, Path]:
        """A job holds the first from its start. Any run holds the second while it trains."""
        return self.output, self.path / _TRAINING_LOCK

    def job(self) -> Job | None:
        with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
            return msgspec.convert(json.loads(_tail(self.path / JOB, 1 << 20)), Job)
        return None

    def save(self, job: Job) -> None:
        write_atomically(self.path / JOB, json.dumps(asdict(job), indent=2) + "\n")

    def is_running(self) -> bool:
        return any(map(is_locked, self.locks))

    def log_bytes(self) -> int:
        status = regular_file(self.log)
        return status.st_size if status else 0

    def printed(self) -> str:
        """The end of what its last job printed."""
        with suppress(OSError):
            return _tail(self.output, _OUTPUT_SHOWN).decode(errors="replace")
        return ""

    def files(self) -> tuple[list[Path], list[Path]]:
        """Its own files, and whatever else is in its folder. No link is followed."""
        own, others = [], []
        for name, pattern in _OWN_FILES.items():
            folder = self.path / name
            for path in sorted(folder.iterdir()) if _is_real_folder(folder) else ():
                is_named_so = re.fullmatch(f"{pattern}|{_SCRATCH}", path.name)
                if is_named_so and regular_file(path):
                    own.append(path)
                elif not (name == "." and path.name in _OWN_FILES and _is_real_folder(path)):
                    others.append(path)
        return own, others

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.files()[0] if path.parent == self.path / "checkpoints")
        numbered = [path for path in found if path.stem.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.stem), reverse=True)

    def models(self) -> list[Path]:
        """The files to predict with, the best first. An unfinished run has its last checkpoint."""
        best, last = self.path / "best.safetensors", self.path / "model.safetensors"
        latest = [last] if regular_file(last) else self.checkpoints()[:1]
        return [best, *latest] if regular_file(best) else latest

    def delete(self) -> None:
        """Removes its own files, and the folders that this leaves empty."""
        # The log and the job last, so that a deletion that fails half-way can be repeated.
        for path in sorted(self.files()[0], key=lambda path: path.name in (NAME, JOB)):
            with writing(path):
                path.unlink(missing_ok=True)
        for name in sorted(_OWN_FILES, reverse=True):
            with suppress(OSError):
                (self.path / name).rmdir()


def last_error(printed: str) -> str:
    """The message with which a command failed, if it left one."""
    if found := re.findall(r"(?ms)^[Ee]rror: (.*)", printed):
        return str(found[-1]).strip()
    _, traceback, rest = printed.rpartition("Traceback (most recent call last):\n")
    return re.sub(r"\A( .*\n)*", "", rest).strip() if traceback else ""


def regular_file(path: Path) -> os.stat_result | None:
    """None for a link too, which could lead anywhere."""
    with suppress(OSError):
        if stat.S_ISREG((status := path.lstat()).st_mode):
            return status
    return None


def is_locked(path: Path) -> bool:
    try:
        with open(path, "rb", buffering=0, opener=no_links) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Shared with others that only look.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def no_links(path: str, flags: int) -> int:
    """An opener that follows no link at the end of the path, and does not wait for a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _tail(path: Path, count: int) -> bytes:
    with open(path, "rb", opener=no_links) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - count, 0))
        return file.read(count)
