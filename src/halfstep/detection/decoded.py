"""Scored boxes from the outputs of a detector that decodes its own."""

import numpy as np

from halfstep.detection.boxes import to_centres
from halfstep.formats.arrays import Array
from halfstep.ir.decoded import DecodedBoxes


def scored_boxes(
    head: DecodedBoxes, rows: Array, input_size: tuple[int, int], threshold: float
) -> tuple[Array, Array, Array, Array]:
    """For one image, what scores above `threshold`, as the fields of `Detections`.

    `rows` are the head's inputs, side by side.
    """
    pixels = np.array(input_size[::-1] * 2, np.float32)
    if head.layout == "corners":
        slots, classes = np.nonzero(rows[:, 4:] > threshold)
        return to_centres(rows[slots, :4]), rows[slots, 4 + classes], classes, slots
    if head.layout in ("columns", "objectness"):
        rows = rows.T if head.layout == "columns" else rows
        first = 4 if head.layout == "columns" else 5
        each = rows[:, first : first + head.classes]
        scores = each.max(1) * (1 if head.layout == "columns" else rows[:, 4])
        slots = np.flatnonzero(scores > threshold)
        return rows[slots, :4] / pixels, scores[slots], each[slots].argmax(1), slots
    score, label = (4, 5) if head.layout == "detections" else (2, 1)
    slots = np.flatnonzero(rows[:, score] > threshold)
    corners = rows[slots, :4] / pixels if head.layout == "detections" else rows[slots, 3:]
    return to_centres(corners), rows[slots, score], rows[slots, label].astype(np.int64), slots
