"""What commands print: results on standard output; notes and progress on standard error."""

import codecs
import html
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from halfstep.errors import HalfstepWarning

_LOG_INTERVAL = 10.0
"""Seconds between progress lines where there is no terminal to redraw."""
_REDRAW_INTERVAL = 0.25
_UNLIMITED = 10_000
_SIGNS = {"\N{MULTIPLICATION SIGN}": "x", "\N{MINUS SIGN}": "-"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit on its own.


# Paths and layer names such as `[yolo]` must never be read as markup.
_out = _Console(markup=False, emoji=False, highlight=False)
_err = _Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_any_text() -> None:
    """Has the console escape what its encoding lacks, where Python would raise."""
    codecs.register_error("halfstep", _printable)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="halfstep")


def _printable(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    letter, after = error.object[error.start], error.start + 1
    if "\udc80" <= letter <= "\udcff":  # A byte of a file's name, which scripts need as it is.
        return bytes([ord(letter) & 0xFF]), after
    return _SIGNS.get(letter) or letter.encode("ascii", "backslashreplace").decode(), after


def _print(console: Console, content: RenderableType, style: str | None) -> None:
    if isinstance(content, str):
        console.print(content, style=style, soft_wrap=True)
    elif console.is_terminal:
        console.print(content, style=style)
    else:  # A file has no width to fit, so no cell is folded or cut.
        options = console.options.update_width(_UNLIMITED)
        for line in console.render_lines(content, options, pad=False):
            console.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)


def show(content: RenderableType = "", *, style: str | None = None) -> None:
    """Prints a result on standard output."""
    _print(_out, content, style)


def note(content: RenderableType = "", *, style: str | None = None) -> None:
    """Prints a remark on standard error, above any progress bar."""
    _print(_err, content, style)


def hint(text: str) -> None:
    """Prints a minor remark, if there is one, on standard error."""
    if text:
        note(text, style="dim")


@contextmanager
def plain_warnings(say: Callable[[str], None] | None = None) -> Iterator[None]:
    """Prints each of Halfstep's warnings once, without a file name, or gives it to `say`."""
    shown: set[str] = set()
    show_others = warnings.showwarning
    say = say or (lambda message: note(f"warning: {message}", style="yellow"))

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, HalfstepWarning):
            show_others(message, category, *place, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            say(str(message))

    with warnings.catch_warnings(action="always", category=HalfstepWarning):
        warnings.showwarning = show
        yield


def table(*headings: str, left: tuple[int, ...] = (0,)) -> Table:
    """An empty table in the house style. Columns not listed in `left` are aligned right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    return result


def as_plain_json(value: Any) -> Any:
    """Paths become strings; NaN and infinity, which JSON lacks, None."""
    return json.loads(json.dumps(value, default=os.fspath), parse_constant=lambda _: None)


def show_json(value: Any, indent: int | None = 2) -> None:
    """Prints one JSON value."""
    sys.stdout.write(json.dumps(as_plain_json(value), indent=indent) + "\n")
    sys.stdout.flush()


def roughly(seconds: float) -> str:
    """An estimated duration."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    minutes = round(seconds / 60)
    if minutes < 600:
        return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes / 60:,.0f} h"


def _notebook() -> Any:
    """IPython's `display` module, if this process is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    in_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return import_module("IPython.display") if in_kernel else None


class Bar:
    """The handle of a running progress display. It can be passed as a `(done, total)` callback."""

    def __init__(self, bars: Progress, label: str, total: int | None, done: int) -> None:
        self._bars, self._label, self._notebook = bars, label, _notebook()
        self._id = bars.add_task(label, total=total, completed=done, text="")
        self._done, self._total, self._status = done, total, ""
        self._first, self._began = done, time.monotonic()
        self._shown_at = self._began
        self._output: Any = None
        self._interval = _LOG_INTERVAL if bars.disable and not self._notebook else _REDRAW_INTERVAL

    def __call__(
        self,
        done: int,
        total: int | None = None,
        *,
        status: str | None = None,
        left: float | None = None,
    ) -> None:
        """`left` is in seconds. By default it follows from the pace so far."""
        self._done, self._total, self._status = done, total or self._total, status or self._status
        if (now := time.monotonic()) - self._shown_at < self._interval:
            return
        self._shown_at, total = now, self._total
        if left is None and total and done > self._first:
            left = (total - done) * (now - self._began) / (done - self._first)
        text = ", ".join(filter(None, [self._status, f"{roughly(left)} left" if left else ""]))
        line = f"{self._label} {f'{done}/{total}' if total else done}  {text}".rstrip()
        if self._notebook:
            extent = f' max="{total}" value="{done}"' if total else ""
            self._display(f"<progress{extent}></progress> {html.escape(line)}")
        elif self._bars.disable:
            note(line)
        else:
            self._bars.update(self._id, completed=done, total=total, text=text)

    def advance(self, steps: int = 1, *, status: str | None = None) -> None:
        self(self._done + steps, status=status)

    def close(self) -> None:
        if self._output:
            self._display("")

    def _display(self, markup: str) -> None:
        """One output that is replaced in place, which needs no widgets."""
        content = self._notebook.HTML(markup)
        if self._output:
            self._output.update(content)
        else:
            self._output = self._notebook.display(content, display_id=True)


@contextmanager
def progress(label: str, total: int | None = None, *, done: int = 0) -> Iterator[Bar]:
    """A bar that vanishes when done. Without a terminal or a notebook, a line every ten seconds."""
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[text]}", markup=False),
        console=_err,
        transient=True,
        refresh_per_second=4,
        # Rich would move redirected output to the bar's stream, and so out of the user's pipe.
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty() or bool(_notebook()),
    )
    with nullcontext() if bars.disable else bars, closing(Bar(bars, label, total, done)) as bar:
        yield bar
