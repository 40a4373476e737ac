"""Priors, box decoding and NMS as ONNX nodes, all in FP32.

Boxes are (batch, boxes, 4) corners as fractions of the input, and scores (batch, boxes, classes).
They are in the order of `detection.slots`. Tables are built from a row and a column, which keeps
them out of the file: a runtime works them out once, as it loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from halfstep.formats.arrays import FP32, Array
from halfstep.formats.onnx.builder import Builder
from halfstep.ir.decoded import DecodedBoxes
from halfstep.ir.graph import Shape
from halfstep.ir.heads import AnchorFree, GaussianYolo, Grid, Head, Region, Yolo
from halfstep.ir.ssd import PriorBox, Selection, Ssd

_POINTS = {"center": 0.0, "left_top": -0.5, "right_bottom": 0.5}
_LARGEST_YOLO, _LARGEST_SSD = 20.0, 30.0
"""The bounds that `detection` puts on the logarithm of a size."""
_LOWEST = -1e30


@dataclass(frozen=True)
class Decoded:
    boxes: str
    scores: str
    count: int


def decode(
    b: Builder, head: Head, inputs: Sequence[str], shapes: Sequence[Shape], image: Shape
) -> Decoded:
    match head:
        case Yolo() | Region():
            return _anchored(b, head, inputs[0], shapes[0], image)
        case AnchorFree():
            return _anchor_free(b, head, inputs[0], shapes[0])
        case Grid():
            return _grid(b, head, inputs[0])
        case Ssd():
            return _ssd(b, head, inputs, shapes[2][1] // 4)
        case DecodedBoxes(layout="corners"):
            return Decoded(inputs[0], inputs[1], shapes[0][0])
        case DecodedBoxes(layout="columns" | "objectness"):
            return _in_pixels(b, head, inputs[0], shapes[0], image)
    raise b.no_form(head)


def _in_pixels(b: Builder, head: DecodedBoxes, raw: str, shape: Shape, image: Shape) -> Decoded:
    turned = head.layout == "columns"
    rows, first = (b("Transpose", raw, perm=(0, 2, 1)), 4) if turned else (raw, 5)
    scores, pixels = b.narrow(rows, 2, first, first + head.classes), _floats(image[:0:-1])
    scores = scores if turned else b("Mul", scores, b.narrow(rows, 2, 4, 5))
    centres, halves = (b("Div", b.narrow(rows, 2, 2 * k - 2, 2 * k), k * pixels) for k in (1, 2))
    return Decoded(_corners(b, centres, halves), scores, shape[turned])


def priors(b: Builder, op: PriorBox, features: Shape, image: Shape) -> str:
    (rows, columns), (height, width) = features[1:], op.image or image[1:]
    down, across = op.step or (height / rows, width / columns)
    cells = b("Add", _cells(b, rows, columns), op.offset)
    centres = b("Mul", cells, _floats([across / width, down / height]))
    halves = _floats(op.sizes) / _floats([2 * width, 2 * height])
    boxes = _corners(b, centres, b.constant(halves))
    boxes = b("Clip", boxes, 0, 1) if op.clip else boxes
    variances = b("Tile", _floats(op.variances), [rows * columns * len(op.sizes)])
    return b.join([b("Reshape", each, [1, 1, -1]) for each in (boxes, variances)], 1)


def suppress(
    b: Builder, head: Head, found: Decoded, threshold: float, overlap: float | None
) -> str:
    """Rows of image, class, score and corners, by image, class and falling score."""
    rule = head.selection if isinstance(head, Ssd) else Selection(candidates=None, kept=None)
    overlap = rule.overlap if overlap is None else overlap
    by_class = b("Transpose", found.scores, perm=(0, 2, 1))
    if rule.candidates is not None and rule.candidates < found.count:
        by_class = _only_best(b, by_class, rule.candidates)
    kept = _survivors(b, found, by_class, head.classes, overlap, threshold)
    if rule.kept is not None and rule.kept < head.classes * found.count:
        left = b("ScatterND", _lowest(b, by_class), kept, b("GatherND", by_class, kept))
        best = b.reshape(_only_best(b, b.reshape(left, -1), rule.kept), head.classes, found.count)
        stays = b.cast(b("Greater", b("GatherND", best, kept), _LOWEST), FP32)
        # TensorRT has no Compress.
        kept = b("Gather", kept, b("Reshape", b("NonZero", stays), [-1]), axis=0)
    boxes = b("GatherND", found.boxes, b("Gather", kept, [0, 2], axis=1))
    scores = b("Unsqueeze", b("GatherND", by_class, kept), [1])
    return b.join([b.cast(b.narrow(kept, 1, 0, 2), FP32), scores, boxes], 1)


def _survivors(
    b: Builder, found: Decoded, by_class: str, classes: int, overlap: float, threshold: float
) -> str:
    """Rows of image, class and box.

    Each class of each image is an item of the operator's batch, because TensorRT looks at no more
    than 5,000 candidates of an item.
    """
    boxes = b("Expand", b("Unsqueeze", found.boxes, [1]), [1, classes, 1, 1])
    items = b("Reshape", boxes, [-1, found.count, 4]), b("Reshape", by_class, [-1, 1, found.count])
    limits = ([found.count], _floats([float(overlap)]), _floats([float(threshold)]))
    kept = b("NonMaxSuppression", *items, *limits)
    item = b.narrow(kept, 1, 0, 1)
    image = b("Div", item, [classes])
    return b.join([image, b("Sub", item, b("Mul", image, [classes])), b.narrow(kept, 1, 2, 3)], 1)


def _lowest(b: Builder, scores: str) -> str:
    return b("Expand", _LOWEST, b("Shape", scores))


def _only_best(b: Builder, scores: str, count: int) -> str:
    """Along the last axis. The others become lower than any threshold."""
    values, places = b.several(2, "TopK", scores, [count])
    return b("ScatterElements", _lowest(b, scores), places, values, axis=-1)


def _floats(values: ArrayLike) -> Array:
    return np.array(values, FP32)


def _cells(b: Builder, rows: int, columns: int) -> str:
    """(rows, columns, 1, 2): each cell's column and row."""

    def along(count: int, axis: int) -> Array:
        return np.arange(count, dtype=FP32)[:, None, None] * np.eye(2)[axis]

    return b("Add", along(columns, 0), along(rows, 1)[:, None])


def _corners(b: Builder, centres: str, halves: str) -> str:
    return b.join([b("Sub", centres, halves), b("Add", centres, halves)], -1)


def _anchored(b: Builder, head: Yolo | Region, raw: str, shape: Shape, image: Shape) -> Decoded:
    _, rows, columns = shape
    yolo = head if isinstance(head, Yolo) else None
    gaussian, squared = isinstance(head, GaussianYolo), bool(yolo and yolo.new_coords)
    chosen = [head.anchors[index] for index in yolo.mask] if yolo else head.anchors
    anchors = _floats(chosen) / _floats((image if yolo else shape)[:0:-1])

    def squash(x: str) -> str:
        return x if squared else b("Sigmoid", x)

    fields = b.reshape(b("Transpose", raw, perm=(0, 2, 3, 1)), rows, columns, len(chosen), -1)
    widths = [4, 4, 1, head.classes] if gaussian else [2, 2, 1, head.classes]
    position, size, objectness, classes = b.several(4, "Split", fields, widths, axis=-1)
    weight = squash(objectness)
    if gaussian:
        doubts = b("Sigmoid", b.narrow(fields, -1, 1, 8, 2))
        weight = b("Mul", weight, b("Sub", 1, b("ReduceMean", doubts, [-1])))
        position, size = (b.narrow(each, -1, 0, 4, 2) for each in (position, size))
    if isinstance(head, Region):
        classes = b("Softmax", classes) if head.softmax else classes
    else:
        classes = squash(classes)

    reach = yolo.scale_x_y if yolo else 1
    position = b(
        "Add", b.affine(squash(position), reach, (1 - reach) / 2), _cells(b, rows, columns)
    )
    centres = b("Div", position, _floats([float(columns), float(rows)]))
    size = b("Min", size, _LARGEST_YOLO)
    growth = b("Mul", size, size) if squared else b("Exp", size)
    halves = b("Mul", growth, anchors * (2 if squared else 0.5))
    if isinstance(head, GaussianYolo) and (offset := _POINTS[head.yolo_point]):
        centres = b("Sub", centres, b.affine(halves, 2 * offset))
    count = rows * columns * len(chosen)
    scores = b.reshape(b("Mul", classes, weight), count, head.classes)
    return Decoded(b.reshape(_corners(b, centres, halves), count, 4), scores, count)


def _anchor_free(b: Builder, head: AnchorFree, raw: str, shape: Shape) -> Decoded:
    _, rows, columns = shape
    count, grid = rows * columns, _floats([float(columns), float(rows)])
    fields = b.reshape(b("Transpose", raw, perm=(0, 2, 3, 1)), rows, columns, 1, -1)
    position, size, classes = b.several(3, "Split", fields, [2, 2, head.classes], axis=-1)
    centres = b("Div", b("Add", position, b("Add", _cells(b, rows, columns), 0.5)), grid)
    halves = b("Mul", b("Exp", b("Min", size, head.LARGEST)), head.PRIOR / 2 / grid)
    scores = b.reshape(b("Sigmoid", classes), count, head.classes)
    return Decoded(b.reshape(_corners(b, centres, halves), count, 4), scores, count)


def _grid(b: Builder, head: Grid, raw: str) -> Decoded:
    side, count = head.side, head.side**2 * head.boxes
    widths = [side**2 * head.classes, count, 4 * count]
    classes, confidences, boxes = b.several(3, "Split", b.reshape(raw, -1), widths, axis=1)
    classes = b.reshape(classes, side**2, 1, head.classes)
    classes = b("Softmax", classes) if head.softmax else classes
    scores = b("Mul", classes, b.reshape(confidences, side**2, head.boxes, 1))
    boxes = b.reshape(boxes, side, side, head.boxes, 4)
    position, size = b.several(2, "Split", boxes, [2, 2], axis=-1)
    centres = b("Div", b("Add", position, _cells(b, side, side)), side)
    halves = b.affine(b("Mul", size, size) if head.sqrt else size, 0.5)
    corners = b.reshape(_corners(b, centres, halves), count, 4)
    return Decoded(corners, b.reshape(scores, count, head.classes), count)


def _ssd(b: Builder, head: Ssd, inputs: Sequence[str], count: int) -> Decoded:
    columns = [column for column in range(head.columns) if column != head.background]
    scores = b.reshape(inputs[1], count, head.columns)
    if head.scores != "given":
        scores = b("Softmax" if head.scores == "softmax" else "Sigmoid", scores)
    if head.background is not None:
        scores = b("Gather", scores, columns, axis=2)

    table = b("Reshape", inputs[2], [2, count, 1, 4])
    anchors, variances = b.several(2, "Split", table, [1, 1])
    low, high = b.several(2, "Split", anchors, [2, 2], axis=-1)
    size = b("Sub", high, low)
    offsets = b.reshape(inputs[0], count, -1, 4)
    offsets = b("Mul", offsets, variances) if head.use_variances else offsets
    if head.coding == "centre":
        shift, growth = b.several(2, "Split", offsets, [2, 2], axis=-1)
        centres = b("Add", b.affine(b("Add", low, high), 0.5), b("Mul", shift, size))
        halves = b("Mul", b("Exp", b("Min", growth, _LARGEST_SSD)), b.affine(size, 0.5))
        boxes = _corners(b, centres, halves)
    else:
        if head.coding == "scaled_corner":
            offsets = b("Mul", offsets, b.join([size, size], -1))
        boxes = b("Add", anchors, offsets)
    if not head.shared_offsets:  # Each column has a box of its own, which scores for it alone.
        scores = b("Mul", b("Unsqueeze", scores, [2]), np.eye(head.columns)[:, columns])
        scores = b.reshape(scores, count := count * head.columns, head.classes)
    return Decoded(b.reshape(boxes, count, 4), scores, count)
