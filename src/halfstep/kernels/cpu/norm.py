"""The passes of batch norm with an activation, as operators without autograd.

Maps are channels-last. `statistics` is the mean and the biased variance, 2 x C. An FP16 input
beside FP32 results or gradients is the standardized `copy` that the forward pass wrote.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.cpu import memory
from halfstep.kernels.cpu.operators import define
from halfstep.kernels.cpu.pool import Pooling
from halfstep.kernels.native import abi, library
from halfstep.kernels.native.abi import Operation


def _new_pair(x: Tensor) -> Tensor:
    return x.new_zeros((2, x.shape[1]), dtype=torch.float32)


def _rows(pair: Tensor) -> tuple[int, int]:
    return pair.data_ptr(), pair.data_ptr() + 4 * pair.shape[1]


def _statistics(x: Tensor) -> Tensor:
    x, statistics = memory.dense(x), _new_pair(x)
    if x.numel():
        call = abi.Norm(memory.image(x))
        call.mean, call.variance = _rows(statistics)
        library.run(Operation.NORM_STATISTICS, call)
    return statistics


def _call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    eps: float,
    function: str,
    slope: float,
) -> abi.Norm:
    call = abi.Norm(memory.image(x), eps=eps, activation=abi.activation(function, slope))
    call.weight, call.bias = weight.data_ptr(), bias.data_ptr()
    call.mean, call.variance = _rows(statistics)
    return call


def _channel_sums(x: Tensor) -> Tensor:
    # Not the mean times the count, which would multiply its rounding too.
    x, sums, ones = memory.dense(x), _new_pair(x), _new_pair(x).fill_(1)
    if x.numel():
        call = _call(x, ones[0], ones[1], ones, 0.0, "linear", 0.0)
        call.gradient = call.input
        call.weight_grad, call.bias_grad = _rows(sums)
        library.run(Operation.NORM_SUMS, call)
    return sums[1].clone()


def spread(statistics: Tensor, eps: float) -> Tensor:
    """What a standardized copy was divided by, as `native/kernels/norm.h` has it."""
    return (statistics[1] + eps * 2.0**-40).sqrt()[:, None, None]


def _forward(out: Tensor, copy: Tensor | None, x: Tensor, *norm: Any) -> Tensor:
    x = memory.dense(x)  # A hook on saved tensors may hand back another layout.
    call = _call(x, *norm)
    call.output, call.standardized = memory.image(out), x.dtype != out.dtype
    if copy is not None:
        call.copy = memory.image(copy)
    library.run(Operation.NORM, call)
    return out


def _backward(
    grad: Tensor,
    full: Tensor,
    choices: Tensor | None,
    pooling: Sequence[int],
    x: Tensor,
    *norm: Any,
) -> tuple[Tensor, Tensor]:
    grad, full, x = map(memory.dense, (grad, full, x))
    sums, result = _new_pair(full), memory.empty(full.shape, grad.dtype)
    # Only the values that pooling chose have a gradient, so the sums need no others.
    reduce = _call(x, *norm)
    reduce.gradient, reduce.standardized = memory.image(grad), x.dtype != grad.dtype
    reduce.weight_grad, reduce.bias_grad = _rows(sums)
    write = abi.Norm.from_buffer_copy(reduce)
    write.input, write.output = memory.image(full), memory.image(result)
    if choices is not None:
        write.pool = Pooling.of(pooling).call(write.input, write.gradient, choices)
    library.Steps([(Operation.NORM_SUMS, reduce), (Operation.NORM_BACKWARD, write)])()
    return result, sums


_NORM = (
    "Tensor x, Tensor weight, Tensor bias, Tensor statistics, float eps, str function, float slope"
)

channel_statistics = define("channel_statistics(Tensor x) -> Tensor", _statistics, _new_pair)

bias_grad = define(
    "channel_sums(Tensor x) -> Tensor",
    _channel_sums,
    lambda x: x.new_empty(x.shape[1], dtype=torch.float32),
)

forward = define(
    f"norm_activation(Tensor(a!) out, Tensor(b!)? copy, {_NORM}) -> Tensor(a!)", _forward
)

backward = define(
    "norm_activation_backward(Tensor grad, Tensor full, Tensor? choices, int[] pooling, "
    f"{_NORM}) -> (Tensor, Tensor)",
    _backward,
)
"""The gradient of `full`, and those of weight and bias. `x` is what pooling chose of `full`."""
