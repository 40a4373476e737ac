"""The PyTorch forms of a single-shot detector's operations."""

import numpy as np
import torch
from torch import Tensor

from halfstep.detection.boxes import corners
from halfstep.detection.decode import decode
from halfstep.detection.nms import select
from halfstep.detection.ssd_boxes import Predictions, column_of, priors_on
from halfstep.graph.ssd import Normalize, Permute, PriorBox, Ssd
from halfstep.network.activations import at_least_fp32


def permute(op: Permute, x: Tensor) -> Tensor:
    return x.permute(0, *(axis + 1 for axis in op.axes(x.dim() - 1)))


def normalize(op: Normalize, x: Tensor, scale: Tensor) -> Tensor:
    """In FP32, because the square of anything above 255 overflows FP16."""
    wide = at_least_fp32(x)
    axes = tuple(range(1, x.dim())) if op.whole_sample else (1,)
    inverse = (wide.square().sum(axes, keepdim=True) + op.eps).rsqrt()
    return (wide * inverse * scale.view(-1, *[1] * (x.dim() - 2))).to(x.dtype)


def priors(op: PriorBox, features: Tensor, image: Tensor) -> Tensor:
    sizes = ((x.shape[2], x.shape[3]) for x in (features, image))
    return priors_on(((op, next(sizes), next(sizes)),), features.device).reshape(1, 2, -1).clone()


def detections(head: Ssd, offsets: Tensor, scores: Tensor, priors: Tensor) -> Tensor:
    """(1, 1, rows, 7): image, column, score and corners, by image, column and falling score.

    A batch without any has a row of -1 for each image.
    """
    found = decode(
        [head], [Predictions.of(head, offsets, scores, priors)], (0, 0), head.selection.threshold
    )
    tables = []
    for image, candidates in enumerate(found):
        kept = select(candidates, head.selection)
        kept = kept[np.argsort(kept.classes, kind="stable")]
        columns = column_of(head, torch.from_numpy(kept.classes)).numpy()
        tables.append(
            np.column_stack([np.full(len(kept), image), columns, kept.scores, corners(kept.boxes)])
        )
    table = np.concatenate(tables)
    if not len(table):
        table = np.column_stack([np.arange(len(found)), np.full((len(found), 6), -1)])
    return torch.from_numpy(table).to(scores.device, torch.float32)[None, None]
