"""Run logs, or a model's evaluation, as one HTML page, which has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from halfstep.errors import HalfstepError, some_of
from halfstep.files import write_atomically
from halfstep.replaced_files import Keeper
from halfstep.report import charts, formatting, layers, verdict
from halfstep.report.analysis import Illustrated
from halfstep.report.history import History
from halfstep.report.log import NAME

if TYPE_CHECKING:
    from halfstep.report.tensorboard import EventWriter


def write_page(path: Path, runs: Sequence[History], *, reloads: bool = False) -> None:
    """With `reloads`, a browser fetches the page anew now and then."""
    _write(path, "page.html", **context_of(runs), reloads=reloads)


def write_evaluation(path: Path, mistakes: Illustrated, **facts: object) -> None:
    """`facts` are the other variables of `evaluation.html`."""
    with _keeping_a_users(path, "evaluation"):
        _write(path, "evaluation.html", mistakes=mistakes, reloads=False, **facts)


def check_page_name(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise HalfstepError(f"{path}: the page is HTML. Give --out a name that ends in .html.")


def _write(path: Path, template: str, **variables: object) -> None:
    page = environment().get_template(template).render(variables)
    # A file's name need not be Unicode.
    write_atomically(path, page.encode(errors="replace"))


def context_of(runs: Sequence[History]) -> dict[str, object]:
    """The variables of `sections.html`."""
    baseline = verdict.baseline_of(runs)
    runs = sorted(runs, key=lambda run: run is not baseline)
    return {
        "runs": runs,
        "several": len(runs) > 1,
        "comparisons": verdict.compare(runs),
        "baseline": baseline,
        "charts": list(charts.charts_of(runs)),
    }


@cache
def environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("halfstep.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "number": formatting.number,
        "share": formatting.share,
        "size": formatting.size,
        "duration": formatting.duration,
        "moment": formatting.moment,
        "file": formatting.file_name,
        "count": "{:,}".format,
        "percent": "{:.2%}".format,
    }
    environment.globals |= {
        "sixteen_bit_usage": verdict.sixteen_bit_usage,
        "range_charts": charts.range_charts,
        "analysis_charts": charts.analysis_charts,
        "RANGE_AXIS": charts.RANGE_AXIS,
        "layers": layers,
    }
    return environment


def _read_runs(logs: list[Path]) -> list[History]:
    places = [(log.resolve().parent if log.name == NAME else log.resolve()).parts for log in logs]
    runs = []
    for log, place in zip(logs, places, strict=True):
        # The fewest last parts of its path that no other run has.
        depths = range(1, len(place))
        unique = (n for n in depths if sum(other[-n:] == place[-n:] for other in places) == 1)
        runs.append(History(log, Path(*place[-next(unique, 0) :]).as_posix()))
        runs[-1].update()
    return runs


def _logs_in(path: Path) -> list[Path]:
    """A path is a log, a run folder, or a folder of run folders."""
    try:
        if not path.is_dir():
            return [path]
        if (path / NAME).exists():
            return [path / NAME]
        if logs := sorted(path.glob(f"*/{NAME}")):
            return logs
    except OSError as error:
        raise HalfstepError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    raise HalfstepError(
        f"{path}: there is no {NAME} in it or in its folders. Name a folder that "
        "`halfstep train` made."
    )


def write_report(paths: Iterable[Path], out: Path | None) -> tuple[Path, list[Path], list[History]]:
    """Writes one page of the runs in `paths`. Returns the page, their logs and their histories."""
    check_page_name(out)
    logs = list({log.resolve(): log for path in paths for log in _logs_in(path)}.values())
    runs = _read_runs(logs)
    out = out or _default_page(logs)
    try:
        with _keeping_a_users(out, "run", "comparison"):
            write_page(out, runs)
    except (ArithmeticError, ValueError) as error:
        raise HalfstepError(
            f"{some_of(list(map(str, logs)))}: a figure in the log cannot be drawn ({error}). "
            "Undo any edits to it."
        ) from None
    return out, logs, runs


def _default_page(logs: list[Path]) -> Path:
    if len(logs) > 1:
        return Path("comparison.html")
    set_aside = logs[0].name != NAME and logs[0].with_name(NAME).exists()
    return logs[0].with_suffix(".html") if set_aside else logs[0].with_name("report.html")


class LiveReport:
    """The page and the TensorBoard events of a run in training. It reads only new records."""

    def __init__(self, log: Path, page: Path) -> None:
        self._page, self._history = page, History(log, log.resolve().parent.name)
        self._events: EventWriter | None = None
        self._is_new = True

    def refresh(self) -> None:
        history = self._history
        history.update(self._events.on_record if self._events else None)
        is_new, self._is_new = self._is_new, False
        try:
            write_page(self._page, [history], reloads=history.state == "training")
        finally:
            if is_new and find_spec("tensorboard"):
                from halfstep.report.tensorboard import EventWriter

                self._events = EventWriter(self._page.with_name("tensorboard"), history)
            if self._events:
                self._events.flush()


def _keeping_a_users(path: Path, *kinds: str) -> AbstractContextManager[None]:
    """Only a page of Halfstep's, of one of these kinds, is replaced without a copy."""
    with suppress(OSError):
        page = path.read_bytes()
        if any(f'<p class="brand"><i></i>Halfstep {kind}<'.encode() in page for kind in kinds):
            return nullcontext()
    return Keeper().keeping(path)
