"""`train detector` and `train classifier` from start to finish, on a tiny backbone."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnxruntime
import pytest

import halfstep
from halfstep.errors import HalfstepError, HalfstepWarning
from halfstep.runtime import Session
from tests.presets.tiny import write_resnet

COLOURS = {"blue": (230, 60, 40), "red": (40, 60, 230)}


def write_photographs(root):
    """One large disc in each, whatever the picture's size and shape."""
    random = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 12)):
        for index in range(count):
            width, height = size = random.integers(120, 260, 2)
            image = random.integers(60, 140, (height, width, 3), np.uint8)
            radius = int(size.min() * random.uniform(0.25, 0.4))
            centre, (name, colour) = (
                random.integers(radius, size - radius),
                [*COLOURS.items()][index % 2],
            )
            cv2.circle(image, centre.tolist(), radius, colour, cv2.FILLED)
            for folder in (f"boxes/images/{split}", f"classes/{split}/{name}"):
                (root / folder).mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(root / folder / f"{index}.png"), image)
            (labels := root / f"boxes/labels/{split}").mkdir(parents=True, exist_ok=True)
            row = index % 2, *centre / size, *2 * radius / size
            (labels / f"{index}.txt").write_text(" ".join(map(str, row)))
    splits = {"train": "images/train", "val": "images/val", "names": [*COLOURS]}
    (root / "boxes/data.yaml").write_text(json.dumps(splits))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_photographs(root := tmp_path_factory.mktemp("presets"))
    write_resnet(root / "resnet.safetensors")
    return root


def train(root, preset, out, **options):
    data = root / ("boxes/data.yaml" if preset == "detector" else "classes")
    start = {} if "weights" in options else {"backbone": root / "resnet.safetensors"}
    return halfstep.train(preset, data, out=root / out, batch=4, **start, **options)


@pytest.fixture(scope="module")
def detector(root):
    return train(root, "detector", "detector", iterations=100, lr=0.01)


def test_the_detector_learns_and_its_file_scores_as_the_run_said(root, detector):
    assert detector.metrics.map50 > 0.8
    assert halfstep.evaluate(detector.weights, root / "boxes/data.yaml").map50 == pytest.approx(
        detector.metrics.map50
    )
    assert "resnet.safetensors" in detector.report.read_text()


def test_a_session_and_onnx_runtime_give_the_same_boxes(root, detector):
    """ONNX Runtime also decodes and suppresses, on an input that plain OpenCV made."""
    halfstep.convert(detector.weights, root / "detector.onnx", outputs="nms")
    theirs = onnxruntime.InferenceSession(root / "detector.onnx")
    (given,), ours = theirs.get_inputs(), Session(detector.weights)
    settings = halfstep.load(detector.weights).definition.preprocessing
    compared = 0
    for path in sorted(root.glob("boxes/images/val/*")):
        size = given.shape[:1:-1]
        image = cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), size)
        x = ((image - settings.mean) * settings.scale).astype(np.float32).transpose(2, 0, 1)
        rows = theirs.run(None, {given.name: x[None]})[0]
        rows, found = rows[np.argsort(-rows[:, 2])], ours.predict(image)[0].detections
        assert [each.class_id for each in found] == rows[:, 1].tolist()
        for each, row in zip(found, rows, strict=True):
            assert each.score == pytest.approx(row[2], abs=0.005)
            assert each.box == pytest.approx(row[3:].clip(0, 1) * np.tile(size, 2), abs=0.25)
        compared += len(found)
    assert compared >= 10


def test_a_session_needs_no_pytorch_for_it(root, detector):
    image = root / "boxes/images/val/0.png"
    code = (
        "import sys; sys.modules['torch'] = None; from halfstep.runtime import Session; "
        "print(Session(sys.argv[1]).predict(sys.argv[2])[0].detections[0].name)"
    )
    words = sys.executable, "-c", code, detector.weights, image
    assert subprocess.run(words, capture_output=True, text=True).stdout == "blue\n"


def test_darknets_format_is_refused_with_a_way_out(root, detector):
    with pytest.raises(HalfstepError, match=r"cannot describe layer .* as \.safetensors"):
        halfstep.convert(detector.weights, root / "detector.cfg")


def test_a_trained_detector_is_a_start_for_another(root, detector):
    again = train(root, "detector", "again", weights=detector.weights, iterations=1)
    assert again.metrics.map50 > 0.8
    with pytest.raises(HalfstepError, match="not a model that `halfstep train classifier` wrote"):
        train(root, "classifier", "wrong", weights=detector.weights)


def test_the_classifier_learns_and_resumes_exactly(root):
    whole = train(root, "classifier", "whole", iterations=40, lr=0.01, precision="fp32")
    assert whole.metrics.top1 == 1
    train(root, "classifier", "parts", iterations=15, lr=0.01, precision="fp32")
    with pytest.warns(HalfstepWarning, match="was there before"):
        parts = train(root, "classifier", "parts", iterations=40, resume=True)
    ours, theirs = (halfstep.load(run.weights).state_dict() for run in (whole, parts))
    assert all(ours[key].equal(theirs[key]) for key in ours)


def test_boxes_cannot_train_a_classifier(root):
    with pytest.raises(HalfstepError, match="Train a detector"):
        halfstep.train("classifier", root / "boxes/data.yaml", out=root / "mixed")
