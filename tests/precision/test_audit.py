import json

import pytest
import torch
from torch import nn

import halfstep
from halfstep import HalfstepError, Policy, Rule, audit
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.install import install

PRESETS = ["fp32", "fp16", "bf16", "pure-fp16", "pure-bf16", "int16", "auto"]


def test_an_independent_trace_agrees(convnet, batch, trace, int16_kernels):
    rules = [
        Rule(match="0", forward_type="bf16", backward_type="fp32"),
        Rule(match="7", forward_type="fp16", backward_type="fp16"),
    ]
    native = Capabilities(cpu_formats=frozenset({"fp16"}))
    install(convnet, Policy("int16", rules), capabilities=native)
    report = audit(convnet, batch[0], strict=True)
    with trace:
        convnet(batch[0]).sum().backward()

    [(x, weight, _)] = trace.operands("aten.convolution")
    assert x.dtype == torch.float32
    assert torch.equal(weight, weight.bfloat16().float())
    assert (report["0"].forward.type, report["0"].forward.kernels) == ("bf16", ("bf16 emulated",))
    [(_, _, weight)] = trace.operands("aten.convolution_backward")
    assert torch.equal(weight, convnet[0].weight)
    assert (report["0"].backward.type, report["0"].backward.kernels) == ("fp32", ("fp32",))

    assert [x.dtype for x, *_ in trace.operands("halfstep.conv2d")] == [torch.float16]
    assert report["3"].forward.kernels[0].startswith("int16")
    assert len(trace.operands("halfstep.conv2d_weight_grad")) == len(report["3"].backward.kernels)

    assert {x.dtype for call in trace.operands("aten.mm") for x in call} == {torch.float16}
    assert (report["7"].backward.kernels, report["7"].emulated) == (("fp16",), False)


def test_a_mask_may_be_cast_to_floats():
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x * (x > 0).float())

    model = nn.Sequential(Masked(4, 4))
    install(model, "fp32", training=True)
    assert audit(model, torch.randn(2, 4))["0"].forward.kernels == ("fp32",)


@pytest.mark.parametrize("precision", PRESETS)
def test_it_changes_nothing(convnet, batch, snapshot, precision, int16_kernels):
    runtime = install(convnet, precision, training=True)
    before, plan, generator = snapshot(convnet), runtime.plan, torch.get_rng_state()

    report = audit(convnet, batch[0], strict=True)

    assert (snapshot(convnet), runtime.plan) == (before, plan)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in convnet.parameters())
    assert not any(module._forward_hooks for module in convnet.modules())
    assert json.loads(json.dumps(report.as_json(), allow_nan=False)) == report.as_json()
    assert len(str(report).splitlines()) == len(convnet) + 2


@pytest.mark.parametrize("precision", PRESETS)
def test_a_network_runs_as_asked(precision, int16_kernels):
    network = halfstep.load("cnn")
    install(network, precision)
    report = audit(network, torch.rand(2, 1, 28, 28), strict=True)
    assert all(layer.forward.type and layer.backward.type for layer in report.layers)


def test_it_reports_what_ran_and_not_what_was_planned(convnet, batch):
    install(convnet, "fp16")
    convnet[3].forward = lambda x: nn.Conv2d.forward(convnet[3], x.float())
    assert [layer.name for layer in audit(convnet, batch[0]).differences] == ["3"]
    with pytest.raises(HalfstepError, match=r'layer "3": asked fp16, ran fp32'):
        audit(convnet, batch[0], strict=True)


def test_a_fallback_is_a_difference_with_a_reason():
    model = nn.Conv1d(2, 2, 3)
    install(model, "int16")
    [layer] = audit(model, torch.randn(1, 2, 5)).differences
    assert layer.emulated
    assert "only 2-D convolutions" in layer.reason


def test_an_unprepared_model_shows_the_callers_autocast(convnet, batch):
    assert not audit(convnet, batch[0]).differences
    with torch.autocast("cpu", torch.bfloat16):
        assert audit(convnet, batch[0])["0"].forward.kernels == ("bf16",)


@pytest.mark.parametrize(("scale", "flushed"), [("off", 0.25), ("dynamic", 0.0)])
def test_headroom_and_flushed_share(scale, flushed):
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    nn.init.eye_(model[0].weight)
    install(model, Policy("fp16", loss_scale=scale))
    gradient = torch.tensor([2**-26, 2**-8, 2**-8, 2**-8])

    report = audit(model, torch.tensor([[1.0, 2.0, 3.0, 2047.0]]), loss=lambda y: y[0] @ gradient)

    assert report["0"].flushed == flushed
    assert report["0"].forward.headroom == 32
    assert report["0"].backward.headroom == 65504 * 2**8 / report.loss_scale


def test_it_leaves_the_same_kernels_in_place(trace, int16_kernels):
    network, x = halfstep.load("cnn").train(), torch.rand(2, 1, 28, 28)
    install(network, "int16")
    network(x)
    with trace:
        network(x)
    before, trace.calls = [name for name, _ in trace.calls], []
    audit(network, x)
    with trace:
        network(x)
    assert [name for name, _ in trace.calls] == before


def test_emulation_inside_attention_is_reported():
    model, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8)
    install(model, "bf16")
    assert audit(model, x, x, x, strict=True)[""].emulated
