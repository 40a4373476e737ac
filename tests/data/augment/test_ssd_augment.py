from dataclasses import replace
from pathlib import Path
from random import Random

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.data.augment.colour import distort_colours
from halfstep.data.augment.ssd import WHOLE, SsdAugmenter, sampled_window
from halfstep.data.images import write_image
from halfstep.data.loader import Loader
from halfstep.data.preprocess import boxes_to_image, preprocess
from halfstep.data.samples import DetectionSample, DetectionSet
from halfstep.formats.caffe.caffemodel import encode_blob
from halfstep.formats.caffe.data_layers import DEPLOY, read_mean
from halfstep.recipe import Augmentation, Change, Preprocessing, Sampler, SsdAugmentation
from tests.detection.plain_multibox import area, iou

NOISE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
CROPS = Sampler(scale=(0.3, 1), aspect=(0.5, 2), trials=20, wanted=1)


def always(low, high=None):
    return Change(probability=1, low=low, high=low if high is None else high)


def scene(*corners, difficult=False):
    """White boxes on a black 120x160 image."""
    image, boxes = np.zeros((120, 160, 3), np.uint8), []
    for left, top, right, bottom in corners:
        image[top:bottom, left:right] = 255
        boxes.append(
            [(left + right) / 320, (top + bottom) / 240, (right - left) / 160, (bottom - top) / 120]
        )
    count = len(boxes)
    flags = np.full(count, difficult), np.zeros(count, bool)
    return image, DetectionSample(
        Path("scene.png"), np.float32(boxes).reshape(-1, 4), np.arange(count), *flags
    )


def draw(settings, image, sample=None, size=(48, 64), seed=0, flip=False, preprocessing=DEPLOY):
    out = np.empty((*size, image.shape[2]), np.float32)
    rows = SsdAugmenter(settings, flip, preprocessing, Random(seed)).draw(out, image, sample)
    return out, rows


windowings = st.builds(
    SsdAugmentation,
    expansion=st.sampled_from([Change(), always(1, 3)]),
    samplers=st.sampled_from([(), (CROPS,)]),
    fit=st.sampled_from(["stretch", "letterbox", "cover", "none"]),
    canvas=st.sampled_from([None, (60, 70)]),
    short_side=st.sampled_from([None, None, (50, 90)]),
    stretch=st.sampled_from([None, None, ((0.7, 1.3), (0.7, 1.3))]),
)


@settings(max_examples=200)
@given(windowings, st.integers(0, 9999))
def test_boxes_stay_on_their_objects(windowing, seed):
    black = replace(DEPLOY, padding=(0.0,))
    out, rows = draw(
        windowing, *scene((40, 30, 110, 80)), seed=seed, flip=True, preprocessing=black
    )
    painted = np.zeros((48, 64), np.uint8)
    for x, y, w, h in rows[:, :4] * (64, 48, 64, 48):
        painted[round(y - h / 2) : round(y + h / 2), round(x - w / 2) : round(x + w / 2)] = 1
    wrong = (painted != (out[..., 0] > 127)).astype(np.uint8)
    # Rounding may move an edge by a pixel, which leaves no wrong patch two pixels thick.
    assert not cv2.erode(wrong, np.ones((2, 2), np.uint8), borderValue=0).any()


@given(st.sampled_from(["iou", "window", "object"]), st.integers(0, 9999))
def test_a_sampled_window_obeys_its_sampler(measure, seed):
    objects = [[0.1, 0.1, 0.5, 0.6], [0.7, 0.7, 0.8, 0.8]]
    sampler = replace(CROPS, measure=measure, bounds=(0.3, 0.6), trials=500)
    left, top, right, bottom = window = sampled_window([sampler], np.array(objects), Random(seed))
    assert 0 <= left < right <= 1
    assert 0 <= top < bottom <= 1
    assert 0.3**2 <= area(window) < 1
    assert 0.5 <= (right - left) / (bottom - top) <= 2
    found = []
    for box in objects:
        shared = area([*np.maximum(window[:2], box[:2]), *np.minimum(window[2:], box[2:])])
        shares = {"window": shared / area(window), "object": shared / area(box)}
        found.append(shares.get(measure, iou(window, box)))
    assert any(0.3 <= share <= 0.6 for share in found)


def test_windows_are_picked_evenly_from_all_that_were_accepted():
    samplers = [Sampler(trials=9, wanted=1), replace(CROPS, scale=(0.5, 0.5), wanted=3)]
    random, none = Random(0), np.empty((0, 4))
    whole = [area(sampled_window(samplers, none, random)) == 1 for _ in range(600)]
    assert np.mean(whole) == pytest.approx(1 / 4, abs=0.05)
    assert sampled_window([replace(CROPS, measure="iou")], none, random) is WHOLE


def test_full_coverage_is_not_lost_to_rounding():
    sampler = Sampler(scale=(0.9, 0.9), measure="object", bounds=(1, 1), trials=1)
    box = np.array([[0.3, 0.41, 0.57, 0.69]])
    assert all(sampled_window([sampler], box, Random(seed)) is not WHOLE for seed in range(50))


@pytest.mark.parametrize(("keep", "kept"), [("visible", [0, 1, 2]), ("centre", [0, 1]), (0.8, [0])])
def test_which_objects_survive_a_cut(keep, kept):
    _, sample = scene((0, 0, 40, 40), (50, 0, 90, 40), (70, 0, 110, 40), (100, 0, 140, 40))
    augmenter = SsdAugmenter(SsdAugmentation(keep=keep), False, DEPLOY, Random(0))
    objects = augmenter._kept(augmenter._objects(scene()[0], sample), (0, 0, 80, 120))
    assert objects[:, 4].tolist() == kept
    assert objects[:, 2].max() <= 80


def test_difficult_objects_can_be_left_out():
    hard = scene((40, 30, 110, 80), difficult=True)
    assert len(draw(SsdAugmentation(fit="stretch"), *hard)[1]) == 1
    assert len(draw(SsdAugmentation(fit="stretch", difficult=False), *hard)[1]) == 0


def test_the_surround_is_the_mean_and_is_not_recoloured():
    windowing = SsdAugmentation(fit="stretch", expansion=always(2), brightness=always(50))
    image = np.full((20, 20, 3), (1, 2, 3), np.uint8)
    out, _ = draw(windowing, image, size=(40, 40), preprocessing=replace(DEPLOY, mean=(10, 20, 30)))
    colours, counts = np.unique(out.reshape(-1, 3), axis=0, return_counts=True)
    assert (colours.tolist(), counts.tolist()) == ([[0, 0, 0], [43, 32, 21]], [1200, 400])


def test_the_mean_image_is_cropped_with_the_image_before_mirroring(tmp_path):
    mean = np.arange(NOISE.size, dtype=np.float32).reshape(NOISE.shape)
    (tmp_path / "mean").write_bytes(encode_blob(mean.transpose(2, 0, 1)[None]))
    preprocessing = replace(DEPLOY, mean_image=read_mean(tmp_path / "mean"), scale=0.5)
    whole = (NOISE[..., ::-1] - mean) / 2
    possible = {
        whole[top : top + 11, left : left + 14][:, ::way].tobytes()
        for top in range(2)
        for left in range(3)
        for way in (1, -1)
    }
    drawn = (
        draw(SsdAugmentation(), NOISE, None, (11, 14), seed, True, preprocessing)
        for seed in range(99)
    )
    assert {out.tobytes() for out, _ in drawn} == possible


def test_colour_changes_saturate_in_turn():
    grey = np.array([[[10] * 3, [240] * 3]], np.uint8)
    brighter_then_flatter = SsdAugmentation(brightness=always(32), contrast=always(0.5))
    for seed in range(4):
        assert distort_colours(grey, brighter_then_flatter, Random(seed))[0, :, 0].tolist() == [
            21,
            128,
        ]
    red = np.array([[[200, 0, 0]]], np.uint8)
    assert distort_colours(red, SsdAugmentation(hue=always(60)), Random(0)).tolist() == [
        [[0, 200, 0]]
    ]
    assert (
        distort_colours(red, SsdAugmentation(hue=always(-18)), Random(0)).tolist() == red.tolist()
    )
    assert distort_colours(red, SsdAugmentation(saturation=always(0)), Random(0)).tolist() == [
        [[200] * 3]
    ]
    shuffled = (
        distort_colours(red, SsdAugmentation(shuffle_channels=1), Random(seed))
        for seed in range(20)
    )
    assert {int(image.argmax()) for image in shuffled} == {0, 1, 2}


def test_inference_equals_opencvs_own_preparation():
    preprocessing = replace(DEPLOY, mean=(104, 117, 123), scale=0.25)
    expected = cv2.dnn.blobFromImage(NOISE[..., ::-1].copy(), 0.25, (30, 20), (104, 117, 123))
    np.testing.assert_array_equal(preprocess(NOISE, (20, 30), preprocessing), expected[0])


def test_a_mean_also_applies_to_darknets_resizing():
    shifted = Preprocessing(order="bgr", mean=(1, 2, 3), scale=2)
    plain = preprocess(NOISE, (20, 30), Preprocessing())[::-1] * 255
    expected = (plain - np.float32([1, 2, 3])[:, None, None]) * 2
    torch.testing.assert_close(preprocess(NOISE, (20, 30), shifted), expected)


@pytest.mark.parametrize("padding", [(1.0, 2.0, 3.0), "mirror", "repeat"])
def test_letterbox_padding(padding):
    found = preprocess(NOISE, (17, 16), replace(DEPLOY, fit="letterbox", padding=padding))
    planes, margins = NOISE[..., ::-1].transpose(2, 0, 1), ((2, 3), (0, 0))
    for plane, own, level in zip(found, planes, (1, 2, 3), strict=True):
        mode = {"mirror": {"mode": "reflect"}, "repeat": {"mode": "edge"}}
        expected = np.pad(own, margins, **mode.get(padding, {"constant_values": level}))
        np.testing.assert_array_equal(plane, expected)


@pytest.mark.parametrize("way", ["stretch", "letterbox", "cover", "none"])
def test_boxes_find_their_way_back_from_a_window(way):
    image, sample = scene((60, 40, 100, 70))
    preprocessing = replace(DEPLOY, fit=way, canvas=(100, 100), padding=(0.0,))
    rows, columns = np.nonzero(preprocess(image, (80, 80), preprocessing)[0] > 127)
    low, high = np.array([columns.min(), rows.min()]), np.array([columns.max(), rows.max()]) + 1
    seen = np.array([*(low + high) / 160, *(high - low) / 80])
    back = boxes_to_image(seen, (120, 160), (80, 80), preprocessing)
    np.testing.assert_allclose(back, sample.boxes[0], atol=0.012)


def test_batches_depend_on_the_seed_and_the_iteration_alone(tmp_path):
    image, sample = scene((40, 30, 110, 80))
    write_image(tmp_path / "scene.png", image)
    dataset = DetectionSet(("box",), [replace(sample, path=tmp_path / "scene.png")])
    windowing = SsdAugmentation(fit="stretch", samplers=(CROPS,), brightness=always(-32, 32))

    def batches(start, workers, seed=0):
        loader = Loader(
            dataset,
            (3, 32, 32),
            2,
            augmentation=Augmentation(flip=True, windowing=windowing),
            preprocessing=DEPLOY,
            seed=seed,
            iterations=4,
            workers=workers,
        )
        with loader.stream(start, 4) as stream:
            return [(batch.images.tolist(), batch.targets.tolist()) for batch in stream]

    whole = batches(0, 0)
    assert batches(2, 3) == whole[2:]
    assert whole[0] != whole[1]
    assert batches(0, 0, seed=1) != whole
