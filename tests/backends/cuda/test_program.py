"""The program for each class of GPU, as data and executed on the CPU."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.architectures import ARCHITECTURES, network
from halfstep import Policy, Rule
from halfstep.backends.cuda.executor import Executor
from halfstep.ir import ops
from tests.cuda.gpus import GTX1080, H100, P100, V100, program_for
from tests.engine.graphs import (
    conv,
    graph_of,
    network_of,
    random_graphs,
    relative_error,
    residual_graph,
)


def convolutions(program):
    return [each for each in program.instructions if isinstance(each.step.node.op, ops.Conv)]


@pytest.mark.parametrize(
    ("gpu", "precision", "formats", "tensor_cores", "triton"),
    [
        (H100, "auto", ("fp16", "fp16", "fp16"), True, True),
        (H100, "bf16", ("bf16", "bf16", "bf16"), True, True),
        (H100, "tf32", ("tf32", "tf32", "fp32"), True, True),
        (H100, "fp32", ("fp32", "fp32", "fp32"), False, True),
        (H100, "int16", ("fp16", "fp16", "fp16"), True, True),
        (V100, "auto", ("fp16", "fp16", "fp16"), True, True),
        (V100, "bf16", ("bf16", "fp32", "bf16"), False, True),
        (V100, "tf32", ("fp32", "fp32", "fp32"), False, True),
        (P100, "auto", ("fp16", "fp16", "fp16"), False, False),
        (GTX1080, "auto", ("fp32", "fp32", "fp32"), False, False),
        (GTX1080, "fp16", ("fp16", "fp32", "fp16"), False, False),
    ],
)
def test_what_each_gpu_runs(gpu, precision, formats, tensor_cores, triton):
    net, x = network_of(residual_graph()), torch.rand(2, 3, 16, 24)
    program, _ = program_for(net, gpu, precision, triton=True)
    assert {(c.operands, c.math, c.storage) for c in convolutions(program)} == {formats}
    assert {c.triton for c in convolutions(program)} == {triton}
    assert program.channels_last == tensor_cores
    assert program.instructions[0].input_widths == (8 if tensor_cores else 3,)

    error = relative_error(Executor(*program_for(net, gpu, precision)).run(x), net(x))
    low, high = {"fp32": (0, 1e-5), "fp16": (1e-4, 3e-3), "bf16": (1e-3, 3e-2)}[formats[2]]
    assert low <= error < high


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.convolved = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        if operator.overloadpacket is torch.ops.aten.convolution:
            self.convolved += args[:2]
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_detectors_stay_in_aligned_16_bit_channels_last_to_their_heads(name):
    net, x = network(name, size=64, narrow=16), torch.rand(1, 3, 64, 64)
    executor = Executor(*program_for(net, H100, "auto"))
    with Calls() as calls:
        outputs = executor.run(x)
    assert relative_error(outputs, net(x)) < 5e-3
    assert len(calls.convolved) == 2 * sum(node.op.kind == "Conv" for node in net.graph.nodes)
    for operand in calls.convolved:
        assert operand.dtype == torch.float16
        assert operand.is_contiguous(memory_format=torch.channels_last)
        assert operand.shape[1] % 8 == 0
    assert all(len(weight) % 8 == 0 for weight in calls.convolved[1::2])
    assert calls.counts["_to_copy"] == len(outputs)
    assert not any("batch_norm" in operator for operator in calls.counts)


def test_yolov3_is_a_convolution_and_one_pass_for_each_layer_and_four_more_steps():
    program, _ = program_for(network("yolov3", 64, narrow=16), H100, "auto", triton=True)
    kinds = Counter(each.step.node.op.kind for each in program.instructions)
    assert kinds == {"Conv": 75, "Upsample": 2, "Concat": 2}
    assert sum(each.step.residual is not None for each in program.instructions) == 23
    assert all(each.triton for each in convolutions(program))


def test_padding_goes_through_pools_sums_and_depthwise_layers():
    program, _ = program_for(network_of(residual_graph()), H100, "auto")
    padding = {each.step.output: each.padding for each in program.instructions}
    assert padding == {"0": 4, "1": 4, "2": 2, "4": 4, "5": 4, "6": 3, "7": 4, "8": 0, "9": 3}


def test_an_activation_that_triton_lacks_takes_the_plain_passes():
    net = network_of(graph_of(conv(8), conv(8, activation=ops.Activation("elu"))))
    program, _ = program_for(net, H100, "auto", triton=True)
    assert [each.triton for each in program.instructions] == [True, False]


def test_a_sum_that_is_asked_for_in_fp32_is_not_fused_into_16_bits():
    policy = Policy("fp16", [Rule(kind="Add", forward_type="fp32")])
    executor, types = Executor(*program_for(network_of(residual_graph()), H100, policy)), {}
    executor.run(torch.rand(1, 3, 16, 16), lambda name, y: types.update({name: y.dtype}))
    assert [types[name] for name in "345"] == [torch.float16, torch.float32, torch.float16]


def test_linear_layers_are_16_bit_and_the_softmax_is_not():
    net = network_of(graph_of(conv(5), ops.Linear(7, norm=ops.BatchNorm()), ops.Softmax()))
    x, (program, folded) = torch.rand(3, 3, 16, 16), program_for(net, H100, "auto")
    assert [each.math for each in program.instructions] == ["fp16", "fp16", "fp32"]
    assert relative_error(Executor(program, folded).run(x), net(x)) < 3e-3


@given(
    random_graphs(),
    st.sampled_from([(H100, "tf32", 1e-5), (H100, "auto", 2e-2), (P100, "auto", 2e-2)]),
)
def test_any_graph_gives_what_its_layers_give(graph, case):
    (gpu, precision, tolerance), net = case, network_of(graph)
    x = torch.rand(2, *graph.inputs["input"], generator=torch.Generator().manual_seed(0))
    before = x.clone()
    outputs = Executor(*program_for(net, gpu, precision)).run(x)
    assert torch.equal(x, before)
    assert relative_error(outputs, net(x)) < tolerance
