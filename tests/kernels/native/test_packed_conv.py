"""Convolutions as inference runs them: packed once, with all that is fused into them."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, library
from halfstep.kernels.native.abi import Algorithm, Operation
from tests.kernels.native.packed import Layer, error, image, random_image

pytestmark = pytest.mark.usefixtures("isa")

FUNCTIONS = st.sampled_from([*abi.FUNCTIONS, "relu", "prelu"])
TYPES = st.sampled_from([np.float16, np.float32])
WIDTHS = st.integers(1, 70) | st.sampled_from([32, 64, 96, 136, 290])
SIZES = st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 40))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def depthwise(draw, channels):
    taps, stride = draw(st.sampled_from([3, 3, 5, 7])), draw(st.integers(1, 2))
    groups = channels // draw(st.sampled_from([n for n in (8, 4, 2, 1) if channels % n == 0]))
    window = (taps, taps), (stride, stride), draw(pairs(0, 4))
    g = Geometry(channels, channels, *window, groups=groups if taps == 3 else channels)
    return Layer(g, Algorithm.DEPTHWISE, draw(FUNCTIONS), draw(pairs(0, 1)))


@st.composite
def layers(draw, algorithm):
    channels, filters, groups = draw(WIDTHS), draw(WIDTHS), draw(st.sampled_from([1, 1, 2]))
    kernel, stride, padding = draw(pairs(1, 4)), draw(pairs(1, 3)), draw(pairs(0, 2))
    if algorithm == Algorithm.DEPTHWISE:
        if draw(st.integers(0, 3)):
            return draw(depthwise(channels))
        groups, channels, filters = channels, 1, 1
    elif algorithm in (Algorithm.WINOGRAD_2, Algorithm.WINOGRAD_4):
        kernel, stride = (3, 3), (draw(st.integers(1, 2)),) * 2
    elif draw(st.booleans()):
        return Layer(Geometry(channels, filters), algorithm, draw(FUNCTIONS))
    elif algorithm == Algorithm.NARROW:
        groups, channels = 1, draw(st.integers(1, 4))
    g = Geometry(channels * groups, filters * groups, kernel, stride, padding, groups=groups)
    return Layer(g, algorithm, draw(FUNCTIONS), draw(pairs(0, 1)))


@pytest.mark.parametrize("filters", [5, 16, 24])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_first_layer_reads_planes(channels, filters):
    layer = Layer(Geometry(channels, filters, (3, 3), (2, 2), (1, 1)), Algorithm.NARROW, "swish")
    x = random_image((2, 9, 231, channels), np.float32)
    (call, y), planes = layer.bound(x), x.transpose(0, 3, 1, 2).copy()
    call.planar, call.input.data = True, planes.ctypes.data
    library.run(Operation.CONVOLVE, call)
    assert error(y, layer.exact(x)) < 5e-4


def check(operation, call, stages, x, exact, data):
    """With any types, pitches, residual and number of threads."""
    dtype, spare = data.draw(TYPES), data.draw(st.sampled_from([0, 5]))
    y, residual = (random_image(exact.shape, dtype, spare, seed) for seed in (1, 2))
    beside = y.base[..., y.shape[3] :].copy()
    stages[0].input, stages[-1].output = image(x), image(y)
    if data.draw(st.booleans()):
        stages[-1].residual, stages[-1].after = image(residual), abi.activation("leaky", 0.5)
        exact = np.maximum(exact + residual, (exact + residual) / 2)
    with library.using_threads(data.draw(st.sampled_from([1, 2, 5]))):
        library.run(operation, call)
    assert error(y, exact) < 1.5e-3
    assert np.array_equal(y.base[..., y.shape[3] :], beside)


@pytest.mark.parametrize("algorithm", Algorithm, ids=lambda a: a.name)
@settings(max_examples=25)
@given(data=st.data(), size=SIZES, dtype=TYPES, spare=st.sampled_from([0, 3]))
def test_a_convolution_and_its_epilogue_match_float64(algorithm, data, size, dtype, spare):
    layer = data.draw(layers(algorithm))
    x = random_image((*size, layer.g.channels), dtype, spare)
    assume(min(layer.output_shape(x.shape)) > 0)
    call = layer.call(x.shape)
    check(Operation.CONVOLVE, call, [call], x, layer.exact(x), data)


@pytest.mark.parametrize("form", ["narrow", "direct", "gated"])
@settings(max_examples=25)
@given(data=st.data(), size=SIZES, thin=st.integers(1, 70), wide=WIDTHS, dtype=TYPES)
def test_a_bottleneck_matches_float64(form, data, size, thin, wide, dtype):
    def pointwise(channels, filters):
        algorithm = Algorithm.NARROW if form == "narrow" else Algorithm.DIRECT
        return Layer(Geometry(channels, filters), algorithm, data.draw(FUNCTIONS))

    def add(name, layer, x):
        assume(min(layer.output_shape(x.shape)) > 0)
        setattr(block, name, layer.call(x.shape))
        stages.append(getattr(block, name))
        kept.append(layer)
        return layer.exact(x)

    block, stages, kept = abi.Bottleneck(), [], []
    expands = data.draw(st.booleans())
    y = x = random_image((*size, thin if expands else wide), dtype)
    if expands:
        y = add("expand", pointwise(thin, wide), y)
    y = add("depthwise", data.draw(depthwise(wide)), y)
    if form == "gated":
        hidden = add("squeeze", pointwise(wide, thin), y.mean((1, 2), keepdims=True))
        y = y * add("excite", pointwise(thin, wide), hidden)
    if form == "gated" or data.draw(st.booleans()):
        y = add("project", pointwise(wide, thin), y)
    check(Operation.BOTTLENECK, block, stages, x, y, data)


@pytest.mark.parametrize("function", abi.FUNCTIONS)
def test_an_activation_is_accurate_and_never_overflows(function):
    far = np.geomspace(1e-6, 6e4, 500)
    x = np.concatenate([np.linspace(-12, 12, 3000), far, -far]).astype(np.float32)
    x = x.reshape(1, 1, -1, 1).copy()
    layer = Layer(Geometry(1, 1), Algorithm.NARROW, function)
    layer.weight[:], layer.bias[:] = 1, 0
    exact = layer.exact(x)
    with library.using_threads(1):
        library.handle().hs_overflowed(1)
        found = layer(x, np.float32)
        assert not library.handle().hs_overflowed(1)
    assert np.all(abs(found - exact) < 1.5e-4 * abs(exact) + 4e-5 * np.minimum(abs(x), 1) + 1e-7)
    x[0, 0, 0] = np.nan
    assert np.isnan(layer(x)[0, 0, 0])


@pytest.mark.parametrize("peaks", [1, 2, 4, 6, 16, 256])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_terms_of_both_operands_can_meet_in_any_place(peaks, sign):
    """A folded product adds a term of one operand to another term of the other, in int16."""
    band = (np.arange(256) - np.arange(256)[:, None]) % 256 < peaks
    layer = Layer(Geometry(256, 256), Algorithm.DIRECT)
    layer.weight[:, 0, 0], layer.bias[:] = sign * band, 0
    x = band.astype(np.float32).reshape(1, 16, 16, 256).copy()
    assert abs(layer(x, np.float32) - layer.exact(x)).max() < 4e-4 * peaks
