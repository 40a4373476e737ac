"""Two ways to store an FP32 value in 16 bits without losing small changes to it."""

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7F800000
# A remainder is about 2^-11 of its weight, which FP16 would hold with few bits or none. This is
# the largest factor that cannot overflow beside a weight of 65504.
_REMAINDER_SCALE = 2.0**11


def round_stochastically(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Rounds up or down at random, so that the expected result is `x`."""
    target = torch.finfo(dtype)
    binade = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacing = binade.clamp_(min=target.tiny).mul_(target.eps).clamp_(min=torch.finfo().tiny)
    steps = x / spacing
    below = steps.floor()
    chance = torch.rand(x.shape, generator=generator, device=x.device)
    return below.add_(chance < steps.sub_(below)).mul_(spacing).to(dtype)


def split(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest 16-bit value, and the remainder that Kahan's summation carries forward."""
    nearest = x.to(dtype)
    return nearest, (x - nearest).mul_(_REMAINDER_SCALE).to(dtype)


def join(nearest: Tensor, remainder: Tensor) -> Tensor:
    return nearest.float().add_(remainder, alpha=1 / _REMAINDER_SCALE)
