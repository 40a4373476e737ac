"""Rarer operations on feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from halfstep.graph.graph import Op, Shape, ShapeError
from halfstep.graph.ops import Elementwise, Pair, Pool, describe


@dataclass(frozen=True)
class Deconv(Op):
    """The transpose of the `Conv` with these settings."""

    filters: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, *sides = inputs[0]
        if channels % self.groups or self.filters % self.groups:
            raise ShapeError(
                f"groups={self.groups} must divide both its {channels} input channels and its "
                f"{self.filters} filters. Change one of them."
            )
        settings = zip(sides, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        size = tuple(s * (side - 1) + d * (k - 1) + 1 - 2 * p for side, k, s, p, d in settings)
        if min(size) < 1:
            raise ShapeError(
                f"its padding leaves nothing of the {describe(tuple(sides))} input. Lower it."
            )
        return (self.filters, *size)

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        weight = (inputs[0][0], self.filters // self.groups, *self.kernel)
        return {"deconv.weight": weight} | ({"deconv.bias": (self.filters,)} if self.bias else {})

    def products(self, inputs: Sequence[Shape]) -> int:
        return prod(inputs[0]) * self.filters // self.groups * prod(self.kernel)


@dataclass(frozen=True)
class PaddedPool(Op):
    """`pool` of the map with a border of zeros, which counts towards a mean.

    A window may lie wholly outside. Its maximum is the lowest finite number, and its mean is 0.
    """

    pool: Pool
    border: Pair = (0, 0)

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, height, width = inputs[0]
        rows, columns = self.border
        return self.pool.shape([(channels, height + 2 * rows, width + 2 * columns)])


@dataclass(frozen=True)
class PoolIndices(Op):
    """Where `pool` finds each maximum, as row · width + column. Always FP32."""

    pool: Pool

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return self.pool.shape(inputs)


@dataclass(frozen=True)
class GlobalMax(Op):
    """The maximum of each channel."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], 1, 1)


@dataclass(frozen=True)
class LocalResponse(Elementwise):
    """x · (k + alpha · mean of x²) ^ -beta, over `size` channels or `size` x `size` pixels."""

    size: int = 5
    alpha: float = 1.0
    beta: float = 0.75
    k: float = 1.0
    across_channels: bool = True


@dataclass(frozen=True)
class ShuffleChannels(Op):
    """Deals the channels of `groups` equal blocks out in turn."""

    groups: int

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if inputs[0][0] % self.groups:
            raise ShapeError(
                f"groups={self.groups} does not divide its {inputs[0][0]} channels. Change it."
            )
        return inputs[0]
