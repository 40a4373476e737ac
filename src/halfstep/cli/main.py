"""The `halfstep` command: finds the subcommand, and turns failures into messages and exit codes."""

import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import click

from halfstep import __version__
from halfstep.console import note, plain_warnings, print_any_text
from halfstep.errors import HalfstepError, needing_pytorch
from halfstep.signals import Interrupted, Terminated

_NAMES = "bench caffe convert darknet demo doctor evaluate inspect predict report train tune ui"
_MODULES = [import_module(f"halfstep.cli.{name}") for name in _NAMES.split()]
COMMANDS = {module.command.name: module.command for module in _MODULES}

USER_MISTAKE = 2
INTERRUPTED = 128 + signal.SIGINT
BROKEN_PIPE = 128 + 13  # SIGPIPE, which Windows does not name


@click.group(
    commands=COMMANDS,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(__version__, prog_name="halfstep")
def _halfstep() -> None:
    """Train and run vision networks in 16 bits. Start with `halfstep demo`."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command line and returns its exit code."""
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    rerun = partial(main, tuple(words))  # What each rank of a training command runs.
    print_any_text()
    try:
        # Not `Command.main`, which has its own ideas about Ctrl-C and closed pipes.
        with (
            plain_warnings(),
            needing_pytorch("this command, with these options,"),
            _halfstep.make_context("halfstep", words, obj=rerun) as context,
        ):
            _halfstep.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except SystemExit as stop:
        return int(stop.code or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except HalfstepError as error:
        note(f"error: {error}", style="red")
        return USER_MISTAKE
    except Interrupted as stop:
        note(f"Stopped by {stop}.")
        return stop.exit_code
    except Terminated:
        note("Stopped by SIGTERM.")
        return 128 + signal.SIGTERM
    except (KeyboardInterrupt, click.Abort):
        note("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    return 0
