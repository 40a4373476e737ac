"""What a model can find in an image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Label:
    class_id: int
    name: str
    score: float


@dataclass(frozen=True)
class Detection(Label):
    box: tuple[float, float, float, float]
    """x0, y0, x1, y1 in pixels, inside the image."""
