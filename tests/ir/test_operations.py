"""Every operation, through every back end, against the PyTorch reference."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from halfstep import HalfstepError, Policy
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.lowering import NATIVE
from halfstep.backends.cuda.executor import Executor
from halfstep.formats import records
from halfstep.formats.arrays import FP32
from halfstep.formats.model import Definition
from halfstep.formats.model_file import definition_from_json
from halfstep.formats.onnx.writer import Options
from halfstep.ir import arithmetic, decoded, heads, losses, maps, ops, reshaping, ssd
from halfstep.ir.registry import OPERATIONS
from halfstep.kernels import cpu
from halfstep.network.export import save_onnx
from tests.cuda.gpus import H100, program_for
from tests.engine.graphs import LEAKY, NORM, conv, graph_of, network_of, relative_error
from tests.formats.onnx.files import assert_near, run

pytestmark = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")

HALVE = ops.Pool("max", (2, 2), (2, 2))
BOX = ssd.PriorBox(sizes=((2.0, 3.0), (4.0, 4.0), (3.0, 2.0)))
SSD = ssd.Ssd(classes=3)

MAP, OTHER, GATE, SMALL, POSITIVE, VECTOR, ROWS, PRIORS, LABEL, TABLE = range(10)
SOURCES = [
    (conv(12, 3, ops.LINEAR), -1),
    (conv(12, 1, ops.LINEAR), -1),
    (ops.GlobalPool(), OTHER),
    (HALVE, OTHER),
    (ops.Activation("logistic"), OTHER),
    (reshaping.Reshape((-1,), 1, 3), GATE),
    (reshaping.Reshape((-1,), 1, 3), SMALL),
    (BOX, SMALL, -1),
    (arithmetic.Reduce("max", (1, 2, 3)), POSITIVE),
    (reshaping.Reshape((12, -1), 1, 3), POSITIVE),
]

CASES = [
    ops.Identity(),
    *(ops.Activation(name, 0.1 * (name == "leaky")) for name in get_args(ops.Function)),
    NORM,
    conv(5, 3, stride=(2, 1), dilation=(1, 2)),
    conv(12, 3, groups=12),
    ops.Linear(7, norm=NORM, activation=LEAKY),
    ops.Pool("max", (3, 2), (2, 1), (1, 1, 0, 1)),
    ops.Pool("mean", (3, 3), (2, 2), (1, 1, 1, 1)),
    ops.Pool("mean", (3, 3), (2, 2), (0, 1, 0, 1), border=(1, 1)),
    ops.Pool("mean", (1, 1), (3, 3), (0, 2, 0, 2), border=(0, 0)),
    ops.Pool("max", (2, 2), (1, 2), (1, 1, 0, 0), dilation=(2, 3)),
    ops.GlobalPool(),
    ops.GlobalPool("max"),
    (ops.Concat(), MAP, OTHER),
    (ops.Concat(3, 1), MAP, OTHER),
    (ops.Concat(axis=2, of_maps=False), MAP, OTHER),
    (ops.Concat(of_maps=False), VECTOR, ROWS),
    (ops.Add(LEAKY), MAP, OTHER),
    (ops.Add(strided=True), MAP, SMALL),
    *(
        (ops.Eltwise(name), POSITIVE, MAP)
        for name in ("product", "max", "min", "difference", "power")
    ),
    (ops.Eltwise("quotient"), MAP, POSITIVE),
    (ops.Eltwise("sum", (1.0, -2.0, 0.5)), MAP, OTHER, POSITIVE),
    (ops.Eltwise("product", broadcast=True, activation=LEAKY), GATE, MAP),
    (ops.Eltwise("sum", axis=0), MAP, VECTOR),
    ops.Upsample(),
    ops.Upsample(3, 0.5),
    ops.Dropout(0.5),
    ops.Softmax(2, 3.0),
    ops.Softmax(axis=2, log=True),
    ops.Cost(),
    maps.Deconv(6, (3, 3), (2, 2), (1, 1), groups=2, output_padding=(1, 0)),
    maps.PoolIndices(HALVE),
    maps.LocalResponse(3),
    maps.LocalResponse(3, across_channels=False),
    maps.ShuffleChannels(3),
    maps.Local(2, (3, 3), (2, 2), (1, 1), LEAKY),
    maps.Antialiased(conv(4), 3, (2, 2)),
    maps.Antialiased(ops.Pool("max", (2, 2), (1, 1)), 2, (2, 2)),
    maps.SumPool(2, 0.5),
    maps.ChannelMax(5),
    (maps.WeightedAdd(True, "softmax", LEAKY), MAP, OTHER),
    maps.SpaceToDepth(2),
    maps.SpaceToDepth(2, reinterpret=True),
    maps.DepthToSpace(2),
    maps.Crop((5, 4), scale=2.0, shift=-1.0),
    reshaping.Reshape((-1,), 2, 2),
    reshaping.Reshape((4, -1), 1, 2),
    reshaping.Permute((2, 0)),
    reshaping.Slice(2, 1, 2, (3,)),
    (reshaping.CropLike((1, 2)), MAP, SMALL),
    arithmetic.Dense(5, 2),
    arithmetic.Dense(5, 3, activation=LEAKY),
    arithmetic.Dense(5, transposed=True),
    arithmetic.CountedBatchNorm(affine=True),
    arithmetic.Scale((12,), bias=True),
    arithmetic.PRelu(),
    arithmetic.Elu(0.5, 2.0),
    arithmetic.Power(2.0, 0.5, 1.0),
    arithmetic.Detach(),
    *((arithmetic.Unary(name), POSITIVE) for name in get_args(arithmetic.UnaryFunction)),
    *(arithmetic.Reduce(name, (1, 3)) for name in ("mean", "sum", "max", "min")),
    (arithmetic.MatMul(), MAP, OTHER),
    (arithmetic.Attention(0.3), MAP, OTHER, POSITIVE),
    (arithmetic.Attention(0.3), MAP, OTHER, POSITIVE, GATE),
    (arithmetic.Constant((4, 5)), -1),
    reshaping.Narrow(3, -7, 6, 2),
    (reshaping.Expand((1, 1, 3, 2)), GATE),
    *(reshaping.Pad(((1, 2), (0, 3)), mode) for mode in ("reflect", "replicate")),
    reshaping.Pad(((1, 0), (1, 2), (0, 3)), value=0.5),
    maps.Resize("nearest", (5, 11)),
    maps.Resize("bilinear", (5, 11), align_corners=True),
    maps.Resize("bilinear", factors=(1.5, 0.75)),
    arithmetic.LayerNorm((8, 8)),
    arithmetic.GroupNorm(3),
    ssd.Normalize(),
    (BOX, MAP, -1),
    (ssd.JoinPriors(), PRIORS, PRIORS),
    (SSD, ROWS, ROWS, PRIORS),
    heads.Yolo(classes=1, anchors=((2.0, 3.0), (4.0, 5.0)), mask=(0, 1)),
    heads.GaussianYolo(classes=3, anchors=((2.0, 3.0),), mask=(0,)),
    heads.Region(classes=7, anchors=((2.0, 3.0),), softmax=True),
    heads.AnchorFree(classes=8),
    (heads.Grid(classes=7, side=1), GATE),
    (decoded.DecodedBoxes(classes=3, layout="columns", selection=SSD.selection), TABLE),
    (losses.CrossEntropy(), VECTOR, LABEL),
    (losses.SquaredError(), MAP, OTHER),
    (losses.Accuracy(top=6), VECTOR, LABEL),
    (ssd.MultiBoxLoss(SSD), ROWS, ROWS, PRIORS, MAP),
]
"""An operation on `MAP`, or a tuple of one and the sources that it reads."""

CASES = [case if isinstance(case, tuple) else (case, MAP) for case in CASES]
NODE = str(len(SOURCES))


def cases(wanted=lambda op: True):
    chosen = [case for case in CASES if wanted(case[0])]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: repr(case[0])[:60])


def runs_in_an_engine(op):
    """Losses and an SSD's list of detections are always left to the reference."""
    return not isinstance(op, losses.Criterion | ssd.Ssd)


def built(case):
    """The network, an input, and the reference's result."""
    graph = graph_of(*SOURCES, case, shape=(3, 8, 8))
    graph = replace(graph, nodes=graph.needed_for(graph.outputs))
    net = network_of(graph).requires_grad_(False)
    # A batch has its priors once, so only for one sample are they a value like any other.
    x = torch.rand(1 if isinstance(case[0], ssd.PriorBox | ssd.JoinPriors) else 2, 3, 8, 8)
    return net, x, net(x) if not isinstance(case[0], ssd.MultiBoxLoss) else None


def test_every_operation_has_a_case():
    assert {type(op) for op, *_ in CASES} == set(OPERATIONS.values())


@cases()
def test_a_model_file_stores_it(case):
    definition = Definition(graph_of(*SOURCES, case, shape=(3, 8, 8)))
    assert definition_from_json(records.to_json(definition), "file") == definition


@cases(lambda op: not isinstance(op, ssd.Ssd | ssd.MultiBoxLoss))
def test_its_shape_rule_is_that_of_the_reference(case):
    net, _, (expected,) = built(case)
    assert expected.shape[1:] == net.graph.shapes()[NODE]
    assert expected.isfinite().all()


@pytest.mark.skipif(cpu.status().isa is None, reason=cpu.status().reason)
@cases(runs_in_an_engine)
def test_the_native_back_end(case):
    (net, x, expected), op = built(case), case[0]
    packed, modules = (
        isinstance(op, ops.Conv | ops.Linear | maps.Deconv | arithmetic.Dense),
        dict(net.named_children()),
    )
    if type(op) in NATIVE and case is next(each for each in CASES if type(each[0]) is type(op)):
        del modules[NODE]  # The first case of each row has to run natively.
    types = dict.fromkeys(net.graph.shapes(), FP32)
    found = CpuBackend(net.graph, net.state_dict(), types, [NODE] if packed else [], modules)(x)
    assert relative_error(found, expected) < (
        2e-3 if packed else 1e-4 if "gelu" in repr(op) else 1e-5
    )


@cases(runs_in_an_engine)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-2)])
def test_the_cuda_program(case, precision, tolerance):
    net, x, expected = built(case)
    found = Executor(*program_for(net, H100, precision)).run(x)
    assert relative_error(found, expected) < tolerance


@cases()
def test_onnx(case, tmp_path):
    (net, x, expected), path = built(case), tmp_path / "net.onnx"
    if isinstance(case[0], losses.Criterion):
        with pytest.raises(HalfstepError, match="compares with labels"):
            net.save(path)
    elif isinstance(case[0], heads.Head):
        raw = dict.fromkeys(case[0].raw_inputs(net.graph.nodes[-1]))
        net = network_of(replace(net.graph, outputs=tuple(raw)))
        _, compared = save_onnx(net, path, Policy("fp32"), Options())
        assert set(compared.differences) == {"boxes", "scores"}
        assert max(compared.differences.values()) < 1e-5
    else:
        net.save(path)
        assert_near(run(path, x).values(), expected)
