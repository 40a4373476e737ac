"""LMDB databases of Datum or AnnotatedDatum records, which are only ever read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import cv2
import numpy as np
from numpy.typing import NDArray

from halfstep.errors import EmptySplitError, HalfstepError
from halfstep.files import check_confined
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.schema import Message
from halfstep.formats.image_file import Decoder, decode_image

_FILE = "data.mdb"
_NESTED_FIRST_FIELD = b"\x0a"
"""How an AnnotatedDatum begins. A Datum's first field is a number."""
_MAKE_AGAIN = "Copy the database again, or make it anew."

_opened: "WeakValueDictionary[str, Database]" = WeakValueDictionary()


def is_database(path: Path) -> bool:
    return os.path.isfile(path if path.suffix == ".mdb" else path / _FILE)


def open_database(path: Path) -> "Database":
    """The folder's database, or the file's. LMDB lets a process open each only once."""
    file = path if path.is_file() else path / _FILE
    if not file.is_file():
        found = "a LevelDB" if (path / "CURRENT").is_file() else f"no {_FILE}"
        raise HalfstepError(f"{path}: found {found} there. Convert the data to an LMDB.")
    check_confined(file)
    key, status = os.path.realpath(file), file.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns
    database = _opened.get(key)
    if database is None or database.version != version:
        if database is not None:
            database.close()
        database = _opened[key] = Database(file, version)
    return database


class Database:
    """Safe to share between threads."""

    def __init__(self, file: Path, version: tuple[int, int, int]) -> None:
        try:
            import lmdb
        except ImportError:
            raise HalfstepError(
                f"{file}: reading it needs the lmdb library. Install it with `pip install lmdb`."
            ) from None
        self.path = file.parent if file.name == _FILE else file
        self.version = version
        self._errors = lmdb.Error
        try:
            # Without a lock nothing is written beside the data, which may be read-only.
            self._environment = lmdb.open(str(file), subdir=False, readonly=True, lock=False)
        except lmdb.Error as error:
            self._damaged(error)
        statistics = self._environment.stat()
        self.count = statistics["entries"]
        needed = (self._environment.info()["last_pgno"] + 1) * statistics["psize"]
        if file.stat().st_size < needed:  # Touching a page past the end would kill the process.
            self.close()
            raise HalfstepError(
                f"{file}: it is cut off after {file.stat().st_size} of {needed} bytes. "
                f"{_MAKE_AGAIN}"
            )
        if not self.count:
            self.close()
            raise EmptySplitError(f"{self.path}: the database has no records. {_MAKE_AGAIN}")
        self.annotated = next(self._items())[1].startswith(_NESTED_FIRST_FIELD)

    def close(self) -> None:
        self._environment.close()

    def records(self) -> Iterator[tuple[bytes, Message]]:
        """In the order of their keys."""
        return ((key, self._parsed(key, value)) for key, value in self._items())

    def record(self, key: bytes) -> Message:
        try:
            with self._environment.begin() as transaction:
                return self._parsed(key, bytes(transaction.get(key) or b""))
        except self._errors as error:
            self._damaged(error)

    def where(self, key: bytes) -> str:
        return f"{self.path}[{key.decode(errors='replace')}]"

    def datum(self, record: Message) -> Message:
        return record.datum if self.annotated else record

    def pixels(self, key: bytes, record: Message, decode: Decoder = decode_image) -> NDArray[Any]:
        """(height, width, channels) in the stored order, which is BGR: bytes, or else floats."""
        datum = self.datum(record)
        if datum.encoded:
            # The boxes of a record were drawn on its pixels as they are stored.
            flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
            image = decode(datum.data, flags, self.where(key))
            if image is None:
                raise HalfstepError(f"{self.where(key)}: its image is damaged. {_MAKE_AGAIN}")
            return np.atleast_3d(image)
        values: NDArray[Any] = np.frombuffer(datum.data, np.uint8)
        if not values.size:
            values = np.array(datum.float_data, np.float32)
        shape = datum.channels, datum.height, datum.width
        if min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
            raise HalfstepError(
                f"{self.where(key)}: it holds {values.size} values for an image of "
                f"{'x'.join(map(str, shape))}. {_MAKE_AGAIN}"
            )
        return values.reshape(shape).transpose(1, 2, 0)

    def _items(self) -> Iterator[tuple[bytes, bytes]]:
        try:
            with self._environment.begin() as transaction:
                yield from ((bytes(key), bytes(value)) for key, value in transaction.cursor())
        except self._errors as error:
            self._damaged(error)

    def _parsed(self, key: bytes, value: bytes) -> Message:
        kind = "AnnotatedDatum" if self.annotated else "Datum"
        record = schema.decode(kind, value)
        datum = None if record is None else self.datum(record)
        if datum is None or not (datum.HasField("data") or datum.float_data):
            raise HalfstepError(
                f"{self.where(key)}: the record is not a whole {kind}. Give a database made by "
                "Caffe's convert_imageset or convert_annoset."
            )
        return record

    def _damaged(self, error: Exception) -> NoReturn:
        reason = str(error).rpartition(": ")[2]
        raise HalfstepError(f"{self.path}: LMDB cannot read it ({reason}). {_MAKE_AGAIN}") from None


@dataclass(frozen=True)
class DatabaseImage:
    """An image inside a database. It stands wherever the path of an image to read does."""

    database: Database
    key: bytes

    def pixels(self, decode: Decoder) -> NDArray[Any]:
        pixels = self.database.pixels(self.key, self.database.record(self.key), decode)
        if not is_picture(pixels):
            raise HalfstepError(
                f"{self}: it holds {pixels.shape[2]} channels of {pixels.dtype}, not a grey or "
                "colour picture. Make all of the database's records alike."
            )
        return pixels

    def encoded(self) -> bytes:
        """The image file that it holds. Empty if it holds raw pixels."""
        datum = self.database.datum(self.database.record(self.key))
        return datum.data if datum.encoded else b""

    def __fspath__(self) -> str:
        return self.database.where(self.key)

    __str__ = __fspath__


def is_picture(pixels: NDArray[Any]) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)
