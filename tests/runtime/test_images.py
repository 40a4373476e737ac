"""ONNX files that say how they are fed: `predict`, `eval`, `convert`, and the other commands."""

import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import halfstep
from halfstep import HalfstepError
from halfstep.data.images import write_image
from halfstep.fast_path import relative_error
from halfstep.runtime import Session
from tests.cli.conftest import cli
from tests.formats.onnx.reading.graphs import in_onnx_runtime, model_of, noise
from tests.training import tiny

__all__ = ["cli"]

pytestmark = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures/formats"
PICTURES = list(np.random.default_rng(0).integers(0, 256, (3, 40, 80, 3), np.uint8))


def table(predictions):
    rows = [
        (at, x.class_id, x.score, *x.box) for at, p in enumerate(predictions) for x in p.detections
    ]
    return np.array(sorted(rows, key=lambda row: (*row[:2], -row[2])))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    torch.manual_seed(0)
    cfg, data = tiny.detector(folder := tmp_path_factory.mktemp("detector"))
    net = halfstep.load(cfg, names=data.with_suffix(".names"))
    net.save(folder / "model.safetensors")
    for outputs in ("decoded", "raw", "nms"):
        net.save(folder / f"{outputs}.onnx", outputs=outputs)
    return folder, data


@pytest.mark.parametrize("file", ["decoded.onnx", "nms.onnx", "model.safetensors"])
def test_a_detector_finds_what_its_source_finds(detector, file):
    engine = halfstep.compile(halfstep.load(detector[0] / "model.safetensors"), "fp32")
    expected = engine.predict(PICTURES)
    found = Session(detector[0] / file, precision="fp32").predict(PICTURES)
    assert len(table(expected)) > 3
    np.testing.assert_allclose(table(found), table(expected), atol=1e-2)
    assert found[0].detections[0].name == expected[0].detections[0].name


def test_a_file_of_the_first_release_is_understood():
    engine = halfstep.compile(halfstep.load(FIXTURES / "model-v1.safetensors"), "fp32")
    expected = engine.predict(PICTURES, threshold=0.05)
    found = Session(FIXTURES / "model-v1.onnx", precision="fp32").predict(PICTURES, threshold=0.05)
    assert len(table(expected))
    np.testing.assert_allclose(table(found), table(expected), atol=1e-2)


def test_a_classifier_keeps_its_names_and_preprocessing(tmp_path):
    net = halfstep.load("cnn", names=list("abcdefghij"))
    net.save(tmp_path / "net.onnx")
    (expected,) = halfstep.compile(net, "fp32").predict(PICTURES[0])
    (found,) = halfstep.compile(halfstep.load(tmp_path / "net.onnx"), "fp32").predict(PICTURES[0])
    assert [x.name for x in found.classes] == [x.name for x in expected.classes]
    assert found.classes[0].score == pytest.approx(expected.classes[0].score, abs=1e-5)


def exported(rows, shape="1,3,32,32", **metadata):
    """As Ultralytics writes a file. It gives `rows` whatever the image."""
    body = (
        "c = Conv(images, w)  m = GlobalAveragePool(c)  r = Reshape(m, to)  output0 = Add(r, rows)"
    )
    constants = {"w": np.zeros((1, 3, 1, 1), np.float32), "rows": np.float32([rows])}
    model = model_of(
        f"(float[{shape}] images) => (output0) {{ {body} }}", to=[0, 1, 1], **constants
    )
    known = {"names": "{0: 'cat', 1: \"dog's\"}", "stride": "32", "imgsz": "[32, 32]"}
    onnx.helper.set_model_props(model, known | metadata)
    return model.SerializeToString()


# An 80x40 picture lies in rows 8 to 24 of the input, at 0.4 times its size.
CENTRES = [
    [16, 16, 8, 4, 0.3, 0.9],
    [16, 16, 8, 4.2, 0, 0.8],
    [4, 12, 4, 4, 0.5, 0],
    [9, 9, 2, 2, 0.2, 0],
]
CORNERS = [[12, 14, 20, 18, 0.9, 1], [2, 10, 6, 14, 0.5, 0], [0] * 6]
EXPORTS = {
    "columns": exported(np.transpose(CENTRES), task="detect"),
    "free sizes": exported(np.transpose(CENTRES), "N,3,H,W", task="detect"),
    "fixed batch": exported(np.transpose(CENTRES), "2,3,32,32", task="detect"),
    "key points": exported(np.transpose([[*row, 7, 7] for row in CENTRES]), task="pose"),
    "objectness": exported([[*row[:4], 1, *row[4:]] for row in CENTRES * 2]),
    "nms": exported(CORNERS, task="detect", args="{'nms': True}"),
    "end to end": exported(CORNERS, task="detect", end2end="True"),
}
BOXES = [[0, 0, 0.5, 5, 5, 15, 15], [0, 1, 0.9, 30, 15, 50, 25]]


@pytest.mark.parametrize("form", EXPORTS)
def test_ultralytics_detectors(form):
    found = Session(EXPORTS[form]).predict(PICTURES)
    assert [x.name for x in found[2].detections] == ["dog's", "cat"]
    np.testing.assert_allclose(table(found[2:]), BOXES, atol=1e-3)


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_a_converted_ultralytics_detector_finds_the_same(tmp_path, cli, suffix):
    (tmp_path / "yolo.onnx").write_bytes(EXPORTS["free sizes"])
    write_image(tmp_path / "picture.png", PICTURES[0])
    out = tmp_path / f"out.{suffix}"
    assert cli("convert", tmp_path / "yolo.onnx", "-o", out).code == 0
    (found,) = cli(
        "predict", out, tmp_path / "picture.png", "--threshold", 0.4, "--no-draw", "--json"
    ).json
    assert [x["name"] for x in found["detections"]] == ["dog's", "cat"]
    np.testing.assert_allclose(found["detections"][0]["box"], BOXES[1][3:], atol=0.05)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"task": "obb"}, "cannot read 'obb'"),
        ({"task": "detect", "names": "__import__('os')"}, "metadata does not fit"),
        ({"task": "detect", "names": str(list("abc"))}, "cannot hold boxes of 3 classes"),
        ({"halfstep": '{"version": 2}'}, "Upgrade Halfstep"),
    ],
)
def test_metadata_that_is_not_understood_stops_only_predict(metadata, message):
    session = Session(exported(np.transpose(CENTRES), **metadata))
    assert session.run(None, {"images": noise(1, 3, 32, 32)})[0].shape == (1, 6, 4)
    with pytest.raises(HalfstepError, match=message):
        session.predict(PICTURES)


def test_an_exported_detector_is_not_trained(detector, cli, tmp_path):
    folder, data = detector
    finished = cli("train", folder / "decoded.onnx", data, "--iterations", 1, "--out", tmp_path)
    assert (finished.code, "can be run but not trained" in finished.err) == (2, True)
    with pytest.raises(HalfstepError, match="cannot get another number of classes"):
        halfstep.load(folder / "decoded.onnx", classes=9)


def test_eval_scores_a_file_as_its_source(detector, cli):
    folder, data = detector
    ours, theirs = (
        cli("eval", folder / file, data, "-p", "fp32", "--iou", 0.1, "--json").json
        for file in ("decoded.onnx", "model.safetensors")
    )
    assert ours["map"] == pytest.approx(theirs["map"], abs=1e-4)
    assert theirs["map"] > 0
    refused = cli("eval", folder / "raw.onnx", data)
    assert (refused.code, "--outputs decoded" in refused.err) == (2, True)


@pytest.fixture
def foreign(tmp_path):
    text = """(float[N,16,H,W] x, int64[1] k) => (top, places) {
        a = Conv(x, w)  b = Softsign(a)  c = Conv(b, w)  top, places = TopK(c, k) }"""
    onnx.save(model_of(text, w=(16, 16, 1, 1)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_commands_on_a_file_with_foreign_nodes(foreign, cli):
    report = cli("inspect", foreign, "--json").json
    assert report["parameters"] == 256
    assert report["multiply_adds"] == 2 * 256 * 320**2
    assert {"Softsign", "TopK"} < {x["kind"] for x in report["layers"] if x["reason"]}
    assert "in ONNX Runtime" in cli("inspect", foreign).out
    rows = cli("bench", foreign, "--seconds", 0, "-p", "int16", "--json").json["results"]
    assert [row["precision"] for row in rows] == ["fp32", "int16"]
    assert (
        "1 Softsign, 1 TopK"
        in cli("convert", foreign, "-o", foreign.with_suffix(".safetensors")).err
    )
    write_image(picture := foreign.with_suffix(".png"), PICTURES[0])
    assert "does not say how its images" in cli("predict", foreign, picture).err


def test_load_and_compile_take_what_the_file_takes(foreign):
    net, k = copy.deepcopy(halfstep.load(foreign)), torch.tensor([2])
    engine = halfstep.compile(net)
    for x in (torch.rand(1, 16, 8, 8), torch.rand(2, 16, 5, 9, dtype=torch.float64)):
        top, places = in_onnx_runtime(foreign, {"x": x.float().numpy(), "k": k.numpy()})
        assert torch.equal(net(x, k=k)[1], torch.from_numpy(places))
        assert relative_error(engine({"k": k, "x": x})[0], top) < 5e-3
    with pytest.raises(HalfstepError, match="one tensor for each"):
        net(x, k, x=x)


def test_a_file_becomes_layers_and_is_saved(shared, tmp_path):
    net, x = halfstep.load(shared / "data/onnx/version-RFB-320.onnx"), torch.rand(1, 3, 240, 320)
    halfstep.compile(net, "fp32").save(tmp_path / "net.safetensors")
    for pair in zip(halfstep.load(tmp_path / "net.safetensors")(x), net(x), strict=True):
        assert relative_error(*pair) < 1e-4
