"""The form for a new run, the command that it equals, and FP32 twins."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue

from halfstep.errors import HalfstepError
from halfstep.ui import settings as choices
from halfstep.ui.run_pages import requested
from halfstep.ui.settings import LENGTHS, Settings, command, settings_of
from halfstep.ui.site import render, site
from halfstep.ui.workspace import OutsideError

pages = Blueprint("form", __name__)

_STEM_LETTERS = 40


@pages.get("/new")
def new() -> ResponseReturnValue:
    fields = request.args.to_dict()
    if "run" in fields:
        fields = requested().settings()
        unit = next((unit for unit in LENGTHS if unit in fields), "")
        fields |= {"unit": unit, "length": fields.get(unit, "")}
    elif "data" not in fields and (datasets := site().catalog.contents().datasets):
        first = {"data": site().workspace.key(datasets[0].path), "model": datasets[0].preset}
        fields = first | fields
    return _form(fields | {"model": fields.get("model") or "detector"})


@pages.get("/new/command")
def preview() -> ResponseReturnValue:
    return render("command.html", **_commands(request.args))


@pages.post("/new")
def start() -> ResponseReturnValue:
    fields, queue = request.form, site().queue
    try:
        settings = _settings(fields)
        name, numbered = _name(fields, settings)
        if _wants_twin(fields):  # So that a name that is too long fails before either is queued.
            queue.folder_for(_twin_name(queue.folder_for(name, numbered)), numbered=True)
        run = queue.add(settings, name, numbered)
        key = site().workspace.key(run.path)
        if _wants_twin(fields):
            queue.add(_twin(settings), _twin_name(run.path), numbered=True, twin_of=key)
    except HalfstepError as error:
        return _form(fields, str(error), 403 if isinstance(error, OutsideError) else 400)
    return redirect(url_for("runs.show", run=key), 303)


@pages.post("/run/twin")
def twin() -> ResponseReturnValue:
    status = requested()
    if not status.is_repeatable:
        raise HalfstepError(f"Repeat {status.name} with the command that started it.")
    settings, name = _twin(status.settings()), _twin_name(status.run.path)
    run = site().queue.add(settings, name, numbered=True, twin_of=status.key)
    return redirect(url_for("runs.compare", run=[status.key, site().workspace.key(run.path)]), 303)


def _form(fields: Mapping[str, str], problem: str = "", code: int = 200) -> ResponseReturnValue:
    contents, key = site().catalog.contents(), site().workspace.key
    offered = {
        "data": [key(each.path) for each in contents.datasets],
        "model": [*choices.BUILT_IN, *(key(each.path) for each in contents.models)],
        "weights": list(map(key, contents.weights)),
        "precision": choices.PRECISIONS,
    }
    filled = {name: text for name, text in fields.items() if text}
    variables = {"contents": contents, "offered": offered, "choices": choices, "problem": problem}
    return render("new.html", code, fields=filled, **variables, **_commands(fields))


def _commands(fields: Mapping[str, str]) -> dict[str, object]:
    queue, workspace = site().queue, site().workspace
    try:
        settings = _settings(fields)
        out = queue.folder_for(*_name(fields, settings))
        commands = [command(settings, out, workspace)]
        if _wants_twin(fields):
            out = queue.folder_for(_twin_name(out), numbered=True)
            commands.append(command(_twin(settings), out, workspace))
    except HalfstepError as error:
        return {"lines": [], "lack": str(error)}
    lines = [shlex.join(["halfstep", *words]) for words in commands]
    return {"lines": lines, "lack": "", "timed_twin": len(lines) > 1 and "minutes" in settings}


def _settings(fields: Mapping[str, str]) -> Settings:
    rest = {name: text for name, text in fields.items() if name not in LENGTHS}
    if length := fields.get("length"):
        rest[fields["unit"] if fields.get("unit") in LENGTHS else LENGTHS[0]] = length
    elif fields.get("model") in ("cnn", "mlp"):
        raise HalfstepError(f"{fields['model']} does not say how long to train. Give a length.")
    return settings_of(rest)


def _name(fields: Mapping[str, str], settings: Settings) -> tuple[str, bool]:
    """And whether a number may be added to it."""
    if name := fields.get("name", "").strip():
        return name, False
    paths = (os.path.normpath(settings[x]) for x in ("data", "model") if x in settings)
    stems = (re.sub(r"[^\w.]+", "-", PurePath(x).stem).strip("-.")[:_STEM_LETTERS] for x in paths)
    return "-".join(filter(None, stems)) or "run", True


def _wants_twin(fields: Mapping[str, str]) -> bool:
    return bool(fields.get("twin")) and fields.get("precision") != "fp32"


def _twin(settings: Settings) -> Settings:
    rest = {name: text for name, text in settings.items() if name != "save_precision"}
    return rest | {"precision": "fp32"}


def _twin_name(folder: PurePath) -> str:
    return f"{folder.name}-fp32"
