"""Average precision and the counts at one threshold, by the rules of PASCAL VOC and Darknet."""

import copy
from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.detection.boxes import area, corners, intersection, iou, to_centres
from halfstep.detection.decode import Detections
from halfstep.detection.ranking import Ranking
from halfstep.detection.slots import Size
from halfstep.recipe import Evaluation


@dataclass(frozen=True, eq=False)
class Objects:
    """The ground truth of one image."""

    boxes: NDArray[np.float32]
    classes: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Pairing:
    """Of one image's detections with its objects."""

    kept: NDArray[np.bool_]
    """The detections that are either right or false."""
    counted: NDArray[np.bool_]
    """The objects that are either found or missed."""
    truths: NDArray[np.int64]
    """For each kept detection, the counted object that it picked, or -1."""


@dataclass(frozen=True)
class Counts:
    """True and false positives and false negatives at one score threshold."""

    true_positives: int = 0
    false_positives: int = 0
    false_negatives: int = 0
    iou_sum: float = 0.0
    """Over the true positives."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))

    @property
    def truths(self) -> int:
        return self.true_positives + self.false_negatives

    @property
    def precision(self) -> float:
        return _ratio(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> float:
        return _ratio(self.true_positives, self.truths)

    @property
    def f1(self) -> float:
        return _ratio(2 * self.precision * self.recall, self.precision + self.recall)

    @property
    def average_iou(self) -> float:
        """A false positive counts as an IoU of 0."""
        return _ratio(self.iou_sum, self.true_positives + self.false_positives)

    def as_json(self) -> dict[str, Any]:
        return {
            "truths": self.truths,
            "tp": self.true_positives,
            "fp": self.false_positives,
            "fn": self.false_negatives,
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
            "average_iou": self.average_iou,
        }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


_MATCH = np.dtype([("class", "i8"), ("score", "f4"), ("truth", "i8"), ("iou", "f4")])


class Matches:
    """Detections paired with truths at one IoU threshold, gathered image by image.

    A detection picks the truth of its class that it overlaps most, whether or not another has
    picked it, and has no second choice. One that picks nothing is left out, instead of being false,
    if it overlaps a difficult object of its class or lies inside a crowd of it.
    """

    def __init__(self, classes: int, overlap: float) -> None:
        self._overlap = overlap
        self._truths = np.zeros(classes, np.int64)
        self._parts = [np.zeros(0, _MATCH)]
        self._classes: list[NDArray[Any]] = []
        """Of each image's truths."""

    def add(self, found: Detections, objects: Objects) -> Pairing:
        ours, same = found.boxes[:, None], found.classes[:, None] == objects.classes
        overlaps = iou(ours, objects.boxes) * same
        counted = ~(objects.difficult | objects.crowd)

        truth, best = np.full(len(found), -1), overlaps[:, counted].max(1, initial=0)
        if (hit := best > self._overlap).any():
            truth[hit] = overlaps[hit][:, counted].argmax(1)

        inside = intersection(ours, objects.boxes[objects.crowd]) > self._overlap * area(ours)
        excused = (inside & same[:, objects.crowd]).any(1)
        excused |= (overlaps[:, objects.difficult] > self._overlap).any(1)
        kept = hit | ~excused
        self._record(found[kept], truth[kept], best[kept], objects.classes[counted])
        return Pairing(kept, counted, truth[kept])

    def _record(
        self, found: Detections, truth: NDArray[Any], best: NDArray[Any], classes: NDArray[Any]
    ) -> None:
        """`truth` is each detection's row among the image's `classes`, or -1; `best`, its IoU."""
        rows = np.zeros(len(found), _MATCH)
        rows["class"], rows["score"], rows["iou"] = found.classes, found.scores, best
        rows["truth"] = np.where(truth < 0, -1, self._truths.sum() + truth)
        self._parts.append(rows)
        self._truths += np.bincount(classes, minlength=len(self._truths))
        self._classes.append(classes)

    def of_images(self, images: NDArray[np.int64]) -> "Matches":
        """As if these had been added. An image that is named twice counts as two."""
        twin, total = copy.copy(self), int(self._truths.sum())
        parts = [self._parts[image + 1] for image in images]
        rows = np.concatenate(parts)
        shifts = np.repeat(np.arange(len(parts)) * total, list(map(len, parts)))
        rows["truth"] += shifts * (rows["truth"] >= 0)
        classes = np.concatenate([self._classes[image] for image in images])
        twin._parts, twin._truths = [rows], np.bincount(classes, minlength=len(self._truths))
        return twin

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def average_precisions(self, points: int = 0) -> list[float | None]:
        """Of each class: see `average_precision`. None for a class without truths."""
        return [self._average_precision(x.hits, x.truths, points) for x in self.rankings()]

    def rankings(self) -> list[Ranking]:
        """Of each class."""
        results = []
        for rows, truths in self._by_class():
            ranked = rows[np.argsort(-rows["score"], kind="stable")]
            results.append(Ranking(ranked["score"], first_to_pick(ranked["truth"]), truths))
        return results

    def _average_precision(self, hits: NDArray[np.bool_], truths: int, points: int) -> float | None:
        return average_precision(hits, truths, points) if truths else None

    def counts(self, threshold: float) -> list[Counts]:
        """Of each class. Truths are claimed in the order in which the detections were added."""
        results = []
        for rows, truths in self._by_class():
            confident = rows["score"] > threshold
            hits = first_to_pick(rows["truth"]) & confident
            right, overlap = int(hits.sum()), float(rows["iou"][hits].sum(dtype=np.float64))
            results.append(Counts(right, int(confident.sum()) - right, truths - right, overlap))
        return results

    def _by_class(self) -> list[tuple[NDArray[np.void], int]]:
        rows = np.concatenate(self._parts)
        rows = rows[np.argsort(rows["class"], kind="stable")]
        groups = np.split(rows, np.searchsorted(rows["class"], np.arange(1, len(self._truths))))
        return list(zip(groups, self._truths.tolist(), strict=True))


def first_to_pick(truths: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which detections are the first to pick their truth."""
    first = np.zeros(len(truths), bool)
    first[np.unique(truths, return_index=True)[1]] = True
    return first & (truths >= 0)


def average_precision(hits: NDArray[np.bool_], truths: int, points: int = 0) -> float:
    """From which detections were right, best first.

    The curve is the best precision at each recall or beyond. The result is the area under it, or
    its mean at `points` recalls from 0 to 1: 11 for VOC 2007, 101 for COCO.
    """
    found = np.arange(1, hits.sum() + 1)
    curve = np.maximum.accumulate((found / (np.flatnonzero(hits) + 1))[::-1])[::-1]
    if not points:
        return float(curve.sum() / truths)
    # Darknet, VOC and COCO all step by multiplying, so that a recall of exactly 0.3 falls short.
    recalls = np.arange(points) * (1 / (points - 1))
    return float(np.append(curve, 0)[np.searchsorted(found / truths, recalls)].mean())


class PascalMatches(Matches):
    """By the rules of PASCAL VOC, as an `Evaluation` varies them. There are three differences.

    An IoU equal to the threshold is enough. A difficult object competes for a detection like any
    other, and excuses it if it wins. A class without truths has an AP of 0.
    """

    def __init__(self, classes: int, rules: Evaluation) -> None:
        super().__init__(classes, rules.overlap)
        self._rules = rules

    def add(self, found: Detections, objects: Objects) -> Pairing:
        counted = ~objects.crowd & (self._rules.difficult | ~objects.difficult)
        same = found.classes[:, None] == objects.classes
        overlaps = np.where(same, iou(found.boxes[:, None], objects.boxes), -1)
        best = overlaps.max(1, initial=-1)
        truth, excused = np.full(len(found), -1), np.zeros(len(found), bool)
        if (hit := best >= self._overlap).any():
            nearest = overlaps[hit].argmax(1)
            truth[hit], excused[hit] = (counted.cumsum() - 1)[nearest], ~counted[nearest]
        self._record(found[~excused], truth[~excused], best[~excused], objects.classes[counted])
        return Pairing(~excused, counted, truth[~excused])

    def _average_precision(self, hits: NDArray[np.bool_], truths: int, points: int) -> float:
        if not truths:
            return 0.0
        if self._rules.curve == "envelope":
            return average_precision(hits, truths)
        found = np.arange(1, hits.sum() + 1)
        precisions = found / (np.flatnonzero(hits) + 1)
        if self._rules.curve == "raw":
            return float(precisions.sum() / truths)
        reached = (10 * found >= tenths * truths for tenths in range(11))
        return float(np.mean([precisions[rows].max(initial=0) for rows in reached]))


def in_pixels(found: Detections, objects: Objects, size: Size) -> tuple[Detections, Objects]:
    """Boxes clipped to the image, and including their last row and column."""

    def converted(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        pixels = to_centres(corners(boxes).clip(0, 1) * np.tile(size[::-1], 2))
        return np.add(pixels, (0, 0, 1, 1)).astype(np.float32)

    found = replace(found, boxes=converted(found.boxes))
    return found, replace(objects, boxes=converted(objects.boxes))
