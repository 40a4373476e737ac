import math

import numpy as np
import pytest
import torch

from halfstep.detection.aligned_loss import aligned_loss
from halfstep.detection.boxes import iou
from halfstep.detection.decode import decode
from halfstep.detection.nms import suppress
from halfstep.ir.heads import AnchorFree

SIZE = (64, 96)


def maps(images=2, classes=2):
    raws = [torch.zeros(images, 4 + classes, 64 // step, 96 // step) for step in (8, 16, 32)]
    for raw in raws:
        raw[:, 4:] = -4.0
    return [raw.requires_grad_() for raw in raws]


@pytest.mark.parametrize("as_array", [False, True])
def test_a_cell_decodes_to_the_box_that_its_channels_give(as_array):
    raw = maps()[1].detach()
    raw[1, :, 2, 3] = torch.tensor([0.25, -0.5, math.log(0.5), 0.0, -4.0, math.log(3)])
    nothing, found = decode([AnchorFree(classes=2)], [raw.numpy() if as_array else raw], SIZE, 0.1)
    assert (len(nothing), found.classes.tolist()) == (0, [1])
    np.testing.assert_allclose(found.boxes * (96, 64, 96, 64), [[60, 32, 32, 64]], rtol=1e-6)
    np.testing.assert_allclose(found.scores, [0.75], rtol=1e-6)


def test_descending_it_gives_back_each_object_and_nothing_else():
    """One fills the image, one is smaller than a cell, one is thin, and one is at the corner."""
    first = [[0.5, 0.5, 0.98, 0.98, 0], [0.26, 0.39, 0.03, 0.04, 1]]
    second = [[0.7, 0.5, 0.04, 0.8, 0], [0.1, 0.9, 0.2, 0.2, 1]]
    targets, raws = torch.tensor([first, second, [[0] * 5] * 2]), maps(3)
    optimizer = torch.optim.Adam(raws, betas=(0.8, 0.9))
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / 100)
        optimizer.zero_grad()
        aligned_loss(raws, targets).backward()
        optimizer.step()
    decoded = decode([AnchorFree(classes=2)] * 3, [x.detach() for x in raws], SIZE, 0.4)
    for found, truths in zip(decoded, (first, second, []), strict=True):
        kept = suppress(found, 0.45)
        kept, truths = kept[kept.classes.argsort()], np.float32(truths).reshape(-1, 5)
        assert kept.classes.tolist() == truths[:, 4].tolist()
        assert (iou(kept.boxes, truths[:, :4]) > 0.85).all()


def test_without_objects_it_is_the_focal_loss_of_the_background():
    p, cells = 1 / (1 + math.exp(4)), 96 + 24 + 6
    loss = aligned_loss(maps(), torch.zeros(2, 1, 5))
    assert loss.item() == pytest.approx(2 * (2 * cells * 2) * p**2 * -math.log(1 - p), rel=1e-4)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [(0, 2, 4, 6), (0, 5, 4, 6), (1, 0, 0, 0)])
def test_an_overflow_anywhere_shows_in_the_loss(value, place):
    raws = [raw.detach() for raw in maps()]
    raws[0][place] = value
    assert not aligned_loss(raws, torch.tensor([[[0.5, 0.5, 0.3, 0.3, 1]]] * 2)).isfinite()
