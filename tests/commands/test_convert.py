import sys

import pytest
import torch

import halfstep
from tests.formats import cfgs
from tests.formats.onnx.files import assert_near, run

LENET = "data/caffe/pretrained/lenet/lenet"


def test_darknet_survives_a_trip_through_every_format(cli, model, tmp_path):
    for name in ("a.cfg", "a.weights"):
        assert cli("convert", model, "-o", tmp_path / name).code == 0
    words = (tmp_path / "a.cfg", "-w", tmp_path / "a.weights", "-o", tmp_path / "b.safetensors")
    assert cli("convert", *words).code == 0
    found = cli("convert", tmp_path / "b.safetensors", "-o", tmp_path / "c.onnx", "--json").json
    assert found["bytes"] == (tmp_path / "c.onnx").stat().st_size
    assert found["products"] == {"fp32": 6}
    assert max(found["difference"].values()) < 1e-5
    x = torch.rand(5, 1, 28, 28)
    assert_near(run(tmp_path / "c.onnx", x).values(), halfstep.load(model)(x))


@pytest.mark.parametrize("suffix", ["caffemodel", "safetensors", "onnx"])
def test_fp16_takes_half_the_bytes(cli, shared, tmp_path, suffix):
    source = (shared / f"{LENET}.prototxt", "-w", shared / f"{LENET}_iter_10000.caffemodel")
    full, half = (
        cli("convert", *source, "-p", name, "-o", tmp_path / f"{name}.{suffix}", "--json").json
        for name in ("fp32", "fp16")
    )
    assert 0.5 <= half["bytes"] / full["bytes"] < 0.52


@pytest.mark.parametrize("outputs", ["decoded", "raw", "nms"])
def test_the_difference_shown_is_the_files(cli, tmp_path, outputs):
    (tmp_path / "net.cfg").write_text(cfgs.detector())
    words = ("convert", tmp_path / "net.cfg", "-o", tmp_path / "net.onnx", "--outputs", outputs)
    exact, rough = (
        cli(*words, "-p", name, "--json").json["difference"] for name in ("fp32", "bf16")
    )
    assert list(exact) == (["4", "10"] if outputs == "raw" else ["boxes", "scores"])
    assert max(exact.values()) < 1e-5 < min(rough.values())
    finished = cli(*words)
    assert "difference from the source in ONNX Runtime" in finished.out
    assert "weights are random" in finished.err


def test_an_fp16_overflow_is_named(cli, model, tmp_path):
    net = halfstep.load(model)
    net.state_dict()["0.conv.weight"].mul_(1e3)
    net.state_dict()["1.conv.weight"].mul_(1e3)
    net.save(tmp_path / "big.safetensors")
    found = cli("convert", tmp_path / "big.safetensors", "-p", "fp16", "-o", tmp_path / "a.onnx")
    assert "overflow FP16, which ONNX Runtime hides on a CPU: 1" in found.err


def test_without_onnx_runtime_the_file_is_written_but_not_run(cli, model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    finished = cli("convert", model, "-o", tmp_path / "a.onnx", "--json")
    assert finished.json["difference"] is None
    assert "not installed" in finished.err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in cli("convert", model, "-o", tmp_path / "b.onnx").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.onnx -p int8", "int8 needs calibration images"),
        ("a.onnx -p int8 --calibrate nowhere", "no such file or folder"),
        ("a.onnx -p fp16 --calibrate .", "only int8 is calibrated"),
        ("a.onnx --ranges min-max", "Give --calibrate"),
        ("a.onnx --outputs nms", "no detection head"),
        ("a.onnx --threshold 0.5", "is for --outputs nms"),
        ("a.safetensors -p int8", "cannot store weights as integers"),
        ("a.safetensors --symmetric", "is for an .onnx file"),
        ("a.onnx -p fp16 --symmetric", "is for int8"),
        ("a.weights -p fp16", "FP32 only"),
        ("a.caffemodel", "came from none"),
        ("a.tflite", "the suffix picks the format"),
    ],
)
def test_a_mistake_gets_one_message_and_no_file(cli, model, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    finished = cli("convert", model, "-o", *words.split())
    assert (finished.code, finished.out) == (2, "")
    assert message in finished.err
    assert not list(tmp_path.iterdir())


def test_the_source_is_never_overwritten(cli, model):
    assert "being converted" in cli("convert", model, "-p", "fp16", "-o", model).err


def test_the_difference_comes_with_a_verdict(cli, model, data, tmp_path):
    words = ("convert", model, "-o", tmp_path / "a.onnx")
    assert "agrees with its source" in cli(*words, "-p", "fp16").out
    assert cli(*words, "--calibrate", data, "--json").json["verdict"] == "agrees"


def fragile():
    """The difference of two weights that FP16 rounds to the same number."""
    layer = torch.nn.Conv2d(3, 1, 1, bias=False)
    layer.weight.data = torch.tensor([1000.1, -1000, 0]).view(1, 3, 1, 1)
    copy = torch.nn.Conv2d(3, 3, 1, bias=False)
    torch.nn.init.ones_(copy.weight)
    engine = halfstep.compile(torch.nn.Sequential(copy, layer).eval(), "fp32")
    engine(torch.rand(1, 3, 8, 8))
    return engine


def test_a_file_that_differs_says_so_and_the_earlier_one_is_kept(tmp_path):
    (engine := fragile()).save(path := tmp_path / "a.onnx")
    good = path.read_bytes()
    with pytest.warns(halfstep.HalfstepWarning) as said:
        engine.save(path, "fp16")
    assert "differs from its source by 1," in str(said[-1].message)
    assert (tmp_path / "replaced/1/a.onnx").read_bytes() == good


def test_save_makes_the_checks_of_convert(model, tmp_path):
    net = halfstep.load(model).train()
    net.state_dict()["0.conv.weight"].mul_(1e3)
    net.state_dict()["1.conv.weight"].mul_(1e3)
    for each in (net, halfstep.compile(net, "fp32")):
        with pytest.warns(halfstep.HalfstepWarning, match="overflow FP16.*: 1"):
            each.save(tmp_path / "a.onnx", "fp16")
        with pytest.raises(halfstep.HalfstepError, match="symmetric is for int8"):
            each.save(tmp_path / "a.onnx", symmetric=True)
    with pytest.raises(halfstep.HalfstepError, match=r"for an \.onnx file"):
        net.save(tmp_path / "a.safetensors", outputs="nms")
