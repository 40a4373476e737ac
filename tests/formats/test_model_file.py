import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given

import halfstep
from halfstep import HalfstepError, HalfstepWarning
from halfstep.formats import records, tensor_file
from halfstep.formats.arrays import FP16, FP32, bf16, check_finite
from halfstep.formats.model_file import (
    VERSION,
    definition_from_json,
    read_model,
    write_model,
)
from halfstep.network.tensors import to_arrays, to_tensors
from halfstep.training.checkpoint import Checkpoint, write_checkpoint
from tests.formats.cfgs import any_cfg, detector, parse, random_weights

DETECTOR = replace(parse(detector()), names=("Käfer", "犬"))
FIXTURES = Path(__file__).parents[1] / "fixtures/formats"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@given(any_cfg())
def test_any_definition_survives_json(text):
    definition = parse(text)
    data = json.loads(json.dumps(records.to_json(definition), allow_nan=False))
    assert definition_from_json(data, "file") == definition


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [FP32, FP16, bf16()])
def test_a_file_carries_its_definition_names_and_rounded_tensors(path, dtype):
    weights = random_weights(DETECTOR.graph, seen=2**40)
    write_model(path, DETECTOR, weights, dtype)
    rounded = {
        key: x.to(getattr(torch, dtype.name)) for key, x in to_tensors(weights.tensors).items()
    }
    torch.testing.assert_close(safetensors.torch.load_file(path), rounded, rtol=0, atol=0)

    net = halfstep.load(path)
    assert (net.definition, net.seen) == (DETECTOR, 2**40)
    widened = {key: tensor.float() for key, tensor in rounded.items()}
    torch.testing.assert_close(net.state_dict(), widened, rtol=0, atol=0)


def test_what_does_not_fit_fp16_is_kept_in_fp32_and_listed(path):
    weights = random_weights(DETECTOR.graph)
    weights.tensors["0.norm.running_var"][2] = 70_000
    weights.tensors["1.conv.weight"] *= 1e-7
    with pytest.warns(HalfstepWarning, match=r"float16: 0\.norm\.running_var, 1\.conv\.weight\.$"):
        write_model(path, DETECTOR, weights, FP16)
    wide = {key: t for key, t in read_model(path)[1].tensors.items() if t.dtype == FP32}
    assert list(wide) == ["0.norm.running_var", "1.conv.weight"]
    assert all(np.array_equal(tensor, weights.tensors[key]) for key, tensor in wide.items())


@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
@pytest.mark.parametrize("precision", ["fp16", "bfloat16"])
def test_a_16_bit_file_of_a_deep_and_narrow_net_is_at_most_52_percent(shared, tmp_path, precision):
    model = shared / "data/darknet/pretrained/yolo-fastest-1.1/yolo-fastest-1.1"
    net = halfstep.load(f"{model}.cfg", f"{model}.weights")
    net.save(wide := tmp_path / "wide.safetensors")
    net.save(narrow := tmp_path / "narrow.safetensors", precision)
    assert narrow.stat().st_size <= 0.52 * wide.stat().st_size


def test_a_version_1_file_still_opens():
    net = halfstep.load(FIXTURES / "model-v1.safetensors")
    assert (net.definition, net.seen) == (DETECTOR, 640)
    expected = safetensors.torch.load_file(FIXTURES / "model-v1.safetensors")
    assert torch.equal(net.state_dict()["4.conv.weight"], expected["4.conv.weight"].float())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: tensor_file.write(path, "model", VERSION + 1, {}, {}), "Upgrade Halfstep"),
        (lambda path: tensor_file.write(path, "table", 1, {}, {}), "it is a table file"),
        (
            lambda path: tensor_file.write(path, "model", 1, {"definition": "?"}, {}),
            "cannot be read",
        ),
        (
            lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path),
            "no Halfstep header",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.unlink(), "cannot read it"),
    ],
)
def test_a_file_that_is_no_model_is_refused(path, write, message):
    write_model(path, DETECTOR, random_weights(DETECTOR.graph))
    write(path)
    with pytest.raises(HalfstepError, match=f"model.safetensors: .*{message}"):
        read_model(path)


@pytest.mark.parametrize("dtype", [FP32, FP16, bf16()])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_no_type_hides_a_value_that_is_not_finite(dtype, value):
    largest = ml_dtypes.finfo(dtype).max
    check_finite({"w": np.array([-largest, -0.0, largest], dtype)}, "file")
    with pytest.raises(HalfstepError, match="tensor w holds NaN or infinity"):
        check_finite({"w": np.array([-1, value, 1], dtype)}, "file")


def test_a_checkpoint_serves_as_a_model(path):
    weights = random_weights(DETECTOR.graph, seen=64)
    write_checkpoint(path, Checkpoint(DETECTOR, weights, 16, {"momentum": torch.ones(3)}))
    net = halfstep.load(path)
    assert (net.definition, net.seen) == (DETECTOR, 64)
    torch.testing.assert_close(net.weights().tensors, weights.tensors, rtol=0, atol=0)


def test_a_missing_tensor_is_named(path):
    weights = random_weights(DETECTOR.graph)
    del weights.tensors["4.conv.bias"]
    write_model(path, DETECTOR, weights)
    with pytest.raises(HalfstepError, match=r"4\.conv\.bias"):
        read_model(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"kind": "Pool"', '"kind": "Fourier"', "unknown operation 'Fourier'"),
        ('"groups": 1', '"tiles": 1', "Conv has no field 'tiles'"),
        ('"groups": 1', '"groups": "1"', "expected int"),
        ('"groups": 1', '"groups": 0', "a bad Graph"),
        ('"function": "leaky"', '"function": "new"', "found 'new'"),
        ('"filters": 14', '"filters": 15', "layer 5"),
    ],
)
def test_a_definition_is_checked_on_the_way_in(old, new, message):
    text = json.dumps(records.to_json(DETECTOR))
    with pytest.raises(HalfstepError, match=message):
        definition_from_json(json.loads(text.replace(old, new)), "file")


def test_tensors_may_share_memory_and_have_any_layout(path):
    base = torch.randn(2, 3, 4, 5)
    tensors = {"a": base, "b": base, "c": base[1], "d": base.to(memory_format=torch.channels_last)}
    tensor_file.write(path, "checkpoint", 1, {"step": 3}, to_arrays(tensors))
    header, read = tensor_file.read(path, "checkpoint", 2)
    assert header == {"step": 3}
    torch.testing.assert_close(to_tensors(read), tensors, rtol=0, atol=0)
