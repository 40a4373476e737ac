"""Runs the CUDA tests and the timing jobs, each in its own process and within a time limit."""

import datetime
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import halfstep
from benchmarks.cuda import report
from benchmarks.cuda.contenders import Settings
from halfstep.files import write_atomically
from halfstep.kernels.triton import installed
from halfstep.precision.cards import card_of

ROOT = Path(__file__).parents[2]
BUDGET = 455.0
"""Seconds for all processes, which leaves the whole command under eight minutes."""
_TEST_LIMIT = 130.0
_SHORTEST_JOB = 10.0


@dataclass(frozen=True)
class Job:
    """Contenders that take turns in one process."""

    model: str
    task: str
    names: tuple[str, ...]
    limit: float


def all_jobs() -> list[Job]:
    """What the floors need comes first. `torch.compile` gets the rest, quickest builds first."""
    # Halfstep is built before the others, so that its build time includes cuDNN's search.
    # Their limits only catch a hang: a job that is stopped loses its floor.
    stock, models = ("fp32", "tf32", "amp"), list(report.DARKNET)
    return [
        *(Job(model, "inference", ("halfstep", *stock), 80) for model in models),
        *(Job(model, "training", ("halfstep-graph", "halfstep", *stock), 140) for model in models),
        *(Job(model, "inference", ("compile",), 70) for model in reversed(models)),
        *(Job(model, "training", ("compile",), 110) for model in reversed(models)),
        *(Job(model, "inference", ("compile-autotune",), 150) for model in reversed(models)),
    ]


def run_limited(arguments: Sequence[str], limit: float, scratch: Path) -> str | None:
    """Runs Python with empty compiler caches. Returns what went wrong, or None."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }
    # A session of its own, so that the compiler's workers end with it.
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True
    )
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"stopped at its limit of {limit:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"exited with status {status}" if status else None


def cuda_test_files() -> list[Path]:
    """Only these are collected: the others may import what a GPU machine lacks."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [path for path in files if "pytest.mark.cuda" in path.read_text(encoding="utf-8")]


def run_tests(files: Sequence[Path], limit: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        xml = Path(folder, "tests.xml")
        options = ["-q", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={xml}"]
        if len(files) > 1 and find_spec("xdist"):  # Most of their time goes into compiling.
            options += ["-n", "auto", "--maxprocesses=6"]
        problem = run_limited(["-m", "pytest", *options, *map(str, files)], limit, Path(folder))
        cases = list(ElementTree.parse(xml).iter("testcase")) if xml.exists() else []
    outcomes = {f"{c.get('classname')}.{c.get('name')}": {e.tag for e in c} for c in cases}
    failed = [name for name, tags in outcomes.items() if tags & {"failure", "error"}]
    skipped = [name for name, tags in outcomes.items() if "skipped" in tags]
    passed = len(outcomes) - len(failed) - len(skipped)
    if not problem and not passed:
        problem = "no test ran"
    return {"passed": passed, "failed": failed, "skipped": skipped, "problem": problem}


def run_job(job: Job, settings: Settings, left: float) -> dict[str, Any]:
    if left < _SHORTEST_JOB:
        return {name: {"failed": "not started: the time was used up"} for name in job.names}
    print(f"{job.model}, {job.task}: {', '.join(job.names)}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        output = Path(folder, "records.json")
        order = json.dumps(asdict(job) | {"settings": asdict(settings), "output": str(output)})
        limit = min(job.limit, left)
        problem = run_limited(["-m", "benchmarks.cuda.contenders", order], limit, Path(folder))
        if problem:
            return {name: {"failed": problem} for name in job.names}
        return json.loads(output.read_text())


def machine(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {"device": device.type, "python": platform.python_version()}
    facts |= {"halfstep": halfstep.__version__, "torch": str(torch.__version__)}
    if installed():
        import triton

        facts["triton"] = triton.__version__
    if device.type == "cuda":
        facts |= asdict(card_of(device))
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        query = ["nvidia-smi", "--query-gpu=power.limit,driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.check_output(query, text=True, timeout=5)
            facts["power_limit_and_driver"] = answer.strip().splitlines()
    return facts


def check(
    settings: Settings, jobs: Sequence[Job], tests: Sequence[Path], output: Path, budget: float
) -> bool:
    """Writes what was measured to `output`. Returns whether the tests pass and the floors hold."""
    start = time.monotonic()
    cells: report.Cells = {}
    record = {
        "version": 1,
        "date": datetime.date.today().isoformat(),
        "machine": machine(torch.device(settings.device)),
        "settings": asdict(settings),
        "tests": run_tests(tests, min(_TEST_LIMIT, budget)),
        "results": cells,
    }
    for job in jobs:
        records = run_job(job, settings, budget - (time.monotonic() - start))
        cells.setdefault(job.model, {}).setdefault(job.task, {}).update(records)
        record |= {"goals": report.goals(cells), "seconds": round(time.monotonic() - start, 1)}
        # After every job, so that an interruption keeps what was measured.
        write_atomically(output, json.dumps(record, indent=2, allow_nan=False) + "\n")

    tested = record["tests"]
    print(report.table(cells))
    print(f"\n{tested['passed']} CUDA tests passed", *tested["failed"], sep="\n  FAILED ")
    if tested["problem"]:
        print(f"The tests did not pass: {tested['problem']}.")
    print(f"Wrote {output}.")
    floors = [goal["met"] for goal in report.goals(cells) if goal["kind"] == "floor"]
    return not tested["problem"] and all(floors)
