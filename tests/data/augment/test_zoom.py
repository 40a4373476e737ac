from itertools import repeat
from pathlib import Path
from random import Random

import numpy as np
import pytest

from halfstep.data.augment.zoom import ZoomAugmenter, shrunk
from halfstep.data.samples import DetectionSample
from halfstep.recipe import Augmentation, Preprocessing, Zoom

LETTERBOX = Preprocessing(fit="letterbox", padding=(0.0,))


def scene(height, width, channels=3):
    """A white object on black."""
    image = np.zeros((height, width, channels), np.uint8)
    image[height // 4 : height * 3 // 4, width // 8 : width // 2] = 255
    box, no = np.float32([[5 / 16, 0.5, 3 / 8, 0.5]]), np.zeros(1, bool)
    return image, DetectionSample(Path("x"), box, np.array([2]), no, no)


def drawn(seed, sample, mosaic=0.0, progress=0.0):
    zoom = Zoom(scale=(0.6, 1.4), aspect=1.3, shift=0.1, mosaic=mosaic, mosaic_until=0.8)
    augmenter = ZoomAugmenter((64, 96), Augmentation(flip=True), zoom, LETTERBOX, Random(seed))
    return augmenter.detection(repeat(sample), progress)


@pytest.mark.parametrize("shape", [(64, 96), (160, 80), (48, 160, 1)])
def test_a_box_stays_on_its_object(shape):
    for seed in range(40):
        image, ((x, y, w, h, label),) = drawn(seed, scene(*shape))
        rows, columns = np.nonzero(image[..., 0] > 127)
        box = np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2]) * (96, 64, 96, 64)
        painted = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert label == 2
        np.testing.assert_allclose(box, painted, atol=0.75)


def test_a_mosaics_boxes_lie_on_objects_and_it_ends_before_the_run_does():
    counts = set()
    for seed in range(40):
        image, rows = drawn(seed, scene(64, 96), mosaic=1.0)
        for x, y, w, h in rows[:, :4] * (96, 64, 96, 64):
            left, top, right, bottom = map(round, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
            assert image[top + 1 : bottom - 1, left + 1 : right - 1].min() > 200
        counts.add(len(rows))
        assert len(drawn(seed, scene(64, 96), mosaic=1.0, progress=0.8)[1]) == 1
    assert max(counts) == 4


@pytest.mark.parametrize("shape", [(1, 1), (2, 3000), (3000, 2)])
def test_any_image_fills_an_input(shape):
    image, sample = scene(*shape)
    for seed in range(10):
        found = drawn(seed, (shrunk((64, 96), LETTERBOX, image), sample), mosaic=0.5)
        assert found[0].shape == (64, 96, 3)
        assert np.isfinite(found[1]).all()


def test_only_large_images_are_kept_smaller():
    assert shrunk((64, 96), LETTERBOX, scene(640, 640)[0]).shape == (80, 80, 3)
    assert shrunk((64, 96), LETTERBOX, scene(40, 50)[0]).shape == (40, 50, 3)
