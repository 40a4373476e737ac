"""`prepare(model)` and the user's own `backward` loop, against FP32 on the same device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfstep
from halfstep.precision.tf32 import tf32
from tests.cuda.tape import waits_in
from tests.engine.graphs import relative_error

pytestmark = pytest.mark.cuda


@pytest.fixture
def cpu_without_16_bit_units():
    """In place of the folder's own, so that the plans are the GPU's."""


@pytest.fixture
def device():
    """The last GPU, which is not the current one where there are two."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture
def models(device):
    """One to prepare, and its FP32 twin."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 3, 2, 1), nn.SiLU(), nn.Flatten(), nn.Linear(256, 5)),
    ).to(device)
    return model, copy.deepcopy(model)


@pytest.fixture
def batch(device):
    return torch.randn(8, 3, 8, 8).to(device), torch.randint(5, [8]).to(device)


def gradients(model, batch, weight=1.0, passes=1):
    model.zero_grad()
    with tf32(False):
        for x, y in zip(*(each.chunk(passes) for each in batch), strict=True):
            (F.cross_entropy(model(x), y) * weight).backward()
    return [each.grad.double() / weight for each in model.parameters()]


@pytest.mark.parametrize("weight", [1e-7, 1.0, 1e5])
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_have_their_true_size_whatever_the_loss(models, batch, weight, passes):
    model = models[0]
    halfstep.prepare(model)
    for _ in range(2):
        found, expected = (gradients(each, batch, weight, passes) for each in models)
        assert 1e-5 < relative_error(found, expected) < 1e-2
    assert {each.grad.device for each in model.parameters()} == {batch[0].device}


def test_a_loop_with_clipping_follows_fp32(models, batch):
    halfstep.prepare(models[0])
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(4):
            gradients(model, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert relative_error(*(list(each.state_dict().values()) for each in models)) < 1e-2


@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
def test_an_overflow_in_the_forward_pass_is_repaired(models, batch):
    for model in models:
        model[0].weight.detach().mul_(1e6)
    halfstep.prepare(models[0])
    found, expected = (gradients(each, batch) for each in models)
    assert relative_error(found[1:], expected[1:]) < 1e-2


def test_a_usual_turn_waits_for_the_gpu_three_times_at_most(models, batch):
    """For the outputs, the scaled gradients and the final ones. Some turns also examine layers."""
    model = halfstep.prepare(models[0])
    turns = [waits_in(lambda: gradients(model, batch)) for _ in range(7)]
    assert max(map(len, turns[4:])) <= 3, turns
