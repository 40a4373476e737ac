"""Finding the copies of a picture in a data set: exact, saved again, or resized."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from halfstep import limits
from halfstep.data.samples import Image
from halfstep.errors import HalfstepError
from halfstep.files import read_bytes
from halfstep.formats.caffe.database import DatabaseImage
from halfstep.formats.image_file import decode_image

Stored = Path | DatabaseImage | Image

DIGEST_BYTES = 6
_SIDE = 12
_NOISE, _SHARE = 1.5, 0.1
"""The thumbnails of two copies differ by at most this many levels plus this share of their
contrast, both as root mean squares."""
_LARGE_JPEG, _REDUCTION = 1 << 18, 4
"""A file of more bytes is decoded that many times smaller, which is faster."""
_BLOCK, _LINKS = 256, 32


@dataclass(frozen=True, eq=False)
class Fingerprint:
    digest: str
    thumbnail: NDArray[np.float32]
    quality: tuple[int, int]
    """Pixels and bytes. Of several copies, the original is likely to have the most."""


def digest_of(image: Stored) -> str | None:
    """Of its content, so it survives moving and renaming. None if it cannot be read."""
    with suppress(HalfstepError):
        return _digest(_content(image))
    return None


def fingerprint_of(image: Stored) -> Fingerprint | None:
    """None if it cannot be read."""
    try:
        content = _content(image)
        pixels, reduction = _pixels(content, str(image) if isinstance(content, bytes) else "")
    except HalfstepError:
        return None
    if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
        return None
    area = pixels.shape[0] * pixels.shape[1] * reduction**2
    if pixels.dtype == np.uint16:  # However many of its bits are in use.
        pixels = pixels * np.float32(2.0 ** (8 - max(int(pixels.max()).bit_length(), 8)))
    # Blurred, because programs that resize disagree by a fraction of a pixel.
    small = cv2.resize(pixels, (2 * _SIDE, 2 * _SIDE), interpolation=cv2.INTER_AREA)
    small = cv2.pyrDown(small.astype(np.float32)).reshape(_SIDE, _SIDE, -1)
    thumbnail = np.broadcast_to(small, (_SIDE, _SIDE, 3)).astype(np.float32)
    return Fingerprint(_digest(content), thumbnail, (area, len(content)))


def copies_among(images: list[Fingerprint], exact: bool = False) -> list[list[int]]:
    """Their indices, in groups that each show one picture."""
    first = {image.digest: at for at, image in reversed(list(enumerate(images)))}
    parents = [first[image.digest] for image in images]

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    if not exact:
        distinct = np.array(list(first.values()))
        for one, other in _similar(np.stack([images[at].thumbnail for at in distinct])):
            parents[root(int(distinct[one]))] = root(int(distinct[other]))
    groups: dict[int, list[int]] = {}
    for at in range(len(images)):
        groups.setdefault(root(at), []).append(at)
    return list(groups.values())


def _similar(thumbnails: NDArray[np.float32]) -> Iterator[tuple[int, int]]:
    """Pairs of thumbnails that are alike."""
    # The means of two differ by no more than their distance, so only neighbours are compared.
    means = thumbnails.mean((1, 2, 3))
    order = np.argsort(means, kind="stable")
    means, thumbnails = means[order], thumbnails[order]
    reach = _NOISE + _SHARE * np.sqrt(thumbnails.var((1, 2)).mean(1))
    rows = thumbnails.reshape(len(order), -1)
    for start in range(0, len(rows), _BLOCK):
        ours = slice(start, start + _BLOCK)
        end = np.searchsorted(means, (means[ours] + reach[ours]).max(), "right")
        a, b = rows[ours] - means[start], rows[start:end] - means[start]
        squares = ((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T) / rows.shape[1]
        near = np.triu(squares <= np.minimum(reach[ours, None], reach[start:end]) ** 2, 1)
        # With thousands of frames of one scene, listing every pair would take minutes.
        for pair in np.argwhere(near & (near.cumsum(1) <= _LINKS)):
            yield order[start + pair[0]], order[start + pair[1]]


def _content(image: Stored) -> bytes | Image:
    if isinstance(image, DatabaseImage):
        return image.encoded() or image.pixels(decode_image)
    return image if isinstance(image, np.ndarray) else read_bytes(image, limits.IMAGE_FILE)


def _digest(content: bytes | Image) -> str:
    data = content if isinstance(content, bytes) else content.tobytes()
    return hashlib.sha256(data).digest()[:DIGEST_BYTES].hex()


def _pixels(content: bytes | Image, where: str) -> tuple[cv2.typing.MatLike | None, int]:
    """Also how many times smaller than the picture they are."""
    if not isinstance(content, bytes):
        return content, 1
    if content.startswith(b"\xff\xd8") and len(content) > _LARGE_JPEG:
        return decode_image(content, cv2.IMREAD_REDUCED_COLOR_4, where), _REDUCTION
    return decode_image(content, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH, where), 1
