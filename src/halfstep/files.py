"""Reading text as people save it, and writing files whole or not at all."""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from halfstep import limits
from halfstep.errors import HalfstepError

StrPath = str | os.PathLike[str]

_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html[ >])", re.IGNORECASE)

CONFINE = "HALFSTEP_CONFINE"
"""The variable by which `halfstep ui` keeps its processes in its folder. It lists real paths."""


def check_confined(*paths: StrPath) -> None:
    """Refuses what lies outside the folders of `CONFINE`, if that is set. Links are followed."""
    if not (folders := os.environ.get(CONFINE)):
        return
    allowed = tuple(os.path.join(folder, "") for folder in json.loads(folders))
    for path in paths:
        if not os.path.join(os.path.realpath(path), "").startswith(allowed):
            raise outside(path, allowed[0])


def outside(path: StrPath, folder: StrPath) -> HalfstepError:
    return HalfstepError(
        f"{path}: it leads outside {Path(folder)}, the folder that `halfstep ui` keeps to. Copy it "
        "there, or start `halfstep ui` in a folder that holds both."
    )


@contextmanager
def reading(path: StrPath, limit: limits.Limit) -> Iterator[BufferedReader]:
    """The open file, if it is within the limit and is not what a failed download leaves."""
    check_confined(path)
    try:
        with open(path, "rb") as file:
            limit.check(os.fstat(file.fileno()).st_size, path)
            _check_downloaded(file.peek(), path)
            yield file
    except OSError as error:
        raise HalfstepError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None


def _check_downloaded(start: bytes, path: StrPath) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise HalfstepError(f"{path}: it is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if _WEB_PAGE.match(start):
        raise HalfstepError(f"{path}: it is a web page: a failed download. Fetch the raw file.")


def read_bytes(path: StrPath, limit: limits.Limit = limits.DATA_FILE) -> bytes:
    with reading(path, limit) as file:
        return file.read()


def read_text(path: StrPath, limit: limits.Limit = limits.TEXT_FILE) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without a BOM and with `\\n` line ends."""
    return decode_text(read_bytes(path, limit), path)


def decode_text(raw: bytes, path: StrPath) -> str:
    text = raw.decode() if raw.isascii() else _decoded(raw)
    if text is None or "\0" in text:
        raise HalfstepError(
            f"{path}: it holds NUL bytes or other binary data, or is not UTF-8, UTF-16 with a "
            "BOM or Windows-1252. Check that it is the right file, and save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(raw: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # With no sample to judge, the first encoding that decodes wins. Its statistics would take
    # short UTF-8, such as "°C", for Windows-1252.
    match = from_bytes(
        raw,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
        steps=1,
        chunk_size=0,
    ).best()
    return None if match is None else str(match)


class WriteError(HalfstepError):
    """The disk refused a file. Whatever was under its name before is still whole."""


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turns an `OSError` of the block into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        forbidden = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        way_out = "Make its folder writable" if forbidden else "Free some space"
        reason = error.strerror or error
        raise WriteError(
            f"{path}: cannot write it ({reason}). {way_out} or choose another place."
        ) from None


def check_writable(folder: Path) -> None:
    """Makes the folder, and raises `OSError` now if a file could not be written there later."""
    import tempfile  # It brings the compression libraries, which would slow a session's start.

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"0")


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yields a scratch path to write, which replaces `path` only if the block succeeds."""
    target = Path(path)
    # The suffix stays last because some writers pick their format from it.
    scratch = target.with_name(f".{target.stem}.{os.urandom(4).hex()}.part{target.suffix}")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with open(scratch, "rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(target)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_atomically(path: StrPath, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
