"""Detection heads: how a raw map is read as boxes, and how it is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from halfstep.ir.graph import Graph, Node, Op, Shape, ShapeError, describe

Anchors = tuple[tuple[float, float], ...]
"""(width, height) pairs"""

Overlap = Literal["iou", "giou", "diou", "ciou"]


@dataclass(frozen=True, kw_only=True)
class Head(Op):
    classes: int
    nms_beta: float | None = None
    """NMS compares IoU - (centre distance² / enclosing diagonal²)^beta. None: plain IoU."""

    fp32_output = True

    def raw_inputs(self, node: Node) -> tuple[str, ...]:
        """The values that the network has to compute for this head."""
        return node.inputs


def _check_channels(shape: Shape, slots: int, fields: int, classes: int) -> Shape:
    needed = slots * (fields + classes)
    if shape[0] != needed:
        raise ShapeError(
            f"it needs {slots} anchors x ({fields} + {classes} classes) = {needed} channels, but "
            f"the layer before gives {shape[0]}. Set filters={needed} there, or correct classes."
        )
    return shape


@dataclass(frozen=True, kw_only=True)
class Yolo(Head):
    """The head of YOLOv3 and later. Fields carry the names and meanings of Darknet's keys."""

    anchors: Anchors
    """Of all heads, in input pixels."""
    mask: tuple[int, ...]
    scale_x_y: float = 1.0
    new_coords: bool = False
    ignore_thresh: float = 0.5
    truth_thresh: float = 1.0
    iou_thresh: float = 1.0
    iou_thresh_kind: Overlap = "iou"
    iou_loss: Overlap | Literal["mse"] = "mse"
    iou_normalizer: float = 0.75
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    delta_normalizer: float = 1.0
    max_delta: float | None = None
    label_smooth_eps: float = 0.0
    objectness_smooth: bool = False
    focal_loss: bool = False
    counters_per_class: tuple[int, ...] | None = None
    show_details: bool = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return _check_channels(inputs[0], len(self.mask), 5, self.classes)


@dataclass(frozen=True, kw_only=True)
class GaussianYolo(Yolo):
    """`Yolo` with an uncertainty after each of the four coordinates."""

    uc_normalizer: float = 1.0
    yolo_point: Literal["center", "left_top", "right_bottom"] = "center"

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return _check_channels(inputs[0], len(self.mask), 9, self.classes)


@dataclass(frozen=True, kw_only=True)
class Region(Head):
    """The head of YOLOv2. Fields carry the names and meanings of Darknet's keys."""

    anchors: Anchors
    """In grid cells."""
    softmax: bool = False
    thresh: float = 0.5
    bias_match: bool = False
    rescore: bool = False
    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    classfix: int = 0
    focal_loss: bool = False

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return _check_channels(inputs[0], len(self.anchors), 5, self.classes)


@dataclass(frozen=True, kw_only=True)
class Grid(Head):
    """The head of YOLOv1, for inference: `side` x `side` cells of `boxes` boxes each."""

    side: int = 7
    boxes: int = 1
    softmax: bool = False
    sqrt: bool = False

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, height, width = inputs[0]
        needed = self.side**2 * (5 * self.boxes + self.classes)
        if channels * height * width != needed:
            raise ShapeError(
                f"it needs {self.side}² x (5 x {self.boxes} boxes + {self.classes} classes) = "
                f"{needed} values, but the layer before gives {channels * height * width}. "
                f"Set output={needed} there, or correct classes."
            )
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class AnchorFree(Head):
    """One box for each cell, in four channels, and then a logit for each class.

    The four are the centre's offset from the cell's own, across and down, in cells; and the
    logarithms of the width and the height, in units of `PRIOR` cells.
    """

    PRIOR = 4.0
    LARGEST = 10.0
    """The bound on those logarithms."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if len(inputs[0]) != 3 or inputs[0][0] != 4 + self.classes:
            raise ShapeError(
                f"it needs a map of 4 + {self.classes} classes = {4 + self.classes} channels, but "
                f"the layer before gives {describe(inputs[0])}."
            )
        return inputs[0]


def heads_of(graph: Graph) -> list[tuple[Node, Head]]:
    """The graph's heads in the order of `graph.outputs`. Empty for a classifier."""
    return [(node, node.op) for node in graph.nodes if isinstance(node.op, Head)]
