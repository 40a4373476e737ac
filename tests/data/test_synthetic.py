import numpy as np
import pytest

from halfstep.data.sources import open_for_training
from halfstep.data.synthetic import NAMES, draw_dataset, draw_scene


def test_it_is_an_ordinary_data_set_that_depends_on_its_seed(tmp_path):
    def pictures(folder, seed):
        parts = open_for_training(draw_dataset(tmp_path / folder, train=5, test=2, seed=seed))
        assert [(part.names, len(part)) for part in parts] == [(NAMES, 5), (NAMES, 2)]
        return [sample.path.read_bytes() for part in parts for sample in part.samples]

    first = pictures("a", 0)
    assert pictures("b", 0) == first
    assert len({*first, *pictures("c", 1)}) == 14


@pytest.mark.parametrize("seed", range(5))
def test_boxes_are_tight_round_the_bright_pixels(seed):
    image, rows = draw_scene(128, np.random.default_rng(seed))
    bright, covered = image.max(axis=2) > 195, np.zeros((128, 128), bool)
    for x, y, w, h in rows[:, :4] * 128:
        top, left = round(y - h / 2), round(x - w / 2)
        box = np.s_[top : round(y + h / 2) + 1, left : round(x + w / 2) + 1]
        ys, xs = np.nonzero(bright[box])
        assert [np.ptp(xs) + 1, np.ptp(ys) + 1] == pytest.approx([w, h], abs=2.5)
        covered[box] = True
    assert (bright & ~covered).sum() < 0.02 * bright.sum()


def test_hard_shapes_range_from_plain_to_lost_in_the_noise():
    peaks = []
    for seed in range(20):
        image, rows = draw_scene(128, np.random.default_rng(seed), hard=True)
        for x, y in (rows[rows[:, 4] > 0, :2] * 128).astype(int):  # A ring's centre is a hole.
            peaks.append(image[y - 1 : y + 2, x - 1 : x + 2].mean((0, 1)).max())
    faint, plain = np.quantile(peaks, [0.25, 0.95])
    assert faint < 0.38 * 255 < 0.7 * 255 < plain
