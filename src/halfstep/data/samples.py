"""Samples, data sets and splits: the types that every format is read into."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfstep.formats.caffe.database import DatabaseImage

Image = NDArray[np.uint8]
"""(height, width, 3) RGB or (height, width, 1) grey."""

Size = tuple[int, int]
"""Height and width, in pixels."""


@dataclass(frozen=True, eq=False, slots=True)
class DetectionSample:
    """An image and its objects."""

    path: Path | DatabaseImage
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

    def keeping(self, kept: NDArray[np.bool_]) -> "DetectionSample":
        """The same image with only some of its objects."""
        return replace(
            self,
            boxes=self.boxes[kept],
            classes=self.classes[kept],
            difficult=self.difficult[kept],
            crowd=self.crowd[kept],
            areas=None if self.areas is None else self.areas[kept],
        )


@dataclass(frozen=True, eq=False)
class _DataSet:
    names: tuple[str, ...]
    _: KW_ONLY
    split: str = ""
    """The split's name in its source."""
    in_order: bool = False
    """Whether training takes the samples as they come, instead of shuffling them."""
    unscaled: bool = False
    """Whether the images were made for the model, which cuts its input straight from them."""
    digests: tuple[str, ...] = ()
    """Of a part that Halfstep held out itself: what identifies its images."""


@dataclass(frozen=True, eq=False)
class DetectionSet(_DataSet):
    samples: Sequence[DetectionSample]

    def __len__(self) -> int:
        return len(self.samples)


@dataclass(frozen=True, eq=False)
class ClassificationSet(_DataSet):
    images: Sequence[Path | DatabaseImage] | NDArray[np.uint8]
    """Files, or (samples, height, width, channels) pixels."""
    labels: NDArray[np.int64]
    unknown_class: int = 0
    """Images that were left out, because the model lacks their class."""

    def __len__(self) -> int:
        return len(self.labels)


DataSet = DetectionSet | ClassificationSet


def images_of(dataset: DataSet) -> Sequence[Path | DatabaseImage] | NDArray[np.uint8]:
    return files_of(dataset) if isinstance(dataset, DetectionSet) else dataset.images


def files_of(dataset: DataSet) -> Sequence[Path | DatabaseImage]:
    """Nothing for a set that is held in memory."""
    if isinstance(dataset, DetectionSet):
        return [sample.path for sample in dataset.samples]
    return () if isinstance(dataset.images, np.ndarray) else dataset.images


def subset(dataset: DataSet, rows: Sequence[int]) -> DataSet:
    if isinstance(dataset, DetectionSet):
        return replace(dataset, samples=[dataset.samples[row] for row in rows])
    images = dataset.images
    kept = images[list(rows)] if isinstance(images, np.ndarray) else [images[row] for row in rows]
    return replace(dataset, images=kept, labels=dataset.labels[list(rows)])
