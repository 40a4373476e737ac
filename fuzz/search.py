"""Looks for a file that a reader neither reads nor refuses with a `HalfstepError`."""

import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from fuzz.mutations import mutated_bytes, mutated_text
from fuzz.targets import BINARY, TARGETS
from halfstep.errors import HalfstepError

_LARGEST_PARENT = 20_000


@dataclass(frozen=True)
class Trial:
    content: bytes
    error: Exception | None

    @property
    def failed(self) -> bool:
        return self.error is not None and not isinstance(self.error, HalfstepError)

    @property
    def outcome(self) -> str:
        """The error's type, and the package's last lines before it or before its cause."""
        if self.error is None:
            return "read"
        frames = traceback.walk_tb((self.error.__context__ or self.error).__traceback__)
        lines = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames]
        own = [line for line in lines if line.startswith("halfstep.")]
        return f"{type(self.error).__name__} at {' '.join(own[-2:])}"


def attempt(project: Path, name: str, content: bytes) -> Trial:
    """Reads the project with `content` in place of one of its files."""
    path = project / name
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore"):
            TARGETS[name](path)
    except Exception as error:
        return Trial(content, error)
    finally:
        path.write_bytes(original)
    return Trial(content, None)


def trials(project: Path, name: str, seed: int) -> Iterator[Trial]:
    """Without end. A file that is read, or is refused in a new way, is changed further."""
    random, mutated = Random(f"{name} {seed}"), mutated_bytes if name in BINARY else mutated_text
    parents, outcomes = [(project / name).read_bytes()], {"read"}
    while True:
        parent = random.choice([parents[0], random.choice(parents)])
        trial = attempt(project, name, mutated(parent, random))
        promising = trial.error is None or trial.outcome not in outcomes
        if promising and not trial.failed and len(trial.content) < _LARGEST_PARENT:
            parents.append(trial.content)
        outcomes.add(trial.outcome)
        yield trial
