"""The run log: one JSON object a line, from which a run can be told without its other files."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from halfstep.errors import HalfstepError, place, warn
from halfstep.files import read_bytes, write_atomically

FORMAT = "halfstep-run-log"
VERSION = 1

Record = dict[str, Any]
"""Has at least `event` and `iteration`."""

_FLUSH_SECONDS = 1.0
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def read_log(path: Path) -> list[Record]:
    """Every whole record. A last line that was cut off in mid-write is expected, and left out."""
    *lines, _unfinished = read_bytes(path).split(b"\n")
    records = [_parse(line) for line in lines]
    first = records[0] if records else None
    if first is None or first.get("format") != FORMAT:
        raise HalfstepError(
            f"{place(path, 1)}: expected the first record of a Halfstep run log, found something "
            "else. Name a folder that `halfstep train` made."
        )
    if first.get("version") != VERSION:
        raise HalfstepError(
            f"{place(path, 1)}: the run log has version {first.get('version')}, and this Halfstep "
            f"reads version {VERSION}. Upgrade Halfstep."
        )
    if damaged := [number for number, record in enumerate(records, 1) if record is None]:
        warn(f"{place(path, damaged[0])}: left out {len(damaged)} damaged line(s) of the log.")
    return [record for record in records if record is not None]


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if isinstance(record, dict) and "event" in record and isinstance(record.get("iteration"), int):
        return record
    return None


class RunLog:
    """Appends records. Use it as a context manager."""

    def __init__(self, path: Path, iteration: int, facts: Mapping[str, Any]) -> None:
        """Begins a log, or takes one back to `iteration`: a resumed run does the rest again."""
        if path.exists():
            records = [record for record in read_log(path) if record["iteration"] <= iteration]
            opening: Record = {"event": "resume", "iteration": iteration}
        else:
            records = []
            opening = {
                "event": "start",
                "iteration": iteration,
                "format": FORMAT,
                "version": VERSION,
            }
        records.append({**opening, **facts})
        write_atomically(path, "".join(_encode(record) + "\n" for record in records))
        self._path = path
        self._file = path.open("a", encoding="utf-8", newline="\n")
        self._flushed_at = time.monotonic()

    def write(self, event: str, iteration: int, **fields: Any) -> None:
        with self._reporting_a_full_disk():
            self._file.write(_encode({"event": event, "iteration": iteration, **fields}) + "\n")
            if event != "step" or time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
                self._file.flush()
                self._flushed_at = time.monotonic()

    def sync(self) -> None:
        """Puts it all on the disk, so that no checkpoint is ever ahead of the log."""
        with self._reporting_a_full_disk():
            self._file.flush()
            os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._reporting_a_full_disk():
            self._file.close()

    @contextmanager
    def _reporting_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HalfstepError(
                f"{self._path}: cannot write it ({error.strerror}). Free some space and resume."
            ) from None
