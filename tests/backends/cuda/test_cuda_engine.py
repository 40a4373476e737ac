"""The CUDA engine as a whole. The CPU passes for an H100, with a tape in place of graphs."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import halfstep
from benchmarks.architectures import ARCHITECTURES, network
from halfstep import HalfstepWarning
from halfstep.backends import builders
from halfstep.backends.cuda import executor
from halfstep.backends.cuda.backend import MAX_GRAPHS, CudaBackend
from halfstep.data.images import read_image
from halfstep.data.preprocess import preprocess
from halfstep.engine import options
from halfstep.kernels import triton
from halfstep.precision import runtime
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.gpu import gpu_of
from halfstep.precision.tf32 import tf32
from tests.cuda.gpus import GTX1080, H100, V100
from tests.cuda.tape import TapeRecorder, waits_in
from tests.engine.convnets import MobileNet, ResNet, UNet, trained
from tests.engine.graphs import network_of, relative_error, residual_graph
from tests.formats import ssds

pytestmark = pytest.mark.filterwarnings("error::halfstep.HalfstepWarning")


@pytest.fixture
def net():
    return network_of(residual_graph())


@pytest.fixture
def pretend(monkeypatch):
    """Makes the CPU pass for a GPU, and returns the recorder that its engines will use."""

    def to_be(gpu, with_triton=False):
        recorder = TapeRecorder()
        for module in (options, runtime):
            monkeypatch.setattr(module, "capabilities_of", lambda _: Capabilities(gpu))
        monkeypatch.setattr(builders, "GraphRecorder", lambda _: recorder)
        monkeypatch.setattr(triton, "installed", lambda: with_triton)
        return recorder

    return to_be


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, pretend):
    if request.param == "cpu":
        pretend(H100)
    return request.param


def on_host(outputs):
    return [each.cpu() for each in outputs]


def test_a_single_shot_detector_is_replayed(device, tmp_path):
    (tmp_path / "ssd.prototxt").write_text(ssds.INPUT + ssds.BODY + ssds.OUTPUT)
    net = halfstep.load(tmp_path / "ssd.prototxt")
    engine = halfstep.compile(net, "fp16", device=device)
    for x in torch.randn(4, 2, 3, 24, 40):
        torch.testing.assert_close(on_host(engine(x)), list(net(x)), rtol=0, atol=0.02)


def test_replays_follow_their_input_and_leave_earlier_results_alone(net, device):
    engine = halfstep.compile(net, "fp16", device=device)
    assert "; cuda" in repr(engine)
    inputs = [torch.rand(n, 3, side, 16) for n, side in [(1, 16), (2, 32), (1, 16)] * 3]
    results = [engine(x.to(device) if turn % 2 else x) for turn, x in enumerate(inputs)]
    for x, outputs in zip(inputs, results, strict=True):
        assert {each.device.type for each in outputs} == {device}
        assert relative_error(on_host(outputs), net(x)) < 5e-3


def test_more_shapes_than_graphs(net, device):
    engine = halfstep.compile(net, "fp16", device=device)
    for batch in [*range(1, MAX_GRAPHS + 3), 1, 1, MAX_GRAPHS]:
        x = torch.rand(batch, 3, 16, 16)
        assert relative_error(on_host(engine(x)), net(x)) < 5e-3


def test_a_linear_layer_replays_after_other_graphs_have_died(device):
    net = halfstep.load("cnn")
    engine, shape = halfstep.compile(net, "fp16", device=device), net.graph.inputs["input"]
    for batch in [*range(1, MAX_GRAPHS + 4), 5, MAX_GRAPHS]:
        x = torch.rand(batch, *shape)
        assert relative_error(on_host(engine(x)), net(x)) < 5e-3


def test_an_overflow_is_repaired_and_the_graph_recorded_anew(net, device):
    engine, x = halfstep.compile(net, "fp16", device=device), torch.rand(1, 3, 16, 16)
    engine(x)
    with pytest.warns(HalfstepWarning, match="too large for FP16"):
        engine(x * 1e5)
    assert "; cuda" in repr(engine)
    assert relative_error(on_host(engine(x.flip(3) * 1e5)), net(x.flip(3) * 1e5)) < 5e-3


def test_a_shape_is_recorded_once_and_the_least_recently_used_goes_first(net, pretend):
    recorder = pretend(H100)
    engine = halfstep.compile(net)

    def recordings_for(*batches):
        before = recorder.recordings
        for batch in batches:
            engine(torch.rand(batch, 3, 16, 16))
        return recorder.recordings - before

    assert recordings_for(*range(1, MAX_GRAPHS + 1), 1, 1) == MAX_GRAPHS
    assert recordings_for(MAX_GRAPHS + 1, 1) == 1
    assert recordings_for(2) == 1


def refuse(work):
    raise RuntimeError("CUDA error: operation not permitted\nmore advice")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (refuse, r"\(CUDA error: operation not permitted\)"),
        (lambda work: (lambda: None, [each + 1 for each in work()]), "other values"),
    ],
)
def test_without_a_working_graph_kernels_are_launched_one_by_one(net, pretend, record, reason):
    pretend(H100).record = record
    engine, x = halfstep.compile(net), torch.rand(2, 1, 3, 16, 16)
    with pytest.warns(HalfstepWarning, match=reason):
        first = engine(x[0])
    assert relative_error([*first, *engine(x[1])], [*net(x[0]), *net(x[1])]) < 5e-3


def test_a_wrong_triton_kernel_gives_way_to_its_plain_twin(net, pretend, monkeypatch):
    def forgets_the_residual(values, bias, first, residual, second):
        return executor.plain_epilogue(values, bias, first, None, second)

    pretend(H100, with_triton=True)
    monkeypatch.setattr(executor, "_triton_epilogue", forgets_the_residual)
    with pytest.warns(HalfstepWarning, match=r"cuda\+triton back end.*layer 4 is off"):
        engine = halfstep.compile(net)
    assert "; cuda back end" in repr(engine)


@pytest.mark.parametrize(
    ("gpu", "precision"), [(GTX1080, "auto"), (GTX1080, "fp16"), (V100, "bf16"), (V100, "tf32")]
)
def test_the_owner_of_a_gpu_without_that_arithmetic_is_told(net, pretend, gpu, precision):
    pretend(gpu)
    with pytest.warns(HalfstepWarning, match="computes in FP32") as caught:
        halfstep.compile(net, precision)
    assert len(caught) == 1
    halfstep.compile(net, "fp32")
    with pytest.warns(HalfstepWarning, match="computes in FP32"):
        halfstep.prepare(net, torch.optim.SGD(net.parameters()), precision)


def test_every_layer_of_darknet_runs_in_an_h100s_program(shared, pretend):
    cases = sorted(shared.glob("golden/darknet/infer_*"))
    assert len(cases) > 10
    for case in cases:
        pretend(H100)
        with warnings.catch_warnings(action="ignore"):
            net = halfstep.load(case / "net.cfg", case / "net.weights")
        x = torch.from_numpy(np.load(case / "input.npy")).view(-1, *net.graph.inputs["input"])
        # A CPU has no TF32, so that plan tests the padding and the layouts free of rounding.
        for precision, tolerance in [("tf32", 1e-5), ("auto", 1e-2)]:
            engine = halfstep.compile(net, precision)
            assert "; cuda back end" in repr(engine)
            engine(x.flip(3))
            assert relative_error(engine(x), net(x)) < tolerance, (case.name, precision)


@pytest.mark.parametrize("model", ["yolo-fastest-1.1", "tiny-yolov2-trial3"])
def test_a_trained_detector_stays_in_16_bits_and_close_to_fp32(shared, pretend, model):
    pretend(H100)
    (cfg,) = shared.glob(f"data/darknet/pretrained/*/{model}.cfg")
    with warnings.catch_warnings(action="ignore"):
        net = halfstep.load(cfg, cfg.with_suffix(".weights"))
    image = read_image(shared / "data/images/dog.jpg")
    x = torch.from_numpy(preprocess(image, (160, 160), net.definition.preprocessing))
    engine = halfstep.compile(net)
    assert {layer.kernel for layer in engine.plan.layers} == {"fp16", ""}
    assert relative_error(engine(x[None]), net(x[None])) < 5e-3


@pytest.mark.cuda
@pytest.mark.real_gpu("it takes minutes in Triton's interpreter")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_detectors_run_on_the_fastest_back_end(name):
    if not gpu_of(torch.device("cuda")).tensor_cores or not triton.installed():
        pytest.skip("needs Tensor Cores and Triton")
    net, x = network(name, size=96, narrow=4), torch.rand(2, 2, 3, 96, 96)
    engine = halfstep.compile(net, device="cuda")
    assert "in fp16; cuda+triton back end" in repr(engine)
    for batch in x:
        assert relative_error(on_host(engine(batch)), net(batch)) < 5e-3


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "error"), [("fp32", 5e-5), ("tf32", 5e-3), ("bf16", 3e-2)])
def test_fp32_is_not_tf32_and_no_flag_is_left_changed(net, precision, error):
    if precision != "fp32" and not gpu_of(torch.device("cuda")).bf16:
        pytest.skip("needs compute capability 8.0")
    cudnn, x = torch.backends.cudnn, torch.rand(2, 3, 32, 32)
    before = (cudnn.conv.fp32_precision, cudnn.benchmark)
    engine = halfstep.compile(net, precision, device="cuda")
    for _ in range(2):
        assert relative_error(on_host(engine(x)), net(x)) < error
    assert (cudnn.conv.fp32_precision, cudnn.benchmark) == before


@pytest.mark.cuda
def test_a_call_from_host_memory_waits_for_the_gpu_once(net):
    engine, x = halfstep.compile(net, "fp16", device="cuda"), torch.rand(1, 3, 16, 16)
    engine(x)
    assert len(waits := waits_in(lambda: engine(x))) == 1, waits


@pytest.mark.cuda
def test_that_one_wait_also_shows_a_nan_for_an_input_that_has_been_checked(net, monkeypatch):
    engine, x = halfstep.compile(net, "fp16", device="cuda"), torch.rand(1, 3, 16, 16)
    engine(x)
    call, factors = CudaBackend.__call__, iter([torch.nan])

    def spoiled_once(backend, x):
        first, *others = call(backend, x)
        return first * next(factors, 1), *others

    monkeypatch.setattr(CudaBackend, "__call__", spoiled_once)
    with pytest.warns(HalfstepWarning):
        assert relative_error(on_host(engine(x)), net(x)) < 5e-3


@pytest.mark.cuda
@pytest.mark.triton
def test_an_engine_on_the_last_gpu_leaves_the_current_one_alone(net):
    device, x = f"cuda:{torch.cuda.device_count() - 1}", torch.rand(2, 1, 3, 16, 16)
    engine = halfstep.compile(net, "fp16", device=device)
    for batch in x:
        assert {str(each.device) for each in engine(batch)} == {device}
        assert relative_error(on_host(engine(batch)), net(batch)) < 5e-3
    assert ("triton" in repr(engine)) == (triton.installed() and gpu_of(engine.device).triton)
    assert torch.cuda.current_device() == 0


@pytest.mark.cuda
def test_boxes_decoded_on_the_gpu_are_those_of_the_cpu():
    net = network("tiny-yolo-voc", size=64, narrow=4)
    image = torch.randint(256, (80, 120, 3), dtype=torch.uint8).numpy()
    found, expected = (
        halfstep.compile(net, "fp32", device=device).predict([image], threshold=0.04)[0].detections
        for device in ("cuda", "cpu")
    )
    assert expected
    assert [box.class_id for box in found] == [box.class_id for box in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.box == pytest.approx(theirs.box, abs=0.01)


@pytest.mark.cuda
def test_a_pytorch_module_compiles_for_the_gpu():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()).eval()
    x = torch.rand(2, 3, 16, 16)
    found = halfstep.compile(model, "fp16", device="cuda")(x)
    assert 1e-5 < relative_error([found.cpu()], [model(x)]) < 5e-3


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [ResNet, MobileNet, UNet])
def test_a_convnet_runs_on_a_gpu(kind):
    model = trained(kind()).cuda()
    engine = halfstep.compile(model)
    for batch in (1, 2, 2):
        x = torch.rand(batch, 3, 32, 32, device="cuda")
        with torch.no_grad(), tf32(False):
            expected = model(x.clone())
        found, expected = (
            [leaf for leaf in tree_leaves(each) if torch.is_tensor(leaf)]
            for each in (engine(x), expected)
        )
        assert relative_error(found, expected) < 5e-3
    assert "cuda" in repr(engine).rpartition(";")[2]
