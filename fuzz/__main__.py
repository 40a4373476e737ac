"""Feeds every reader damaged files, and keeps those that crash it, hang it or exhaust memory.

python -m fuzz [FILE...] [--seconds N] [--seed N]
"""

import argparse
import difflib
import faulthandler
import resource
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import torch

from fuzz.project import write_project
from fuzz.search import Trial, trials
from fuzz.targets import BINARY, TARGETS

FOUND = Path("build/fuzz")
_SECONDS_FOR_ONE = 5
_BYTES = 3 << 30


def fuzz(project: Path, name: str, seconds: float, seed: int) -> int:
    """Returns the number of distinct failures."""
    outcomes: Counter[str] = Counter()
    failures, stop = 0, time.process_time() + seconds
    signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_ONE)
    for trial in trials(project, name, seed):
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_ONE)
        outcomes[trial.outcome] += 1
        if trial.failed and outcomes[trial.outcome] == 1:
            failures += 1
            _keep(
                trial, FOUND / f"{seed}-{outcomes.total()}" / name, project / name, name in BINARY
            )
        if time.process_time() > stop:
            break
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(
        f"{name}: {outcomes.total()} files, {outcomes['read']} read, {len(outcomes)} outcomes, "
        f"{failures} failures",
        flush=True,
    )
    return failures


def _keep(trial: Trial, path: Path, original: Path, binary: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(trial.content)
    print(f"FAILED {path}: {trial.outcome}: {trial.error!s:.200}")
    if not binary:
        before, after = (each.read_text("latin-1").split("\n") for each in (original, path))
        for line in difflib.unified_diff(before, after, n=0):
            if line[0] in "+-" and line[:3] not in ("+++", "---"):
                print(f"    {line!a:.200}")


def _too_slow(*_: object) -> None:
    raise TimeoutError(f"no answer in {_SECONDS_FOR_ONE} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=10, help="of CPU time for each file")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    arguments = parser.parse_args()
    if unknown := set(arguments.files) - set(TARGETS):
        parser.error(f"no such file: {', '.join(sorted(unknown))}")

    print(f"seed {arguments.seed}")
    faulthandler.enable()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    signal.signal(signal.SIGPROF, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    with tempfile.TemporaryDirectory() as folder:
        project = write_project(Path(folder))
        names = arguments.files or TARGETS
        failures = sum(fuzz(project, name, arguments.seconds, arguments.seed) for name in names)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
