import math
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import halfstep
from halfstep import console
from halfstep.cli.main import COMMANDS
from halfstep.errors import HalfstepError, warn


@pytest.fixture
def run(cli, monkeypatch):
    """Runs a function as the body of a command."""

    def run(body):
        monkeypatch.setitem(COMMANDS, "doctor", click.Command("doctor", callback=body))
        return cli("doctor")

    return run


def test_help_does_not_import_pytorch():
    script = (
        "import sys; from halfstep.cli.main import main, COMMANDS\n"
        "codes = [main(['--help']), *(main([name, '--help']) for name in COMMANDS)]\n"
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert all(f"Usage: halfstep {name}" in finished.stdout for name in COMMANDS)


def test_version_and_unknown_commands(cli):
    assert halfstep.__version__ in cli("--version").out
    assert cli("trian").code == 2


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (HalfstepError("a.cfg:3: [yolo] is odd."), 2, "error: a.cfg:3: [yolo] is odd.\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_failures_are_one_line_and_an_exit_code(run, error, code, message):
    def fail():
        raise error

    finished = run(fail)
    assert (finished.code, finished.out, finished.err) == (code, "", message)


def test_a_warning_is_printed_plainly_and_once(run):
    assert run(lambda: [warn("a box was dropped.") for _ in range(2)]).err == (
        "warning: a box was dropped.\n"
    )


def test_json_is_strict(run):
    finished = run(lambda: console.show_json({"loss": (math.nan, 1.5), "run": Path("a")}))
    assert finished.json == {"loss": [None, 1.5], "run": "a"}


def test_progress_without_a_terminal_is_plain_lines(run, monkeypatch):
    def work():
        with console.progress("training", 2) as bar:
            bar.advance()
            later = time.monotonic() + 10
            monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: later))
            bar.advance(status="loss 1")

    finished = run(work)
    assert (finished.out, finished.err) == ("", "training 2/2  loss 1\n")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "halfstep", "--help"]
    finished = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")
