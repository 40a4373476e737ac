"""Transposed convolution, resizing, and the rarer layers of Darknet and Caffe, on feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from halfstep.ir.graph import Op, Shape, ShapeError, describe
from halfstep.ir.ops import (
    LINEAR,
    Activation,
    Conv,
    Pair,
    Pool,
    SameShape,
    check_groups,
    check_same_size,
    dilated,
    slide,
)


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
    output_padding: Pair = (0, 0)
    """Added at the far end."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, *sides = inputs[0]
        check_groups(self.groups, channels, self.filters)
        reach = dilated(self.kernel, self.dilation)
        axes = zip(sides, reach, self.stride, self.padding, self.output_padding, strict=True)
        size = tuple(s * (side - 1) + k - 2 * p + extra for side, k, s, p, extra in axes)
        if min(size) < 1:
            raise ShapeError(
                f"its padding leaves nothing of the {describe(tuple(sides))} input. Lower it."
            )
        return (self.filters, *size)

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        weight = (inputs[0][0], self.filters // self.groups, *self.kernel)
        return {"deconv.weight": weight} | ({"deconv.bias": (self.filters,)} if self.bias else {})

    def macs(self, inputs: Sequence[Shape]) -> int:
        return prod(inputs[0]) * self.filters // self.groups * prod(self.kernel)


@dataclass(frozen=True)
class Resize(Op):
    """Of a feature map, by `factors` or else to `size`."""

    mode: Literal["nearest", "bilinear"]
    size: Pair = (1, 1)
    factors: tuple[float, float] | None = None
    align_corners: bool = False

    channelwise = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, height, width = inputs[0]
        if self.factors is None:
            return (channels, *self.size)
        return (channels, int(height * self.factors[0]), int(width * self.factors[1]))


@dataclass(frozen=True)
class PoolIndices(Op):
    """Where `pool` finds each maximum, as row · width + column."""

    pool: Pool

    fp32_output = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return self.pool.shape(inputs)


@dataclass(frozen=True)
class LocalResponse(SameShape):
    """x · (k + alpha · mean of x²) ^ -beta, over `size` channels or `size` x `size` pixels."""

    size: int = 5
    alpha: float = 1.0
    beta: float = 0.75
    k: float = 1.0
    across_channels: bool = True

    fp32_math = True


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


@dataclass(frozen=True)
class Local(Op):
    """A convolution with its own weights and bias at each output position."""

    filters: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        rows, columns = self.padding
        padding = (rows, rows, columns, columns)
        return (self.filters, *slide(inputs[0], self.kernel, self.stride, padding))

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        output = self.shape(inputs)
        weight = (prod(output[1:]), self.filters, inputs[0][0] * prod(self.kernel))
        return {"weight": weight, "bias": output}

    def macs(self, inputs: Sequence[Shape]) -> int:
        return prod(self.tensors(inputs)["weight"])


@dataclass(frozen=True)
class Antialiased(Op):
    """`op` at stride 1, then a fixed blur of each channel that applies the stride."""

    op: Conv | Pool
    taps: Literal[2, 3]
    """2: the mean of 2x2 cells. 3: [1, 2, 1] / 4 on both axes, with one zero on each side."""
    stride: Pair

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        sharp, pad = self.op.shape(inputs), self.taps - 2
        return (sharp[0], *slide(sharp, (self.taps, self.taps), self.stride, (pad, pad, pad, pad)))

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return self.op.tensors(inputs)

    def macs(self, inputs: Sequence[Shape]) -> int:
        return self.op.macs(inputs)


@dataclass(frozen=True)
class SumPool(Op):
    """The sum of each `factor` x `factor` block, times `scale`."""

    factor: int
    scale: float = 1.0

    channelwise = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        block = (self.factor, self.factor)
        return (inputs[0][0], *slide(inputs[0], block, block, (0, 0, 0, 0)))


@dataclass(frozen=True)
class ChannelMax(Op):
    """Channel c is the maximum of the input channels that equal c modulo `channels`."""

    channels: int

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if inputs[0][0] < self.channels:
            raise ShapeError(
                f"it cannot pool {inputs[0][0]} channels into {self.channels}. Ask for fewer."
            )
        return (self.channels, *inputs[0][1:])


@dataclass(frozen=True)
class WeightedAdd(Op):
    """`Add` with a learnt weight for each input, or for each input and channel."""

    per_channel: bool = False
    normalization: Literal["none", "relu", "softmax"] = "none"
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        check_same_size(inputs)
        return inputs[0]

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return {"terms": (len(inputs) * (inputs[0][0] if self.per_channel else 1),)}


@dataclass(frozen=True)
class SpaceToDepth(Op):
    """out[(dy·block + dx)·C + c, y, x] = in[c, y·block + dy, x·block + dx]."""

    block: int
    reinterpret: bool = False
    """First read each sample's values as (C / block², H·block, W·block), as YOLOv2 does."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        (channels, height, width), block = inputs[0], self.block
        if height % block or width % block:
            raise ShapeError(
                f"its stride {block} does not divide the {height}x{width} map. Use an input "
                "size that is a multiple of the network's stride."
            )
        _check_multiple(channels, block**2 if self.reinterpret else 1)
        return (channels * block**2, height // block, width // block)


@dataclass(frozen=True)
class DepthToSpace(Op):
    """The inverse of the plain `SpaceToDepth`."""

    block: int
    reinterpret: bool = False
    """First read each sample's values in the output's shape."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        (channels, height, width), block = inputs[0], self.block
        _check_multiple(channels, block ** (4 if self.reinterpret else 2))
        return (channels // block**2, height * block, width * block)


def _check_multiple(channels: int, divisor: int) -> None:
    if channels % divisor:
        raise ShapeError(
            f"its stride needs a multiple of {divisor} channels, but the layer before gives "
            f"{channels}. Change the filters there."
        )


@dataclass(frozen=True)
class Crop(Op):
    """The central window, or in training a random one, times `scale` plus `shift`."""

    size: Pair
    flip: bool = False
    """Mirror half of the batches in training."""
    scale: float = 1.0
    shift: float = 0.0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        slide(inputs[0], self.size, (1, 1), (0, 0, 0, 0))
        return (inputs[0][0], *self.size)
