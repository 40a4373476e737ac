"""Contenders in processes of their own, which answer requests, a JSON line each."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


class Failure(Exception):
    """A contender's process ended, or ran out of time."""


class Contender:
    """Its process is stopped between requests, so its spinning threads cost the others nothing."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def ask(self, *request: object, limit: float | None = None) -> Any:
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), f"{json.dumps(request)}\n".encode())
        if not select.select([self._process.stdout], [], [], limit)[0]:
            os.killpg(self._process.pid, signal.SIGKILL)
            raise Failure(f"over {limit:g} s")
        if not (answer := self._process.stdout.readline()):
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"exit status {self._process.wait()}: {last}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(answer)


@contextmanager
def started(
    module: str, arguments: Sequence[object], settings: Mapping[str, str]
) -> Iterator[Contender]:
    """`settings` are environment variables."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        # With an empty cache, Halfstep's compile time includes choosing each layer's algorithm.
        environment = {**os.environ, "XDG_CACHE_HOME": scratch, **settings}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, text=True, process_group=0, **pipes
        ) as process:
            try:
                yield Contender(process, Path(log.name))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def avx2_only() -> Iterator[dict[str, str]]:
    """The settings under which a process finds nothing newer than AVX2 in the CPU."""
    if not re.search(r"avx512|avx_vnni", Path("/proc/cpuinfo").read_text()):
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:
        source, built = ROOT / "benchmarks/avx2_only.cpp", Path(folder, "avx2_only.so")
        subprocess.run(["g++", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        yield {"LD_PRELOAD": str(built)}


def serve(make_worker: Callable[..., object]) -> None:
    """The other end: each request names a method of the worker made from the command line."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    worker = make_worker(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers)


def memory(field: str) -> int:
    """Bytes: `VmRSS` now, or `VmHWM` at the most."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
