"""The loss of anchor-free heads, with task-aligned assignment.

As in ATSS (Zhang et al., 2020), an object's candidates are the 3x3 cells around its centre on each
level, so the cost does not grow with the maps. As in TOOD (Feng et al., 2021), those whose score
and IoU are both high learn the object, and their class target is their share of the best IoU.
Classes take the quality focal loss (Li et al., 2020), and boxes take GIoU and L1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.detection.anchor_free import boxes_at
from halfstep.detection.arrays import send
from halfstep.detection.boxes import TINY, giou, iou
from halfstep.detection.truths import Truths

_AROUND = np.array(list(product((0, -1, 1), repeat=2)))
"""The centre's own cell comes first."""
_POSITIVES = 9
_SCORE_POWER, _IOU_POWER = 0.5, 4.0
_GIOU_WEIGHT, _L1_WEIGHT = 1.5, 0.25


@dataclass(frozen=True)
class _Candidates:
    """Each is (objects, candidates, ...)."""

    rows: Tensor
    """The cell's place among those of all images and levels."""
    cells: Tensor
    grids: Tensor
    allowed: Tensor


def aligned_loss(raws: Sequence[Tensor], targets: Tensor) -> Tensor:
    """The mean over the objects, times the images. `raws` go from the finest level to the coarsest.

    `targets` are (images, boxes, 5), on the host. Nothing here waits for the device.
    """
    table = torch.cat([raw.float().permute(0, 2, 3, 1).flatten(0, 2) for raw in raws])
    logits = table[:, 4:]
    truths = Truths.of(targets, logits.shape[1])
    found, objects = _candidates(truths, raws), send(truths.rows, table.device)[:, None]
    wanted, labels = objects[..., :4], objects[..., 4].long()

    # `index_select` adds up its gradient in a fixed order, so a seeded run repeats.
    offsets = table[:, :4].index_select(0, found.rows.flatten()).view(*found.rows.shape, 4)
    boxes = boxes_at(offsets, found.cells, found.grids)
    with torch.no_grad():
        overlaps = iou(boxes, wanted)
        weights = _assigned(logits[found.rows, labels].sigmoid(), overlaps, found, len(table))
        quality = weights * (overlaps * (weights > 0)).amax(1, keepdim=True)
        places = (found.rows * logits.shape[1] + labels).flatten()
        soft = logits.new_zeros(logits.numel()).scatter_reduce_(
            0, places, quality.flatten(), "amax"
        )
        soft = soft.view(logits.shape)

    entropy = F.binary_cross_entropy_with_logits(logits, soft, reduction="none")
    classes = (entropy * (logits.sigmoid() - soft).square()).sum() / quality.sum().clamp(min=1)
    errors = _GIOU_WEIGHT * (1 - giou(boxes, wanted)) + _L1_WEIGHT * _distance(boxes, wanted)
    places_loss = (errors * weights).sum() / weights.sum().clamp(min=1)
    # Most cells' boxes have no part in the loss, and the caller must learn of an overflow in them.
    return (classes + places_loss + 0 * table.detach().sum()) * truths.batch


def _candidates(truths: Truths, raws: Sequence[Tensor]) -> _Candidates:
    """A cell must have its centre in the box. The finest under the box's centre always counts."""
    grids = np.array([(raw.shape[3], raw.shape[2]) for raw in raws]).repeat(len(_AROUND), 0)
    sizes = np.array([len(raw) * raw.shape[2] * raw.shape[3] for raw in raws])
    centres, halves = truths.rows[:, None, :2], truths.rows[:, None, 2:4] / 2
    cells = (centres * grids).astype(np.int64).clip(0, grids - 1) + np.tile(_AROUND, (len(raws), 1))
    inside = (abs((cells + 0.5) / grids - centres) < halves) & (cells >= 0) & (cells < grids)
    allowed = inside.all(2)
    allowed[:, 0] = True
    cells = cells.clip(0, grids - 1)
    rows = (truths.images[:, None] * grids[:, 1] + cells[..., 1]) * grids[:, 0] + cells[..., 0]
    rows += (sizes.cumsum() - sizes).repeat(len(_AROUND))
    parts = rows, cells.astype(np.float32), grids.astype(np.float32), allowed
    return _Candidates(*(send(each, raws[0].device) for each in parts))


def _assigned(scores: Tensor, overlaps: Tensor, found: _Candidates, cells: int) -> Tensor:
    """Each candidate's alignment as a share of its object's best, or 0 if it is not to learn it."""
    alignment = (scores**_SCORE_POWER * overlaps**_IOU_POWER).clamp(min=TINY) * found.allowed
    chosen = found.allowed & (alignment >= alignment.topk(_POSITIVES).values[:, -1:])
    # A cell that several objects have chosen goes to the one that its box fits best.
    claims = overlaps * chosen
    best = claims.new_zeros(cells).scatter_reduce_(
        0, found.rows.flatten(), claims.flatten(), "amax"
    )
    alignment *= chosen & (claims == best[found.rows])
    return alignment / alignment.amax(1, keepdim=True).clamp(min=TINY)


def _distance(boxes: Tensor, wanted: Tensor) -> Tensor:
    """Relative to the object's size. It still pulls where GIoU is flat, on a box far too large."""
    moved = (boxes[..., :2] - wanted[..., :2]) / wanted[..., 2:]
    grown = (boxes[..., 2:] / wanted[..., 2:]).clamp(min=TINY).log()
    return moved.abs().sum(-1) + grown.abs().sum(-1)
