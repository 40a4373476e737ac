"""A page says what its scores were taken on."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from halfstep.data.images import write_image
from halfstep.data.samples import ClassificationSet
from halfstep.training.datasets import count_shared
from tests.report import logs
from tests.training import tiny


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.detector(Path())
    return sorted(Path("shapes/images").glob("*.jpg"))


def page_of(cli, data, model="tiny.cfg", *more):
    finished = cli("train", model, data, *more, "--iterations", 2, "-p", "fp32", "--out", "run")
    assert finished.code == 0, finished.err
    return " ".join(re.sub("<[^>]+>", " ", Path("run/report.html").read_text()).split())


def data_of(**lists):
    for key, paths in lists.items():
        Path(f"{key}.txt").write_text("\n".join(map(str, paths)))
    Path("o.data").write_text("classes=4\n" + "".join(f"{key}={key}.txt\n" for key in lists))
    return "o.data"


@pytest.mark.parametrize(
    ("valid", "expected"),
    [
        (None, "is 8 training images"),
        (slice(2, 6), "is 4 training images"),
        (slice(6, 12), "is 6 images, 2 of them training images"),
    ],
)
def test_training_images_are_never_called_held_out(cli, images, valid, expected):
    data = data_of(train=images[:8], **({"valid": images[valid]} if valid else {}))
    page = page_of(cli, data, "tiny.cfg", "--no-holdout")
    assert expected in page
    assert not re.search("held.out", page)


def test_unreadable_images_are_counted_and_named(cli, images):
    images[9].write_bytes(b"damaged")
    page = page_of(cli, data_of(train=images[:8], valid=images[8:12]))
    assert "on held-out images" in page
    assert "It leaves out 1 of the 4 images, which are unreadable" in page
    assert f"left out of the score {images[9]}" in page


def test_images_of_an_unknown_class_or_format_are_counted(cli, images):
    for level, name in enumerate(["train/a", "train/b", "val/a", "val/b", "val/c"]):
        write_image(f"set/{name}/1.png", np.full((28, 28, 3), level, np.uint8))
    Path("ab.names").write_text("a\nb\n")
    Path("set/val/a/2.heic").write_bytes(b"")
    page = page_of(cli, "set", "mlp", "--names", "ab.names")
    assert "classes that the model lacks: 1." in page
    assert "a format that Halfstep does not read: 1." in page


def test_links_copies_and_equal_pixels_are_the_same_image(images):
    def of(each):
        return ClassificationSet(("a",), each, np.zeros(len(each), np.int64))

    Path("link.jpg").symlink_to(images[0])
    copy, other = shutil.copy(images[1], "."), shutil.copy(images[9], images[2].name)
    assert count_shared(of(images[:8]), of(["link.jpg", copy, other])) == 2
    pixels = np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1)
    assert count_shared(of(pixels[:4]), of(pixels[3:])) == 1


def test_a_log_without_the_count_goes_by_its_checksums(tmp_path):
    checksums = {"network": 1, "training": 2, "held_out": 2}
    assert "training images" in logs.history(tmp_path, logs.records(checksums=checksums)).caveats[0]
    assert not logs.history(tmp_path, logs.records()).caveats
