import copy
import json
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

from halfstep import HalfstepWarning, prepare
from halfstep.precision import loss_scale
from halfstep.precision.repair import DivergenceError

pytestmark = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")


class Between(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.first, self.last, self.code = nn.Linear(4, 4), nn.Linear(4, 4), code

    def forward(self, x):
        return self.last(self.code(self.first(x)))


def stepper_for(model, precision="fp16", **options):
    return prepare(model, SGD(model.parameters(), 0.1), precision, **options)


def promoted(stepper):
    return [layer.name for layer in stepper.plan.layers if "promoted" in layer.reason]


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("precision", ["fp16", "int16"])
def test_forward_overflow_promotes_only_what_it_must(convnet, batch, precision):
    with torch.no_grad():
        convnet[0].weight *= 1e5
        peak = float(convnet[0](batch[0]).abs().max())
    reference = copy.deepcopy(convnet)
    torch.manual_seed(1)
    F.cross_entropy(reference(batch[0]), batch[1]).backward()
    stepper = stepper_for(convnet, precision)

    torch.manual_seed(1)
    with pytest.warns(HalfstepWarning, match='forward overflow: layer "0"'):
        result = stepper.step(lambda: F.cross_entropy(convnet(batch[0]), batch[1]))

    assert (result.applied, result.scale, promoted(stepper)) == (True, 65536, ["0", "1"])
    assert [(each.layer, each.direction) for each in result.repairs] == [
        ("0", "forward"),
        ("1", "forward"),
    ]
    assert result.repairs[0].magnitude == pytest.approx(peak, rel=1e-3)
    assert json.loads(json.dumps(result.repairs[0].as_json(), allow_nan=False))["layer"] == "0"
    # However often it was replayed, the batch counts once, with its own dropout mask.
    torch.testing.assert_close(convnet[1].state_dict()["running_var"], reference[1].running_var)
    assert (gradient(convnet) - gradient(reference)).norm() < 5e-3 * gradient(reference).norm()

    resumed = stepper_for(reference, precision)
    resumed.load_state_dict(stepper.state_dict())
    assert not resumed.step(lambda: F.cross_entropy(reference(batch[0]), batch[1])).repairs
    assert promoted(resumed) == ["0", "1"]


@pytest.mark.parametrize("precision", ["fp16", "pure-fp16"])
def test_overflow_between_modules_is_named(precision):
    model = nn.Sequential(Between(lambda x: x * 1000 * 1000 / 1e6), nn.Linear(4, 1))
    stepper, x = stepper_for(model, precision), torch.randn(8, 4)
    first = stepper.step(lambda: model(x).mean()).repairs[0]
    assert (first.layer, first.direction, promoted(stepper)) == ("0", "forward", ["0"])
    assert "its mul " in str(first)
    assert first.magnitude > 65504


def test_an_overflow_that_the_loss_hides_does_not_lower_the_scale():
    model = Between(lambda x: torch.sigmoid((x * 1e3 * 1e3) * x))
    stepper, x = stepper_for(model), torch.randn(8, 4)
    result = stepper.step(lambda: model(x).mean() / 1000)
    assert ([each.diagnosis for each in result.repairs], result.scale) == (
        ["forward overflow"],
        65536,
    )


def test_a_mask_of_infinities_is_not_blamed():
    mask = torch.tensor([0, 0, 0, -torch.inf])
    model = Between(lambda x: (x * 1e3 * 1e3 + mask).softmax(-1))
    stepper, x = stepper_for(model), torch.randn(8, 4)
    assert stepper.step(lambda: model(x).mean()).repairs[0].diagnosis == "forward overflow"


def test_underflow_that_spoils_the_loss_promotes_its_layer():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, 2**-13)
    nn.init.constant_(model[1].weight, 2**-13)  # FP16 holds each, and not their product.
    stepper = stepper_for(model, loss_scale=2**-16)
    result = stepper.step(lambda: -model(torch.ones(1)).log2())
    assert (result.loss, promoted(stepper)) == (26, ["1"])


@pytest.mark.parametrize("size", [1.5, 100, 1e7])
def test_gradient_overflow_lowers_the_scale_to_what_fits(size):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    stepper = stepper_for(model)
    result = stepper.step(lambda: model(torch.ones(1)).sum() * size)
    [repair] = result.repairs
    assert (repair.diagnosis, repair.layer, repair.direction) == (
        "gradient overflow",
        "0",
        "backward",
    )
    assert repair.magnitude == pytest.approx(size, rel=1e-3)
    assert 65504 / 4 < size * result.scale < 65504
    assert float(model[0].weight.grad) == pytest.approx(size, rel=1e-3)
    assert not promoted(stepper)


@pytest.mark.parametrize(("scale", "size"), [("off", 1e6), (1024, 1e3), ("dynamic", 1e12)])
def test_a_scale_that_cannot_go_lower_promotes_instead(scale, size):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    stepper = stepper_for(model, loss_scale=scale)
    result = stepper.step(lambda: model(torch.ones(1)).sum() * size)
    assert [(each.diagnosis, each.action) for each in result.repairs] == [
        ("gradient overflow", "promoted")
    ]
    assert float(model[0].weight.grad) == result.repairs[0].magnitude == pytest.approx(size)


@pytest.mark.parametrize("precision", ["fp16", "int16"])
def test_the_scale_grows_and_keeps_tiny_gradients(monkeypatch, precision):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    model = nn.Linear(1, 1, bias=False)
    stepper = stepper_for(model, precision)
    scales = [stepper.step(lambda: model(torch.ones(1)).sum() * 2**-26).scale for _ in range(5)]
    assert scales == [2**16, 2**16, 2**17, 2**17, 2**18]
    assert float(model.weight.grad) == pytest.approx(2**-26, rel=1e-3)


def test_the_scale_comes_back_from_an_outlier_and_tiny_gradients_with_it():
    model = nn.Linear(1, 1, bias=False)
    stepper = stepper_for(model, "fp16", clip_norm=1)

    def step(size):
        return stepper.step(lambda: model(torch.ones(1)).sum() * size)

    step(2**-26)
    with pytest.warns(HalfstepWarning, match=r"gradient of 1e\+07 .* outlier"):
        assert step(1e7).scale < 2**-7
    results = [step(2**-26) for _ in range(30)]
    assert [each.scale for each in results[-5:]] == [2**16] * 5
    assert not any(each.repairs for each in results)
    assert float(model.weight.grad) == 2**-26


def test_a_scale_that_has_to_stay_low_stops_climbing_and_is_reported_once_under_1():
    model = nn.Linear(1, 1, bias=False)
    stepper = stepper_for(model, "fp16", clip_norm=1)

    def steps(*sizes):
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            results = [stepper.step(lambda s=s: model(torch.ones(1)).sum() * s) for s in sizes]
        return [len(each.repairs) for each in results], [str(each.message) for each in heard]

    repairs, heard = steps(0.1, *[1e3] * 10)
    assert (sum(repairs), repairs[-5:], len(heard)) == (2, [0] * 5, 1)
    [message] = steps(1e4, 1e5, 1e6)[1]
    assert "At this scale FP16 loses gradients under" in message


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int16"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", ["input", "target"])
def test_bad_data_is_named_and_lowers_nothing(precision, value, spoiled):
    model, tensors = nn.Linear(4, 2), {"input": torch.randn(8, 4), "target": torch.randn(8, 2)}
    stepper = stepper_for(model, precision, loss_scale="dynamic")
    tensors[spoiled][5, 1] = value
    for _ in range(3):
        result = stepper.step(lambda: F.mse_loss(model(tensors["input"]), tensors["target"]))
    [repair] = result.repairs
    assert (result.applied, result.scale, repair.diagnosis) == (False, 65536, "bad data")
    assert f"{value} at [5, 1] of a tensor of shape {list(tensors[spoiled].shape)}" in str(repair)
    assert not promoted(stepper)


def test_data_spoiled_on_its_way_to_the_model_is_bad_data():
    model, blank = nn.Linear(4, 2), torch.zeros(8, 4)
    result = stepper_for(model).step(lambda: model(blank / blank.std()).mean())
    assert [each.diagnosis for each in result.repairs] == ["bad data"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "pure-fp16"])
@pytest.mark.parametrize(
    ("code", "words"),
    [
        (lambda x: (x.abs() + 200).exp(), "forward pass, at exp in the model's own forward"),
        (lambda x: (x - x).sqrt(), "backward pass, at div in the model's own forward"),
    ],
)
def test_a_failure_that_fp32_shares_stops_the_run(snapshot, precision, code, words):
    model, x = Between(code), torch.randn(8, 4)
    stepper = stepper_for(model, precision)
    before = snapshot(model, stepper)
    with pytest.raises(DivergenceError, match=f"precision is not the cause.*{words}"):
        stepper.step(lambda: model(x).mean())
    assert snapshot(model, stepper) == before


@pytest.mark.parametrize("name", ["3.weight", "1.running_var"])
def test_non_finite_weights_are_named_and_left_as_they_are(convnet, batch, name):
    stepper = stepper_for(convnet)
    stepper.step(lambda: convnet(batch[0]).mean())
    convnet.state_dict()[name].view(-1)[2] = torch.nan
    attempts = [stepper.state_dict, lambda: stepper.step(lambda: convnet(batch[0]).mean())]
    for attempt in [*attempts, lambda: stepper_for(convnet)]:
        with pytest.raises(DivergenceError, match=f"{name} is not finite in 1 of"):
            attempt()
    assert convnet.state_dict()[name].isnan().sum() == 1


@pytest.mark.parametrize("steps_before", range(3))
@pytest.mark.parametrize("in_numpy", [np.random.rand, np.random.randn])
def test_a_replay_draws_the_same_random_numbers(in_numpy, steps_before):
    model, draws = nn.Linear(1, 1), []

    def closure(size):
        draws.append((random.random(), in_numpy(), torch.rand(()).item()))
        return model(torch.ones(1)).sum() * size

    stepper = stepper_for(model)
    for size in [*[0.1] * steps_before, 1e3]:
        draws.clear()
        stepper.step(lambda size=size: closure(size))
    assert len(draws) > len(set(draws)) == 1
