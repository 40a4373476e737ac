"""Decoding an image whose header asks for a size within the limits."""

from io import BytesIO

import cv2
import numpy as np

from halfstep import limits
from halfstep.files import StrPath


def decode_image(encoded: bytes, flags: int, where: StrPath) -> cv2.typing.MatLike | None:
    """None if it is damaged. OpenCV would allocate gigabytes on the word of a few bytes."""
    import imagesize

    width, height = imagesize.get(BytesIO(encoded), exif_rotation=False)
    limits.IMAGE.check(width * height, where, f"its {width}x{height} image")
    try:
        return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error:
        return None
