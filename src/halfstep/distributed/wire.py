"""Gradients as the bytes that travel.

Values go in blocks of 128. In FP16 each block is first multiplied by the power of two that puts its
largest value just under 2**15, and one byte after the values says which. The scaling rounds
nothing, and leaves 11 bits to every value that is within 2**28 of the block's largest. BF16 has
FP32's range, and goes as it is.
"""

import torch
from torch import Tensor

BLOCK = 128
FORMATS = {"fp16": torch.float16, "bf16": torch.bfloat16}

_TOP = 14
_BIAS, _MANTISSA = 127, 23
_ALIGNMENT = 16


def length_of(blocks: int, dtype: torch.dtype) -> int:
    """The bytes of a message."""
    exponents = -(-blocks // _ALIGNMENT) * _ALIGNMENT if dtype == torch.float16 else 0
    return 2 * BLOCK * blocks + exponents


def encode(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """FP32 (messages, blocks, BLOCK) as uint8 (messages, bytes). What is not finite stays so."""
    messages, count, _ = blocks.shape
    packed = blocks.new_empty((messages, length_of(count, dtype)), dtype=torch.uint8)
    values, exponents = _parts(packed, dtype)
    if exponents is None:
        values.copy_(blocks)
        return packed
    scratch = blocks.abs()
    # Without their sign, floats sort as their bits do, and integers are quicker to compare.
    largest = scratch.view(torch.int32).amax(2, keepdim=True)
    exponent = ((largest >> _MANTISSA) - _TOP).clamp_(min=1)
    values.copy_(torch.mul(blocks, _power(2 * _BIAS - exponent), out=scratch))
    packed[:, 2 * BLOCK * count :] = 0
    exponents.copy_(exponent)
    return packed


def decode(packed: Tensor, dtype: torch.dtype, factor: float = 1.0) -> Tensor:
    """The blocks in FP32, times `factor`."""
    values, exponents = _parts(packed, dtype)
    if exponents is None:
        return values.float() if factor == 1 else values.float().mul_(factor)
    return values.float().mul_(_power(exponents.int()) * factor)


def mean(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Of the messages, in FP32 and in their order. Dividing first cannot overflow."""
    total = decode(packed[:1], dtype, 1 / len(packed))
    for message in packed[1:].split(1):
        total += decode(message, dtype, 1 / len(packed))
    return total


def _parts(packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    scaled = dtype == torch.float16
    count = packed.shape[1] // (2 * BLOCK + scaled)
    end = 2 * BLOCK * count
    values = packed[:, :end].view(dtype).unflatten(1, (count, BLOCK))
    return values, packed[:, end : end + count, None] if scaled else None


def _power(biased: Tensor) -> Tensor:
    return (biased << _MANTISSA).view(torch.float32)
