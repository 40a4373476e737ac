"""What every data set is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
"""(height, width, 3) RGB or (height, width, 1) grey."""


@dataclass(frozen=True, eq=False)
class Annotated:
    """An image and its objects."""

    path: Path
    boxes: NDArray[np.float32]
    """(objects, 4): centre x, centre y, width and height as fractions of the image."""
    classes: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    """Trained on, but neither found nor missed in a score."""
    crowd: NDArray[np.bool_]
    """COCO's regions of many objects: not trained on, and neither found nor missed."""
    image_id: int | None = None
    """COCO's."""
    areas: NDArray[np.float32] | None = None
    """COCO's mask areas in pixels, which sort objects into small, medium and large."""


@dataclass(frozen=True, eq=False)
class DetectionSet:
    names: tuple[str, ...]
    samples: Sequence[Annotated]

    def __len__(self) -> int:
        return len(self.samples)


@dataclass(frozen=True, eq=False)
class ClassificationSet:
    names: tuple[str, ...]
    images: Sequence[Path] | NDArray[np.uint8]
    """Files, or (samples, height, width, channels) pixels."""
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


DataSet = DetectionSet | ClassificationSet
