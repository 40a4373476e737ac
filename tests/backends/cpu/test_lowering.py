"""Random chains of tensor operations on the native kernels, against the reference in float64."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from halfstep.backends.cpu.model import NativeModel
from halfstep.backends.cpu.program import CpuProgram
from halfstep.formats.model import Definition
from halfstep.ir import arithmetic, maps, ops, reshaping
from halfstep.ir.graph import ShapeError
from halfstep.ir.passes import optimize
from halfstep.kernels.native import library
from halfstep.kernels.native.abi import Operation
from halfstep.network.network import Network
from tests.engine.graphs import conv, graph_of, network_of, relative_error
from tests.kernels.conftest import isa  # noqa: F401

pytestmark = pytest.mark.usefixtures("isa")

SIZES = st.sampled_from([1, 2, 3, 6, 16, 17, 40])
PACKED = ops.Conv | arithmetic.Dense | maps.Deconv


def native(net, storage=np.float32):
    graph = net.graph
    tensors = {key: tensor.numpy() for key, tensor in net.state_dict().items()}
    packed = [node.name for node in graph.nodes if isinstance(node.op, PACKED)]
    types = dict.fromkeys(graph.shapes(), storage)
    return NativeModel(graph, tensors, types, packed, lambda node: pytest.fail(str(node)))


def error_of(graph, x, storage=np.float32, first=None):
    net = network_of(graph).requires_grad_(False)
    found = native(net, storage)(x.numpy())
    assert all(each.flags.c_contiguous and each.dtype == np.float32 for each in found)
    return relative_error([*map(torch.from_numpy, found[:first])], net.double()(x.double())[:first])


def operations_of(model, x):
    program = CpuProgram(model._packed, [x.numpy()])
    return [operation for stage in program._stages for operation, _ in stage.calls]


def next_layer(draw, shapes, packed):
    source = draw(st.sampled_from([max(shapes)] * 3 + list(shapes)))
    shape = shapes[source]
    rank, axis = len(shape), draw(st.integers(1, len(shape)))
    size = shape[axis - 1]
    peers = [name for name, other in shapes.items() if len(other) == rank]
    fitting = [x for x in peers if all(b in (1, a) for a, b in zip(shape, shapes[x], strict=True))]
    joinable = [
        x for x in peers if np.array_equal(*(np.delete(s, axis - 1) for s in (shape, shapes[x])))
    ]
    part = draw(st.sampled_from([d for d in range(1, size + 1) if size % d == 0]))
    operation = draw(st.sampled_from(["sum", "product", "max", "difference"]))
    choices = [
        (reshaping.Permute(tuple(draw(st.permutations(range(rank))))), source),
        (reshaping.Reshape((prod(shape[axis - 1 : axis + 1]),), axis, 2), source),
        (reshaping.Narrow(axis, 0, part), source),
        (reshaping.Narrow(axis, part % size, size, draw(st.integers(1, 2))), source),
        (
            ops.Concat(axis=axis, of_maps=False),
            *draw(st.lists(st.sampled_from(joinable), min_size=2, max_size=3)),
        ),
        (ops.Eltwise(operation, broadcast=True), source, draw(st.sampled_from(fitting))),
        (ops.Activation(draw(st.sampled_from(["swish", "hardswish", "tanh"]))), source),
        (arithmetic.Reduce(draw(st.sampled_from(["mean", "max"])), tuple({axis, rank})), source),
        (ops.Softmax(axis=axis), source),
        (arithmetic.Scale((size,), axis, bias=True), source),
        (reshaping.Pad(((1, 0), (0, 2))[-rank:], value=0.5), source),
        (arithmetic.Constant(shape), -1),
    ]
    if rank < 6:
        choices.append((reshaping.Reshape((part, size // part), axis, 1), source))
    if rank > 1:
        choices.append((arithmetic.Attention(0.2), source, source, source))
    if rank == 3:
        choices.append((maps.ShuffleChannels(2 - shape[0] % 2), source))
        choices.append((maps.Resize("bilinear", (draw(SIZES), draw(SIZES))), source))
    if packed:
        choices += [(arithmetic.Dense(draw(SIZES), rank), source)] * 3
        choices += [(conv(draw(SIZES), k), source) for k in (1, 1, 3) if rank == 3]
    return draw(st.sampled_from(choices))


@st.composite
def programs(draw, packed):
    shapes, layers = {-1: tuple(draw(st.lists(SIZES, min_size=1, max_size=3)))}, []
    for index in range(draw(st.integers(1, 8))):
        layers.append(next_layer(draw, shapes, packed))
        op, *sources = layers[-1]
        shapes[index] = op.shape([shapes[each] for each in sources])
        assume(prod(shapes[index]) < 100_000)
    x = torch.randn(draw(st.integers(1, 2)), *shapes[-1], generator=torch.manual_seed(0))
    x = x.transpose(1, -1).contiguous().transpose(1, -1) if draw(st.booleans()) else x
    outputs = [draw(st.integers(0, len(layers) - 1)), len(layers) - 1]
    return graph_of(*layers, shape=shapes[-1], outputs=outputs), x


@settings(max_examples=60)
@given(programs(packed=False))
def test_any_chain_of_views_and_arithmetic(program):
    assert error_of(*program) < 2e-4


@settings(max_examples=30)
@given(programs(packed=True))
def test_any_chain_around_convolutions_in_16_bits(program):
    assert error_of(*program, np.float16) < 2e-2


@settings(max_examples=20)
@given(st.lists(st.sampled_from([2, 7, 16, 65, 300]), min_size=4, max_size=4), st.booleans())
@pytest.mark.parametrize(("storage", "tolerance"), [(np.float32, 1e-5), (np.float16, 3e-3)])
def test_attention_and_matrix_products(storage, tolerance, sizes, masked):
    queries, keys, depth, width = sizes
    shapes = [(2, keys, depth), (2, keys, width), (1, queries, keys), (2, depth, width)]
    graph = graph_of(
        *((arithmetic.Constant(shape), -1) for shape in shapes),
        *((arithmetic.Power(scale=2.0), source) for source in (0, 1, 3, -1)),  # In `storage`.
        (arithmetic.Attention(depth**-0.5), 7, 4, 5, *[2] * masked),
        (arithmetic.MatMul(), 7, 6),
        (ops.Add(), 8, 9),
        arithmetic.Dense(1, 3),
        shape=(2, queries, depth),
        outputs=[8, 9, 11][: 2 if storage is np.float32 else 3],
    )
    assert error_of(graph, torch.randn(2, 2, queries, depth), storage, first=2) < tolerance


@pytest.mark.parametrize("op", [arithmetic.LayerNorm((37,)), arithmetic.GroupNorm(2)])
def test_norms_of_a_signal_on_an_offset(op):
    assert error_of(graph_of(op, shape=(6, 19, 37)), 1000 + torch.randn(2, 6, 19, 37)) < 2e-4


@pytest.mark.parametrize(
    "op",
    [
        ops.Softmax(axis=2),
        arithmetic.Reduce("max", (2,)),
        arithmetic.Reduce("min", (1,)),
        arithmetic.Unary("exp"),
        maps.Resize("nearest", (5, 9)),
        arithmetic.LayerNorm((20,)),
    ],
)
def test_values_that_are_not_finite_spread_as_in_pytorch(op):
    x = torch.randn(1, 3, 4, 20)
    x[0, 0, 0, :3], x[0, 1, 1, 5] = torch.tensor([-torch.inf, 100, -200]), torch.nan
    net = network_of(graph_of(op, shape=(3, 4, 20))).requires_grad_(False)
    found = torch.from_numpy(native(net)(x.numpy())[0])
    torch.testing.assert_close(found, net(x)[0], equal_nan=True, rtol=1e-5, atol=1e-5)


def test_the_pieces_of_a_split_and_a_flattened_head_are_joined_without_a_copy():
    graph = graph_of(
        conv(16, 1),
        (reshaping.Narrow(1, 0, 8), 0),
        (reshaping.Narrow(1, 8), 0),
        conv(8),
        (ops.Concat(), 1, 2, 3),
        conv(16, 1),
        reshaping.Reshape((-1,), 2, 2),
        (conv(16, 3, stride=(2, 2)), 5),
        reshaping.Reshape((-1,), 2, 2),
        (ops.Concat(axis=2, of_maps=False), 6, 8),
    )
    x = torch.randn(1, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    calls = operations_of(native(network_of(graph), np.float16), x)
    assert calls == [Operation.CONVOLVE] * 4 + [Operation.ELEMENTWISE]
    assert error_of(graph, x, np.float16) < 3e-3


def test_a_linear_layer_on_permuted_maps_adds_its_residual():
    turns = reshaping.Permute((1, 2, 0)), arithmetic.Dense(16, 3), reshaping.Permute((2, 0, 1))
    net = network_of(graph_of(conv(16, 1), *turns, (ops.Add(), 3, 0), conv(8, 1), shape=(3, 5, 7)))
    better = optimize(net.graph, {key: x.numpy() for key, x in net.state_dict().items()})
    tensors = {key: torch.from_numpy(x) for key, x in better.tensors.items()}
    model = native(Network(Definition(better.graph), tensors))
    x = torch.randn(1, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    assert operations_of(model, x).count(Operation.ELEMENTWISE) == 1  # The output's layout
    assert relative_error([torch.from_numpy(model(x.numpy())[0])], net(x)) < 2e-3


def test_an_input_that_the_weights_do_not_fit_is_refused():
    model = native(network_of(graph_of(arithmetic.Dense(4, 2), shape=(3, 8))))
    assert model(np.ones((1, 5, 8), np.float32))[0].shape == (1, 5, 4)
    with pytest.raises(ShapeError, match="do not fit an input of 3x9"):
        model(np.ones((1, 3, 9), np.float32))


def test_threads_share_one_model():
    model = native(network_of(graph_of(conv(16), conv(16), shape=(3, 64, 64))))
    inputs = [np.random.default_rng(seed).random((1, 3, 64, 64), np.float32) for seed in range(24)]

    def run(x):
        with library.using_threads(1):
            return model(x)[0]

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(run, inputs)), list(map(run, inputs)))
