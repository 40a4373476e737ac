"""Scale jitter, shifts and mosaics for the presets, in one resize for each pixel of the input."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from math import sqrt
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from halfstep.data.augment.colour import random_colour, recolour_bytes
from halfstep.data.augment.detector import as_targets
from halfstep.data.images import as_image
from halfstep.data.preprocess import resized, resized_size, to_rgb_order
from halfstep.data.samples import DetectionSample, Image, Size
from halfstep.detection.boxes import corners
from halfstep.recipe import Augmentation, Preprocessing, Zoom

_KEPT = 1.25
"""The size that images are kept at, over the input's. Linear resizing from it does not alias."""
_VISIBLE = 0.3
"""An object with less of its area in view is not trained on."""


def shrunk(size: Size, preprocessing: Preprocessing, image: Image) -> Image:
    """The image, no larger than augmenting it for an input of `size` has a use for."""
    fitted = resized_size((image.shape[0], image.shape[1]), size, preprocessing.fit)
    height, width = (
        min(round(x * _KEPT), own) for x, own in zip(fitted, image.shape, strict=False)
    )
    return resized(image, (height, width), "area")


@dataclass(frozen=True)
class ZoomAugmenter:
    size: Size
    settings: Augmentation
    zoom: Zoom
    preprocessing: Preprocessing
    random: Random

    def detection(
        self, samples: Iterator[tuple[Image, DetectionSample]], progress: float
    ) -> tuple[Image, NDArray[np.float32]]:
        """Takes one sample or four. `progress` is the share of the run that is over."""
        random, canvas, found = self.random, None, []
        mosaic = random.random() < self.zoom.mosaic and progress < self.zoom.mosaic_until
        cuts = (
            (0, round(side * random.uniform(0.3, 0.7)), side) if mosaic else (0, side)
            for side in self.size
        )
        for (top, bottom), (left, right) in product(*map(pairwise, cuts)):
            image, sample = next(samples)
            canvas = self._blank(image) if canvas is None else canvas
            origin, extent = self._paste(image, canvas[top:bottom, left:right])
            ends = corners(sample.boxes).reshape(-1, 2, 2) * extent + origin + (left, top)
            whole = np.sort(ends, 1)
            shown = whole.clip((left, top), (right, bottom))
            sides, all_of = shown[:, 1] - shown[:, 0], (whole[:, 1] - whole[:, 0]).prod(1)
            kept = (sides.prod(1) >= _VISIBLE * all_of) & (sides.min(1) >= 1) & ~sample.crowd
            found.append(np.column_stack([shown.reshape(-1, 4), sample.classes])[kept])
        assert canvas is not None
        recolour_bytes(canvas, *random_colour(self.settings, random))
        return canvas, as_targets(np.concatenate(found), self.size)

    def classification(self, image: Image) -> Image:
        self._paste(image, canvas := self._blank(image))
        recolour_bytes(canvas, *random_colour(self.settings, self.random))
        return canvas

    def _blank(self, image: Image) -> Image:
        padding, channels = self.preprocessing.padding, image.shape[2]
        levels = () if isinstance(padding, str) else padding
        colour = to_rgb_order(levels, channels, self.preprocessing.order).round().astype(np.uint8)
        return np.tile(colour, (1, self.size[1], 1)).repeat(self.size[0], 0)

    def _paste(self, image: Image, tile: Image) -> tuple[tuple[float, float], tuple[float, float]]:
        """Returns the x and y in the tile of the image's first corner, and its width and height.

        The width of a mirrored image is negative.
        """
        random, zoom, source = self.random, self.zoom, (image.shape[0], image.shape[1])
        height, width = resized_size(source, self.size, self.preprocessing.fit)
        scale = zoom.scale[0] * (zoom.scale[1] / zoom.scale[0]) ** random.random()
        aspect = sqrt(zoom.aspect ** random.uniform(-1, 1))
        room = tile.shape[1]
        rows, down, y, high = self._span(source[0], height * scale / aspect, tile.shape[0])
        columns, across, x, wide = self._span(source[1], width * scale * aspect, room)
        size = across.stop - across.start, down.stop - down.start
        part = cv2.resize(image[rows, columns], size)
        if self.settings.flip and random.random() < 0.5:
            part, x, wide = cv2.flip(part, 1), room - x, -wide
            across = slice(room - across.stop, room - across.start)
        tile[down, across] = as_image(part)
        return (x, y), (wide, high)

    def _span(self, source: int, length: float, room: int) -> tuple[slice, slice, float, float]:
        """Along one axis: the pixels to take, where they go, and the image's start and length.

        Both ranges are whole pixels, and the last two are exact for them.
        """
        slack, shift = room - length, self.zoom.shift * min(room, length)
        start = self.random.uniform(min(slack, 0) - shift, max(slack, 0) + shift)
        low = min(max(round(start), 0), room - 1)
        high = max(min(round(start + length), room), low + 1)
        first = min(max(round((low - start) * source / length), 0), source - 1)
        last = max(min(round((high - start) * source / length), source), first + 1)
        step = (high - low) / (last - first)
        return slice(first, last), slice(low, high), low - first * step, source * step
