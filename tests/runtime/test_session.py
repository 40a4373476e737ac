"""`Session` against ONNX Runtime."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import halfstep
from halfstep import HalfstepError, HalfstepWarning, Policy, Rule
from halfstep.fast_path import relative_error
from halfstep.formats.onnx.reading import specialise
from halfstep.kernels.native import library
from halfstep.runtime import Session, compiled
from tests.formats.onnx.reading.graphs import in_onnx_runtime, model_of, noise
from tests.formats.onnx.reading.test_onnx_suite import float_cases, forms, is_right

pytestmark = pytest.mark.skipif(library.status().isa is None, reason=library.status().reason)

W, X = (16, 16, 3, 3), {"x": noise(1, 16, 12, 12)}
OPERATIONS = os.path.join(os.path.dirname(__file__), "../fixtures/operations")


def convs(middle="Relu(a)", shape="N,16,H,W", **constants):
    body = f"a = Conv<pads=[1,1,1,1]>(x, w)  b = {middle}  y = Conv(b, w)"
    return model_of(f"(float[{shape}] x) => (y, a) {{ {body} }}", **{"w": W, **constants})


def session_of(model, **options):
    return Session(model.SerializeToString(), **{"threads": 1, **options})


def error(session, model, feeds):
    pairs = zip(session.run(None, feeds), in_onnx_runtime(model, feeds), strict=True)
    return max(relative_error(*pair) for pair in pairs)


def kernels(session):
    return [layer.kernel for layer in session.plan.layers if layer.kernel]


def in_runtime(session):
    return [layer.kind for layer in session.plan.layers if "ONNX Runtime" in layer.note]


@pytest.mark.parametrize("name", ["FastestDet", "version-RFB-320", "yunet_n_dynamic"])
def test_other_peoples_exports(shared, name):
    import cv2

    path = shared / f"data/onnx/{name}.onnx"
    session, theirs = Session(path), onnxruntime.InferenceSession(path)
    for method in ("get_inputs", "get_outputs"):
        ours, wanted = (
            [(x.name, x.type) for x in getattr(each, method)()] for each in (session, theirs)
        )
        assert ours == wanted
    (first,) = session.get_inputs()
    assert first.shape == theirs.get_inputs()[0].shape
    size, scale = ((160, 96), 1) if "yunet" in name else (first.shape[:1:-1], 1 / 255)
    x = cv2.dnn.blobFromImage(cv2.imread(str(shared / "data/images/two-faces.jpg")), scale, size)
    assert error(session, path, {first.name: x}) < 5e-3
    assert set(kernels(session)) == {"int16"}
    assert not in_runtime(session)
    assert error(Session(path, precision="fp32"), path, {first.name: x}) < 1e-4


def test_any_batch_size_and_layout_runs_natively():
    session = session_of(model := convs())
    for shape in [(1, 16, 12, 12), (3, 16, 12, 12), (2, 16, 9, 20)]:
        for x in (noise(*shape), noise(*shape)[..., ::-1], np.asfortranarray(noise(*shape))):
            assert 0 < error(session, model, {"x": x}) < 5e-3
            assert kernels(session) == ["int16", "int16"]


def test_outputs_are_chosen_by_name_and_belong_to_the_caller():
    session = session_of(convs())
    y, a = session.run(None, X)
    first, again = session.run(["a", "y"], X), session.run([], {"x": 2 * X["x"]})
    np.testing.assert_array_equal(first[0], a)
    np.testing.assert_array_equal(first[1], y)
    assert not np.array_equal(again[0], y)


def test_the_metadata_is_the_files():
    onnx.helper.set_model_props(model := convs(), {"character": "abc"})
    model.producer_name = "exporter"
    meta = session_of(model).get_modelmeta()
    assert (meta.producer_name, meta.custom_metadata_map) == ("exporter", {"character": "abc"})


def test_the_plan_lists_what_onnx_runtime_runs():
    session = session_of(model := convs("Softsign(a)"))
    assert error(session, model, X) < 5e-3
    assert kernels(session) == ["int16", "int16"]
    assert in_runtime(session) == ["Softsign", "Opaque"]


def test_samples_that_affect_each_other_are_run_together_even_after_equal_ones():
    session = session_of(model := convs("Softmax<axis=0>(a)"))
    session.run(None, {"x": np.ones((3, 16, 12, 12), np.float32)})
    assert error(session, model, {"x": noise(3, 16, 12, 12)}) < 5e-3
    assert kernels(session) == ["int16", "int16"]


def test_an_overflow_is_repaired():
    body = "a = Conv(x, w)  b = Relu(a)  y = Conv(b, w)"
    session = session_of(model := model_of(f"(float[1,16,12,12] x) => (y) {{ {body} }}", w=W))
    session.run(None, X)
    with pytest.warns(HalfstepWarning, match="too large for FP16"):
        assert error(session, model, {"x": X["x"] * 1e6}) < 5e-3


def test_a_signal_on_an_offset_keeps_its_accuracy():
    w, x = noise(64, 64, 1, 1) / 8, noise(1, 64, 12, 12)
    body = "a = Conv(x, w)  b = Relu(a)  y = Conv(b, w)"
    w -= w.mean(1, keepdims=True)
    session = session_of(model := model_of(f"(float[1,64,12,12] x) => (y) {{ {body} }}", w=w))
    session.run(None, {"x": x})
    with pytest.warns(HalfstepWarning, match="computed again"):
        assert error(session, model, {"x": x + 3000}) < 1e-2


@pytest.mark.filterwarnings("error")
def test_probabilities_near_zero_are_no_cause_for_alarm():
    body = "a = Conv(x, w)  b = Conv(a, w, bias)  y = Sigmoid(b)"
    model = model_of(f"(float[1,16,12,12] x) => (y) {{ {body} }}", w=W, bias=[-20.0] * 16)
    session = session_of(model)
    assert 0 < session.run(None, X)[0].max() < 1e-6
    assert kernels(session) == ["int16", "int16"]


def test_a_rule_keeps_a_layer_in_fp32():
    session = session_of(
        model := convs(), precision=Policy(rules=[Rule(match="a", forward_type="fp32")])
    )
    assert error(session, model, X) < 5e-3
    assert kernels(session) == ["fp32", "int16"]


def test_a_quantised_file_keeps_its_own_rounding():
    body = "q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  y = Conv(d, w)"
    session = session_of(
        model := model_of(f"(float[1,16,12,12] x) => (y) {{ {body} }}", w=W, s=0.1)
    )
    assert error(session, model, X) == 0
    assert "the file is quantised" in str(session.plan)


def test_what_is_slower_than_onnx_runtime_gives_way(monkeypatch):
    session, call = session_of(model := convs()), compiled.NativeBackend.__call__
    monkeypatch.setattr(compiled.NativeBackend, "__call__", lambda *x: time.sleep(0.05) or call(*x))
    for _ in range(10):
        session.run(None, X)
    assert "it is faster" in str(session.plan)
    assert error(session, model, X) == 0


def test_a_file_that_is_misread_runs_in_onnx_runtime(monkeypatch):
    monkeypatch.setitem(specialise.ROWS, "Flatten", lambda b, call: call[0])
    text = "(float[1,16,12,12] x) => (y) { a = Conv(x, w)  y = Flatten(a) }"
    session = session_of(model := model_of(text, w=W))
    with pytest.warns(HalfstepWarning, match=r"misread it .output y has the shape .1, 1600"):
        assert error(session, model, X) == 0


def test_shapes_that_never_return_are_not_prepared_for():
    session = session_of(model := convs())
    for side in range(8, 20):
        assert error(session, model, {"x": noise(1, 16, side, 8)}) < 5e-3
    assert "too rare" in str(session.plan)


def test_without_the_kernels_it_runs_in_onnx_runtime_and_says_so(monkeypatch):
    monkeypatch.setattr(library, "status", lambda: library.Status(None, "not an x86-64 CPU"))
    with pytest.warns(HalfstepWarning, match="not an x86-64 CPU. The model runs in ONNX Runtime"):
        session = session_of(model := convs())
    assert error(session, model, X) == 0


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["z"], X, "no output 'z'. Ask for any of y, a"),
        (None, {}, "missing"),
        (None, X | {"z": X["x"]}, "Invalid input name: z"),
        (None, {"x": X["x"].astype(float)}, "Unexpected input data type"),
        (None, {"x": X["x"][:, :3]}, "invalid dimensions"),
        (None, {"x": X["x"][..., :1]}, "cannot run it"),
    ],
)
def test_a_wrong_call_is_refused(names, feeds, message):
    with pytest.raises(HalfstepError, match=message):
        session_of(convs()).run(names, feeds)


@pytest.mark.parametrize(
    ("shape", "body", "message"),
    [
        ("N,16,H,W", "c = ConstantOfShape(huge)  y = Add(x, c)", "the limit is 1,073,741,824"),
        ("1,3,8,8", "y = Conv(x, w)", "weights are for 16 channels, and it is given 3"),
    ],
)
def test_every_way_to_open_a_bad_file_refuses_it(tmp_path, shape, body, message):
    model = model_of(f"(float[{shape}] x) => (y) {{ {body} }}", w=W, huge=[10**6] * 2)
    onnx.save(model, tmp_path / "model.onnx")
    for opening in (Session, partial(Session, precision="fp32"), halfstep.load):
        with pytest.raises(HalfstepError, match=message):
            opening(tmp_path / "model.onnx")


def test_lists_and_empty_batches_go_as_in_onnx_runtime():
    session = session_of(model := convs())
    assert error(session, model, {"x": X["x"].tolist()}) == 0
    assert session.run(["y"], {"x": X["x"][:0]})[0].shape == (0, 16, 10, 10)


def test_calls_from_several_threads():
    session, model = session_of(convs(), precision="int16"), convs()
    feeds = [{"x": noise(1 + at % 2, 16, 12, 12, seed=at)} for at in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(lambda each: error(session, model, each), feeds)) < 5e-3


@pytest.mark.parametrize(("model", "source"), [("darknet", "cfg"), ("ssd", "prototxt")])
def test_halfstep_darknet_and_caffe_files(model, source):
    files = f"{OPERATIONS}/{model}.{source}", f"{OPERATIONS}/{model}-v1.safetensors"
    net = halfstep.load(*files)
    for session, tolerance in (Session(*files, precision="fp32"), 1e-4), (Session(files[1]), 1e-2):
        feeds = {x.name: abs(noise(2, *x.shape[1:])) for x in session.get_inputs()}
        with torch.no_grad():
            expected = net({name: torch.from_numpy(x) for name, x in feeds.items()})
        for pair in zip(session.run(None, feeds), expected, strict=True):
            assert relative_error(*pair) < tolerance


def test_it_needs_no_pytorch_and_survives_a_fork(tmp_path):
    onnx.save(convs("Softsign(a)"), tmp_path / "model.onnx")
    program = """
import os, signal, sys
import numpy as np
from halfstep.runtime import Session
x = {"x": np.random.default_rng(0).random((1, 16, 64, 64), np.float32)}
sessions = [Session("model.onnx", precision=each, threads=2) for each in ("int16", "fp32")]
before = [each.run(None, x)[0] for each in sessions]
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(not all((a.run(None, x)[0] == b).all() for a, b in zip(sessions, before)))
print(os.waitpid(child, 0)[1], {"torch", "onnx", "ml_dtypes"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"0 set()\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
def test_every_operator_test_that_onnx_runtime_passes():
    wrong, passed = [], 0
    for case in float_cases(None):
        for model, feeds, expected in forms(case):
            try:
                if not is_right(in_onnx_runtime(model, feeds), expected, case):
                    continue
            except Exception:  # ONNX Runtime lacks this operator or opset.
                continue
            found = session_of(model).run(None, feeds)
            passed += 1
            wrong += [case.name] * (not is_right(found, expected, case))
    assert not wrong
    assert passed > 1000
