"""What became of each box and each object of an image, at one threshold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.detection.average_precision import Objects, Pairing, first_to_pick
from halfstep.detection.boxes import iou
from halfstep.detection.decode import Detections


@dataclass(frozen=True, eq=False)
class Outcome:
    label: int | None
    """None for a box where there is no object."""
    predicted: int | None
    """None for an object that has no box."""
    score: float | None
    box: NDArray[np.float32]


def outcomes(
    found: Detections, objects: Objects, pairing: Pairing, threshold: float, overlap: float
) -> list[Outcome]:
    """The right boxes are the true positives of `Matches.counts`.

    Each other box, best first, takes the missed object of another class that it overlaps most.
    """
    boxes, classes = objects.boxes[pairing.counted], objects.classes[pairing.counted]
    found, truths = found[pairing.kept], np.where(first_to_pick(pairing.truths), pairing.truths, -1)
    found, truths = found[confident := found.scores > threshold], truths[confident]
    missed = ~np.isin(np.arange(len(classes)), truths)
    overlaps = iou(found.boxes[:, None], boxes) * (found.classes[:, None] != classes)
    for row in np.flatnonzero((truths < 0) & (overlaps > overlap).any(1)):
        if (free := overlaps[row] * missed).max() > overlap:
            truths[row] = free.argmax()
            missed[truths[row]] = False
    labels = [None if truth < 0 else int(classes[truth]) for truth in truths]
    rows = zip(labels, found.classes.tolist(), found.scores.tolist(), found.boxes, strict=True)
    return [
        *(Outcome(*row) for row in rows),
        *(Outcome(int(classes[at]), None, None, boxes[at]) for at in np.flatnonzero(missed)),
    ]
