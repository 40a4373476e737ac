"""The Flask application: its pages, its gate, and errors as pages."""

from importlib.resources import files

from flask import Flask, Response, g, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from halfstep.errors import HalfstepError
from halfstep.ui import data_pages, form_pages, model_pages, run_pages
from halfstep.ui.access import Gate
from halfstep.ui.site import Site, render
from halfstep.ui.workspace import OutsideError

_FORM_BYTES = 1 << 16


def create_app(site: Site, gate: Gate) -> Flask:
    app = Flask(__name__)
    app.extensions["halfstep"], app.config["MAX_CONTENT_LENGTH"] = site, _FORM_BYTES
    app.before_request(gate.check)
    app.after_request(gate.seal)
    for module in (run_pages, form_pages, data_pages, model_pages):
        app.register_blueprint(module.pages)
    app.add_url_rule("/report.css", "report_style", _report_style)
    for kind in (HTTPException, HalfstepError, OSError):
        app.register_error_handler(kind, _error_page)
    return app


def _report_style() -> Response:
    style = files("halfstep.report").joinpath("templates/style.css").read_bytes()
    return Response(style, mimetype="text/css")


def _error_page(error: Exception) -> ResponseReturnValue:
    code, message = 403 if isinstance(error, OutsideError) else 400, str(error)
    if isinstance(error, HTTPException):
        code, message = error.code or 500, error.description or ""
    if not g.get("is_admitted"):
        return render("locked.html", code, message=message)
    if request.endpoint == "model.predict":
        return Response(message.encode(errors="replace"), code, mimetype="text/plain")
    return render("error.html", code, message=message, number=code)
