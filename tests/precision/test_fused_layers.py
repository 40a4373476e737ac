import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from benchmarks.architectures import network
from halfstep.bench.memory import saved_bytes
from halfstep.kernels import cpu
from tests.precision.resnet import resnet18

pytestmark = pytest.mark.skipif(cpu.status().isa is None, reason=cpu.status().reason)


class Stage(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, bias=False), nn.Conv2d(16, 8, 3)
        self.norm, self.code = nn.BatchNorm2d(16), code
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def in_place_ignoring_the_result(m, z):
    y = m.norm(z)
    m.relu(y)
    return y


def edited_between(m, z):
    y = m.norm(z)
    y += 0.5
    return m.relu(y)


CODES = {
    "modules": (lambda m, z: m.pool(m.relu(m.norm(z))), "batch norm + relu + max pool"),
    "functions": (
        lambda m, z: F.max_pool2d(F.leaky_relu(m.norm(z), 0.2), 2),
        "batch norm + leaky + max pool",
    ),
    "swish": (lambda m, z: F.max_pool2d(F.silu(m.norm(z)), 2), "batch norm + swish"),
    "two readers": (lambda m, z: (y := m.norm(z)) + y.relu(), "batch norm + relu"),
    "in place": (in_place_ignoring_the_result, "batch norm + relu"),
    "edited": (edited_between, "batch norm"),
    "checkpointed": (
        lambda m, z: checkpoint(lambda z: m.relu(m.norm(z)), z, use_reentrant=False),
        "batch norm + relu",
    ),
}


def stepper_for(model, precision):
    return halfstep.prepare(model, torch.optim.SGD(model.parameters(), lr=0.0), precision)


def gradients(model, precision, loss):
    model = copy.deepcopy(model)
    stepper = stepper_for(model, precision)
    for _ in range(2):
        stepper.step(lambda: loss(model))
    return stepper.plan, [parameter.grad for parameter in model.parameters()]


def assert_same_gradients(model, loss, precision):
    plan, found = gradients(model, precision, loss)
    for ours, exact in zip(found, gradients(model, "fp32", loss)[1], strict=True):
        # Rounding flips a few signs at a ReLU and a few choices of a maximum.
        assert (ours - exact).norm() < 0.03 * exact.norm()
    return plan


@pytest.mark.parametrize("precision", ["int16", "auto"])
@pytest.mark.parametrize("name", CODES)
def test_a_users_own_code_is_fused_and_the_plan_says_how(name, precision):
    code, fused = CODES[name]
    if precision == "auto" and name != "checkpointed":
        fused = "in a native program"
    x = torch.randn(4, 3, 24, 24)
    plan = assert_same_gradients(Stage(code), lambda model: model(x).square().mean(), precision)
    assert plan["norm"].fused == fused
    assert f"fused: {fused}" in str(plan)


@pytest.mark.parametrize("precision", ["int16", "auto"])
def test_a_gradient_penalty_passes_through_a_fusion(precision):
    x = torch.randn(4, 3, 24, 24, requires_grad=True)

    def penalty(model):
        (slope,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
        return (100 * slope).square().sum()

    assert_same_gradients(Stage(CODES["modules"][0]), penalty, precision)


def test_a_norm_that_was_told_to_stop_tracking_keeps_its_statistics():
    model, x = Stage(CODES["modules"][0]), torch.randn(4, 3, 24, 24)
    model.norm.track_running_stats = False
    stepper = stepper_for(model, "int16")
    stepper.step(lambda: model(x).mean())
    assert stepper.plan["norm"].fused
    assert not model.norm.running_mean.any()
    assert model.norm.num_batches_tracked == 0


def test_emulation_is_not_fused():
    x = torch.randn(4, 3, 24, 24)
    plan, _ = gradients(Stage(CODES["modules"][0]), "fp16", lambda model: model(x).mean())
    assert not any(layer.fused for layer in plan.layers)


@pytest.mark.parametrize(
    "make", [lambda: network("yolov3", 64, 8), lambda: network("tiny-yolo-voc", 96, 4), resnet18]
)
def test_the_backward_pass_keeps_little_over_a_third_of_what_fp32_keeps(make):
    def kept(precision):
        model, x = make().train(), torch.rand(2, 3, 96, 96)
        stepper = stepper_for(model, precision)
        return saved_bytes(lambda: stepper.step(lambda: sum(y.mean() for y in model(x))), model)

    assert kept("int16") < 0.36 * kept("fp32")
