import colorsys
from itertools import count, cycle, repeat
from pathlib import Path
from random import Random

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.data.augment.classifier import ClassifierAugmenter, smooth_labels
from halfstep.data.augment.colour import blur_and_noise, recolour_bytes, recolour_floats
from halfstep.data.augment.detector import DetectorAugmenter
from halfstep.data.augment.jitter import Margins, Placement, Span, paint, random_margins
from halfstep.data.box_labels import box_from_corners
from halfstep.data.samples import DetectionSample
from halfstep.recipe import Augmentation, Preprocessing

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)


def scene(class_id, corners=(30, 20, 70, 50), size=(90, 120), crowd=False):
    """A rectangle on black, whose colour tells its class."""
    left, top, right, bottom = corners
    image = np.zeros((*size, 3), np.uint8)
    image[top:bottom, left:right] = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255,) * 3][class_id]
    boxes = np.array([box_from_corners(*corners, size)], np.float32)
    return image, DetectionSample(Path(), boxes, *map(np.array, ([class_id], [False], [crowd])))


def detect(samples, seed, size=(96, 128), letterbox=False, **chosen):
    return DetectorAugmenter(size, Augmentation(**chosen), letterbox, Random(seed)).draw(samples)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([(96, 128), (160, 96), (64, 64)]),
    letterbox=st.booleans(),
    jitter=st.sampled_from([0, 0.1, 0.3]),
    resize=st.sampled_from([1, 1.5, 0.7]),
    mosaic=st.booleans(),
    mosaic_bound=st.booleans(),
)
def test_boxes_follow_their_pixels(seed, size, letterbox, **chosen):
    scenes = [
        scene(0),
        scene(1, (5, 60, 40, 110), (120, 80)),
        scene(2, (70, 0, 120, 40)),
        scene(3, (100, 90, 190, 150), (200, 300)),
    ]
    image, rows = detect(iter(scenes), seed, size, letterbox, flip=True, **chosen)
    colours = (image > 127) @ [1, 2, 4]
    for class_id, colour in enumerate([1, 2, 4, 7]):
        ys, xs = np.nonzero(colours == colour)
        boxes = rows[rows[:, 4] == class_id, :4] * np.tile(size[::-1], 2)
        if len(boxes) and len(xs):
            [(x, y, w, h)] = boxes
            painted = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert [x - w / 2, y - h / 2, x + w / 2, y + h / 2] == pytest.approx(painted, abs=1)
        else:  # At most a sliver has pixels and no box, or the reverse.
            assert not len(xs) or min(np.ptp(xs), np.ptp(ys)) < 1
            assert not len(boxes) or boxes[0, 2:].min() < 2


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_crop_is_opencvs_resize_of_the_window(mirrored):
    across, down = Span.showing(Margins(5, 9), 64, 40), Span.showing(Margins(3, 0), 48, 30)
    canvas, _ = paint(NOISE, Placement(across, down, mirrored), (30, 40))
    window = (NOISE[:, ::-1] if mirrored else NOISE)[3:, 5:-9]
    assert np.abs(canvas.astype(int) - cv2.resize(window, (40, 30))).max() <= 1


def test_letterbox_keeps_the_aspect_and_pads_with_the_mean_colour():
    image, sample = scene(0, (0, 0, 60, 60), (60, 120))
    canvas, rows = detect(iter([(image, sample)]), 0, (64, 64), letterbox=True)
    assert rows.tolist() == [[0.25, 0.5, 0.5, 0.5, 0]]
    assert np.abs(canvas[np.r_[:16, 48:64]] - np.array([127.5, 0, 0])).max() <= 1


@pytest.mark.parametrize(
    ("chosen", "low", "high"),
    [({"jitter": 0.2}, -200, 200), ({"resize": 2}, -500, 250), ({"resize": 0.5}, -500, 0)],
)
def test_margins_span_darknets_ranges(chosen, low, high):
    draws = [
        random_margins((1000, 1000), (64, 64), Augmentation(**chosen), False, Random(seed))
        for seed in range(400)
    ]
    assert [np.min(draws), np.max(draws)] == pytest.approx([low, high], abs=8)


def test_a_jitter_that_makes_sides_cross_still_gives_boxes_inside_the_input():
    rows = np.concatenate([detect(repeat(scene(0)), seed, jitter=0.9)[1] for seed in range(200)])
    assert ((rows[:, :4] > 0) & (rows[:, :4] <= 1)).all()


@pytest.mark.parametrize(
    ("chosen", "taken"),
    [({"mosaic": True}, 4), ({"mixup": True}, 2), ({"mosaic": True, "mixup": True}, 4)],
)
def test_half_of_the_images_are_mixtures(chosen, taken):
    counts = []
    for seed in range(200):
        counter = count()
        detect((scene(0) for _ in counter), seed, (16, 16), **chosen)
        counts.append(next(counter))
    assert set(counts) == {1, taken}
    assert 80 < counts.count(taken) < 120


def test_mixup_is_the_mean_with_both_sets_of_boxes():
    image, rows = detect(iter([scene(0), scene(1)]), 1, (90, 120), mixup=True)
    assert (image[30, 40].tolist(), sorted(rows[:, 4])) == ([128, 128, 0], [0, 1])


def test_a_mosaics_tiles_slide_past_their_padding_to_the_cut():
    wide = scene(0, (0, 0, 120, 30), (30, 120))
    _, rows = detect(repeat(wide), 1, (64, 64), letterbox=True, mosaic=True)
    tops, bottoms = rows[:, 1] - rows[:, 3] / 2, rows[:, 1] + rows[:, 3] / 2
    assert len(rows) == 4
    assert tops.max() == pytest.approx(bottoms.min())


@pytest.mark.parametrize(("bound", "overlap"), [(True, 0), (False, 8)])
def test_mosaic_bound_stops_a_box_that_pokes_out_of_its_image_at_the_cut(bound, overlap):
    image, poking = scene(0, (0, 0, 120, 45), (30, 120))
    _, rows = detect(repeat((image, poking)), 1, (64, 64), True, mosaic=True, mosaic_bound=bound)
    tops, bottoms = rows[:, 1] - rows[:, 3] / 2, rows[:, 1] + rows[:, 3] / 2
    assert 64 * (bottoms.min() - tops.max()) == pytest.approx(overlap, abs=1e-3)


def test_crowds_specks_and_boxes_past_the_limit_are_not_trained_on():
    assert not len(detect(repeat(scene(0, crowd=True)), 0)[1])
    assert not len(detect(repeat(scene(0, (5, 5, 7, 50))), 0, (32, 32))[1])
    assert len(detect(repeat(scene(0)), 1, mixup=True, max_boxes=1)[1]) == 1


def in_hsv(change):
    pixels = [colorsys.rgb_to_hsv(*pixel) for pixel in NOISE.reshape(-1, 3) / 255]
    return np.reshape([colorsys.hsv_to_rgb(*change(*pixel)) for pixel in pixels], NOISE.shape)


@pytest.mark.parametrize(("hue", "s", "v"), [(18 / 179, 1.4, 0.7), (-18 / 179, 0.7, 1.4)])
def test_a_detectors_colour_saturates_and_its_hue_stops_at_zero(hue, s, v):
    image = NOISE.copy()
    recolour_bytes(image, hue, s, v)
    turn = hue * 179 / 180
    expected = in_hsv(lambda a, b, c: (max(a + turn, 0) % 1, min(b * s, 1), min(c * v, 1)))
    # 8-bit hue has steps of 2°, or 8.5 levels; a few reds round up to 360° and so to 0°.
    assert np.quantile(np.abs(image - 255 * expected), 0.99) < 5


@pytest.mark.parametrize(("hue", "s", "v"), [(0.1, 1.4, 0.7), (-0.1, 0.7, 1.4)])
def test_a_classifiers_hue_wraps(hue, s, v):
    image = NOISE.astype(np.float32) / 255
    recolour_floats(image, hue, s, v)
    expected = in_hsv(lambda a, b, c: ((a + hue) % 1, b * s, c * v)).clip(0, 1)
    assert np.allclose(image, expected, atol=1e-4)


def test_grey_images_take_only_the_exposure():
    image = np.full((2, 2, 1), 100, np.uint8)
    recolour_bytes(image, 0.1, 1.5, 1.2)
    assert (image == 120).all()


def degraded(image, seed, **chosen):
    image = image.copy()
    blur_and_noise(image, np.array([[8.0, 4, 48, 44]]), Augmentation(**chosen), Random(seed))
    return image


def test_blur_is_none_or_the_background_or_capped_by_the_smallest_box():
    background = cv2.GaussianBlur(NOISE, (17, 17), 0)
    background[4:44, 8:48] = NOISE[4:44, 8:48]
    expected = {
        image.tobytes() for image in (NOISE, background, cv2.GaussianBlur(NOISE, (5, 5), 0))
    }
    assert {degraded(NOISE, seed, blur=30).tobytes() for seed in range(20)} == expected


def test_noise_is_the_positive_half_of_a_gaussian_on_half_of_the_images():
    images = [degraded(np.zeros_like(NOISE), seed, noise=20) for seed in range(60)]
    noisy = np.array([image for image in images if image.any()], float)
    assert 20 < len(noisy) < 40
    assert np.sqrt(2 * np.mean(noisy**2)) == pytest.approx(20, rel=0.02)


def classify(samples, seed, **chosen):
    out, target = np.empty((32, 32, 3), np.float32), np.zeros(3, np.float32)
    augmenter = ClassifierAugmenter((32, 32), Augmentation(**chosen), Preprocessing(), Random(seed))
    augmenter.draw(samples, out, target)
    return out, target


@pytest.mark.parametrize("mixture", ["mixup", "cutmix", "mosaic"])
def test_a_classifiers_targets_are_the_shares_of_the_pixels(mixture):
    plain = [(np.full((9, 9, 3), 255 * np.eye(3)[k], np.uint8), k) for k in range(3)]
    draws = [classify(cycle(plain), seed, **{mixture: True}) for seed in range(40)]
    for image, target in draws:
        assert target == pytest.approx(image.mean(axis=(0, 1)), abs=1e-6)
    assert 10 < sum(target[0] < 1 for _, target in draws) < 30


def test_a_classifiers_crop_is_a_window_at_the_drawn_scale():
    ramps = np.dstack([*np.meshgrid(np.arange(200), np.arange(100)), np.ones((100, 200))])
    lefts = []
    for seed in range(30):
        image, _ = classify(repeat((ramps.astype(np.uint8), 0)), seed, crop_range=(50, 50))
        assert 255 * (image[-1, -1] - image[0, 0]) == pytest.approx([62, 62, 0], abs=1.01)
        lefts.append(255 * image[0, 0, 0])
    assert min(lefts) < 20 < 116 < max(lefts)


def test_a_classifiers_rotation_and_stretch_stay_in_range():
    ramps = np.dstack([*np.meshgrid(np.arange(250), np.arange(250)), np.ones((250, 250))])

    def diagonal_steps(**chosen):
        sample = repeat((ramps.astype(np.uint8), 0))
        images = [classify(sample, seed, crop_range=(40, 40), **chosen)[0] for seed in range(60)]
        return np.array([image[20, 20, :2] - image[12, 12, :2] for image in images]).T

    x, y = diagonal_steps(angle=20)
    assert 17 < np.abs(np.degrees(np.arctan2(y, x)) - 45).max() < 21.5
    x, y = diagonal_steps(aspect=1.5)
    assert [(x / y).min(), (x / y).max()] == pytest.approx([1 / 1.5, 1.5], rel=0.08)


def test_label_smoothing_spreads_over_the_other_classes():
    assert smooth_labels(np.float32([[0, 1, 0]]), 0.1)[0] == pytest.approx([0.05, 0.9, 0.05])
