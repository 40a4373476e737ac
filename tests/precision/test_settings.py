"""Each of a layer's four settings has its own visible effect."""

import copy
from itertools import product

import pytest
import torch
from torch import nn

import halfstep
from halfstep import Policy, Rule
from halfstep.kernels import cpu
from halfstep.precision.install import install
from halfstep.precision.storage import DTYPES


def narrowest(x):
    return next(n for n in ("bf16", "fp16", "fp32") if torch.equal(x, x.to(DTYPES[n]).to(x.dtype)))


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize(
    ("storage", "math"), [*product(["fp32"], DTYPES), *product(DTYPES, ["fp32"])]
)
def test_type_and_math_round_their_own_direction_only(trace, side, storage, math):
    model, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6, requires_grad=True)
    rule = Rule(match="*", **{f"{side}_type": storage, f"{side}_math": math})
    install(model, Policy("fp32", [rule]))

    with trace:
        y = model(x)
        y.backward(torch.randn_like(y))

    found = {
        "forward": (narrowest(y), narrowest(trace.operands("aten.convolution")[0][1])),
        "backward": (
            narrowest(x.grad),
            narrowest(trace.operands("aten.convolution_backward")[0][0]),
        ),
    }
    assert found.pop(side) == (storage, storage if math == "fp32" else math)
    assert found.popitem()[1] == ("fp32", "fp32")


@pytest.mark.parametrize(
    ("backward", "survives"), [("fp16", False), ("fp32", True), ("bf16", True)]
)
def test_a_wider_backward_type_keeps_tiny_gradients(backward, survives):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    install(model, Policy("fp16", [Rule(match="*", backward_type=backward)]))
    (model(torch.randn(2, 4)).sum() * 2**-30).backward()
    assert bool(model[0].weight.grad.all()) == survives


def test_a_rule_takes_effect_on_a_layer_without_weights():
    model = nn.Sequential(nn.Tanh(), nn.Identity())
    install(model, Policy("fp32", [Rule(kind="Tanh", forward_type="bf16")]))
    assert narrowest(model(torch.randn(100))) == "bf16"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int16"])
def test_activations_are_saved_in_16_bits(convnet, batch, precision):
    saved = []
    install(convnet, precision)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        convnet(batch[0])
    activations = [x for x in saved if x.dim() > 1 and len(x) == 8]
    assert len(activations) > 4
    assert {x.element_size() for x in activations} == {2}


def test_int16_runs_three_products_and_skips_a_needless_one(convnet, batch, trace, int16_kernels):
    install(convnet, "int16")
    with trace:
        convnet(batch[0]).sum().backward()
    names = ["conv2d", "conv2d_weight_grad", "conv2d_input_grad"]
    assert [len(trace.operands(f"halfstep.{name}")) for name in names] == [3, 3, 2]
    assert not trace.operands("aten.convolution")


def test_auto_is_plain_fp32_where_nothing_gains(convnet, batch, trace, monkeypatch):
    monkeypatch.setattr(cpu, "slower_than_fp32", lambda *_: "too small")
    plain, runtime = copy.deepcopy(convnet.eval()), install(convnet, "auto", training=True)
    with trace:
        (found := convnet(batch[0])).sum().backward()
    assert all(x.element_size() != 2 for _, operands in trace.calls for x in operands)
    assert runtime.plan.plain
    assert torch.equal(found, plain(batch[0]))


@pytest.mark.parametrize(("rows", "first"), [(32, "fp32"), (64, "int16")])
def test_auto_trains_a_wide_linear_layer_in_int16(rows, first, int16_kernels):
    model = torch.nn.Sequential(torch.nn.Linear(800, 500), torch.nn.Linear(500, 10))
    runtime = install(model, "auto", training=True)
    model(torch.randn(rows, 800))
    assert [layer.kernel for layer in runtime.plan.layers if layer.kernel] == [first, first]


def test_auto_casts_once_on_leaving_16_bits(convnet, batch, trace, monkeypatch, int16_kernels):
    monkeypatch.setattr(cpu, "slower_than_fp32", lambda g, *_: None if g.channels == 3 else "slow")
    runtime = install(convnet.eval(), "auto")
    with trace, torch.no_grad():
        convnet(batch[0])
    assert [layer.kernel for layer in runtime.plan.layers if layer.kernel] == [
        "int16",
        "fp32",
        "fp32",
    ]
    assert sum(x.dtype == torch.float16 for (x,) in trace.operands("aten._to_copy")) == 1


def test_a_validation_pass_does_not_decide_how_training_runs(convnet, batch, int16_kernels):
    runtime = install(convnet, "auto", training=True)
    with torch.no_grad():
        convnet(batch[0][:2])
    assert runtime.plan.pending


def test_functional_pooling_reaches_the_native_kernel(trace, int16_kernels):
    class Pooled(nn.Sequential):
        def forward(self, x):
            return nn.functional.max_pool2d(self[0](x), 2)

    model = Pooled(nn.Conv2d(8, 16, 3))
    install(model, "int16")
    with trace:
        model(torch.randn(2, 8, 6, 6))
    assert [name for name, _ in trace.calls if "pool" in name] == ["halfstep.max_pool"]


@pytest.mark.parametrize("precision", ["auto", "int16"])
def test_a_cpu_without_the_kernels_says_what_it_lacks(convnet, monkeypatch, precision):
    monkeypatch.setattr(cpu, "unsupported", lambda geometry: "it lacks AVX2")
    with pytest.warns(halfstep.HalfstepWarning, match="run in FP32: it lacks AVX2"):
        halfstep.compile(convnet, precision)
    with pytest.warns(halfstep.HalfstepWarning, match="run in FP32: it lacks AVX2"):
        halfstep.prepare(convnet, torch.optim.SGD(convnet.parameters(), 0.1), precision)
