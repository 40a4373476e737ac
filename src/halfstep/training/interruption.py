"""Ctrl-C and SIGTERM as a request to stop between two updates."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from halfstep.signals import handling

_ECHO_SECONDS = 0.5
"""`timeout` and other wrappers pass on a signal that this process has already heard."""


class Interrupted(Exception):
    """Training stopped for a signal, after saving its state."""

    def __init__(self, signal_number: int, iteration: int) -> None:
        super().__init__(f"{signal.Signals(signal_number).name} after iteration {iteration}")
        self.exit_code = 128 + signal_number


@dataclass
class StopRequest:
    signal_number: int | None = None
    at: float = 0.0


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes the first signal instead of acting on it. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int) -> None:
        if request.signal_number is None:
            request.signal_number, request.at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - request.at >= _ECHO_SECONDS:
            raise KeyboardInterrupt

    with handling((signal.SIGINT, signal.SIGTERM), note):
        yield request
