"""Ctrl-C and SIGTERM as a request to stop between two updates."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


class Interrupted(Exception):
    """Training stopped for a signal, after saving its state."""

    def __init__(self, signal_number: int, iteration: int) -> None:
        super().__init__(f"{signal.Signals(signal_number).name} after iteration {iteration}")
        self.exit_code = 128 + signal_number


@dataclass
class StopRequest:
    signal_number: int | None = None


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Notes the first signal instead of acting on it. A second Ctrl-C stops at once."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request  # Python delivers signals to the main thread only.
        return

    def note(number: int, frame: FrameType | None) -> None:
        if number == request.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
