"""Triton kernels against float64. Run as a script, it prints each case's error on the CPU.

Triton chooses its interpreter when it is imported, so those runs need a process of their own.
"""

import copy
import json
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from halfstep.kernels.triton import ACTIVATIONS

SLOPE = 0.1
DEFINITIONS = {
    "linear": lambda x: x,
    "relu": F.relu,
    "leaky": lambda x: F.leaky_relu(x, SLOPE),
    "relu6": F.relu6,
    "logistic": torch.sigmoid,
    "swish": F.silu,
    "mish": F.mish,
}
NHWC, NCHW = torch.channels_last, torch.contiguous_format


def draw(shape, dtype, device, layout=NHWC, scale=4.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(device, dtype).contiguous(memory_format=layout)


def error(found, exact):
    """The largest error, in units of the last place of `found`'s type at the result's scale."""
    # FP32 results are sums of hundreds of terms, each from a GPU's approximate exp and division.
    unit = max(torch.finfo(found.dtype).eps, 1e-5) * (exact.abs() + exact.abs().mean())
    return ((found.double() - exact).abs() / unit).max().item()


def epilogue_case(device, dtype, first, second=None, shape=(2, 24, 7, 5), layout=NHWC):
    from halfstep.kernels.triton.epilogue import epilogue

    values, bias = draw(shape, dtype, device, layout), torch.randn(shape[1]).to(device)
    residual = draw(shape, dtype, device) if second else None
    exact = DEFINITIONS[first](values.double() + bias.double().view(-1, 1, 1))
    if second:
        exact = DEFINITIONS[second](exact + residual.double())
    return error(
        epilogue(values, bias, (first, SLOPE), residual, (second or "linear", SLOPE)), exact
    )


def extremes_case(device, dtype, function):
    """Large values stay right, and a NaN stays a NaN."""
    from halfstep.kernels.triton.epilogue import epilogue

    row = torch.tensor([-6e4, -100, -20.5, 0, 20.5, 100, 6e4, torch.nan]).to(device, dtype)
    exact, bias = DEFINITIONS[function](row.double()), torch.zeros(8, device=device)
    found = epilogue(row.view(1, 8, 1, 1), bias, (function, SLOPE), None, ("linear", 0)).flatten()
    return error(found[:-1], exact[:-1]) if found[-1].isnan() else torch.inf


def norm_case(device, dtype, function, shape=(2, 16, 7, 5), mean=1.0, scale=2.0):
    from halfstep.kernels.triton.batch_norm import norm_and_activation, suits

    norm = nn.BatchNorm2d(shape[1], momentum=0.25).to(device)
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 2.5)
    twin = copy.deepcopy(norm).double()
    x = draw(shape, dtype, device, scale=scale, mean=mean).requires_grad_()
    wide, grad = x.detach().double().requires_grad_(), draw(shape, dtype, device, NCHW)
    assert suits(x, norm)
    y, exact = norm_and_activation(x, norm, function, SLOPE), DEFINITIONS[function](twin(wide))
    y.backward(grad)
    exact.backward(grad.double())
    # The FP32 mean is rounded at its own size, which standardising magnifies.
    room = 1 + mean / scale / 8
    sums = [(norm.weight.grad, twin.weight.grad), (norm.bias.grad, twin.bias.grad)]
    statistics = [(norm.running_mean, twin.running_mean), (norm.running_var, twin.running_var)]
    return max(
        error(y, exact),
        error(x.grad, wide.grad),
        *(error(*pair) / room for pair in sums),
        *(error(*pair) for pair in statistics),
    )


CASES = {
    **{f"epilogue {name}": partial(epilogue_case, first=name) for name in ACTIVATIONS},
    **{f"extremes {name}": partial(extremes_case, function=name) for name in ("relu", "mish")},
    "residual": partial(epilogue_case, first="leaky", second="linear"),
    "residual, then activation": partial(epilogue_case, first="linear", second="relu"),
    "odd channels": partial(epilogue_case, first="leaky", second="linear", shape=(1, 255, 3, 3)),
    "planar": partial(epilogue_case, first="leaky", second="linear", layout=NCHW),
    "one pixel": partial(epilogue_case, first="leaky", shape=(3, 12, 1, 1)),
    **{f"norm {name}": partial(norm_case, function=name) for name in ACTIVATIONS},
    "norm, many tiles": partial(norm_case, function="leaky", shape=(1, 128, 13, 11)),
    "norm, narrow tiles": partial(norm_case, function="leaky", shape=(3, 48, 5, 5)),
    "norm, large mean": partial(norm_case, function="linear", mean=300.0, scale=1.0),
}


def run(name, device, dtype):
    torch.manual_seed(0)
    return CASES[name](device, dtype)


if __name__ == "__main__":
    print(json.dumps({name: run(name, "cpu", torch.float16) for name in CASES}))
