from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch
from hypothesis import assume, given, settings
from torch.utils._pytree import tree_leaves

import halfstep
from halfstep import HalfstepError, HalfstepWarning, Policy, Rule
from halfstep.backends import int8
from halfstep.backends.exporter import Exporter
from halfstep.engine.snapshot import snapshot
from halfstep.ir import ops
from halfstep.network.onnx_session import Session
from halfstep.quantize.calibration_table import Calibration, equalized
from halfstep.quantize.rounding import dequantized, quant_params, quantize_weights
from halfstep.timing import Timing
from tests.engine import convnets
from tests.engine.graphs import (
    RELU,
    conv,
    graph_of,
    network_of,
    random_graphs,
    relative_error,
    residual_graph,
)
from tests.formats.onnx.files import fused_operators, run

pytestmark = pytest.mark.filterwarnings("ignore:INT8 is slower")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "policy-int8-v1.toml"


def calibrated(net, x, method="least-error"):
    exporter = Exporter(snapshot(net, torch.device("cpu")))
    return exporter.calibrated(Policy("int8"), x, method)


@pytest.fixture(scope="module")
def case():
    """A network, inputs that it was not calibrated on, and its INT8 policy."""
    net, generator = network_of(residual_graph()), torch.Generator().manual_seed(0)
    x = torch.rand((24, 3, 16, 16), generator=generator)
    return net, x[16:], calibrated(net, x[:16])


def test_integer_kernels_run_and_the_heads_do_not(case, tmp_path):
    net, x, policy = case
    engine = halfstep.compile(net, policy)
    kernels = {layer.name: layer.kernel for layer in engine.plan.layers if layer.kernel}
    assert kernels == dict.fromkeys("0235", "int8") | dict.fromkeys("69", "fp32")
    assert "never INT8" in engine.plan["9"].reason
    assert 1e-3 < relative_error(engine(x), net(x)) < 0.04
    engine.save(tmp_path / "net.onnx")
    assert fused_operators(tmp_path / "net.onnx").count("QLinearConv") == 4
    assert relative_error(tuple(run(tmp_path / "net.onnx", x).values()), engine(x)) < 1e-6


def test_an_engine_takes_other_sizes_and_rules(case):
    net, _, policy = case
    engine = halfstep.compile(net, replace(policy, rules=[Rule(match="3", forward_type="fp32")]))
    assert [engine.plan[name].kernel for name in "235"] == ["int8", "fp32", "int8"]
    x = torch.rand(2, 3, 24, 32)
    assert relative_error(engine(x), net(x)) < 0.04


def test_the_form_for_tensorrt_is_signed_with_zeros_of_0(case, tmp_path):
    net, x, policy = case
    net.save(tmp_path / "net.onnx", policy, symmetric=True)
    graph = onnx.load(tmp_path / "net.onnx").graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type]
    assert {(str(each.dtype), each.any()) for each in zeros} == {("int8", False)}
    plain = Session((tmp_path / "net.onnx").read_bytes(), optimized=False)
    assert relative_error(plain(x), net(x)) < 0.05


@pytest.mark.filterwarnings("ignore:no layer runs in INT8")
@settings(max_examples=8)
@given(random_graphs())
def test_any_wiring_stays_near_fp32(graph):
    assume(any(isinstance(node.op, ops.Conv) for node in graph.needed_for(graph.outputs)))
    net, generator = network_of(graph), torch.Generator().manual_seed(0)
    x = torch.rand((16, *graph.inputs["input"]), generator=generator)
    engine = halfstep.compile(net, calibrated(net, x, "min-max"))
    assert "ONNX Runtime" in repr(engine)
    assert relative_error(engine(x), net(x)) < 0.08


def test_avx2s_pairs_of_products_cannot_saturate(tmp_path):
    """Equal weights on bright inputs are the worst case: 2 · 255 · 127 is twice int16's range."""
    net = network_of(graph_of(conv(8, 3, ops.LINEAR, None), conv(8, 1), shape=(32, 8, 8)))
    net.state_dict()["0.conv.weight"].fill_(0.01)
    x = 1 - torch.rand(16, 32, 8, 8) / 10
    net.save(tmp_path / "net.onnx", calibrated(net, x))
    assert relative_error(tuple(run(tmp_path / "net.onnx", x).values()), net(x)) < 0.01
    weight = torch.randn(16, 6, 3, 3)
    levels = quantize_weights(conv(16), weight, None, torch.zeros(6), quant_params((0, 1)))[0]
    assert abs(levels.values.reshape(16, 3, 2, 9).sum(2, dtype=int)).max() * 255 < 2**15


def test_bias_correction_removes_the_mean_error():
    weight, x = torch.randn(8, 64), torch.rand(4096, 64) + 1
    found = quantize_weights(ops.Linear(8), weight, None, x.mean(0), quant_params((0, 2), True))
    plain = (x @ (dequantized(found[0]) - weight).T).mean(0)
    assert (plain + dequantized(found[1])).norm() < 1e-3 * plain.norm()


def test_equalisation_keeps_the_function_and_saves_a_depthwise_net():
    last = conv(8, 1, ops.LINEAR, None)
    net = network_of(graph_of(conv(8, 1, RELU, None), conv(8, 3, RELU, None, groups=8), last))
    tensors, sizes = net.state_dict(), torch.tensor([300.0, 1, 1, 1, 1, 1, 1, 1])
    tensors["0.conv.weight"].abs_().mul_(sizes.view(-1, 1, 1, 1))
    tensors["1.conv.weight"].div_(sizes.view(-1, 1, 1, 1))
    x = torch.rand(16, 3, 16, 16)
    policy = calibrated(net, x)
    assert relative_error(halfstep.compile(net, policy)(x), net(x)) < 0.03
    twin, products = network_of(net.graph), Calibration.from_text(policy.calibration).layers
    twin.load_state_dict(equalized(net.graph, tensors, products))
    assert relative_error(twin(x), net(x)) < 1e-5
    assert products["0"].gives[0] > 100 * products["0"].gives[1:].median()


def test_percentile_leaves_out_a_rare_peak_and_min_max_does_not():
    net, x = network_of(graph_of(conv(4), conv(4), shape=(3, 64, 64))), torch.rand(16, 3, 64, 64)
    x[0, 0, 0, 0] = 50
    highs = {
        method: Calibration.from_text(calibrated(net, x, method).calibration).ranges["input"][1]
        for method in ("min-max", "percentile")
    }
    assert highs == {"min-max": 50, "percentile": pytest.approx(1, abs=0.05)}


@pytest.mark.parametrize("build", [convnets.ResNet, convnets.UNet])
def test_a_pytorch_model_is_calibrated_on_a_loaders_batches(build):
    model, x = convnets.trained(build()), torch.rand(16, 3, 16, 16)
    engine = halfstep.compile(model, "int8", calibrate=[(each, None) for each in x.split(8)])
    found, expected = (tree_leaves(each(x)) for each in (engine, model))
    assert "in int8" in engine.plan.summary()
    for a, b in zip(found, expected, strict=True):
        assert relative_error([a], [b]) < 0.06 if isinstance(b, torch.Tensor) else a == b


def test_wrong_integer_kernels_are_caught_before_use(case, monkeypatch):
    net, x, policy = case
    make, call = Session.__init__, Session.__call__

    def noting(self, *given, optimized=True, **more):
        make(self, *given, optimized=optimized, **more)
        self.gain = 0.5 if optimized else 1

    monkeypatch.setattr(Session, "__init__", noting)
    monkeypatch.setattr(Session, "__call__", lambda self, x: [self.gain * y for y in call(self, x)])
    with pytest.warns(HalfstepWarning, match="integer kernels are off by 50%.*runs in auto"):
        engine = halfstep.compile(net, policy)
    assert relative_error(engine(x), net(x)) < 5e-3


@pytest.mark.parametrize(("seconds", "warned"), [([2, 1], True), ([1, 2], False)])
def test_a_slower_int8_is_reported(case, monkeypatch, recwarn, seconds, warned):
    timings = {"int8": Timing((seconds[0],)), "auto": Timing((seconds[1],))}
    monkeypatch.setattr(int8, "interleave", lambda *_, **__: timings)
    halfstep.compile(case[0], case[2])
    assert any("slower than auto" in str(each.message) for each in recwarn) == warned


def test_a_stored_calibration_still_opens(case):
    net, x, _ = case
    assert relative_error(halfstep.compile(net, FIXTURE)(x), net(x)) < 0.04


def test_a_calibration_is_refused_for_other_weights_or_damaged(case):
    net, _, policy = case
    other = network_of(residual_graph())
    other.state_dict()["3.conv.weight"].mul_(1.1)
    with pytest.raises(HalfstepError, match="layer 3 is not the one that the policy"):
        halfstep.compile(other, policy)
    with pytest.raises(HalfstepError, match="calibration is damaged"):
        halfstep.compile(net, replace(policy, calibration=policy.calibration[:200]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "int8 needs calibration images"),
        ([], "holds no images"),
        (torch.zeros(16, 3, 16, 16, dtype=torch.uint8), "floating-point inputs"),
        (torch.zeros(16, 5, 16, 16), "channels second"),
        (torch.full((16, 3, 16, 16), torch.nan), "NaN or infinity"),
    ],
)
def test_int8_without_usable_data_fails_clearly(case, data, message):
    with pytest.raises(HalfstepError, match=message):
        halfstep.compile(case[0], "int8", calibrate=data)


def test_eval_and_bench_run_int8(cli, model, data):
    int8 = ("-p", "int8", "--calibrate", data, "--ranges", "min-max", "--json")
    assert cli("eval", model, data, *int8).json["top1"] > 0.95
    rows = cli("bench", model, "--seconds", 0, "--layers", *int8).json["results"]
    assert [row["precision"] for row in rows] == ["fp32", "int8", "auto"]
    assert rows[1]["kernels"] == {"int8": 5, "fp32": 1}
    assert set("012345") <= set(rows[1]["layers_ms"])


def test_a_real_detector_finds_the_same_things(cli, shared):
    folder, images = shared / "data/darknet/pretrained/yoloface", shared / "data/images"
    stem = folder / "yoloface-500k-v2"
    words = ("predict", f"{stem}.cfg", images / "two-faces.jpg", "-w", f"{stem}.weights")
    exact, rough = (
        cli(*words, *more, "--no-draw", "--json").json[0]["detections"]
        for more in (("-p", "fp32"), ("-p", "int8", "--calibrate", images))
    )
    assert len(exact) == 2
    assert rough != exact
    for a, b in zip(*(sorted(x["box"] for x in each) for each in (exact, rough)), strict=True):
        assert a == pytest.approx(b, abs=4)


@pytest.mark.parametrize("command", ["eval", "predict", "bench"])
def test_commands_refuse_int8_without_calibration(cli, model, data, shared, command):
    rest = {"eval": [data], "predict": [shared / "data/images/dog.jpg"], "bench": []}[command]
    finished = cli(command, model, *rest, "-p", "int8")
    assert finished.code == 2
    assert "Give --calibrate DATA" in finished.err
