"""Decoding an image whose header asks for a size within the limits."""

from io import BytesIO

import cv2
import numpy as np

from halfstep import limits
from halfstep.files import StrPath

_PNG = b"\x89PNG\r\n\x1a\n"


def decode_image(encoded: bytes, flags: int, where: StrPath) -> cv2.typing.MatLike | None:
    """None if it is damaged. OpenCV would allocate gigabytes on the word of a few bytes."""
    import imagesize

    width, height = imagesize.get(BytesIO(encoded), exif_rotation=False)
    limits.IMAGE.check(width * height, where, f"its {width}x{height} image")
    if encoded.startswith(_PNG) and _has_oversized_chunk(encoded):
        return None
    try:
        return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error:
        return None


def _has_oversized_chunk(png: bytes) -> bool:
    """OpenCV fills a buffer of each chunk's stated length before it reads the chunk."""
    start = len(_PNG)
    while png[start + 4 : start + 8] not in (b"", b"IEND"):
        length = int.from_bytes(png[start : start + 4])
        if length > len(png):
            return True
        start += length + 12  # With its length, kind and checksum.
    return False
