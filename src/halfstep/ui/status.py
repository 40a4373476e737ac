"""Where a run stands, from its job, its locks and its log."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from halfstep.ui.catalog import RUNS
from halfstep.ui.logs import Logs, Outline
from halfstep.ui.runs import JOB, Job, Run, is_locked, last_error, regular_file
from halfstep.ui.settings import Settings, is_path, relocated, settings_of
from halfstep.ui.workspace import Workspace

State = Literal[
    "queued", "starting", "running", "stopping", "stopped", "failed", "finished", "reading"
]
_ASKED_TO_STOP = re.compile(r"SIG\w+ after iteration \d+|KeyboardInterrupt|Terminated")
_KILLED = (
    "The process ended without a message: it was killed, ran out of memory, or the machine went "
    "down."
)


@dataclass(frozen=True)
class Status:
    workspace: Workspace
    run: Run
    job: Job | None
    outline: Outline
    state: State
    message: str = ""
    """Why it failed."""

    @property
    def key(self) -> str:
        return self.workspace.key(self.run.path)

    @property
    def name(self) -> str:
        name = self.workspace.relative(self.run.path)
        return self.run.path.name if name == "." else name.removeprefix(f"{RUNS}/")

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    @property
    def is_changing(self) -> bool:
        return self.is_active or self.state in ("queued", "reading")

    @property
    def is_repeatable(self) -> bool:
        """The log has too little of `darknet` and `caffe` commands, and no file of `--names`."""
        request = self.outline.request
        return self.job is not None or ("precision" in request and not request.get("names"))

    @property
    def written(self) -> Settings:
        """The settings, with paths as the job or the log has them."""
        return settings_of(self.job.settings if self.job else self.outline.request)

    def settings(self) -> Settings:
        """With paths as keys of this workspace, wherever in it the run was started."""
        workspace, path, written = self.workspace, self.run.path, self.written
        if self.job is None:
            inner = [folder for folder in path.parents if folder.is_relative_to(workspace.root)]
            return relocated(written, [workspace.root, *inner], workspace)
        start = workspace.key(path / self.job.workspace)
        return {
            name: os.path.normpath(os.path.join(start, text)) if is_path(name, text) else text
            for name, text in written.items()
        }

    @property
    def time(self) -> float:
        """When it began, or else when its job was last changed."""
        status = None if self.outline.started else regular_file(self.run.path / JOB)
        return status.st_mtime if status else self.outline.started


def status_of(workspace: Workspace, run: Run, logs: Logs, deadline: float) -> Status:
    # In this order, a job that starts or ends meanwhile is never taken for one that was killed.
    job, (output, lock) = run.job(), run.locks
    is_our_job = job is not None and is_locked(output)
    is_running = is_our_job or is_locked(lock)
    outline = logs.outline(run.log, deadline)
    is_silent = job is not None and job.log_bytes == run.log_bytes()

    state: State
    message = ""
    if job and is_our_job and job.stopped:
        state = "stopping"
    elif is_running:
        state = "starting" if is_silent or not run.log_bytes() else "running"
    elif job and job.queued is not None:
        state = "queued"
    elif outline is None:
        state = "reading"
    elif outline.state == "finished" and not is_silent:
        state = "finished"
    elif outline.state == "stopped" and not is_silent:
        state = "stopped" if _ASKED_TO_STOP.fullmatch(outline.stop_reason) else "failed"
        if state == "failed":  # What a job printed also says where to go on from.
            printed = last_error(run.printed())
            message = printed if outline.stop_reason in printed else outline.stop_reason
    elif job and job.stopped:
        state = "stopped"
    else:
        state, message = "failed", last_error(run.printed()) or _KILLED
    return Status(workspace, run, job, outline or Outline(run.log), state, message)
