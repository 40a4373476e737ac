import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from halfstep.kernels.cpu.norm import Tail, bias_grad, can_fuse, keep, norm_unit
from halfstep.kernels.cpu.pool import Pooling, max_pool

pytestmark = pytest.mark.usefixtures("isa")

PLAIN = {
    "linear": lambda x: x,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": torch.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
}

shapes = st.tuples(st.integers(2, 3), st.integers(1, 40), st.integers(3, 30), st.integers(3, 30))


@st.composite
def poolings(draw):
    kernel = draw(st.tuples(st.integers(1, 5), st.integers(1, 5)))
    stride = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
    return Pooling(
        kernel, stride, tuple(draw(st.integers(0, kernel[i // 2] - 1)) for i in range(4))
    )


def plain_pool(x, pooling):
    top, bottom, left, right = pooling.padding
    padded = F.pad(x, (left, right, top, bottom), value=-torch.inf)
    return F.max_pool2d(padded, pooling.kernel, pooling.stride)


def random_norm(channels):
    norm = nn.BatchNorm2d(channels)
    nn.init.normal_(norm.weight)  # negative ones too
    nn.init.normal_(norm.bias)
    return norm


def assert_near(found, truth, tolerance=1e-3):
    assert found.shape == truth.shape
    assert (found - truth).norm() <= tolerance * truth.norm() + 1e-4


def check_unit(shape, tail, with_residual=False):
    torch.manual_seed(0)
    norm = random_norm(shape[1])
    twin = copy.deepcopy(norm).double()
    x, residual = ((torch.randn(shape) * 3 + 1).half().requires_grad_() for _ in range(2))
    x64, residual64 = (t.detach().double().requires_grad_() for t in (x, residual))
    assert can_fuse(x, norm)
    assert tail.supported

    y = norm_unit(x, norm, tail, residual if with_residual else None)
    truth = PLAIN[tail.function](twin(x64))
    if with_residual:
        truth = truth + residual64
        truth = truth.relu() if tail.relu_after_residual else truth
    if tail.pooling:
        truth = plain_pool(truth, tail.pooling)
    grad = torch.randn_like(y)
    y.backward(grad)
    truth.backward(grad.double())

    assert_near(y, truth)
    assert_near(x.grad, x64.grad)
    assert_near(norm.weight.grad, twin.weight.grad, 1e-4)
    assert_near(norm.bias.grad, twin.bias.grad, 1e-4)
    for ours, theirs in zip(norm.buffers(), twin.buffers(), strict=True):
        assert_near(ours.double(), theirs.double(), 1e-5)
    if with_residual:
        assert_near(residual.grad, residual64.grad)


@given(shapes, st.sampled_from(list(PLAIN)), st.booleans(), st.booleans())
def test_the_unit_matches_float64(shape, function, with_residual, relu):
    check_unit(shape, Tail(function, 0.1, relu and with_residual), with_residual)


@given(shapes, st.sampled_from(["linear", "leaky", "relu"]), poolings())
def test_the_unit_with_pooling_matches_float64(shape, function, pooling):
    assume(min(pooling.output_shape(shape)) > 0)
    check_unit(shape, Tail(function, 0.1, pooling=pooling))


def test_pooling_is_not_moved_before_an_activation_that_falls():
    assert not Tail("mish", pooling=Pooling((2, 2), (2, 2))).supported


@given(shapes, poolings())
def test_max_pool_matches_pytorch_ties_included(shape, pooling):
    assume(min(pooling.output_shape(shape)) > 0)
    x = torch.randint(-3, 3, shape).half().requires_grad_()
    y, truth = max_pool(x, pooling), plain_pool(x.float(), pooling)
    grad = torch.randint_like(y, 8)
    assert torch.equal(y, truth)
    assert torch.equal(*torch.autograd.grad(y, x, grad), *torch.autograd.grad(truth, x, grad))


@pytest.mark.parametrize("function", PLAIN)
def test_nan_comes_out(function):
    x = torch.randn(2, 5, 4, 4).half()
    x[1, 2, 0, 0] = torch.nan
    assert norm_unit(x, random_norm(5), Tail(function))[:, 2].isnan().all()
    assert max_pool(x, Pooling((2, 2), (2, 2)))[1, 2, 0, 0].isnan()


def test_a_large_mean_does_not_swamp_the_variance():
    x = (torch.randn(4, 3, 64, 64) * 2 + 2000).half()
    norm = nn.BatchNorm2d(3, momentum=1.0)
    norm_unit(x, norm, Tail())
    assert_near(norm.running_var, x.double().var((0, 2, 3)), 1e-5)


def test_a_result_is_remade_from_the_input_unless_it_was_edited():
    x = torch.randn(2, 8, 6, 6).half().contiguous(memory_format=torch.channels_last)
    y = norm_unit(x, random_norm(8), Tail("leaky", 0.1))
    tensors, remake = keep(y)
    assert tensors[0].data_ptr() == x.data_ptr()
    assert torch.equal(remake(*tensors), y)
    y += 1
    tensors, remake = keep(y)
    assert torch.equal(remake(*tensors), y)


@given(shapes)
def test_bias_grad_is_the_sum_of_each_channel(shape):
    grad = torch.randn(shape).half()
    assert_near(bias_grad(grad), grad.double().sum((0, 2, 3)), 1e-5)
