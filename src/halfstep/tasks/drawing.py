"""Predictions drawn on their images."""

import colorsys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Protocol

import cv2
import numpy as np

from halfstep.data.images import with_channels
from halfstep.data.samples import Image
from halfstep.tasks.labels import Detection, Label

Colour = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]
"""(left, top, right, bottom)"""

_PALETTE: tuple[Colour, ...] = (
    (255, 196, 0),
    (0, 200, 255),
    (255, 99, 132),
    (94, 224, 110),
    (190, 150, 255),
    (255, 145, 60),
    (70, 235, 205),
    (255, 140, 235),
)
"""All light, so that dark text reads on every one."""
_INK: Colour = (20, 20, 24)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_CAPTIONS = 3
"""A classifier's best classes that are written on the picture."""


class Findings(Protocol):
    @property
    def detections(self) -> Sequence[Detection]: ...

    @property
    def classes(self) -> Sequence[Label]: ...


def draw(image: Image, prediction: Findings, zoom: int = 1) -> Image:
    """A new RGB picture, `zoom` times as large, with the prediction's boxes or classes on it."""
    canvas = _Canvas(with_channels(image, 3).repeat(zoom, 0).repeat(zoom, 1))
    boxes: dict[Rectangle, list[Label]] = {}
    for found in prediction.detections:
        left, top, right, bottom = (round(edge * zoom) for edge in found.box)
        if left < right and top < bottom:
            boxes.setdefault((left, top, right, bottom), []).append(found)

    # The best box is drawn last and its tag placed first. No outline crosses a tag.
    for box, labels in reversed(boxes.items()):
        canvas.outline(box, class_colour(labels[0].class_id))
    for box, labels in boxes.items():
        canvas.tag(box, labels)
    canvas.caption(prediction.classes[:_CAPTIONS])
    return canvas.pixels


def class_colour(class_id: int) -> Colour:
    if class_id < len(_PALETTE):
        return _PALETTE[class_id]
    # Steps of the golden ratio keep the hues of neighbouring classes far apart.
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.5 + class_id % 3 / 12, 255)
    return round(red), round(green), round(blue)


def _wording(label: Label) -> str:
    """OpenCV 4 has ASCII letters only: accents are dropped, and other scripts give the number."""
    letters = unicodedata.normalize("NFKD", label.name)
    name = "".join(letter for letter in letters if not unicodedata.combining(letter))
    score = f"{label.score:.0%}" if 0 <= label.score <= 1 else f"{label.score:.3g}"
    name = name if name.isascii() else f"class {label.class_id}"
    return f"{name}: {score}" if name[-1:].isdigit() else f"{name} {score}"


class _Canvas:
    """Pixels, with lines and letters in proportion to their size."""

    def __init__(self, pixels: Image) -> None:
        self.pixels = pixels
        self._height, self._width, _ = pixels.shape
        unit = max(0.8, (self._height + self._width) / 1300)
        self._line, self._margin = round(2 * unit), round(4 * unit)
        self._scale, self._weight = 0.5 * unit, max(1, round(1.1 * unit))
        self._tags = np.zeros((0, 4), np.int64)

    def outline(self, box: Rectangle, colour: Colour) -> None:
        left, top, right, bottom = box
        line = min(self._line, right - left, bottom - top)
        inside = self.pixels[top:bottom, left:right]
        inside[:line] = inside[-line:] = inside[:, :line] = inside[:, -line:] = colour

    def tag(self, box: Rectangle, labels: Sequence[Label]) -> None:
        """Writes the labels at the corner of `box` where they hide the least of other tags."""
        text = ", ".join(map(_wording, labels))
        place = min(self._places(box, *self._measure(text)), key=self._hidden)
        left, top, right, bottom = place
        # In a crowd, a missing tag is better than two that cannot be read.
        if self._hidden(place) <= (right - left) * (bottom - top) // 10:
            self._tags = np.vstack([self._tags, place])
            self._write(text, place, class_colour(labels[0].class_id))

    def caption(self, labels: Sequence[Label]) -> None:
        top = self._margin
        for rank, label in enumerate(labels):
            width, height = self._measure(text := _wording(label))
            place = (self._margin, top, self._margin + width, top + height)
            self._write(text, place, (235, 235, 235) if rank else _PALETTE[0])
            top += height + self._line

    def _measure(self, text: str) -> tuple[int, int]:
        (width, height), _ = cv2.getTextSize(text, _FONT, self._scale, self._weight)
        return width + 2 * self._margin, height + 2 * self._margin

    def _places(self, box: Rectangle, width: int, height: int) -> Iterator[Rectangle]:
        for x in (box[0], box[2] - width):
            for y in (box[1] - height, box[1], box[3], box[3] - height):
                left, top = (
                    max(0, min(x, self._width - width)),
                    max(0, min(y, self._height - height)),
                )
                yield left, top, left + width, top + height

    def _hidden(self, place: Rectangle) -> int:
        sides = np.minimum(self._tags[:, 2:], place[2:]) - np.maximum(self._tags[:, :2], place[:2])
        return int(sides.clip(min=0).prod(1).sum())

    def _write(self, text: str, place: Rectangle, background: Colour) -> None:
        left, top, right, bottom = place
        self.pixels[top:bottom, left:right] = background
        origin = (left + self._margin, bottom - self._margin - self._weight)
        cv2.putText(self.pixels, text, origin, _FONT, self._scale, _INK, self._weight, cv2.LINE_AA)
