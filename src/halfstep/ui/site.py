"""What the pages share: the workspace with its queue, caches and workers, and rendering."""

import time
from functools import cache
from typing import Any, cast

import jinja2
from flask import Response, abort, current_app, request, url_for

from halfstep.report import page
from halfstep.ui.catalog import Catalog
from halfstep.ui.data_view import DataView
from halfstep.ui.downloads import Downloads
from halfstep.ui.jobs import Queue
from halfstep.ui.logs import Logs
from halfstep.ui.model_view import ModelView
from halfstep.ui.runs import Run
from halfstep.ui.status import Status, status_of
from halfstep.ui.worker import Workers
from halfstep.ui.workspace import Workspace

UPLOAD_BYTES = 32 << 20
PATIENCE = 0.3
"""Seconds that a page waits for slow work, before it shows that the work goes on."""


class Site:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.catalog, self.logs = workspace, Catalog(workspace), Logs()
        self.queue = Queue(workspace, self.catalog, self.logs)
        self.downloads = Downloads(workspace)
        self.datasets = Workers(workspace, DataView, most=3)
        self.models = Workers(workspace, ModelView, most=2)

    def status(self, key: str) -> Status:
        run = Run(self.workspace.path(key).resolve())
        if not (run.job() or run.log_bytes()):
            abort(404, f"There is no run in {key}. It may have been deleted.")
        return status_of(self.workspace, run, self.logs, time.monotonic() + PATIENCE)

    def statuses(self) -> list[Status]:
        """Those that train, the queue in its order, and then the others from the newest."""
        deadline = time.monotonic() + PATIENCE
        self.catalog.contents()
        runs = (run for run in map(Run, self.catalog.runs()) if run.log_bytes() or run.job())
        found = [status_of(self.workspace, run, self.logs, deadline) for run in runs]

        def order(status: Status) -> tuple[int, float]:
            if status.state == "queued" and status.job:
                return 1, status.job.queued or 0
            return 0 if status.is_active else 2, -status.time

        return sorted(found, key=order)

    def close(self, idle: bool = False) -> None:
        self.datasets.close(idle=idle)
        self.models.close(idle=idle)


def site() -> Site:
    return cast(Site, current_app.extensions["halfstep"])


def render(template: str, code: int = 200, /, **variables: Any) -> Response:
    shared = {"workspace": site().workspace, "endpoint": request.endpoint or ""}
    html = _environment().get_template(f"ui/{template}").render(shared | variables)
    # A file's name need not be Unicode.
    return Response(html.encode(errors="replace"), code, mimetype="text/html")


@cache
def _environment() -> jinja2.Environment:
    """The report's, so that its sections and filters work here as they are."""
    report = page.environment()
    own = jinja2.PrefixLoader({"ui": jinja2.PackageLoader("halfstep.ui")})
    environment = report.overlay(loader=jinja2.ChoiceLoader([own, *filter(None, [report.loader])]))
    environment.globals = {**report.globals, "url": url_for}
    return environment
