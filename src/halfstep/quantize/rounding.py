"""How activations and weights are rounded to 8 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ir.graph import Op
from halfstep.ir.ops import Conv
from halfstep.ir.precision import QuantizedTensor, QuantParams
from halfstep.quantize.calibration_table import Range, by_input_channel

_TINY = 1e-12
_LARGEST_BIAS = 2**30
"""Half of int32, which leaves the other half to the products."""


CLAMPS = ("linear", "relu", "relu6")
"""Activations that the ends of a range can do. Any other needs its input quantised too."""


def quant_params(extent: Range, symmetric: bool = False) -> QuantParams:
    low, high = min(extent[0], 0.0), max(extent[1], _TINY)
    if symmetric:
        return QuantParams(max(-low, high) / 127, 0, signed=True)
    scale = (high - low) / 255
    return QuantParams(scale, round(-low / scale), signed=False)


def fake_quantize(x: Tensor, params: QuantParams) -> Tensor:
    lowest = (-128 if params.signed else 0) - params.zero_point
    return (x / params.scale).round_().clamp_(lowest, lowest + 255).mul_(params.scale)


def dequantized(tensor: QuantizedTensor) -> Tensor:
    values = torch.from_numpy(tensor.values).float()
    scales = torch.tensor(1.0 if tensor.scales is None else tensor.scales)
    return values * scales.view(-1, *[1] * (values.dim() - 1))


def quantize_weights(
    op: Op, weight: Tensor, bias: Tensor | None, means: Tensor, params: QuantParams
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The weight and the corrected bias. `means` by channel and `params` are the input's."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    peaks = weight.flatten(1).abs().amax(1)
    if not params.signed and not _is_depthwise(op, weight):
        peaks = peaks.maximum(_largest_pair(weight))
    # A filter that is next to nothing would give its bias a scale too fine for int32.
    scales = (peaks / 127).maximum(bias.abs() / (params.scale * _LARGEST_BIAS)).clamp(min=_TINY)
    each = scales.view(-1, *[1] * (weight.dim() - 1))
    levels = _rounded(weight / each)
    # Rounding errors do not cancel over inputs that are mostly positive: they shift the output.
    shift = ((levels * each - weight) * by_input_channel(op, weight, means)).flatten(1).sum(1)
    quantized = QuantizedTensor(levels.to(torch.int8).numpy(), scales.numpy())
    if params.signed:  # TensorRT takes the bias in floats.
        return quantized, QuantizedTensor((bias - shift).numpy(), None)
    scales = scales * torch.tensor(params.scale)
    bias = ((bias - shift).double() / scales).round().clamp(-(2**31), 2**31 - 1).int()
    return quantized, QuantizedTensor(bias.numpy(), scales.numpy())


def _rounded(exact: Tensor) -> Tensor:
    """Each weight down or up, so that the errors within a kernel's window add up to nearly 0.

    Neighbouring pixels are alike, so that sum is most of what the output sees of them.
    """
    if exact.dim() < 4 or exact[0, 0].numel() == 1:
        return exact.round()
    windows = exact.flatten(2)
    levels = windows.floor()
    rests = windows - levels
    ranks = rests.argsort(dim=2, descending=True).argsort(2)
    return levels.add_(ranks < rests.sum(2, keepdim=True).round()).clamp_(-127, 127).view_as(exact)


def _is_depthwise(op: Op, weight: Tensor) -> bool:
    return isinstance(op, Conv) and 1 < op.groups == op.filters and weight.shape[1] == 1


def _largest_pair(weight: Tensor) -> Tensor:
    """For each filter, the largest sum of two weights that x86 multiplies at once.

    Without VNNI, `vpmaddubsw` adds the products of two neighbouring input channels in 16 bits, and
    saturates. It cannot if the two weights add up to 128 at most: 255 · 128 < 2¹⁵. That costs far
    less than the usual cure, 7-bit weights. Depthwise kernels widen first, and need neither.
    """
    rows = weight.movedim(1, -1).flatten(1)
    return F.pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2).abs().amax(1)
