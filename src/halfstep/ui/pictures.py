"""An image as a browser can show it, and the boxes that are laid over it."""

from dataclasses import dataclass

import cv2

from halfstep.data.images import to_opencv
from halfstep.data.samples import Image

MOST_BOXES = 300


@dataclass(frozen=True)
class Mark:
    label: int
    name: str
    box: tuple[float, ...] | None = None
    """Left, top, right and bottom as fractions. None for a classifier."""
    score: float | None = None


def jpeg_of(image: Image, side: int) -> bytes:
    """With `side` pixels along its longer side."""
    factor = side / max(image.shape[:2])
    size = [max(round(length * factor), 1) for length in image.shape[1::-1]]
    method = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR if factor < 4 else cv2.INTER_NEAREST
    pixels = cv2.resize(to_opencv(image), size, interpolation=method)
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()
