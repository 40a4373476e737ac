"""A synthetic detection set: small shapes on dim, cluttered backgrounds.

In its `hard` form they fade into noise by degrees. Some are then always on the edge of being
found, so a loss of accuracy moves the score.
"""

import colorsys
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from halfstep.data.images import as_image, write_image
from halfstep.data.samples import Image
from halfstep.files import StrPath, write_atomically

NAMES = ("ring", "square", "triangle", "star")

_HUES = (0.52, 0.33, 0.96, 0.13)
_SIDES = (0.10, 0.23)
"""The range of an object's size, as a fraction of the image's."""
_SUBPIXEL_BITS = 4
_FAINTEST, _NOISE = 0.03, 14
"""In the hard form: the least opacity, and the deviation of the levels."""

_Colour = tuple[float, float, float]


def draw_dataset(
    folder: StrPath,
    train: int = 512,
    test: int = 128,
    size: int = 128,
    seed: int = 0,
    hard: bool = False,
) -> Path:
    """Writes it as an ordinary Darknet data set, and returns the path of its .data file."""
    root = Path(folder)
    for part, (split, count) in enumerate({"train": train, "valid": test}.items()):
        paths = [f"images/{split}-{index:04}.jpg" for index in range(count)]
        for index, path in enumerate(paths):
            image, rows = draw_scene(size, np.random.default_rng([seed, part, index]), hard)
            write_image(root / path, image)
            lines = [f"{kind:.0f} {x:.5f} {y:.5f} {w:.5f} {h:.5f}" for x, y, w, h, kind in rows]
            _write_lines((root / path).with_suffix(".txt"), lines)
        _write_lines(root / f"shapes-{split}.txt", paths)
    _write_lines(root / "shapes.names", list(NAMES))
    keys = ["train = shapes-train.txt", "valid = shapes-valid.txt", "names = shapes.names"]
    _write_lines(root / "shapes.data", [f"classes = {len(NAMES)}", *keys])
    return root / "shapes.data"


def draw_scene(
    size: int, random: np.random.Generator, hard: bool = False
) -> tuple[Image, NDArray[np.float64]]:
    """An image, and rows of its objects' centre x, centre y, width, height and class."""
    image = _background(size, random)
    rows: list[list[float]] = []
    taken: list[tuple[NDArray[np.float64], float]] = []
    for _ in range(random.integers(4, 10)):
        radius = size * random.uniform(*_SIDES) / 2
        centre = random.uniform(radius + 1, size - radius - 1, 2)
        if any(np.hypot(*(centre - other)) < radius + reach + 2 for other, reach in taken):
            continue
        taken.append((centre, radius))
        kind = int(random.integers(len(NAMES)))
        outlines = [centre + radius * points for points in _outlines(NAMES[kind], random)]
        hue = _HUES[kind] + random.uniform(-0.05, 0.05)
        behind = image.copy()
        _fill(image, [points + radius * 0.12 for points in outlines], (12, 14, 22))
        _fill(image, outlines, _colour(hue, random.uniform(0.5, 0.8), random.uniform(0.85, 1)))
        if hard:
            opacity = _FAINTEST ** random.random()
            cv2.addWeighted(image, opacity, behind, 1 - opacity, 0, image)
        low, high = outlines[0].min(axis=0) / size, outlines[0].max(axis=0) / size
        rows.append([*(low + high) / 2, *(high - low), kind])
    if hard:
        image = random.normal(image, _NOISE).clip(0, 255).astype(np.uint8)
    return image, np.array(rows)


def _outlines(name: str, random: np.random.Generator) -> list[NDArray[np.float64]]:
    """The shape inside the unit circle, and then any hole."""
    radii = {"ring": [1.0] * 32, "square": [1.0] * 4, "triangle": [1.0] * 3, "star": [1, 0.45] * 5}
    angles = np.linspace(0, 2 * np.pi, len(radii[name]), endpoint=False) + random.uniform(0, 7)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * np.array(radii[name])[:, None]
    return [points, points * 0.55] if name == "ring" else [points]


def _background(size: int, random: np.random.Generator) -> Image:
    hue = random.uniform(0.55, 0.8)

    def dim(low: float, high: float) -> _Colour:
        shade = hue + random.uniform(-0.1, 0.1)
        return _colour(shade, random.uniform(0.3, 0.6), random.uniform(low, high))

    patches = np.array([dim(0.14, 0.38) for _ in range(16)], np.uint8).reshape(4, 4, 3)
    image = as_image(cv2.resize(patches, (size, size), interpolation=cv2.INTER_CUBIC))
    for _ in range(8):
        x, y, reach = map(int, random.integers(0, size, 3))
        start = random.uniform(0, 360)
        axes = reach + size // 4, size // 4
        cv2.ellipse(image, (x, y), axes, start, 0, 120, dim(0.3, 0.5), 1, cv2.LINE_AA)
    for _ in range(24):
        x, y = map(int, random.integers(0, size, 2))
        radius = int(random.integers(0, size // 48 + 1))
        cv2.circle(image, (x, y), radius, dim(0.35, 0.75), cv2.FILLED, cv2.LINE_AA)
    return image


def _fill(image: Image, outlines: list[NDArray[np.float64]], colour: _Colour) -> None:
    # OpenCV counts from the centre of the first pixel, and boxes from its corner.
    fixed = [np.rint((points - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32) for points in outlines]
    cv2.fillPoly(image, fixed, colour, cv2.LINE_AA, _SUBPIXEL_BITS)


def _colour(hue: float, saturation: float, value: float) -> _Colour:
    return colorsys.hsv_to_rgb(hue % 1, saturation, 255 * value)


def _write_lines(path: Path, lines: list[str]) -> None:
    write_atomically(path, "".join(f"{line}\n" for line in lines))
