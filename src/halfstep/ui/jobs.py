"""The queue of training jobs. All that it knows is in the run folders."""

import fcntl
import itertools
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from halfstep.errors import HalfstepError, shortened
from halfstep.files import outside, writing
from halfstep.ui.catalog import RUNS, Catalog
from halfstep.ui.logs import Logs
from halfstep.ui.runs import JOB, Job, Run, is_locked, no_links
from halfstep.ui.settings import Settings, command, settings_of
from halfstep.ui.status import Status, status_of
from halfstep.ui.workspace import Workspace

_NAME_BYTES = 200


class Queue:
    """Starts one job at a time, and none while another run trains: their speeds should compare."""

    def __init__(self, workspace: Workspace, catalog: Catalog, logs: Logs) -> None:
        self._workspace, self._catalog, self._logs = workspace, catalog, logs
        self._children: list[subprocess.Popen[bytes]] = []
        self.changed = threading.Event()

    def folder_for(self, name: str, numbered: bool) -> Path:
        """`runs/NAME`, which must be free unless a number may be added."""
        if not name.isprintable() or name[:1] in ("", ".") or "/" in name or "\\" in name:
            raise HalfstepError(
                f"{shortened(name)!r} cannot name a run. Leave out slashes and a leading dot."
            )
        if len(os.fsencode(name)) > _NAME_BYTES:
            raise HalfstepError(f"The name has over {_NAME_BYTES} bytes. Shorten it.")
        runs = self._workspace.path(RUNS)
        if not numbered and os.path.lexists(runs / name):
            raise HalfstepError(f"{RUNS}/{name} is already there. Choose another name.")
        paths = (runs / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        return next(path for path in paths if not os.path.lexists(path))

    def add(self, settings: Settings, name: str, numbered: bool, twin_of: str = "") -> Run:
        with self._locked():
            run = Run(self.folder_for(name, numbered))
            command(settings, run.path, self._workspace)
            with writing(run.path):
                run.path.mkdir(parents=True)
            run.save(Job(settings, self._way_back(run), queued=time.time(), twin_of=twin_of))
        self.changed.set()
        return run

    def resume(self, run: Run) -> None:
        with self._locked():
            status = self._status(run)
            if status.state not in ("stopped", "failed"):
                raise HalfstepError(f"{status.name} is {status.state}, so it cannot be resumed.")
            if not status.is_repeatable:
                raise HalfstepError(f"Resume {status.name} with the command that started it.")
            job = replace(status.job or Job(), settings=status.settings(), resume=True)
            job = replace(job, workspace=self._way_back(run), queued=time.time(), stopped=False)
            self._command(run, job)
            run.save(job)
        self.changed.set()

    def stop(self, run: Run, kill: bool = False) -> None:
        """Takes it out of the queue, or asks its process to save a checkpoint and exit."""
        with self._locked():
            job = run.job()
            if job and (job.queued is not None or is_locked(run.output)):
                run.save(replace(job, queued=None, stopped=True))
            processes = list(_processes_of(run)) if run.is_running() else []
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
            if not processes and run.is_running():
                raise HalfstepError(
                    "Another user, another machine or a Python program is training this run. Stop "
                    "it where it was started."
                )

    def delete(self, run: Run) -> None:
        with self._locked():
            if run.is_running():
                raise HalfstepError("The run is still training. Stop it first.")
            run.delete()

    def advance(self) -> bool:
        """Starts the next job if nothing is running. Returns whether any was waiting."""
        self._children = [child for child in self._children if child.poll() is None]
        if not self._waiting(runs := self._runs()):
            return False
        if any(run.is_running() for run in runs):
            return True
        self._catalog.contents()  # A run may have been started by hand since the last search.
        with self._locked():
            runs = self._runs()
            if (waiting := self._waiting(runs)) and not any(run.is_running() for run in runs):
                self._start(*waiting[0])
        return True

    def _runs(self) -> list[Run]:
        return list(map(Run, self._catalog.runs()))

    def _waiting(self, runs: Sequence[Run]) -> list[tuple[Run, Job]]:
        """Without the jobs of a server on a folder inside or around this one."""
        jobs = ((run, job) for run in runs if (job := run.job()) and job.queued is not None)
        ours = [(run, job) for run, job in jobs if job.workspace == self._way_back(run)]
        return sorted(ours, key=lambda each: each[1].queued or 0)

    def _start(self, run: Run, job: Job) -> None:
        job = replace(self._with_twins_length(job), queued=None, log_bytes=run.log_bytes())
        with writing(run.output):
            run.output.unlink(missing_ok=True)
            with open(run.output, "ab", buffering=0, opener=no_links) as output:
                # The process inherits the lock with its output. The job leaves the queue first,
                # so that whenever the server dies, it does not start twice.
                fcntl.flock(output, fcntl.LOCK_EX)
                run.save(job)
                try:
                    words = self._command(run, job)
                    child = self._workspace.start("halfstep", *words, stdout=output, stderr=output)
                except (HalfstepError, OSError, ValueError) as error:
                    output.write(f"error: {error}\n".encode(errors="replace"))
                else:
                    self._children.append(child)

    def _command(self, run: Run, job: Job) -> list[str]:
        """Checked anew at the start: the files may have changed, and anyone can write a job."""
        if job.version != Job.version:
            raise HalfstepError(f"{JOB} has version {job.version}. Upgrade Halfstep.")
        for path in (run.path, *run.files()[1]):
            if not self._workspace.holds(path):
                raise outside(self._workspace.relative(path), self._workspace.root)
        settings = settings_of(job.settings)
        if job.resume and run.checkpoints():  # A checkpoint has the other settings.
            settings = {name: settings[name] for name in ("model", "data") if name in settings}
        return command(settings, run.path, self._workspace) + ["--resume"] * job.resume

    def _with_twins_length(self, job: Job) -> Job:
        """In the same minutes a slower twin would train less, and the scores would not compare."""
        if not (job.twin_of and "minutes" in job.settings):
            return job
        with suppress(HalfstepError):
            first = self._status(Run(self._workspace.path(job.twin_of)))
            if first.state == "finished":
                rest = {name: text for name, text in job.settings.items() if name != "minutes"}
                return replace(job, settings=rest | {"iterations": str(first.outline.iteration)})
        return job

    def _status(self, run: Run) -> Status:
        return status_of(self._workspace, run, self._logs, math.inf)

    def _way_back(self, run: Run) -> str:
        return os.path.relpath(self._workspace.root, run.path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps out other threads and other servers."""
        folder = os.open(self._workspace.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)


def _processes_of(run: Run) -> Iterator[psutil.Process]:
    """The `train` commands that have one of the run's locks open for writing."""
    locks = {os.path.realpath(lock) for lock in run.locks if is_locked(lock)}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "train" in process.cmdline() and any(
                file.path in locks and getattr(file, "mode", "w") != "r"
                for file in process.open_files()
            ):
                yield process
