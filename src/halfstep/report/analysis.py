"""Where a model goes wrong, as `eval --json` prints it, a run's log stores it and a page shows it.

A class is its number. In a pair of classes, None is the background: a `label` of None is a box
where there is no object, and a `predicted` of None is an object that has no box.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta

STEPS = 100
"""A curve has a value at 0, 1 / STEPS, ... 1."""
_COLOURS = 8


@dataclass(frozen=True)
class ClassCurve:
    class_id: int
    ap: float | None
    """None for a classifier."""
    best_threshold: float | None
    best_f1: float
    precision: list[float]
    """By recall."""


@dataclass(frozen=True)
class ByThreshold:
    """Of all classes together."""

    thresholds: list[float]
    precision: list[float]
    recall: list[float]
    f1: list[float]


@dataclass(frozen=True)
class Cell:
    label: int | None
    predicted: int | None
    count: Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class Mark:
    label: int | None
    predicted: int | None
    score: float | None
    box: tuple[float, float, float, float] | None
    """x0, y0, x1, y1 as fractions of the image. None for a classifier."""

    @property
    def kind(self) -> Literal["hit", "false", "missed", "confused"]:
        if self.label is None or self.predicted is None:
            return "false" if self.label is None else "missed"
        return "hit" if self.label == self.predicted else "confused"


@dataclass(frozen=True)
class WrongImage:
    source: str
    false: int
    missed: int
    confused: int
    marks: list[Mark]

    @property
    def summary(self) -> str:
        counts = {"missed": self.missed, "false": self.false, "of the wrong class": self.confused}
        return ", ".join(f"{count} {word}" for word, count in counts.items() if count)


@dataclass(frozen=True)
class Thumbnail:
    size: tuple[int, int]
    jpeg: str
    """In base64."""


@dataclass(frozen=True)
class ClassRow:
    class_id: int
    labelled: int
    precision: float | None
    recall: float
    curve: ClassCurve | None


@dataclass(frozen=True)
class Analysis:
    names: list[str]
    threshold: float | None
    """The score that the boxes of `confusion` and `worst` exceed. None for a classifier."""
    best_threshold: float | None
    best_f1: float | None
    by_threshold: ByThreshold | None
    curves: list[ClassCurve]
    confusion: list[Cell]
    """The cells that are not 0."""
    worst: list[WrongImage]

    @property
    def has_boxes(self) -> bool:
        return self.threshold is not None

    @cached_property
    def counts(self) -> Counter[tuple[int | None, int | None]]:
        """By label and prediction."""
        return Counter({(cell.label, cell.predicted): cell.count for cell in self.confusion})

    @cached_property
    def labelled(self) -> Counter[int | None]:
        totals = Counter[int | None]()
        for cell in self.confusion:
            totals[cell.label] += cell.count
        return totals

    def name(self, class_id: int | None) -> str:
        if class_id is None:
            return "(nothing)"
        return self.names[class_id] if 0 <= class_id < len(self.names) else str(class_id)

    def rows(self) -> list[ClassRow]:
        """For each class that is labelled anywhere."""
        predicted, curves = Counter[int | None](), {x.class_id: x for x in self.curves}
        for cell in self.confusion:
            predicted[cell.predicted] += cell.count
        rows = []
        for class_id in sorted(each for each in self.labelled if each is not None):
            right, labelled = self.counts[class_id, class_id], self.labelled[class_id]
            precision = right / predicted[class_id] if predicted[class_id] else None
            rows.append(
                ClassRow(class_id, labelled, precision, right / labelled, curves.get(class_id))
            )
        return rows

    def commonest_curves(self) -> list[ClassCurve]:
        """As many as a chart has colours for, in the order of their classes."""
        commonest = sorted(self.curves, key=lambda curve: -self.labelled[curve.class_id])
        return sorted(commonest[:_COLOURS], key=lambda curve: curve.class_id)

    def matrix(self, most: int) -> tuple[list[int | None], int]:
        """Its rows and columns, and how many classes with fewer mistakes it leaves out."""
        mistakes = Counter[int]()
        for cell in self.confusion:
            for class_id in (cell.label, cell.predicted):
                if class_id is not None:
                    mistakes[class_id] += cell.count * (cell.label != cell.predicted)
        shown: list[int | None] = [*sorted(each for each, _ in mistakes.most_common(most))]
        background = self.has_boxes or any(cell.predicted is None for cell in self.confusion)
        return shown + [None] * background, len(mistakes) - len(shown)


@dataclass(frozen=True)
class Illustrated:
    """With a picture of each of the worst images, if it could be read."""

    analysis: Analysis
    pictures: list[Thumbnail | None]
    scored_at: int | None = None
    """The iteration, in a run."""
