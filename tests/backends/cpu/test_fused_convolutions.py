"""What the native back end fuses into convolutions, against the reference in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.backends.cpu.model import NativeModel
from halfstep.ir import arithmetic, ops, reshaping
from halfstep.kernels.native import library
from tests.engine.graphs import conv, graph_of, network_of, relative_error

pytestmark = pytest.mark.skipif(not library.supported_isas(), reason=library.status().reason)

SWISH, GATE = ops.Activation("swish"), ops.Activation("hardsigmoid")
PRODUCT = ops.Eltwise("product", broadcast=True)


def stored_values(*layers, shape=(24, 11, 14), outputs=None):
    """Checks the outputs for a batch of different samples, and names what was stored."""
    net = network_of(graph_of(*layers, shape=shape, outputs=outputs)).requires_grad_(False)
    graph, stored = net.graph, []
    tensors = {key: tensor.numpy() for key, tensor in net.state_dict().items()}
    packed = [x.name for x in graph.nodes if isinstance(x.op, ops.Conv | arithmetic.Dense)]
    types = dict.fromkeys(graph.shapes(), np.float16)
    model = NativeModel(graph, tensors, types, packed, lambda node: pytest.fail(str(node)))
    x = torch.randn(3, *shape) + 2 * torch.randn(3, shape[0], 1, 1)
    found = [torch.from_numpy(each) for each in model(x.numpy())]
    assert relative_error(found, net.double()(x.double())) < 2e-3
    model.trace([x.numpy()], lambda name, _: stored.append(int(name)))
    return stored


def gated(mean=None, wide=None, last=None):
    """Layers 0 to 6. The depthwise one is 1."""
    return (
        conv(72, 1, SWISH),
        wide or conv(72, 5, SWISH, groups=72),
        mean or ops.GlobalPool(),
        conv(6, 1, SWISH, None),
        conv(72, 1, GATE, None),
        (PRODUCT, 4, 1),
        last or conv(24, 1, ops.LINEAR),
    )


@pytest.mark.parametrize("mean", [ops.GlobalPool(), arithmetic.Reduce("mean", (2, 3))])
def test_squeeze_and_excite_joins_its_bottleneck(mean):
    assert stored_values(*gated(mean), (ops.Add(), 6, -1)) == [7]


def test_a_gate_of_linear_layers_joins_too():
    layers = [
        *(conv(24, 3, groups=24, stride=(2, 2)), ops.GlobalPool(), reshaping.Reshape((-1,), 1, 3)),
        *(arithmetic.Dense(8, 1), ops.Activation("relu"), arithmetic.Dense(24, 1), GATE),
        *(reshaping.Reshape((24, 1, 1), 1, 1), reshaping.Expand((1, 24, 6, 7)), (PRODUCT, 0, 8)),
    ]
    assert stored_values(*layers, conv(40, 1)) == [10]


@pytest.mark.parametrize(
    ("changes", "outputs"),
    [
        ({"mean": ops.GlobalPool("max")}, None),
        ({"wide": conv(72, 3, groups=3)}, None),
        ({"last": conv(24, 3)}, None),
        *(({}, [6, seen]) for seen in range(1, 6)),
    ],
)
def test_any_other_gate_runs_layer_by_layer(changes, outputs):
    assert {1, 2, 3, 4, 5, 6} <= {*stored_values(*gated(**changes), outputs=outputs)}


@pytest.mark.parametrize(("thin", "stored"), [(24, [2]), (48, [1, 2])])
def test_a_wide_bottleneck_stores_its_depthwise_result(thin, stored):
    layers = conv(96, 1, SWISH), conv(96, 7, SWISH, groups=96), conv(thin, 1)
    assert stored_values(*layers, shape=(thin, 9, 9)) == stored


@settings(max_examples=30)
@given(
    sides=st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2),
    value=st.sampled_from([0.0, 0.0, 1.0]),
    size=st.sampled_from([1, 3, 5]),
    stride=st.integers(1, 2),
    groups=st.sampled_from([1, 24]),
)
def test_zero_padding_joins_the_convolution(sides, value, size, stride, groups):
    layer = conv(24, size, groups=groups, stride=(stride, stride), padding=(0, 0))
    stored = stored_values(conv(24, 1), reshaping.Pad(sides, value=value), layer)
    joins = size > 1 and not value and all(before <= after for before, after in sides)
    assert (1 not in stored) == joins


@pytest.mark.parametrize("shared", [False, True])
def test_prelu_joins_the_convolution(shared):
    def prelu(*arguments, **more):
        return conv(*arguments, ops.LINEAR, **more), arithmetic.PRelu(shared)

    halve = ops.Pool("max", (2, 2), (2, 2))
    assert stored_values(*prelu(24, 3), (ops.Add(), 1, -1), *prelu(24, 3), halve) == [2, 4, 5]
    assert stored_values(*prelu(40, 1), *prelu(40, 3, groups=40), *prelu(8, 1), SWISH) == [5, 6]
