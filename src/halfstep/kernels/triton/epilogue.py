# mypy: allow-untyped-defs
"""Bias, activation, residual and a second activation in one pass over a convolution's output."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.triton.activations import activate

_BLOCK = 1024


# No size is a compile-time constant, so one compiled kernel serves every layer of a network.
@triton.jit(do_not_specialize=["runs", "runs_per_channel", "runs_per_pixel"])
def epilogue_kernel(
    values,
    bias,
    residual,
    runs,
    runs_per_channel,
    runs_per_pixel,
    first_slope,
    second_slope,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
):
    # A run is LANES neighbouring channels: one 16-byte access, and one division for all of them.
    run = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    lane = tl.arange(0, LANES)[None, :]
    inside = (run < runs)[:, None]
    place = run.to(tl.int64)[:, None] * LANES + lane
    channel = (run // runs_per_channel % runs_per_pixel)[:, None] * LANES + lane

    x = tl.load(values + place, mask=inside).to(tl.float32) + tl.load(bias + channel)
    x = activate(x, first_slope, FIRST)
    if HAS_RESIDUAL:
        x += tl.load(residual + place, mask=inside).to(tl.float32)
    x = activate(x, second_slope, SECOND)
    tl.store(values + place, x.to(values.dtype.element_ty), mask=inside)


def epilogue(
    values: Tensor,
    bias: Tensor,
    first: tuple[str, float],
    residual: Tensor | None,
    second: tuple[str, float],
) -> Tensor:
    """`second(first(values + bias) + residual)`, computed in FP32 and rounded once.

    It may overwrite `values`, which is 4-D and on the current device. `bias` is FP32, one for each
    channel. An activation is a name from `ACTIVATIONS` and the slope for `leaky`.
    """
    _, channels, height, width = values.shape
    if values.is_contiguous(memory_format=torch.channels_last):
        layout, lanes, runs_per_channel = torch.channels_last, gcd(channels, 8), 1
    else:
        layout, lanes, runs_per_channel = torch.contiguous_format, 1, height * width
        values = values.contiguous()
    runs, runs_per_program = values.numel() // lanes, _BLOCK // lanes
    if runs > 2**31 - _BLOCK:
        raise ValueError(f"{values.numel()} values are too many for 32-bit indices")
    epilogue_kernel[(triton.cdiv(runs, runs_per_program),)](
        values,
        bias,
        values if residual is None else residual.contiguous(memory_format=layout),
        runs,
        runs_per_channel,
        channels // lanes,
        float(first[1]),
        float(second[1]),
        FIRST=first[0],
        SECOND=second[0],
        HAS_RESIDUAL=residual is not None,
        RUNS=runs_per_program,
        LANES=lanes,
    )
    return values
