"""INT8 on a GPU, as far as ONNX Runtime's CPU build can play TensorRT's provider."""

from dataclasses import replace

import pytest
import torch

import halfstep
from halfstep import HalfstepError, Policy, Rule
from halfstep.backends import int8
from halfstep.network.onnx_session import Kernel, check_provider
from tests.engine.graphs import network_of, residual_graph

onnxruntime = pytest.importorskip("onnxruntime")
TENSORRT = "TensorrtExecutionProvider"


@pytest.fixture
def listed(monkeypatch):
    """As in every onnxruntime-gpu, with or without TensorRT's libraries."""
    if TENSORRT in (real := onnxruntime.get_available_providers()):
        pytest.skip("needs an ONNX Runtime without TensorRT's provider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, *real])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_and_does_not_load_is_an_error(listed, capfd):
    with pytest.raises(HalfstepError, match=r"runs in TensorRT, and (its provider|ONNX Runtime)"):
        check_provider(torch.device("cuda"))
    assert not capfd.readouterr().out


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:INT8 is slower")
@pytest.mark.parametrize("halves", [False, True])
def test_fp16_is_enabled_if_asked_for_and_no_kernel_is_taken_on_trust(listed, monkeypatch, halves):
    flags = []

    class OnTheCpu(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **more):
            flags.extend(each[1] for each in providers if each[0] == TENSORRT)
            super().__init__(model, options, ["CPUExecutionProvider"], **more)

        def get_providers(self):
            return [TENSORRT]

    monkeypatch.setattr(onnxruntime, "InferenceSession", OnTheCpu)
    monkeypatch.setattr(int8, "kernels_of", lambda *_, **__: [Kernel("", "TRTKernel_0", 1.0)])
    policy = replace(Policy("int8"), rules=[Rule(match="3", forward_type="fp16")] * halves)
    net, x = network_of(residual_graph()), torch.rand(16, 3, 16, 16)
    engine = halfstep.compile(net, policy, device="cuda", calibrate=x)
    assert all(each.is_cuda for each in engine(x))
    assert (flags[-1]["trt_int8_enable"], flags[-1]["trt_fp16_enable"]) == (True, halves)
    assert engine.plan["2"].kernel == "int8 unconfirmed"
