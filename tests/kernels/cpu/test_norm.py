import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from halfstep.kernels.cpu import bias_grad, fused_bn_act, saved
from halfstep.kernels.cpu.pool import Pooling


@pytest.fixture(autouse=True)
def in_a_forward_pass(isa, monkeypatch):
    monkeypatch.setattr(saved, "_SMALLEST", 1)
    with saved.sharing():
        yield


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


def check_unit(shape, ours, plain, second_order=False):
    torch.manual_seed(0)
    norm = random_norm(shape[1])
    twin = copy.deepcopy(norm).double()
    x = (torch.randn(shape) * 3 + 1).half().requires_grad_()
    x64 = x.detach().double().requires_grad_()
    y, truth = ours(x, norm), plain(twin(x64))
    assert_near(y, truth)

    grad = torch.randn_like(y)
    if second_order:
        (y,) = torch.autograd.grad(y, x, grad, create_graph=True)
        (truth,) = torch.autograd.grad(truth, x64, grad.double(), create_graph=True)
        grad = torch.randn_like(y)
    y.backward(grad)
    truth.backward(grad.double())
    assert_near(x.grad, x64.grad)
    assert_near(norm.weight.grad, twin.weight.grad, 1e-4)
    assert_near(norm.bias.grad, twin.bias.grad, 1e-4)
    for found, expected in zip(norm.buffers(), twin.buffers(), strict=True):
        assert_near(found.double(), expected.double(), 1e-5)


@given(shapes, st.sampled_from(list(PLAIN)), st.sampled_from(["at once", "after", "in place"]))
def test_norm_and_activation_match_float64(shape, function, how):
    def ours(x, norm):
        if how == "at once":
            return fused_bn_act.batch_norm(x, norm, function, 0.1)
        y = fused_bn_act.batch_norm(x, norm)
        result = fused_bn_act.activation(y, function, 0.1, in_place=how == "in place")
        return y if how == "in place" else result

    check_unit(shape, ours, PLAIN[function])


@given(shapes, st.sampled_from(["linear", "leaky", "relu"]), poolings())
def test_with_pooling_they_match_float64(shape, function, pooling):
    assume(min(pooling.output_shape(shape)) > 0)
    check_unit(
        shape,
        lambda x, norm: fused_bn_act.max_pool(
            fused_bn_act.batch_norm(x, norm, function, 0.1), pooling
        ),
        lambda y: plain_pool(PLAIN[function](y), pooling),
    )


def test_a_result_that_two_layers_use_gets_both_gradients():
    def ours(x, norm):
        y = fused_bn_act.batch_norm(x, norm)
        return torch.cat([y * 2, fused_bn_act.activation(y, "relu", 0, in_place=True)])

    check_unit((2, 9, 8, 8), ours, lambda y: torch.cat([y * 2, y.relu()]))


def test_saved_tensors_may_come_back_in_another_layout():
    def ours(x, norm):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
            return fused_bn_act.batch_norm(x, norm, "relu")

    check_unit((2, 9, 8, 8), ours, F.relu)


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.detach_, torch.Tensor.retain_grad, lambda y: setattr(y, "data", y.data.round())],
)
def test_a_result_that_is_cut_off_watched_or_replaced_is_not_bypassed(change):
    y = fused_bn_act.batch_norm(torch.randn(2, 8, 6, 6).half(), random_norm(8))
    change(y)
    assert fused_bn_act.activation(y, "relu", 0, in_place=False) is None


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@given(
    shapes,
    st.sampled_from(["linear", "swish", "mish", "logistic"]),
    st.sampled_from([(1e-7, 0), (1, 0), (2, 1000), (1e7, 0)]),
    st.sampled_from(["at once", "after", "in place", "held", "second order"]),
)
def test_fp32_maps_of_any_size_and_offset_match_float64(shape, function, data, how):
    norm = random_norm(shape[1])
    twin = copy.deepcopy(norm).double()
    x = channels_last(torch.randn(shape) * data[0] + data[1]).requires_grad_()
    x64, grad = x.detach().double().requires_grad_(), torch.randn(shape) * 1e-12
    y = between = fused_bn_act.batch_norm(x, norm, function if how == "at once" else "linear")
    if how != "at once":
        y = fused_bn_act.activation(y, function, 0, in_place=how == "in place")
    if how != "held":
        del between
    truth = PLAIN[function](twin(x64))
    assert y.dtype == torch.float32
    assert_near(y, truth, 2e-4)

    if how == "second order":
        (y,) = torch.autograd.grad(y, x, first := torch.randn(shape), create_graph=True)
        (truth,) = torch.autograd.grad(truth, x64, first.double(), create_graph=True)
    found = torch.autograd.grad(y, [x, norm.weight], grad)
    expected = torch.autograd.grad(truth, [x64, twin.weight], grad.double())
    assert (found[0] - expected[0]).norm() < 3e-3 * expected[0].norm()
    # A few channels' sums may cancel, so these are judged by the size of their terms.
    terms = (grad * truth.detach().abs().clamp(min=1)).norm()
    assert (found[1] - expected[1]).norm() < 3e-3 * max(expected[1].norm(), terms)


@given(shapes, st.sampled_from([1e-20, 1e-3, 1, 1e6, 1e30]), st.booleans())
def test_relu_and_the_copy_that_it_saves_serve_any_size(shape, size, in_place):
    x = channels_last(torch.randn(shape) * size).requires_grad_()
    y, grad = saved.relu(x * 1, in_place), torch.randn(shape)
    (copy,), _, scale, _ = saved.keep(y)
    assert torch.equal(y, x.relu())
    assert copy.dtype == torch.float16
    assert (copy.double() / scale - y).abs().max() <= 2**-11 * y.max()
    assert torch.equal(*torch.autograd.grad(y, x, grad), grad * (x > 0))


def test_second_derivatives():
    def ours(x, norm):
        return fused_bn_act.batch_norm(x, norm, "swish")

    check_unit((2, 9, 8, 8), ours, F.silu, second_order=True)


def test_pooling_is_not_moved_before_an_activation_that_falls():
    norm, pooling = random_norm(8), Pooling((2, 2), (2, 2))
    y = fused_bn_act.batch_norm(torch.randn(2, 8, 6, 6).half(), norm, "mish")
    assert torch.equal(fused_bn_act.max_pool(y, pooling), plain_pool(y, pooling))
    assert str(fused_bn_act.last_fused[norm]) == "batch norm + mish"


@given(shapes, poolings(), st.booleans())
def test_max_pool_matches_pytorch_ties_included(shape, pooling, second_order):
    assume(min(pooling.output_shape(shape)) > 0)
    x = torch.randint(-3, 3, shape).half().requires_grad_()
    y, truth = fused_bn_act.max_pool(x, pooling), plain_pool(x.float(), pooling)
    grad = torch.randint_like(y, 8)
    assert torch.equal(y, truth)
    (found,) = torch.autograd.grad(y, x, grad, create_graph=second_order)
    assert torch.equal(found, *torch.autograd.grad(truth, x, grad))


@pytest.mark.parametrize("function", PLAIN)
def test_nan_comes_out(function):
    x = torch.randn(2, 5, 4, 4).half()
    x[1, 2, 0, 0] = torch.nan
    assert fused_bn_act.batch_norm(x, random_norm(5), function)[:, 2].isnan().all()
    assert fused_bn_act.max_pool(x, Pooling((2, 2), (2, 2)))[1, 2, 0, 0].isnan()


def test_a_large_mean_does_not_swamp_the_variance():
    x = (torch.randn(4, 3, 64, 64) * 2 + 2000).half()
    norm = nn.BatchNorm2d(3, momentum=1.0)
    fused_bn_act.batch_norm(x, norm)
    assert_near(norm.running_var, x.double().var((0, 2, 3)), 1e-5)


def test_a_result_is_remade_from_the_input_unless_it_was_edited():
    x = torch.randn(2, 8, 6, 6).half().contiguous(memory_format=torch.channels_last)
    y = fused_bn_act.batch_norm(x, random_norm(8), "leaky", 0.1)
    tensors, remake, *_ = saved.keep(y)
    assert tensors[0].data_ptr() == x.data_ptr()
    with torch.no_grad():
        assert torch.equal(remake(*tensors), y)
    y += 1
    assert saved.keep(y).tensors[0] is y
    assert fused_bn_act.activation(y, "relu", 0, in_place=False) is None


@given(shapes)
def test_bias_grad_is_the_sum_of_each_channel(shape):
    grad = torch.randn(shape).half()
    assert_near(bias_grad(grad), grad.double().sum((0, 2, 3)), 1e-5)


def test_bias_grad_of_a_large_sparse_map():
    grad = torch.randn(8, 16, 104, 104) * 1e-4
    # Each channel has one object, on one of the pixels from which batch norm guesses its mean.
    for i in range(16):
        pixel = (2 * i + 1) * (8 * 104 * 104 - 1) // 33
        grad[pixel // 104**2, i].view(-1)[pixel % 104**2] = 100
    assert_near(bias_grad(grad.half()), grad.half().double().sum((0, 2, 3)), 1e-5)
