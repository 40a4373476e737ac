"""A convolution's three products, as PyTorch operators without autograd.

Weights are packed on every call, so they cannot go stale. Results are channels-last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.kernels.cpu import abi, algorithms, library
from halfstep.kernels.cpu.operators import define
from halfstep.kernels.geometry import Geometry, Pair


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    return torch.ops.halfstep.conv2d.default(x, weight, bias, _flatten(geometry), dtype)


def conv2d_input_grad(
    grad: Tensor, weight: Tensor, geometry: Geometry, input_size: Pair, dtype: torch.dtype
) -> Tensor:
    return torch.ops.halfstep.conv2d_input_grad.default(
        grad, weight, _flatten(geometry), input_size, dtype
    )


def conv2d_weight_grad(x: Tensor, grad: Tensor, geometry: Geometry) -> Tensor:
    return torch.ops.halfstep.conv2d_weight_grad.default(x, grad, _flatten(geometry))


def _flatten(g: Geometry) -> tuple[int, ...]:
    return (g.channels, g.filters, *g.kernel, *g.stride, *g.padding, *g.dilation, g.groups)


def _geometry(n: Sequence[int]) -> Geometry:
    return Geometry(n[0], n[1], (n[2], n[3]), (n[4], n[5]), (n[6], n[7]), (n[8], n[9]), n[10])


def _weight_shape(g: Geometry) -> tuple[int, ...]:
    return (g.filters, g.channels // g.groups, *g.kernel)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if like.is_cpu:
        return abi.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _require(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    # The library sees only a pointer to the weights, so their size is checked here.
    if tuple(found) != tuple(expected):
        raise RuntimeError(f"expected {name} {tuple(expected)}, found {tuple(found)}")


def _new_output(
    x: Tensor, weight: Tensor, bias: Tensor | None, numbers: Sequence[int], dtype: torch.dtype
) -> Tensor:
    g = _geometry(numbers)
    return _empty(x, (x.shape[0], g.filters, *g.output_size(x.shape[2], x.shape[3])), dtype)


def _new_input_grad(
    grad: Tensor, weight: Tensor, numbers: Sequence[int], size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return _empty(grad, (grad.shape[0], numbers[0], *size), dtype)


def _new_weight_grad(x: Tensor, grad: Tensor, numbers: Sequence[int]) -> Tensor:
    return _empty(x, _weight_shape(_geometry(numbers)), torch.float32)


def _convolve(
    source: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    g: Geometry,
    transposed: bool,
) -> Tensor:
    _require("weights of shape", weight.shape, _weight_shape(g))
    _require("input channels", source.shape[1:2], [g.filters if transposed else g.channels])
    if not target.numel():
        return target
    if transposed:
        algorithm = algorithms.input_grad(g, target.shape)
    else:
        algorithm = algorithms.forward(g, source.shape)
    planar = algorithm == abi.Algorithm.NARROW and source.is_contiguous()
    if not planar or source.dtype not in abi.TYPES:
        source, planar = abi.dense(source), False
    weight = abi.dense(weight.float())
    images = abi.image(source), abi.image(target)
    call = abi.Conv(*images, abi.window(g), g.groups, algorithm, transposed, planar)
    call.weights = weight.data_ptr()
    if bias is not None:
        _require("a bias of shape", bias.shape, [g.filters])
        bias = bias.float().contiguous()
        call.bias = bias.data_ptr()
    library.run(abi.Operation.CONVOLVE, call)
    return target


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, numbers: Sequence[int], dtype: torch.dtype
) -> Tensor:
    output = _new_output(x, weight, bias, numbers, dtype)
    return _convolve(x, output, weight, bias, _geometry(numbers), transposed=False)


def _input_grad(
    grad: Tensor, weight: Tensor, numbers: Sequence[int], size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    result = _new_input_grad(grad, weight, numbers, size, dtype)
    return _convolve(grad, result, weight, None, _geometry(numbers), transposed=True)


def _weight_grad(x: Tensor, grad: Tensor, numbers: Sequence[int]) -> Tensor:
    g = _geometry(numbers)
    _require("channels", (x.shape[1], grad.shape[1]), (g.channels, g.filters))
    result = _new_weight_grad(x, grad, numbers)
    if not grad.numel():
        return result.zero_()
    x, grad = abi.dense(x), abi.dense(grad)
    algorithm = algorithms.weight_grad(g, x.shape)
    images = abi.image(x), abi.image(grad)
    call = abi.WeightGrad(*images, abi.window(g), g.groups, algorithm, result.data_ptr())
    library.run(abi.Operation.WEIGHT_GRAD, call)
    return result


define(
    "conv2d(Tensor x, Tensor weight, Tensor? bias, int[] geometry, ScalarType dtype) -> Tensor",
    _forward,
    _new_output,
)
define(
    "conv2d_input_grad(Tensor grad, Tensor weight, int[] geometry, SymInt[] size, "
    "ScalarType dtype) -> Tensor",
    _input_grad,
    _new_input_grad,
)
define(
    "conv2d_weight_grad(Tensor x, Tensor grad, int[] geometry) -> Tensor",
    _weight_grad,
    _new_weight_grad,
)
