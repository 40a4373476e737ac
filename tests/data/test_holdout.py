import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from halfstep import HalfstepWarning
from halfstep.data.duplicates import copies_among, fingerprint_of
from halfstep.data.holdout import find_again, hold_out
from halfstep.data.images import write_image
from halfstep.data.samples import ClassificationSet
from halfstep.data.synthetic import draw_scene


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 1), np.uint8)


def set_of(images, labels=None):
    labels = np.zeros(len(images), np.int64) if labels is None else np.array(labels)
    return ClassificationSet(tuple(map(str, range(labels.max() + 1))), images, labels)


def held(images, labels=None):
    training, held_out = hold_out(set_of(images, labels), "set")
    assert len(training) + len(held_out) == len(images)
    return {x.tobytes() if isinstance(x, np.ndarray) else x for x in held_out.images}


def scene(number, size=96):
    return draw_scene(size, np.random.default_rng(number))[0]


def test_a_fifth_is_held_out_whatever_the_order_and_stays_when_images_are_added():
    images = noise(900)
    first = held(images[:300])
    assert len(first) / 300 == pytest.approx(0.2, abs=0.05)
    assert held(images[:300][::-1]) == first
    assert held(images) & {x.tobytes() for x in images[:300]} == first


@pytest.mark.parametrize("seed", range(5))
def test_every_class_is_on_both_sides(seed):
    counts = [1, 2, 3, 5, 10, 40]
    labels = np.repeat(np.arange(len(counts)), counts)
    _, held_out = hold_out(set_of(noise(len(labels), seed), labels), "set")
    found = np.bincount(held_out.labels, minlength=len(counts))
    assert found[0] == 0
    assert all(0.1 * n <= k <= max(0.4 * n, 1) for n, k in zip(counts[1:], found[1:], strict=True))


def test_copies_stay_with_their_original_and_do_not_move_it(tmp_path):
    originals = [tmp_path / f"{number}.png" for number in range(30)]
    copies = {}
    for number, path in enumerate(originals):
        write_image(path, scene(number))
        pixels = cv2.imread(str(path))
        copies[path] = [tmp_path / f"{kind}-{number}.jpg" for kind in ("same", "saved", "small")]
        same, saved, small = copies[path]
        shutil.copy(path, same)
        cv2.imwrite(str(saved), pixels, [cv2.IMWRITE_JPEG_QUALITY, 50])
        cv2.imwrite(str(small), cv2.resize(pixels, (64, 48)))
    before = held(originals)
    after = held([*originals, *(copy for each in copies.values() for copy in each)])
    assert after == before | {copy for path in before for copy in copies[path]}


def test_photographs_are_told_apart_and_their_copies_are_not(shared, tmp_path):
    folders = ("bccd/JPEGImages", "coco/val2017")
    files = [x for name in folders for x in sorted((shared / "data/datasets" / name).iterdir())[:8]]
    large = []
    for at, file in enumerate(files[6:10]):
        large.append(tmp_path / f"{at}.jpg")
        cv2.imwrite(str(large[-1]), cv2.resize(cv2.imread(str(file)), (1601, 1203)))
    groups = copies_among([fingerprint_of(path) for path in files + large])
    assert groups == [[at, at + 10] if 6 <= at < 10 else [at] for at in range(16)]


def test_a_fixed_camera_still_gets_a_split_and_a_warning():
    frames = np.repeat(scene(0, 48)[None], 20, 0)
    frames[np.arange(20), 0, np.arange(20)] = 255
    with pytest.warns(HalfstepWarning, match="look alike"):
        assert 2 <= len(held(frames)) <= 6


def test_too_few_pictures_are_not_split():
    assert hold_out(set_of(noise(4)), "set") is None
    assert hold_out(set_of(noise(1).repeat(9, 0)), "set") is None


def test_unreadable_files_stay_in_training(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(20)]
    for number, path in enumerate(files[:-1]):
        write_image(path, scene(number, 24)) if number < 10 else path.write_text(str(number))
    assert held(files) == held(files[:10]) != set()


def test_the_part_is_found_again_by_content_and_only_in_its_own_data(tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(files):
        write_image(path, scene(number, 24))
    _, held_out = hold_out(set_of(files[:30]), "set")
    moved = {Path(shutil.move(x, x.with_stem(f"new{x.stem}"))): x for x in files}
    training, again = find_again(set_of(list(moved)), held_out.digests)
    assert [moved[path] for path in again.images] == held_out.images
    assert len(training) == 40 - len(held_out)
    assert find_again(set_of([*list(moved)[30:], again.images[0]]), held_out.digests) is None
