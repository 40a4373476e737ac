"""Max pooling for training, which keeps one byte an output where PyTorch keeps eight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from halfstep.kernels.cpu import abi, library
from halfstep.kernels.geometry import Pair

MAX_TAPS = 256


@dataclass(frozen=True)
class Pooling:
    kernel: Pair
    stride: Pair
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    """(top, bottom, left, right)"""

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        top, bottom, left, right = self.padding
        height = (shape[2] + top + bottom - self.kernel[0]) // self.stride[0] + 1
        width = (shape[3] + left + right - self.kernel[1]) // self.stride[1] + 1
        return (shape[0], shape[1], height, width)

    def call(self, full: abi.Image, pooled: abi.Image, choices: Tensor | None = None) -> abi.Pool:
        window = abi.Window(self.kernel, self.stride, self.padding[::2], (1, 1))
        return abi.Pool(
            full, pooled, window, False, None if choices is None else choices.data_ptr()
        )

    def select(self, x: Tensor, signs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each window's maximum (its minimum in a channel of negative sign), and where it was."""
        pooled = abi.empty(self.output_shape(x.shape), x.dtype)
        choices = torch.empty(pooled.numel() + 16, dtype=torch.uint8, device="cpu")
        call = self.call(abi.image(x), abi.image(pooled), choices)
        call.signs = None if signs is None else signs.data_ptr()
        library.run(abi.Operation.POOL, call)
        return pooled, choices


def max_pool(x: Tensor, pooling: Pooling) -> Tensor:
    """Differentiable, for FP16 or FP32 and windows of at most `MAX_TAPS` cells."""
    return _MaxPool.apply(x, pooling)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pooling: Pooling) -> Tensor:
        pooled, choices = pooling.select(abi.dense(x))
        ctx.save_for_backward(choices)
        ctx.pooling, ctx.shape = pooling, x.shape
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = abi.dense(grad)
        result = abi.empty(ctx.shape, grad.dtype)
        call = ctx.pooling.call(abi.image(result), abi.image(grad), *ctx.saved_tensors)
        library.run(abi.Operation.POOL_BACKWARD, call)
        return result, None
