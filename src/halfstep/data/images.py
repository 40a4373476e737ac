"""Image files, as upright 8-bit RGB or grey arrays."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from halfstep import limits
from halfstep.data.bit_depth import decode_to_8_bits
from halfstep.data.samples import Image, Size
from halfstep.errors import HalfstepError, counted, some_of, warn
from halfstep.files import StrPath, check_confined, read_bytes, write_atomically
from halfstep.formats.caffe.database import DatabaseImage
from halfstep.formats.image_file import UNSUPPORTED, Decoder, decode_image, undecodable

SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".pnm"),
    *(".tif", ".tiff", ".webp", ".jfif", ".jpe", ".jp2", ".avif", ".gif", ".dib"),
)
DEFAULT_BUDGET = 1 << 30
"""Bytes of decoded images to keep, since decoding a JPEG costs more than augmenting it."""


def is_image(path: StrPath) -> bool:
    """Also for a picture that cannot be read, so that it is named and not passed over."""
    return os.fspath(path).lower().endswith((*SUFFIXES, *UNSUPPORTED))


def images_in(folder: StrPath, recursive: bool = False) -> list[Path]:
    """A folder's images, in sorted order."""
    return supported(_walk(Path(folder), recursive, visited=set()), folder)


def supported(files: Iterable[Path], folder: StrPath) -> list[Path]:
    """A folder's files without the pictures of a format that is not read, which are named."""
    by_format: dict[str | None, list[Path]] = {}
    for file in files:
        by_format.setdefault(UNSUPPORTED.get(file.suffix.lower()), []).append(file)
    kept = by_format.pop(None, [])
    for kind, left_out in by_format.items():
        names = [os.path.relpath(each, folder) for each in left_out]
        warn(
            f"{folder}: left out {counted(len(left_out), f'{kind} picture')}, a format that "
            f"Halfstep does not read ({some_of(names, 10)}). Convert to JPEG or PNG."
        )
    return kept


def _walk(folder: Path, recursive: bool, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # A link back to a folder above.
        return
    for entry in entries_of(folder):
        if not entry.is_dir():
            if is_image(entry):
                yield entry
        elif recursive:
            yield from _walk(entry, recursive, visited | {folder.resolve()})


def entries_of(folder: Path) -> list[Path]:
    """A folder's entries in sorted order, without hidden files and `__MACOSX`."""
    check_confined(folder)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise HalfstepError(
            f"{folder}: cannot list it ({error.strerror}). Check the path."
        ) from None
    return [folder / name for name in names if not name.startswith(".") and name != "__MACOSX"]


def read_image(path: StrPath, channels: int = 3, bit_depth: int | None = None) -> Image:
    """Obeys EXIF rotation, drops alpha, and keeps the top 8 of a 16-bit image's `bit_depth`."""
    _check_channels(channels)
    flags = cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE
    pixels = _decoded(path, flags, partial(decode_to_8_bits, bit_depth=bit_depth))
    return from_opencv(pixels, channels)


def image_from_bytes(
    encoded: bytes, name: str, channels: int = 3, bit_depth: int | None = None
) -> Image:
    """As `read_image`, for a file that is in memory."""
    flags = cv2.IMREAD_COLOR if channels == 3 else cv2.IMREAD_GRAYSCALE
    if (pixels := decode_to_8_bits(encoded, flags, name, bit_depth)) is None:
        raise undecodable(encoded, name)
    return from_opencv(pixels, channels)


def decoded_size(path: StrPath) -> Size:
    """Of the upright picture, whatever its bit depth."""
    return _decoded(path, cv2.IMREAD_GRAYSCALE, decode_image).shape[:2]


def _decoded(path: StrPath, flags: int, decode: Decoder) -> Any:
    if isinstance(path, DatabaseImage):
        return path.pixels(decode)
    # OpenCV is given bytes because it cannot open every Unicode path on Windows.
    encoded = read_bytes(path, limits.IMAGE_FILE)
    if (pixels := decode(encoded, flags, path)) is None:
        raise undecodable(encoded, path)
    return pixels


def write_image(path: StrPath, image: Image) -> None:
    """The suffix picks the format."""
    suffix = Path(path).suffix.lower()
    try:
        written, encoded = cv2.imencode(".jpg" if suffix == ".jfif" else suffix, to_opencv(image))
    except cv2.error:
        written = False
    if not written:
        raise HalfstepError(f"{path}: cannot write this image as {suffix!r}. Use .jpg or .png.")
    write_atomically(path, encoded.tobytes())


def with_channels(image: Image, channels: int) -> Image:
    """Grey, RGB or RGBA pixels as grey or RGB."""
    image = as_image(image)
    found = image.shape[2]
    if found == channels:
        return image
    _check_channels(channels)
    if found not in (1, 3, 4):
        raise HalfstepError(f"An image has {found} channels. Pass grey, RGB or RGBA pixels.")
    if found == 1:
        return as_image(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))
    if channels == 1:
        return as_image(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    return as_image(cv2.cvtColor(image, cv2.COLOR_RGBA2RGB))


def as_image(pixels: cv2.typing.MatLike) -> Image:
    """Restores the channel axis, which OpenCV drops from grey results."""
    return cast(Image, pixels[..., None] if pixels.ndim == 2 else pixels)


def from_opencv(pixels: cv2.typing.MatLike, channels: int) -> Image:
    if pixels.ndim == 3 and pixels.shape[2] > 1:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return with_channels(as_image(pixels), channels)


def to_opencv(image: Image) -> cv2.typing.MatLike:
    image = as_image(image)
    return image if image.shape[2] == 1 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def to_unit_range(pixels: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
    """Writes pixels / 255. Two vectorised steps take half the time of one that mixes types."""
    out[...] = pixels
    out /= np.float32(255)


def _check_channels(channels: int) -> None:
    if channels not in (1, 3):
        raise HalfstepError(
            f"The model takes {channels} channels, but images are read as grey or RGB. "
            "Set its channels to 1 or 3."
        )


_threads_lock = threading.Lock()
_threads_to_restore: list[int] = []


@contextmanager
def single_threaded_opencv() -> Iterator[None]:
    """Keeps OpenCV's thread pool, which spins between calls, off the cores that PyTorch uses.

    The setting is the whole process's, so the last of overlapping users to leave restores it.
    """
    with _threads_lock:
        _threads_to_restore.append(cv2.getNumThreads())
        cv2.setNumThreads(1)
    try:
        yield
    finally:
        with _threads_lock:
            cv2.setNumThreads(_threads_to_restore.pop())


class ImageCache:
    """Keeps the first images read, up to `budget` bytes. Safe to share between threads.

    Nothing is evicted. A shuffled pass needs every image once, so the most recently used are the
    last to be needed again, and replacing any would only lower the share of hits.
    """

    def __init__(
        self,
        channels: int,
        budget: int = DEFAULT_BUDGET,
        bit_depth: int | None = None,
        shrink: Callable[[Image], Image] | None = None,
    ) -> None:
        self._channels, self._bit_depth, self._shrink = channels, bit_depth, shrink
        self._budget = budget
        self._images: dict[Path | DatabaseImage, Image] = {}
        self._lock = threading.Lock()
        self.bytes = 0

    def get(self, path: Path | DatabaseImage) -> Image:
        """The image, read-only."""
        image = self._images.get(path)
        if image is None:
            image = read_image(path, self._channels, self._bit_depth)
            image = self._shrink(image) if self._shrink else image
            image.flags.writeable = False
            with self._lock:
                if path not in self._images and self.bytes + image.nbytes <= self._budget:
                    self._images[path] = image
                    self.bytes += image.nbytes
        return image
