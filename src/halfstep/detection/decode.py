"""From the raw inputs of a network's heads to scored boxes. In FP32, on arrays or tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from halfstep.detection import slots
from halfstep.detection.anchor_free import boxes_at
from halfstep.detection.arrays import (
    Values,
    contiguous,
    device_of,
    fp32,
    library,
    send,
    sigmoid,
    softmax,
)
from halfstep.detection.decoded import scored_boxes
from halfstep.detection.slots import AnchorHead, Size
from halfstep.detection.ssd_boxes import Predictions, Tiling, best_scores
from halfstep.fast_path import to_numpy
from halfstep.ir.decoded import DecodedBoxes
from halfstep.ir.graph import Graph, Node
from halfstep.ir.heads import AnchorFree, GaussianYolo, Grid, Head, Region, Yolo, heads_of
from halfstep.ir.ssd import Ssd, prior_layers

Raw: TypeAlias = "Values | Predictions"


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections in one image: a row for each pair of a box and a class."""

    boxes: NDArray[np.float32]
    """(n, 4): centre x, centre y, width and height as fractions. They may reach past the edge."""
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    slots: NDArray[np.int64]
    """Which of the network's boxes it is. Rows that share one are one box with several classes."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows], self.slots[rows])

    def by_score(self) -> "Detections":
        return self[np.argsort(-self.scores, kind="stable")]


@dataclass(frozen=True)
class Candidates:
    """The slots of one head that may score above the threshold, still on the device."""

    images: Values
    slots: Values
    boxes: Values
    scores: Values
    """(candidates, classes)"""
    slot_count: int


class HeadInputs:
    """Picks from a network's values what each of its heads reads."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._heads = graph, heads_of(graph)
        self._tilings: dict[tuple[str, Size], tuple[Tiling, ...]] = {}
        self.nodes = tuple(name for node, head in self._heads for name in head.raw_inputs(node))
        """The nodes whose values it needs."""

    def __call__(self, values: Mapping[str, Values], input_size: Size) -> list[Raw]:
        """One for each head."""
        raws: list[Raw] = []
        for node, head in self._heads:
            own = [values[name] for name in head.raw_inputs(node)]
            if isinstance(head, Ssd):
                raws.append(Predictions.of(head, own[0], own[1], self._priors(node, input_size)))
            elif isinstance(head, DecodedBoxes):
                raws.append(library(own[0]).concatenate(own, -1))
            else:
                raws += own
        return raws

    def _priors(self, head: Node, input_size: Size) -> tuple[Tiling, ...]:
        if (key := (head.name, input_size)) not in self._tilings:
            name, shape = next(iter(self._graph.inputs.items()))
            shapes = self._graph.shapes({**self._graph.inputs, name: (shape[0], *input_size)})
            sizes = {
                name: (shape[-2], shape[-1]) for name, shape in shapes.items() if len(shape) == 3
            }
            self._tilings[key] = tuple(
                (op, sizes[node.inputs[0]], sizes[node.inputs[1]])
                for node, op in prior_layers(self._graph, head.inputs[2])
            )
        return self._tilings[key]


def decode(
    heads: Sequence[Head], raws: Sequence[Raw], input_size: Size, threshold: float
) -> list[Detections]:
    """For each image of the batch, what scores above `threshold`, before suppression.

    Boxes are fractions of the network's input. Only these rows leave the device.
    """
    if isinstance(only := heads[0], DecodedBoxes):
        tables = to_numpy(raws[0])
        return [Detections(*scored_boxes(only, x, input_size, threshold)) for x in tables]
    numbers, values, first_slot = [], [], 0
    for head, raw in zip(heads, raws, strict=True):
        if isinstance(raw, Predictions):
            rows, boxes = best_scores(raw, threshold, first_slot)
            numbers.append(rows)
            values.append(boxes)
            first_slot += raw.offsets.shape[1] * raw.offsets.shape[2]
            continue
        found, xp = candidates(head, fp32(raw), input_size, threshold), library(raw)
        row, label = xp.where(found.scores > threshold)
        numbers.append(xp.stack([found.images[row], found.slots[row] + first_slot, label], 1))
        values.append(xp.concatenate([found.boxes[row], found.scores[row, label][:, None]], 1))
        first_slot += found.slot_count
    join = library(values[0]).concatenate
    (images, slot, classes), table = to_numpy(join(numbers)).T, to_numpy(join(values))

    order = np.argsort(images, kind="stable")
    everything = Detections(table[:, :4], table[:, 4], classes, slot)[order]
    bounds = np.searchsorted(images[order], np.arange(len(raws[0]) + 1))
    return [everything[start:stop] for start, stop in pairwise(bounds)]


def head_output(head: Head, raw: Values) -> Values:
    """What Darknet's layer leaves in its output buffer, in the shape of the tensor `raw`."""
    raw, xp = raw.float(), library(raw)
    if isinstance(head, AnchorFree):
        return xp.concatenate([raw[:, :4], raw[:, 4:].sigmoid()], 1)
    if isinstance(head, Grid):
        return xp.concatenate([block.flatten(1) for block in _blocks(head, raw)], 1).reshape(
            raw.shape
        )
    head = _anchored(head)
    fields = slots.by_slot(head, raw)
    at = slots.objectness_field(head)
    scores = slots.logistic(head, fields[..., at, None]), slots.class_probabilities(head, fields)
    if isinstance(head, Region):
        # This head keeps its coordinates raw, and its values in the order of slots.
        return xp.concatenate([fields[..., :4], *scores], -1).reshape(raw.shape)
    box = slots.coordinates(head, fields)
    if isinstance(head, GaussianYolo):
        box = xp.stack([box, slots.uncertainties(fields)], -1).flatten(-2)
    return slots.as_map(xp.concatenate([box, *scores], -1))


def _anchored(head: Head) -> AnchorHead:
    if not isinstance(head, Yolo | Region):
        raise TypeError(f"no decoder for a {head.kind} head")
    return head


def candidates(head: Head, raw: Values, input_size: Size, threshold: float) -> Candidates:
    if isinstance(head, Grid):
        return _grid_candidates(head, raw)
    if isinstance(head, AnchorFree):
        return _cell_candidates(raw, threshold)
    head = _anchored(head)
    fields, xp = slots.by_slot(head, raw), library(raw)
    _, rows, columns, anchors, _ = fields.shape
    objectness = slots.logistic(head, contiguous(fields[..., slots.objectness_field(head)]))

    # No score exceeds its objectness, which spares reading the classes of nearly every slot.
    ceiling = objectness
    if isinstance(head, Region) and not head.softmax:
        ceiling = objectness * xp.amax(slots.class_probabilities(head, fields), -1)
    where = image, row, column, anchor = xp.where(ceiling > threshold)

    slot = (row * columns + column) * anchors + anchor
    fields, objectness = fields[where], objectness[where]
    scores = objectness[:, None] * slots.class_probabilities(head, fields)
    if isinstance(head, GaussianYolo):
        scores *= 1 - slots.uncertainties(fields).mean(-1)[:, None]
    priors = slots.priors_of(head, (rows, columns), input_size, device_of(raw)).at(slot)
    boxes = priors.decode(slots.coordinates(head, fields))
    return Candidates(image, slot, boxes, scores, rows * columns * anchors)


def _cell_candidates(raw: Values, threshold: float) -> Candidates:
    xp, (rows, columns) = library(raw), raw.shape[2:]
    fields = xp.moveaxis(raw, 1, -1)
    where = image, row, column = xp.where(sigmoid(xp.amax(fields[..., 4:], -1)) > threshold)
    fields, grid = fields[where], send(np.array([columns, rows], np.float32), device_of(raw))
    boxes = boxes_at(fields[:, :4], fp32(xp.stack([column, row], 1)), grid)
    return Candidates(image, row * columns + column, boxes, sigmoid(fields[:, 4:]), rows * columns)


def _blocks(head: Grid, raw: Values) -> tuple[Values, Values, Values]:
    """YOLOv1's classes, confidences and boxes, each as (image, cell, ...)."""
    cells, flat = head.side**2, raw.reshape(len(raw), -1)
    ends = 0, cells * head.classes, cells * (head.classes + head.boxes), flat.shape[1]
    classes, confidences, boxes = (
        flat[:, start:stop].reshape(len(raw), cells, -1) for start, stop in pairwise(ends)
    )
    return softmax(classes) if head.softmax else classes, confidences, boxes


def _grid_candidates(head: Grid, raw: Values) -> Candidates:
    (classes, confidences, boxes), xp = _blocks(head, raw), library(raw)
    count = head.side**2 * head.boxes
    index = send(np.arange(len(raw) * count), device_of(raw))
    cell, boxes = index % count // head.boxes, boxes.reshape(-1, 4)
    centre = (fp32(xp.stack([cell % head.side, cell // head.side], 1)) + boxes[:, :2]) / head.side
    boxes = xp.concatenate([centre, boxes[:, 2:] ** 2 if head.sqrt else boxes[:, 2:]], 1)
    scores = (confidences[..., None] * classes[:, :, None]).reshape(-1, head.classes)
    return Candidates(index // count, index % count, boxes, scores, count)
