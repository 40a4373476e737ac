"""Average precision by the rules of PASCAL VOC, as an `Evaluation` varies them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfstep.detection.boxes import corners, iou
from halfstep.detection.decode import Detections
from halfstep.detection.scores import Matches, Objects, average_precision
from halfstep.detection.slots import Size
from halfstep.recipe import Evaluation


class PascalMatches(Matches):
    """Differs from `Matches` in three ways.

    An IoU equal to the threshold is enough. A difficult object competes for a detection like any
    other, and excuses it if it wins. A class without truths has an AP of 0.
    """

    def __init__(self, classes: int, rules: Evaluation) -> None:
        super().__init__(classes, rules.overlap)
        self._rules = rules

    def add(self, found: Detections, objects: Objects) -> None:
        counted = ~objects.crowd & (self._rules.difficult | ~objects.difficult)
        same = found.classes[:, None] == objects.classes
        overlaps = np.where(same, iou(found.boxes[:, None], objects.boxes), -1)
        best = overlaps.max(1, initial=-1)
        truth, excused = np.full(len(found), -1), np.zeros(len(found), bool)
        if (hit := best >= self._overlap).any():
            nearest = overlaps[hit].argmax(1)
            truth[hit], excused[hit] = (counted.cumsum() - 1)[nearest], ~counted[nearest]
        self._record(found[~excused], truth[~excused], best[~excused], objects.classes[counted])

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

    def widened(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        low, high = np.split(corners(boxes).clip(0, 1) * np.tile(size[::-1], 2), 2, 1)
        return np.hstack([(low + high) / 2, high - low + 1]).astype(np.float32)

    return replace(found, boxes=widened(found.boxes)), replace(
        objects, boxes=widened(objects.boxes)
    )
