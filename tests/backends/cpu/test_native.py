import json
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import halfstep
from halfstep.data.images import read_image
from halfstep.data.preprocess import preprocess
from halfstep.data.sources import open_dataset
from halfstep.errors import HalfstepWarning
from halfstep.ir import ops
from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import library, tuning
from halfstep.network.network import Network
from halfstep.tasks.evaluate import evaluate
from tests.engine import graphs
from tests.formats.cfgs import any_cfg, cfg, parse, random_weights

pytestmark = pytest.mark.skipif(not library.supported_isas(), reason=library.status().reason)

PRETRAINED = {
    "yolo-fastest": ("yolo-fastest-1.1", "yolo-fastest-1.1", "yolo-fastest-1.1"),
    "yolo-fastest-xl": ("yolo-fastest-1.1", "yolo-fastest-1.1-xl", "yolo-fastest-1.1-xl"),
    "yolo-lite": ("yolo-lite-coco", "trial6", "trial6_653550"),
    "yolo-lite-voc": ("yolo-lite-voc", "tiny-yolov2-trial3", "tiny-yolov2-trial3"),
}


def conv(filters, size=3, activation="leaky", more=""):
    return f"[convolutional] filters={filters} size={size} pad=1 activation={activation} {more} "


# Slices, nested and repeated concatenations, fused and unfused sums, and a layer for PyTorch.
TANGLE = (
    conv(24) + conv(24, 1, "mish") + "[route] layers=-1 groups=2 group_id=1 "
    + conv(12, 3, "swish") + "[shortcut] from=-2 activation=relu [route] layers=-1,-3 "
    + conv(24, 3, "relu6", "groups=24") + "[route] layers=-1,-2,0,0 [maxpool] size=2 stride=2 "
    + conv(20, 1, "elu") + "[upsample] stride=2 [shortcut] from=-1 [route] layers=-1,4 "
    + "[reorg3d] stride=2 [local_avgpool] size=3 stride=1 " + conv(7, 1, "linear")
)  # fmt: skip


def network(text):
    definition = parse(text)
    return Network(definition, random_weights(definition.graph)).eval()


def compile_without_fallback(net):
    with warnings.catch_warnings(action="error", category=HalfstepWarning):
        return halfstep.compile(net, "int16")


def worst_error(engine, net, x):
    with torch.no_grad():
        pairs = list(zip(engine(x), net(x), strict=True))
    assert all(found.is_contiguous() and found.shape == exact.shape for found, exact in pairs)
    return max(
        float((found - exact).norm() / exact.norm().clamp_min(1e-3)) for found, exact in pairs
    )


def pretrained(shared, name):
    folder, definition, weights = PRETRAINED[name]
    folder = shared / "data/darknet/pretrained" / folder
    with warnings.catch_warnings(action="ignore", category=HalfstepWarning):
        return halfstep.load(folder / f"{definition}.cfg", folder / f"{weights}.weights")


@pytest.mark.parametrize("isa", library.supported_isas())
def test_values_that_share_memory_at_any_size_and_layout(isa):
    net = network(cfg(TANGLE))
    with library.using_isa(isa):
        engine = compile_without_fallback(net)
    assert "native" in repr(engine)
    for shape in [(1, 16, 16), (3, 22, 38), (1, 2, 2), (2, 8, 4), (5, 400, 360), (1, 16, 16)]:
        x = torch.rand(shape[0], 3, *shape[1:])
        assert worst_error(engine, net, x) < 5e-3
        assert worst_error(engine, net, x.contiguous(memory_format=torch.channels_last)) < 5e-3


@settings(max_examples=60)
@given(any_cfg(), st.integers(1, 3))
def test_any_network_passes_the_check_of_each_layer(text, batch):
    net = network(text)
    engine = compile_without_fallback(net)
    x = torch.rand(batch, *net.graph.inputs["input"])
    assert [each.shape for each in engine(x)] == [each.shape for each in net(x)]


@st.composite
def bottleneck(draw):
    activations = st.sampled_from(["leaky", "linear", "relu6", "swish", "relu"])
    thin, wide = draw(st.integers(2, 32)), draw(st.integers(2, 70))
    size, stride = draw(st.sampled_from([3, 5])), draw(st.integers(1, 2))
    expands, projects = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    text = conv(thin if expands else wide)
    text += conv(wide, 1, draw(activations)) if expands else ""
    text += conv(wide, size, draw(activations), f"groups={wide} stride={stride}")
    text += conv(thin, 1, draw(activations)) if projects else ""
    if expands and projects and stride == 1 and draw(st.booleans()):
        text += "[shortcut] from=-4 activation=leaky "
    return text + draw(st.sampled_from(["[upsample] stride=2"] + [""] * ("shortcut" not in text)))


@pytest.mark.parametrize("isa", library.supported_isas())
@given(bottleneck(), st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)))
def test_a_bottleneck_runs_as_one_step(isa, text, size):
    torch.manual_seed(0)  # An example must not depend on those before it.
    net = network(cfg(text))
    with library.using_isa(isa):
        engine = compile_without_fallback(net)
    x, stored = torch.rand(size[0], 3, *size[1:]), []
    engine._trace(x, lambda name, _: stored.append(name))
    assert len(stored) == 2 + ("upsample" in text)
    assert worst_error(engine, net, x) < 2e-3
    assert "in a bottleneck" in engine.plan["1"].note
    assert "in native fp32" in repr(engine)


@pytest.mark.parametrize(("function", "steps"), [("relu", ["0", "3"]), ("mish", ["0", "2", "3"])])
def test_a_sum_and_an_activation_as_caffe_has_them_join_the_convolution(function, steps):
    layers = graphs.conv(24), graphs.conv(24), (ops.Add(), 1, 0), ops.Activation(function)
    net = graphs.network_of(graphs.graph_of(*layers, graphs.conv(8)))
    engine, x, stored = compile_without_fallback(net), torch.rand(2, 3, 16, 16), []
    engine._trace(x, lambda name, _: stored.append(name))
    assert stored == [*steps, "4"]
    assert worst_error(engine, net, x) < 3e-3


def test_a_later_call_leaves_earlier_results_alone():
    engine = compile_without_fallback(network(cfg(TANGLE)))
    (first,) = engine(torch.rand(1, 3, 16, 16))
    copy = first.clone()
    engine(torch.rand(1, 3, 16, 16))
    assert torch.equal(first, copy)


@pytest.mark.parametrize("isa", library.supported_isas())
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_heads_stay_within_16_bit_accuracy(shared, name, isa):
    net = pretrained(shared, name)
    size, preprocessing = net.graph.inputs["input"][1:], net.definition.preprocessing
    pictures = [read_image(shared / f"data/images/{each}.jpg") for each in ("dog", "person")]
    with library.using_isa(isa):
        engine = halfstep.compile(net, "auto")
    assert {layer.kernel for layer in engine.plan.layers} == {"int16", ""}
    x = torch.stack([torch.from_numpy(preprocess(x, size, preprocessing)) for x in pictures])
    assert worst_error(engine, net, x) < 5e-3


@pytest.mark.parametrize("name", ["yolo-fastest", "yolo-lite"])
def test_auto_keeps_the_map_of_fp32_on_coco(shared, name):
    net = pretrained(shared, name)
    images = open_dataset(shared / "data/datasets/coco/annotations/instances_val2017.json")
    fp32, auto = (evaluate(halfstep.compile(net, each), images).map for each in ("fp32", "auto"))
    assert fp32 > 0.1
    assert abs(auto - fp32) < 0.003


class TestTuning:
    LAYER = (Geometry(24, 24), (1, 24, 10, 10))

    @pytest.fixture(autouse=True)
    def cache(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def choose(self):
        tuner = tuning.Tuner()
        algorithm = tuner.algorithm(*self.LAYER)
        tuner.save()
        return algorithm

    def test_a_layer_is_timed_once(self, monkeypatch):
        first = self.choose()
        monkeypatch.setattr(tuning, "_fastest", None)
        assert self.choose() == first

    @pytest.mark.parametrize("text", ["{", "[]", '{"version": 1, "choices": 3}', '{"version": 9}'])
    def test_a_damaged_cache_is_replaced(self, text):
        self.choose()
        tuning.cache_path().write_text(text)
        assert [self.choose().name] == [
            *json.loads(tuning.cache_path().read_text())["choices"].values()
        ]

    def test_a_cache_that_cannot_be_written_is_done_without(self):
        tuning.cache_path().parent.write_text("a file where the folder should be")
        assert self.choose().name in ("DIRECT", "NARROW")


@pytest.mark.parametrize("isa", library.supported_isas())
@pytest.mark.parametrize("padding", [0, 1])
def test_pooling_inside_a_convolution_at_odd_sizes(isa, padding):
    pool = f"[maxpool] size=2 stride=2 padding={padding} "
    net = network(cfg(conv(40) + pool + conv(24) + pool + conv(40) + pool, size=48))
    with library.using_isa(isa):
        engine = compile_without_fallback(net)
    steps = []
    engine._trace(torch.rand(1, 3, 48, 48), lambda name, _: steps.append(name))
    assert steps == ["1", "3", "5"]
    for size in [(48, 48), (8, 9), (27, 41), (46, 31)]:
        assert worst_error(engine, net, torch.rand(3, 3, *size)) < 5e-3
