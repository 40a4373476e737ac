from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from halfstep.errors import HalfstepWarning
from halfstep.kernels import cpu
from halfstep.kernels.cpu import conv, self_check
from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import algorithms
from halfstep.kernels.native.abi import Algorithm

pytestmark = pytest.mark.usefixtures("isa")

INTEGER = [Algorithm.DIRECT, Algorithm.WINOGRAD_2, Algorithm.WINOGRAD_4]
SAME_3X3 = {"kernel": (3, 3), "padding": (1, 1)}


@contextmanager
def forcing(algorithm, threads=2):
    backward = Algorithm.DIRECT if algorithm == Algorithm.NARROW else algorithm
    rules = {
        "forward": lambda *_: algorithm,
        "input_grad": lambda g, _: algorithm if g == Geometry(g.channels, g.filters) else backward,
        "weight_grad": lambda *_: algorithm,
    }
    before, cached = torch.get_num_threads(), [f"_{name}_call" for name in rules]
    torch.set_num_threads(threads)
    try:
        with (
            mock.patch.multiple(algorithms, **rules),
            mock.patch.multiple(conv, **{name: getattr(conv, name).__wrapped__ for name in cached}),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def operands(g, batch, size, dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(batch, g.channels, *size).to(dtype)
    weight = torch.randn(g.filters, g.channels // g.groups, *g.kernel)
    return x, weight, torch.randn(batch, g.filters, *g.output_size(*size)).to(dtype)


def ours(g, x, weight, grad, bias=None):
    return (
        cpu.conv2d(x, weight, bias, g, x.dtype),
        cpu.conv2d_input_grad(grad, weight, g, x.shape[2:], x.dtype),
        cpu.conv2d_weight_grad(x, grad, g),
    )


def errors(g, x, weight, grad, bias=None):
    """Of the three products against float64, by relative norm."""
    x64, weight64 = x.double().requires_grad_(), weight.double().requires_grad_()
    bias64 = None if bias is None else bias.double()
    y = F.conv2d(x64, weight64, bias64, g.stride, g.padding, g.dilation, g.groups)
    expected = (y.detach(), *torch.autograd.grad(y, (x64, weight64), grad.double()))
    return torch.stack(
        [
            (found - truth).norm() / truth.norm().clamp_min(1e-300)
            for found, truth in zip(ours(g, x, weight, grad, bias), expected, strict=True)
        ]
    )


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def cases(draw, algorithm):
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    widths = st.integers(1, 70) | st.sampled_from([16, 32, 64, 300])
    channels, filters = draw(widths), draw(widths)
    kernel, stride, dilation = draw(pairs(1, 5)), draw(pairs(1, 3)), draw(pairs(1, 2))
    if algorithm in (Algorithm.WINOGRAD_2, Algorithm.WINOGRAD_4):
        kernel, stride, dilation = (3, 3), (1, 1), (1, 1)
    elif algorithm == Algorithm.NARROW:
        groups, channels, dilation = 1, draw(st.integers(1, 4)), (1, 1)
    elif algorithm == Algorithm.DEPTHWISE:
        groups, channels, filters = channels, 1, 1
    padding, size = draw(pairs(0, 3)), draw(pairs(1, 27))
    if algorithm == Algorithm.DEPTHWISE and draw(st.booleans()):
        kernel, dilation = draw(st.sampled_from([(3, 3), (5, 5), (7, 7)])), (1, 1)
        stride = draw(st.sampled_from([(1, 1), (2, 2), stride]))
    elif algorithm in (Algorithm.DIRECT, Algorithm.NARROW) and draw(st.booleans()):
        channels, kernel, stride, padding, dilation = draw(widths), (1, 1), (1, 1), (0, 0), (1, 1)
    g = Geometry(channels * groups, filters * groups, kernel, stride, padding, dilation, groups)
    assume(min(g.output_size(*size)) > 0)
    return g, draw(st.integers(1, 3)), size


@pytest.mark.parametrize("algorithm", Algorithm, ids=lambda a: a.name)
@settings(max_examples=40)
@given(data=st.data(), half=st.booleans(), threads=st.integers(1, 3))
def test_all_three_products_match_float64(algorithm, data, half, threads):
    g, batch, size = data.draw(cases(algorithm))
    layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    tensors = operands(g, batch, size, torch.float16 if half else torch.float32)
    tensors = [tensor.contiguous(memory_format=layout) for tensor in tensors]
    with forcing(algorithm, threads):
        assert errors(g, *tensors, bias=torch.randn(g.filters)).max() < 1.5e-3


@pytest.mark.parametrize(
    ("g", "batch", "size"),
    [
        (Geometry(32, 48, **SAME_3X3), 2, (70, 90)),
        (Geometry(520, 264, **SAME_3X3), 2, (13, 13)),
        (Geometry(24, 40, stride=(2, 2), **SAME_3X3), 2, (71, 90)),
        (Geometry(600, 130), 3, (20, 20)),
        (Geometry(800, 500), 64, (1, 1)),
        (Geometry(3, 64, (7, 7), (2, 2), (3, 3)), 1, (64, 64)),
        (Geometry(3, 40, (16, 16), (16, 16)), 1, (64, 64)),
    ],
)
def test_layers_of_many_blocks(g, batch, size):
    assert errors(g, *operands(g, batch, size, torch.float16)).max() < 1e-3


@pytest.mark.parametrize("algorithm", INTEGER, ids=lambda a: a.name)
class TestRange:
    @pytest.mark.parametrize("channels", [1, 2, 255, 256, 1024])
    def test_parallel_vectors_stay_inside_int32(self, algorithm, channels):
        g = (
            Geometry(channels, channels, **SAME_3X3)
            if channels < 999
            else Geometry(1024, 8, (3, 3))
        )
        x, weight, grad = (torch.full_like(t, -3.0) for t in operands(g, 1, (8, 8)))
        with forcing(algorithm):
            assert errors(g, x, weight, grad).max() < 3e-3

    @pytest.mark.parametrize("size", [1e-30, 1e-21, 1e-12, 1e14, 1e21, 1e30])
    @pytest.mark.parametrize("scaled", range(3))
    def test_sizes_whose_squares_leave_fp32(self, algorithm, size, scaled):
        g = Geometry(40, 24, **SAME_3X3)
        tensors = operands(g, 2, (9, 9))
        tensors[scaled].mul_(size)
        with forcing(algorithm):
            assert errors(g, *tensors).max() < 1e-3

    def test_sparse_gradients_and_zeros(self, algorithm):
        g = Geometry(40, 24, **SAME_3X3)
        x, weight, grad = operands(g, 2, (16, 16))
        grad *= torch.rand_like(grad) < 0.002
        with forcing(algorithm):
            assert errors(g, x, weight, grad).max() < 1e-3
            assert not any(t.any() for t in ours(g, x * 0, weight, grad * 0))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    @pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
    @pytest.mark.parametrize("poisoned", range(3))
    def test_what_is_not_finite_stays_so(self, algorithm, dtype, poison, poisoned):
        g = Geometry(40, 24, (3, 3))
        x, weight, grad = tensors = operands(g, 2, (9, 9), dtype)
        tensors[poisoned][1, 17, 2, 1] = poison
        expected = (
            F.conv2d(x.double(), weight.double()),
            F.conv_transpose2d(grad.double(), weight.double()),
            torch.nn.grad.conv2d_weight(x.double(), weight.shape, grad.double()),
        )
        with forcing(algorithm):
            for found, truth in zip(ours(g, *tensors), expected, strict=True):
                assert not found[~truth.isfinite()].isfinite().any()


def test_results_repeat_bit_for_bit():
    g = Geometry(48, 40, **SAME_3X3)
    tensors = operands(g, 4, (40, 40), torch.float16)
    with forcing(Algorithm.WINOGRAD_4, threads=3):
        first, second = ours(g, *tensors), ours(g, *tensors)
    assert all(map(torch.equal, first, second))


def test_an_empty_batch():
    g = Geometry(8, 4, **SAME_3X3)
    y, x_grad, weight_grad = ours(g, *operands(g, 0, (5, 5)))
    assert (y.shape, x_grad.shape) == ((0, 4, 5, 5), (0, 8, 5, 5))
    assert not weight_grad.any()


def test_wrong_shapes_are_refused_before_any_memory_is_read():
    g = Geometry(8, 4, **SAME_3X3)
    x, weight, grad = operands(g, 1, (5, 5))
    with pytest.raises(RuntimeError, match="input channels"):
        cpu.conv2d(x[:, :4], weight, None, g, x.dtype)
    with pytest.raises(RuntimeError, match="weights of shape"):
        cpu.conv2d(x, weight[:2], None, g, x.dtype)
    with pytest.raises(RuntimeError, match="bad shape"):
        cpu.conv2d_weight_grad(x, grad[:, :, :3], g)


def test_the_self_check_passes_and_catches_a_wrong_kernel():
    assert cpu.unsupported(Geometry(8, 8)) is None
    right = cpu.conv2d_weight_grad
    with (
        mock.patch.object(cpu.conv, "conv2d_weight_grad", lambda *a: right(*a) * 1.01),
        pytest.warns(HalfstepWarning, match="FP32 runs instead"),
    ):
        assert "differ" in self_check._mismatch.__wrapped__("avx2")
