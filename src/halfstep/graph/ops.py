"""The operations of a network's body. `network` holds the PyTorch form that defines each."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from halfstep.graph.graph import Op, Shape, ShapeError

Pair = tuple[int, int]
"""(vertical, horizontal)"""

Padding = tuple[int, int, int, int]
"""(top, bottom, left, right)"""


def describe(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _slide(shape: Shape, kernel: Pair, stride: Pair, padding: Padding) -> Pair:
    height = (shape[1] + padding[0] + padding[1] - kernel[0]) // stride[0] + 1
    width = (shape[2] + padding[2] + padding[3] - kernel[1]) // stride[1] + 1
    if height < 1 or width < 1:
        raise ShapeError(
            f"its {describe(kernel)} window does not fit the {describe(shape[1:])} input. "
            "Use a larger network input."
        )
    return height, width


def _same_size(inputs: Sequence[Shape]) -> None:
    if any(shape[1:] != inputs[0][1:] for shape in inputs):
        raise ShapeError(
            f"it joins maps of different sizes ({', '.join(map(describe, inputs))}). Check the "
            "layers it names, and that the input size is a multiple of the network's stride."
        )


class Elementwise(Op):
    """An operation whose output has the shape of its first input."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]


@dataclass(frozen=True)
class Identity(Elementwise):
    pass


Function = Literal[
    "linear",
    "relu",
    "relu6",
    "leaky",
    "ramp",
    "logistic",
    "loggy",
    "tanh",
    "swish",
    "mish",
    "hard_mish",
    "elu",
    "selu",
    "gelu",
    "hardtan",
    "lhtan",
    "plse",
    "stair",
    "normalize_channels",
    "normalize_channels_softmax",
    "normalize_channels_softmax_maxval",
]


@dataclass(frozen=True)
class Activation(Elementwise):
    """A node of its own, or the last stage of another operation."""

    function: Function = "linear"
    slope: float = 0.0
    """Below zero, for `leaky`."""


LINEAR = Activation()


@dataclass(frozen=True)
class BatchNorm(Elementwise):
    """A node of its own, or the stage between a product and its activation."""

    eps: float = 1e-5
    momentum: float = 0.01
    """The weight of the new batch in the running statistics."""

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        names = ("weight", "bias", "running_mean", "running_var")
        return {f"norm.{name}": (inputs[0][0],) for name in names}


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlation, then bias, batch norm and activation."""

    filters: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    """Zeros on each side."""
    dilation: Pair = (1, 1)
    groups: int = 1
    bias: bool = True
    norm: BatchNorm | None = None
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels = inputs[0][0]
        if channels % self.groups or self.filters % self.groups:
            raise ShapeError(
                f"groups={self.groups} must divide both its {channels} input channels and its "
                f"{self.filters} filters. Change one of them."
            )
        (kh, kw), (dh, dw), (ph, pw) = self.kernel, self.dilation, self.padding
        reach = (dh * (kh - 1) + 1, dw * (kw - 1) + 1)
        return (self.filters, *_slide(inputs[0], reach, self.stride, (ph, ph, pw, pw)))

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        weight = (self.filters, inputs[0][0] // self.groups, *self.kernel)
        return _product_tensors("conv", weight, self.bias, self.norm)

    def products(self, inputs: Sequence[Shape]) -> int:
        return prod(self.shape(inputs)) * inputs[0][0] // self.groups * prod(self.kernel)


@dataclass(frozen=True)
class Linear(Op):
    """A linear map of the flattened (C, H, W) input to `features` x 1 x 1, then as `Conv`."""

    features: int
    bias: bool = True
    norm: BatchNorm | None = None
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (self.features, 1, 1)

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return _product_tensors("linear", (self.features, prod(inputs[0])), self.bias, self.norm)

    def products(self, inputs: Sequence[Shape]) -> int:
        return self.features * prod(inputs[0])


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
        return (self.filters, *_slide(inputs[0], self.kernel, self.stride, padding))

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        output = self.shape(inputs)
        weight = (prod(output[1:]), self.filters, inputs[0][0] * prod(self.kernel))
        return {"weight": weight, "bias": output}

    def products(self, inputs: Sequence[Shape]) -> int:
        return prod(self.tensors(inputs)["weight"])


def _product_tensors(
    prefix: str, weight: Shape, bias: bool, norm: BatchNorm | None
) -> dict[str, Shape]:
    tensors = {f"{prefix}.weight": weight}
    if bias:
        tensors[f"{prefix}.bias"] = weight[:1]
    return tensors | (norm.tensors([weight]) if norm else {})


@dataclass(frozen=True)
class Pool(Op):
    """The maximum or mean of the cells of each window that lie inside the map."""

    mode: Literal["max", "mean"]
    kernel: Pair
    stride: Pair
    padding: Padding = (0, 0, 0, 0)

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], *_slide(inputs[0], self.kernel, self.stride, self.padding))


@dataclass(frozen=True)
class Antialiased(Op):
    """`op` at stride 1, then a fixed blur of each channel that applies the stride."""

    op: Conv | Pool
    taps: Literal[2, 3]
    """2: the mean of 2x2 cells. 3: [1, 2, 1] / 4 on both axes, with one zero on each side."""
    stride: Pair

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        sharp, pad = self.op.shape(inputs), self.taps - 2
        return (sharp[0], *_slide(sharp, (self.taps, self.taps), self.stride, (pad, pad, pad, pad)))

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return self.op.tensors(inputs)

    def products(self, inputs: Sequence[Shape]) -> int:
        return self.op.products(inputs)


@dataclass(frozen=True)
class SumPool(Op):
    """The sum of each `factor` x `factor` block, times `scale`."""

    factor: int
    scale: float = 1.0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        block = (self.factor, self.factor)
        return (inputs[0][0], *_slide(inputs[0], block, block, (0, 0, 0, 0)))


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
class GlobalPool(Op):
    """The mean of each channel."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], 1, 1)


@dataclass(frozen=True)
class Concat(Op):
    """Joins, along channels, block `part` of the `parts` equal channel blocks of each input."""

    parts: int = 1
    part: int = 0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        _same_size(inputs)
        if any(shape[0] % self.parts for shape in inputs) or not 0 <= self.part < self.parts:
            raise ShapeError(
                f"it takes block {self.part} of {self.parts} equal channel blocks from "
                f"{', '.join(map(describe, inputs))}. Choose a block count that divides the "
                "channels, and count blocks from 0."
            )
        return (sum(shape[0] for shape in inputs) // self.parts, *inputs[0][1:])


@dataclass(frozen=True)
class Add(Op):
    """The sum of the inputs in the first one's shape, over the channels that each has."""

    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        _same_size(inputs)
        return inputs[0]


@dataclass(frozen=True)
class StridedAdd(Op):
    """`Add` across sizes: of two maps, the k times larger takes part with every k-th pixel."""

    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        for other in inputs[1:]:
            small, large = sorted((inputs[0][1:], other[1:]))
            if not large[0] // small[0] == large[1] // small[1] > 1:
                _same_size([inputs[0], other])
        return inputs[0]


@dataclass(frozen=True)
class WeightedAdd(Op):
    """`Add` with a learnt weight for each input, or for each input and channel."""

    per_channel: bool = False
    normalization: Literal["none", "relu", "softmax"] = "none"
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        _same_size(inputs)
        return inputs[0]

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return {"terms": (len(inputs) * (inputs[0][0] if self.per_channel else 1),)}


@dataclass(frozen=True)
class Multiply(Op):
    """The second input times the first, which has one value per channel, pixel or element."""

    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        gate, source = inputs
        fitting = ((source[0], 1, 1), (1, *source[1:]), source)
        if gate not in fitting:
            raise ShapeError(
                f"it multiplies a {describe(source)} map by a {describe(gate)} one. Make the "
                f"layer before give one of {', '.join(map(describe, fitting))}."
            )
        return source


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
        _slide(inputs[0], self.size, (1, 1), (0, 0, 0, 0))
        return (inputs[0][0], *self.size)


@dataclass(frozen=True)
class Upsample(Op):
    """Nearest neighbour, times `scale`."""

    factor: int = 2
    scale: float = 1.0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        channels, height, width = inputs[0]
        return (channels, height * self.factor, width * self.factor)


@dataclass(frozen=True)
class Dropout(Elementwise):
    probability: float


@dataclass(frozen=True)
class Softmax(Elementwise):
    """Over each of `groups` equal runs of the flattened sample. Always computed in FP32."""

    groups: int = 1
    temperature: float = 1.0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if prod(inputs[0]) % self.groups:
            raise ShapeError(
                f"groups={self.groups} does not divide its {prod(inputs[0])} values. Change it."
            )
        return inputs[0]


@dataclass(frozen=True)
class Cost(Elementwise):
    """Passes its input on. In training, it adds `scale` times a squared-error loss."""

    form: Literal["sse", "smooth", "masked"] = "sse"
    scale: float = 1.0
