"""The list of runs, a run's own page, comparisons, and the buttons on them."""

import shlex
import time
from contextlib import suppress

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue

from halfstep.errors import HalfstepError
from halfstep.report.page import context_of
from halfstep.ui.runs import Run
from halfstep.ui.settings import command
from halfstep.ui.site import PATIENCE, render, site
from halfstep.ui.status import Status

pages = Blueprint("runs", __name__)

MOST_COMPARED = 8
"""The charts have so many colours."""


def requested() -> Status:
    return site().status(request.args["run"])


@pages.get("/")
def index() -> ResponseReturnValue:
    statuses, contents = site().statuses(), site().catalog.latest
    return render("runs.html", statuses=statuses, contents=contents, most=MOST_COMPARED)


@pages.get("/run")
def show() -> ResponseReturnValue:
    status = requested()
    others = site().statuses() if status.state == "queued" else []
    keys = [each.key for each in others]
    ahead = others[: keys.index(status.key)] if status.key in keys else []
    variables = {"status": status, "ahead": ahead, "twin": _twin_of(status)}
    if not status.run.log_bytes():
        return render("run.html", runs=[], read=1, **variables)
    return _report("run.html", [status], variables)


@pages.get("/run/output")
def output() -> ResponseReturnValue:
    status, workspace, line = requested(), site().workspace, ""
    with suppress(HalfstepError):  # Its files may have moved.
        if status.is_repeatable:
            line = shlex.join(["halfstep", *command(status.settings(), status.run.path, workspace)])
    return render("output.html", status=status, line=line, printed=status.run.printed())


@pages.get("/compare")
def compare() -> ResponseReturnValue:
    keys = request.args.getlist("run")[: MOST_COMPARED + 1]
    statuses = list({each.key: each for each in map(site().status, keys)}.values())
    if not 2 <= len(statuses) <= MOST_COMPARED:
        raise HalfstepError(f"Tick from 2 to {MOST_COMPARED} runs in the list to compare them.")
    if not all(status.run.log_bytes() for status in statuses):
        return render("compare.html", statuses=statuses, runs=[], read=1)
    return _report("compare.html", statuses, {"statuses": statuses})


@pages.post("/run/stop")
def stop() -> ResponseReturnValue:
    status = requested()
    site().queue.stop(status.run, kill="kill" in request.args)
    return _back(status)


@pages.post("/run/resume")
def resume() -> ResponseReturnValue:
    status = requested()
    site().queue.resume(status.run)
    return _back(status)


@pages.route("/run/delete", methods=["GET", "POST"])
def delete() -> ResponseReturnValue:
    status = requested()
    if request.method == "POST":
        site().queue.delete(status.run)
        return redirect(url_for("runs.index"), 303)
    own, others = status.run.files()
    size = 0
    for path in own:
        with suppress(OSError):
            size += path.stat().st_size
    return render("delete.html", status=status, own=own, others=others, size=size)


def _report(
    template: str, statuses: list[Status], variables: dict[str, object]
) -> ResponseReturnValue:
    logs, names = [each.run.log for each in statuses], [each.name for each in statuses]
    with site().logs.histories(logs, names, time.monotonic() + PATIENCE) as (histories, read):
        report = context_of(histories) if read == 1 else {"runs": []}
        return render(template, 200, read=read, **variables, **report)


def _twin_of(status: Status) -> str | None:
    """The key of the run that it was added to as a twin, or else of its own twin."""
    workspace = site().workspace
    for run in map(Run, site().catalog.runs()):
        key = workspace.key(run.path)
        if status.job and status.job.twin_of:
            if key == status.job.twin_of and (run.job() or run.log_bytes()):
                return key
        elif (job := run.job()) and job.twin_of == status.key:
            return key
    return None


def _back(status: Status) -> ResponseReturnValue:
    if "list" in request.args:
        return redirect(url_for("runs.index"), 303)
    return redirect(url_for("runs.show", run=status.key), 303)
