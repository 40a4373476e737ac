"""The list of data sets, and a data set's own page."""

import math
import os

from flask import Blueprint, Response, abort, redirect, request, url_for
from flask.typing import ResponseReturnValue

from halfstep.errors import HalfstepError
from halfstep.ui.data_view import PAGE, DataView
from halfstep.ui.settings import argument
from halfstep.ui.site import PATIENCE, render, site

pages = Blueprint("data", __name__)

_THUMBNAIL, _LARGE = 400, 1280


@pages.get("/datasets")
def index() -> ResponseReturnValue:
    return render("datasets.html", contents=site().catalog.contents())


@pages.get("/dataset")
def show() -> ResponseReturnValue:
    key, worker = request.args["data"], site().datasets.get(_source())
    try:
        is_ready = worker.is_ready(PATIENCE)
    except HalfstepError as error:
        return render("dataset.html", key=key, summary=None, problem=str(error))
    if not is_ready:
        return render("dataset.html", key=key, summary=None, problem="")
    summary = worker.call(DataView.summary)
    split, name = request.args.get("split", summary.splits[0].name), request.args.get("label")
    page = max(request.args.get("page", 1, int), 1)
    pictures, count = worker.call(DataView.pictures, split, name or None, page - 1)
    shown = {"split": split, "label": name or None, "page": page, "pages": math.ceil(count / PAGE)}
    return render("dataset.html", key=key, summary=summary, pictures=pictures, count=count, **shown)


@pages.get("/dataset/picture")
def picture() -> ResponseReturnValue:
    split, index = request.args["split"], request.args.get("index", -1, int)
    side = _LARGE if "large" in request.args else _THUMBNAIL
    jpeg = site().datasets.get(_source()).call(DataView.jpeg, split, index, side)
    return Response(jpeg, mimetype="image/jpeg")


@pages.post("/dataset/check")
def check() -> ResponseReturnValue:
    site().datasets.get(_source()).call(DataView.check)
    return redirect(url_for("data.show", data=request.args["data"]), 303)


@pages.post("/dataset/read")
def read_again() -> ResponseReturnValue:
    site().datasets.close(_source())
    return redirect(url_for("data.show", data=request.args["data"]), 303)


def _source() -> str:
    workspace, key = site().workspace, request.args["data"]
    path = workspace.path(key)
    if not (os.path.isdir(path) or os.path.isfile(path)):
        abort(404, f"{key}: no such file or folder in {workspace.root}.")
    return argument(path, workspace)
