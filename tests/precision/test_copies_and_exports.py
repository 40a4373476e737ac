"""A prepared model when it is copied, inspected, unprepared or exported."""

import copy
import inspect
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn

from halfstep import prepare, unprepare
from tests.precision.test_plain_loop import IMAGES, Net, assert_near, pair

__all__ = ["pair"]
pytestmark = pytest.mark.usefixtures("int16_kernels")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_copy_of_a_part_is_plain_and_a_copy_of_the_whole_is_prepared(pair, precision, copied):
    (ours, plain), x = pair(precision), torch.randn(IMAGES)
    part, whole = copied([ours.first, ours])
    assert part is whole.first
    assert torch.equal(whole(x), ours(x))
    assert not torch.equal(part(x), plain.first(x))

    ours.cannot_be_copied = threading.Lock()
    assert torch.equal((part := copied(ours.first))(x), plain.first(x))
    assert torch.equal(prepare(part, precision)(x), ours.first(x))


@pytest.mark.parametrize("precision", ["auto", "fp16", "pure-fp16"])
def test_the_signature_stays_and_unprepare_leaves_nothing(precision):
    model, x = Net(), torch.randn(IMAGES)
    before = [({*vars(each)}, inspect.signature(each.forward)) for each in model.modules()]
    stepper = prepare(model, torch.optim.SGD(model.parameters(), 0.01), precision)
    stepper.step(lambda: model(x, gain=0.5).mean())
    assert [inspect.signature(each.forward) for each in model.modules()] == [s for _, s in before]

    assert unprepare(model) is model
    assert [{*vars(each)} for each in model.modules()] == [keys for keys, _ in before]
    (plain := Net()).load_state_dict(model.state_dict())
    assert torch.equal(model(x), plain(x))
    (model(x).sum() * torch.nan).backward()
    assert model.first.weight.grad.isnan().all()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_an_export_is_the_plain_models(precision, strict):
    plain, x = nn.Sequential(*Net().children()).eval(), torch.randn(IMAGES)
    model = prepare(copy.deepcopy(plain), precision)
    model(x)
    program = torch.export.export(model, (x,), strict=strict)
    assert "halfstep" not in program.graph_module.code
    assert torch.equal(program.module()(x), plain(x))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.zoo)])
def test_an_onnx_export_runs_in_onnx_runtime(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    plain, x, path = Net().eval(), torch.randn(IMAGES), tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        model = prepare(copy.deepcopy(plain))
        torch.onnx.export(nn.Sequential(model), (x,), path, input_names=["x"], dynamo=dynamo)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_near([torch.from_numpy(found)], [plain(x)], 1e-5)
