"""ONNX files in ONNX Runtime, against Darknet's and Caffe's own numbers and against the source."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.utils._pytree import tree_leaves

import halfstep
from halfstep import HalfstepError, HalfstepWarning, Policy, Rule
from halfstep.detection.boxes import corners
from halfstep.detection.decode import HeadInputs, decode
from halfstep.detection.nms import select, suppress
from halfstep.ir.heads import heads_of
from halfstep.network.network import Network
from halfstep.network.onnx_session import kernels_of
from tests.engine import convnets
from tests.engine.graphs import network_of, random_graphs, relative_error, residual_graph
from tests.formats import cfgs, ssds
from tests.formats.onnx.files import assert_near, fused_operators, run

ignoring_remarks = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
HEADS = ["detection", "gaussian_yolo", "region", "yolo", "yolo_new_coords"]


def giving(net, outputs):
    graph = replace(net.graph, outputs=tuple(outputs))
    return Network(replace(net.definition, graph=graph), net.weights()).eval()


def decoded(net, x, threshold):
    raws = HeadInputs(net.graph)(dict(zip(net.graph.outputs, net(x), strict=True)), x.shape[2:])
    return decode([head for _, head in heads_of(net.graph)], raws, x.shape[2:], threshold)


@ignoring_remarks
@pytest.mark.parametrize("case", ["activations", "classifier", "conv", "merge", "pooling", "reorg"])
def test_every_layer_matches_darknet(shared, tmp_path, case):
    folder = shared / f"golden/darknet/infer_{case}"
    expected = {str(int(x.stem[4:])): torch.tensor(np.load(x)) for x in folder.glob("out_*.npy")}
    net = giving(halfstep.load(folder / "net.cfg", folder / "net.weights"), expected)
    net.save(tmp_path / "net.onnx")
    found = run(tmp_path / "net.onnx", torch.from_numpy(np.load(folder / "input.npy")))
    assert_near([found[x].flatten() for x in expected], [x.flatten() for x in expected.values()])


@pytest.mark.parametrize("case", ["fwd_conv", "fwd_pool_lrn", "fwd_elementwise", "legacy_v1"])
def test_every_output_matches_caffe_under_its_blobs_name(shared, tmp_path, case):
    folder = shared / "golden/caffe" / case
    halfstep.load(folder / "deploy.prototxt", folder / "model.caffemodel").save(tmp_path / "n.onnx")
    inputs = {x.name[3:-4]: torch.from_numpy(np.load(x)) for x in folder.glob("in.*.npy")}
    found = run(tmp_path / "n.onnx", inputs)
    assert_near(found.values(), [torch.tensor(np.load(folder / f"out.{x}.npy")) for x in found])


@ignoring_remarks
@pytest.mark.parametrize("case", [*HEADS, "ssd"])
def test_decoded_boxes_are_those_of_predict(shared, tmp_path, case):
    folder = shared / f"golden/darknet/infer_{case}"
    (tmp_path / "ssd.prototxt").write_text(ssds.INPUT + ssds.BODY + ssds.OUTPUT)
    files = (
        [tmp_path / "ssd.prototxt"]
        if case == "ssd"
        else [folder / "net.cfg", folder / "net.weights"]
    )
    net = halfstep.load(*files)
    x = torch.rand(3, *next(iter(net.graph.inputs.values())))
    net.save(tmp_path / "net.onnx")
    found = run(tmp_path / "net.onnx", x)
    for boxes, scores, ours in zip(
        found["boxes"], found["scores"], decoded(net, x, -1), strict=True
    ):
        assert len(ours)
        expected = map(torch.from_numpy, (corners(ours.boxes), ours.scores))
        assert_near([boxes[ours.slots], scores[ours.slots, ours.classes]], expected)


def test_nms_keeps_the_boxes_that_predict_keeps(tmp_path):
    definition = cfgs.parse(cfgs.detector())
    net, x = network_of(definition.graph), torch.rand(2, 3, 16, 16)
    net.save(tmp_path / "net.onnx", outputs="nms")
    rows = run(tmp_path / "net.onnx", x)["detections"]
    for image, every in enumerate(decoded(net, x, 0.25)):
        kept, found = suppress(every, 0.45, None).by_score(), rows[rows[:, 0] == image, 1:]
        assert 0 < len(kept) < len(every)
        expected = np.column_stack([kept.classes, kept.scores, corners(kept.boxes)])
        assert_near([found[found[:, 1].argsort(descending=True)]], [torch.tensor(expected).float()])


@ignoring_remarks
@pytest.mark.parametrize(("top_k", "keep_top_k"), [(3, 20), (15, 4), (4, 3), (-1, -1)])
def test_an_ssds_nms_keeps_to_its_limits(tmp_path, top_k, keep_top_k):
    output = ssds.OUTPUT.replace("top_k: 15", f"top_k: {top_k}")
    output = output.replace("keep_top_k: 20", f"keep_top_k: {keep_top_k}")
    (tmp_path / "ssd.prototxt").write_text(ssds.INPUT + ssds.BODY + output)
    net, x = halfstep.load(tmp_path / "ssd.prototxt"), torch.rand(2, 3, 24, 40)
    net.save(tmp_path / "net.onnx", outputs="nms")
    rows, (_, head) = run(tmp_path / "net.onnx", x)["detections"], heads_of(net.graph)[0]
    for image, every in enumerate(decoded(net, x, 0.25)):
        kept, found = select(every, head.selection), rows[rows[:, 0] == image, 1:]
        expected = np.column_stack([kept.classes, kept.scores, corners(kept.boxes)])
        assert len(kept) == len(found) > 0
        assert_near([found[found[:, 1].argsort(descending=True)]], [torch.tensor(expected).float()])


@ignoring_remarks
def test_an_ssds_nms_is_one_that_tensorrt_reads_and_gives_it_one_class_at_a_time(tmp_path):
    (tmp_path / "ssd.prototxt").write_text(ssds.INPUT + ssds.BODY + ssds.OUTPUT)
    halfstep.load(tmp_path / "ssd.prototxt").save(tmp_path / "net.onnx", outputs="nms")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "net.onnx")).graph
    nodes = {node.op_type: node for node in graph.node}
    assert "Compress" not in nodes
    (scores,) = (x for x in graph.value_info if x.name == nodes["NonMaxSuppression"].input[1])
    assert scores.type.tensor_type.shape.dim[1].dim_value == 1


@settings(max_examples=15)
@given(random_graphs())
def test_any_wiring_matches_its_source(tmp_path_factory, graph):
    net, path = network_of(graph), tmp_path_factory.getbasetemp() / "wiring.onnx"
    x = torch.rand(2, *graph.inputs["input"])
    net.save(path)
    found = run(path, x)
    assert_near([found[name] for name in graph.outputs], net(x))


def test_a_mixed_plan_has_explicit_casts_and_fp32_at_both_ends(tmp_path):
    net, x, path = network_of(residual_graph()), torch.rand(2, 3, 16, 16), tmp_path / "net.onnx"
    net.save(path, Policy("fp16", [Rule(match="3", forward_type="fp32")]))
    graph = onnx.load(path).graph
    types = {each.name: each.data_type for each in graph.initializer}
    weights = {n.name.split(".")[0]: types[n.input[1]] for n in graph.node if n.op_type == "Conv"}
    half, full = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert weights == {"0": half, "2": half, "3": full, "5": half, "6": half, "9": half}
    found = tuple(run(path, x).values())
    assert {each.dtype for each in found} == {torch.float32}
    assert 1e-5 < relative_error(found, net(x)) < 5e-3


def test_weights_beyond_fp16_stay_in_fp32_and_say_so(tmp_path):
    net, x = network_of(residual_graph()), torch.rand(1, 3, 16, 16)
    net.state_dict()["9.conv.weight"].mul_(1e7)
    with pytest.warns(HalfstepWarning, match="stay in FP32.*: 9"):
        net.save(tmp_path / "net.onnx", "fp16")
    assert relative_error(tuple(run(tmp_path / "net.onnx", x).values()), net(x)) < 5e-3


def test_the_runtime_fuses_the_activations(tmp_path):
    network_of(residual_graph()).save(tmp_path / "net.onnx")
    operators = fused_operators(tmp_path / "net.onnx")
    assert operators.count("FusedConv") == 4
    assert "LeakyRelu" not in operators


def test_the_metadata_says_how_to_use_the_file(tmp_path):
    (tmp_path / "net.cfg").write_text(cfgs.detector())
    halfstep.load(tmp_path / "net.cfg", names=["cat", "dög"]).save(tmp_path / "net.onnx")
    found = {x.key: json.loads(x.value) for x in onnx.load(tmp_path / "net.onnx").metadata_props}
    assert found["halfstep"] == {"version": 1, "outputs": "decoded"}
    assert found["names"] == ["cat", "dög"]
    assert (found["preprocessing"]["order"], found["preprocessing"]["scale"]) == ("rgb", 1 / 255)


def between(function):
    return lambda: convnets.Between(function)


def many_operations(x):
    x = F.hardswish(x) + F.gelu(x) * F.softplus(x).rsqrt() - x.clamp(-1, 0.5).square()
    x = F.pad(x.transpose(2, 3), (1, 0, 2, 1), mode="reflect")[:, :, 1:, ::2]
    x = F.layer_norm(F.adaptive_avg_pool2d(x, (3, 5)), (5,))
    return F.interpolate(F.group_norm(x, 2), scale_factor=2, mode="bilinear")


@pytest.mark.parametrize(
    "build", [convnets.ResNet, convnets.MobileNet, convnets.UNet, between(many_operations)]
)
def test_a_compiled_pytorch_model_is_written_for_any_batch(tmp_path, build):
    model, x = convnets.trained(build()), torch.rand(3, 3, 16, 20)
    engine = halfstep.compile(model, "fp32")
    with pytest.raises(HalfstepError, match="Call the engine first"):
        engine.save(tmp_path / "model.onnx")
    engine(x[:1])
    engine.save(tmp_path / "model.onnx")
    expected = [each for each in tree_leaves(model(x)) if isinstance(each, torch.Tensor)]
    assert_near(run(tmp_path / "model.onnx", x).values(), expected)


def test_an_operation_without_a_form_is_named_and_nothing_is_written(tmp_path):
    engine = halfstep.compile(convnets.Between(torch.lgamma).eval(), "fp32")
    engine(torch.rand(1, 3, 8, 8))
    with pytest.raises(HalfstepError, match="no operation for the model's call of lgamma"):
        engine.save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@ignoring_remarks
@settings(max_examples=15)
@given(cfgs.any_cfg())
def test_any_darknet_cfg_matches_its_source(tmp_path_factory, text):
    net = network_of(cfgs.parse(text).graph)
    x, path = torch.rand(2, *net.graph.inputs["input"]), tmp_path_factory.getbasetemp() / "a.onnx"
    net.save(path, outputs="raw")
    found = run(path, x)
    assert_near([found[name] for name in net.graph.outputs], net(x))


@ignoring_remarks
@pytest.mark.parametrize("activation", ["leaky", "relu", "elu", "hard_mish", "mish"])
def test_fp16_runs_in_the_kernels_of_fp32_on_a_cpu(tmp_path, activation):
    layer = f"[convolutional]\nfilters=16\nsize=3\npad=1\nactivation={activation}\n"
    net = network_of(cfgs.parse("[net]\nwidth=8\nheight=8\nchannels=3\n" + layer * 2).graph)
    x, kernels = torch.rand(1, 3, 8, 8), []
    for name in ("fp32", "fp16"):
        net.save(path := tmp_path / f"{name}.onnx", name)
        assert_near(run(path, x).values(), net(x), 5e-3)
        kernels.append(Counter(each.operator for each in kernels_of(path.read_bytes(), x, runs=1)))
    assert set(kernels[1] - kernels[0]) <= {"Cast"}


def test_operators_that_the_older_opset_of_fp16_spells_differently(tmp_path):
    def operations(x):
        x = F.layer_norm(F.mish(x) - x.amax(1, keepdim=True), x.shape[2:])
        return x * x.mean((2, 3), keepdim=True).add(1) + x.amin(3, keepdim=True)

    model, x = convnets.trained(convnets.Between(operations)), torch.rand(2, 3, 8, 8)
    engine = halfstep.compile(model, "fp32")
    engine(x)
    engine.save(tmp_path / "model.onnx", "fp16")
    assert onnx.load(tmp_path / "model.onnx").opset_import[0].version == 15
    assert_near(run(tmp_path / "model.onnx", x).values(), [model(x)], 1e-2)
