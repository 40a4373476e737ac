"""Trying a run's model on a photograph, and downloading it."""

import base64
import re
from pathlib import Path

from flask import Blueprint, abort, redirect, request, send_file, url_for
from flask.typing import ResponseReturnValue

from halfstep.errors import shortened
from halfstep.ui.downloads import Download
from halfstep.ui.model_view import LOWEST_THRESHOLD, ModelView
from halfstep.ui.run_pages import requested
from halfstep.ui.settings import argument
from halfstep.ui.site import UPLOAD_BYTES, render, site
from halfstep.ui.status import Status
from halfstep.ui.worker import Worker

pages = Blueprint("model", __name__)


@pages.get("/run/try")
def try_out() -> ResponseReturnValue:
    status = requested()
    if (source := _source(status)) and not status.is_changing:
        _worker(source)  # It loads while the user looks for a photograph.
    limits = {"most_bytes": UPLOAD_BYTES, "lowest": LOWEST_THRESHOLD}
    return render("try.html", status=status, source=source, **limits)


@pages.post("/run/predict")
def predict() -> ResponseReturnValue:
    """The body is the image file itself, so that no upload is ever written to the disk."""
    source = _source(requested()) or abort(404, "The run has not saved a model yet.")
    request.max_content_length = UPLOAD_BYTES
    name, encoded = shortened(request.args.get("name", "the upload")), request.get_data()
    trial = _worker(source).call(ModelView.predict, encoded, name)
    return render("trial.html", trial=trial, name=name, jpeg=base64.b64encode(trial.jpeg).decode())


@pages.get("/run/files")
def files() -> ResponseReturnValue:
    status = requested()
    source = _source(status)
    downloads = site().downloads.of(status, source) if source else []
    return render("files.html", status=status, source=source, downloads=downloads)


@pages.post("/run/convert")
def convert() -> ResponseReturnValue:
    status, source, download = _download()
    site().downloads.convert(status, source, download)
    return redirect(url_for("model.files", run=status.key, source=source.name), 303)


@pages.get("/run/download")
def download() -> ResponseReturnValue:
    status, _, found = _download()
    if found.size is None:
        abort(404, f"{found.path.name} has not been made yet. Convert the model first.")
    prefix = re.sub(r"[^\w.]+", "-", status.run.path.name).strip("-.")[:80] or "run"
    return send_file(found.path, "application/octet-stream", True, f"{prefix}-{found.path.name}")


def _source(status: Status) -> Path | None:
    """The model file that was chosen, or else the best."""
    models = status.run.models()
    chosen = (path for path in models if path.name == request.args.get("source"))
    return next(chosen, models[0] if models else None)


def _download() -> tuple[Status, Path, Download]:
    status, name = requested(), request.args["file"]
    source = _source(status)
    offered = {x.path.name: x for x in site().downloads.of(status, source)} if source else {}
    if source is None or name not in offered:
        abort(404, f"The run has no file {name}.")
    return status, source, offered[name]


def _worker(source: Path) -> Worker[ModelView]:
    return site().models.get(argument(source, site().workspace), source.stat().st_mtime_ns)
