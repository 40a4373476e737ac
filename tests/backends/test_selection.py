"""Faults planted in a back end, as a bad GPU or driver would have them."""

import pytest
import torch
import torch.nn.functional as F

import halfstep
from halfstep import HalfstepWarning
from halfstep.backends.plain import PlainBackend
from halfstep.backends.reference import PlannedReference
from halfstep.backends.selection import BackendSelection
from halfstep.engine import options
from halfstep.ir import ops
from halfstep.precision.capabilities import Capabilities
from tests.cuda.gpus import H100
from tests.engine.graphs import conv, graph_of, network_of, relative_error, residual_graph

X = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def with_fault(monkeypatch, layer, fault):
    def builders(reference):
        def build(plan):
            backend = PlainBackend(reference.model, plan, Capabilities(), True)
            backend.name = "faulty"
            backend._model.get_submodule(layer).register_forward_hook(lambda _, __, y: fault(y))
            return backend

        return [build]

    monkeypatch.setattr(options, "builders_for", builders)
    return network_of(residual_graph())


def refuse(_):
    raise OSError("no C compiler")


@pytest.mark.parametrize(
    ("layer", "fault", "message"),
    [
        ("3", lambda y: y * 1.1, "layer 3 is off by 10%"),
        ("0", lambda y: y.flip(3), "layer 0 is off by"),
        ("5", lambda y: y * torch.nan, "layer 5 is not finite"),
        ("2", refuse, r"cannot run here \(OSError: no C compiler\)"),
    ],
)
def test_a_fault_is_named_before_first_use_and_avoided(monkeypatch, layer, fault, message):
    net = with_fault(monkeypatch, layer, fault)
    with pytest.warns(HalfstepWarning, match=f"the faulty back end.*{message}"):
        engine = halfstep.compile(net, "fp16")
    assert "plain back end" in repr(engine)
    assert engine.plan["3"].resolved.forward_type == "fp16"
    assert relative_error(engine(X), net(X)) < 5e-3


def test_a_nan_that_only_real_sizes_bring_out_is_not_returned(monkeypatch):
    net = with_fault(monkeypatch, "3", lambda y: y * torch.nan if len(y) > 1 else y)
    engine = halfstep.compile(net, "fp16")
    assert "faulty back end" in repr(engine)
    with pytest.warns(HalfstepWarning, match="makes layer 3 infinite or NaN"):
        assert relative_error(engine(X), net(X)) < 5e-3


def test_a_device_whose_own_16_bit_kernels_are_wrong_ends_in_fp32(monkeypatch):
    pool, net = F.max_pool2d, network_of(residual_graph())

    def broken_in_16_bits(x, *args, **options):
        return pool(x, *args, **options) * (torch.nan if x.dtype == torch.float16 else 1)

    monkeypatch.setattr(F, "max_pool2d", broken_in_16_bits)
    with pytest.warns(HalfstepWarning, match="layer 1 is not finite. The network runs in FP32"):
        engine = halfstep.compile(net, "fp16")
    assert engine.plan.plain
    assert relative_error(engine(X), net(X)) < 1e-5


def test_the_check_runs_on_a_small_input_unless_the_size_is_fixed():
    def probe(*layers):
        net = network_of(graph_of(*layers, shape=(3, 416, 320)))
        return PlannedReference(net, X.device, Capabilities(), None).probe()

    assert probe(conv(4)).shape == (1, 3, 64, 64)
    assert probe(ops.Pool("max", (100, 100), (1, 1))).shape == (1, 3, 128, 128)
    assert probe(ops.Linear(2)).shape == (1, 3, 416, 320)


def test_a_gpus_check_runs_while_cudnn_times_its_algorithms():
    net, seen = network_of(residual_graph()), []

    def build(plan):
        backend = PlainBackend(net, plan, Capabilities(), True)
        backend._model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.benchmark))
        return backend

    plan = halfstep.compile(net, "fp16").plan
    with torch.no_grad():
        BackendSelection(PlannedReference(net, X.device, Capabilities(H100), None), plan, [build])
    assert (seen, torch.backends.cudnn.benchmark) == ([True], False)
