"""Opening ONNX files: external data, damage and the limits."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from halfstep import HalfstepError
from halfstep.formats.onnx.reading import tensors
from halfstep.formats.onnx.reading.file import OnnxFile
from tests.formats.onnx.reading.graphs import (
    assert_same,
    in_onnx_runtime,
    model_of,
    noise,
    program_of,
)

X = {"x": noise(1, 16, 6, 6)}


def conv(body="y = Conv(x, w)", **constants):
    return model_of(f"(float[1,16,6,6] x) => (y) {{ {body} }}", w=(8, 16, 3, 3), **constants)


def with_external_data(folder, location="weights.bin", **entries):
    folder.mkdir(exist_ok=True)
    model = conv()
    tensor = model.graph.initializer[0]
    (folder / "weights.bin").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("in_memory", [1 << 24, -1])
def test_an_open_file_may_be_overwritten(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(tensors, "_IN_MEMORY", in_memory)
    file = OnnxFile(with_external_data(tmp_path))
    for each in tmp_path.iterdir():
        each.write_bytes(b"")
    file.store.release()
    assert_same(file.whole(1)(X), in_onnx_runtime(conv(), X))


def test_a_model_and_its_data_may_both_be_links_into_one_folder(tmp_path):
    with_external_data(tmp_path / "blobs")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert OnnxFile(tmp_path / "snapshot/model.onnx").constants["w"].shape == (8, 16, 3, 3)


@pytest.mark.parametrize("location", ["../weights.bin", "a/../../weights.bin", "{}", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    outside = with_external_data(tmp_path).with_name("weights.bin")
    path = with_external_data(tmp_path / "inner", location.format(outside))
    path.with_name("link.bin").symlink_to(outside)
    with pytest.raises(HalfstepError, match=r"model.onnx: tensor 'w'.*outside the model's folder"):
        OnnxFile(path)


def test_external_data_in_a_subgraph_is_checked_too(tmp_path):
    model = onnx.load(with_external_data(tmp_path, "../weights.bin"), load_external_data=False)
    branch = model.graph
    outer = model_of("(float[1,16,6,6] x, bool c) => (z) { z = Identity(x) }")
    branch.ClearField("input")
    node = onnx.helper.make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch)
    outer.graph.node[0].CopyFrom(node)
    (tmp_path / "model.onnx").write_bytes(outer.SerializeToString())
    with pytest.raises(HalfstepError, match="outside the model's folder"):
        OnnxFile(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other.bin"}, "has no such file"),
        ({"offset": 8}, "weights.bin: it is cut off"),
        ({"length": 12}, "wrong offset or length"),
        ({"offset": "-1"}, "wrong offset or length"),
    ],
)
def test_external_data_that_does_not_fit_is_refused(tmp_path, entries, message):
    with pytest.raises(HalfstepError, match=message):
        OnnxFile(with_external_data(tmp_path, **entries))


def test_a_file_is_refused_wherever_it_is_cut_off():
    data = model_of("(float[1,2] x) => (y) { y = MatMul(x, w) }", w=(2, 2)).SerializeToString()
    for length in range(len(data)):
        with pytest.raises(HalfstepError, match="it is cut off"):
            OnnxFile(data[:length])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Conv(x, missing)", "needs 'missing', which nothing gives"),
        ("z = Relu(x)", "an output needs 'y'"),
        ("y = Relu(x)  y = Neg(x)", "two values are named 'y'"),
        ("a = Add(x, y)  y = Relu(a)", "depends on its own output"),
        ("a = Conv(x, w)  y = Conv(a, w)", "weights are for 16 channels, and it is given 8"),
        ("a = Conv(x, w)  y = Add(a, x)", "ONNX Runtime cannot load it: .*Incompatible dimensions"),
        ("y = Conv<strides=[0,0]>(x, w)", "ONNX Runtime cannot load it"),
        ("y = Unheard(x)", "No Op registered for Unheard"),
        ("c = ConstantOfShape(huge)  y = Add(x, c)", "values, and the limit is 1,073,741,824"),
        ("y = Expand(x, huge)", "values, and the limit is 1,073,741,824"),
    ],
)
def test_an_inconsistent_graph_is_refused(body, message):
    with pytest.raises(HalfstepError, match=message):
        program_of(conv(body, huge=[10**5, 10**5, 1, 1, 1, 1]), X)


@pytest.mark.parametrize(
    ("dims", "message"),
    [([8, 16, 3, 4], "has 4,608 bytes"), ([-8, -144], "has the shape"), ([2**20] * 2, "the limit")],
)
def test_a_tensor_whose_shape_is_wrong_is_refused(dims, message):
    model = conv()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(HalfstepError, match=f"tensor 'w' .*{message}"):
        OnnxFile(model.SerializeToString())


def test_too_many_layers_are_refused():
    chain = " ".join(f"v{at + 1} = Relu(v{at})" for at in range(10_001))
    with pytest.raises(HalfstepError, match="10,001 layers"):
        OnnxFile(model_of(f"(float[1] v0) => (v10001) {{ {chain} }}").SerializeToString())


@pytest.mark.parametrize(("last", "message"), [("Relu", "nodes"), ("own.F0", "nesting")])
def test_functions_that_multiply_or_recurse_are_refused(last, message):
    header = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    calls = [*(f"own.F{at}" for at in range(1, 40)), last]
    text = (
        '<ir_version: 9, opset_import: ["" : 18, "own" : 1]> g (float[1] x) => (y) {y = own.F0(x)}'
    )
    for at, call in enumerate(calls):
        text += f"\n{header} F{at} (p) => (q) {{ a = {call}(p)  q = {call}(a) }}"
    with pytest.raises(HalfstepError, match=message):
        OnnxFile(onnx.parser.parse_model(text).SerializeToString())


def test_numbers_in_typed_fields_are_read():
    model = conv()
    for code, values in ((1, [1.5, -2.0]), (10, [1.5, -2.0]), (3, [1, -2]), (7, [2**40, -1])):
        model.graph.initializer.append(onnx.helper.make_tensor(f"t{code}", code, [2], values))
        found = OnnxFile(model.SerializeToString()).constants[f"t{code}"]
        np.testing.assert_array_equal(found, values)


def test_reading_imports_neither_pytorch_nor_the_slow_packages(tmp_path):
    onnx.save(conv("a = Conv(x, w)  y = Softsign(a)"), tmp_path / "model.onnx")
    program = """
import sys
from halfstep.formats.onnx.reading.program import OnnxFile, read_program
assert read_program(OnnxFile("model.onnx"), {"x": (1, 16, 6, 6)}).tail
print({"torch", "onnx", "ml_dtypes"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"set()\n"
