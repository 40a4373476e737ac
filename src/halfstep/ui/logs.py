"""Run logs, read a piece at a time so that no page waits for a long one."""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.errors import HalfstepError
from halfstep.report.history import History
from halfstep.report.log import FORMAT, Record
from halfstep.ui.runs import no_links, regular_file

_BLOCK = 4 << 20
_HISTORIES_KEPT = 16
_EVENT = re.compile(rb'\n\{"event": ?"(start|resume|plan|audit|evaluation|repair|stop|end)"')
_STEP = re.compile(rb'\{"event": ?"step"')
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError)


class _OutOfTime(Exception):
    pass


@dataclass
class _Position:
    """How far a log has been read. Resuming cuts a log short, and then it grows again."""

    path: Path
    offset: int = 0
    before: bytes = b""

    def move_to(self, offset: int) -> None:
        self.offset = offset
        self.before = self._bytes_before()

    def is_valid(self) -> bool:
        return self.before == self._bytes_before()

    def _bytes_before(self) -> bytes:
        with suppress(OSError), open(self.path, "rb", opener=no_links) as file:
            return file.read(self.offset - file.seek(max(self.offset - 256, 0)))
        return b""


class Outline(History):
    """The latest record of each kind that the list of runs shows. It has no curves."""

    def __init__(self, log: Path) -> None:
        super().__init__(log, log.parent.name)
        self.position = _Position(log)
        self.request: Record = {}
        self.started = self.images_per_second = 0.0
        self.repairs = 0

    def catch_up(self, deadline: float) -> bool:
        """Whether it has reached the end."""
        with open(self.position.path, "rb", opener=no_links) as file:
            file.seek(self.position.offset)
            while time.monotonic() < deadline:
                block = b"\n" + file.read(_BLOCK) + file.readline()
                end = block.rfind(b"\n")  # A line that is being written is left for later.
                if end:
                    self._on_block(block, end)
                    self.position.move_to(self.position.offset + end)
                if len(block) <= _BLOCK or end + 1 < len(block):
                    return True
        return False

    def _on_block(self, block: bytes, end: int) -> None:
        found = [(each[1], each.start() + 1) for each in _EVENT.finditer(block, 0, end)]
        self.repairs += Counter(event for event, _ in found)[b"repair"]
        starts, at = set(dict(found).values()), end
        while at > 0:
            at = block.rfind(b"\n", 0, at)
            if _STEP.match(block, at + 1):
                starts.add(at + 1)
                break
        for start in sorted(starts):
            with suppress(*_MALFORMED):
                self._take(json.loads(block[start : block.index(b"\n", start)]))

    def _take(self, record: Record) -> None:
        if not isinstance(record["iteration"], int):
            return
        if record.get("format") == FORMAT:
            self.started = float(record["time"])
        self._on_record(record)
        self.request = dict(record.get("request", self.request))
        if "training" in record:
            self.images_per_second = float(record["training"]["images_per_second"])


class _Whole(History):
    def __init__(self, log: Path, name: str) -> None:
        super().__init__(log, name)
        self.position = _Position(log)

    def catch_up(self, deadline: float) -> bool:
        def check(_: Record) -> None:
            if time.monotonic() > deadline:
                raise _OutOfTime

        try:
            self.update(check)
        except _OutOfTime:
            return False
        finally:
            self.position.move_to(self._reader.offset)
        return True


@dataclass
class Logs:
    _outlines: dict[Path, tuple[object, Outline]] = field(default_factory=dict)
    _histories: dict[Path, _Whole] = field(default_factory=dict)
    _outlining: threading.Lock = field(default_factory=threading.Lock)
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def outline(self, log: Path, deadline: float) -> Outline | None:
        """Empty if there is no log. None if it is not read by the deadline: ask again."""
        if (status := regular_file(log)) is None:
            return Outline(log)
        version = status.st_ino, status.st_size, status.st_mtime_ns
        with self._outlining:
            known, outline = self._outlines.get(log, (None, None))
            if known == version:
                return outline
            if outline is None or not outline.position.is_valid():
                outline = Outline(log)
            try:
                is_read = outline.catch_up(deadline)
            except OSError:
                return outline
            self._outlines[log] = version if is_read else None, outline
        return outline if is_read else None

    @contextmanager
    def histories(
        self, logs: Sequence[Path], names: Sequence[str], deadline: float
    ) -> Iterator[tuple[list[History], float]]:
        """With the share of them that is read by the deadline. They keep still in the block."""
        with self._reading:
            found, read, total = list[History](), 0, 0
            for log, name in zip(logs, names, strict=True):
                if (status := regular_file(log)) is None:
                    raise HalfstepError(f"{name} has not begun to train. Wait, or leave it out.")
                history = self._histories.pop(log, None)
                if history is None or not history.position.is_valid():
                    history = _Whole(log, name)
                self._histories[log], history.name = history, name
                read += status.st_size if history.catch_up(deadline) else 0
                total += status.st_size
                found.append(history)
            for log in list(self._histories)[:-_HISTORIES_KEPT]:
                del self._histories[log]
            offsets = sum(self._histories[log].position.offset for log in logs)
            yield found, 1.0 if read == total else min(offsets / total, 0.99)
