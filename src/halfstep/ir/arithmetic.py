"""Element-wise functions, reductions, matrix products and norms. The batch is axis 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from halfstep.ir.graph import Int8, Op, Shape, ShapeError, describe
from halfstep.ir.ops import LINEAR, Activation, Eltwise, SameShape, check_covers, check_groups

UnaryFunction = Literal[
    "abs", "cos", "erf", "exp", "floor", "log", "neg", "reciprocal", "sin", "sqrt"
]


@dataclass(frozen=True)
class Constant(Op):
    """The tensor `value` for each sample. Its one input only gives the batch size."""

    size: Shape

    fp32_output = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return self.size

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return {"value": self.size}


@dataclass(frozen=True)
class Detach(SameShape):
    """Passes its input on, and no gradient back."""

    passes_through = True


@dataclass(frozen=True)
class Unary(SameShape):
    function: UnaryFunction

    fp32_math = True


@dataclass(frozen=True)
class Power(SameShape):
    """(shift + scale · x) ^ power"""

    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    fp32_math = True


@dataclass(frozen=True)
class Elu(SameShape):
    """x above zero, and alpha · (exp(x) - 1) below. All of it times `gain`."""

    alpha: float = 1.0
    gain: float = 1.0


@dataclass(frozen=True)
class PRelu(SameShape):
    """Leaky ReLU with a learnt slope for each channel, or one for all."""

    shared: bool = False

    channelwise = True

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return {"slope": () if self.shared else inputs[0][:1]}


@dataclass(frozen=True)
class Scale(Op):
    """The input times a learnt factor, plus a learnt bias. Both cover `size`, from `axis` on."""

    size: Shape
    axis: int = 1
    factor: bool = True
    bias: bool = False

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0 and bool(self.size)

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        check_covers(self.size[1:], inputs[0], self.axis)
        if self.size and self.axis:
            check_covers(self.size, inputs[0], self.axis - 1)
        return inputs[0]

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        wanted = {"factor": self.factor, "bias": self.bias}
        return {name: self.size for name in wanted if wanted[name]}


@dataclass(frozen=True)
class Reduce(Op):
    """The `axes` stay, with size 1."""

    function: Literal["mean", "sum", "max", "min"]
    axes: tuple[int, ...]

    fp32_math = True

    @property
    def mixes_samples(self) -> bool:
        return 0 in self.axes

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0], 1))


@dataclass(frozen=True)
class Dense(Op):
    """A linear map of the axes from `axis` on, for each position in those before."""

    features: int
    axis: int = 1
    bias: bool = True
    transposed: bool = False
    """Whether the weight has a row for each input."""
    activation: Activation = LINEAR

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (*inputs[0][: self.axis - 1], self.features)

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        weight = (self.features, prod(inputs[0][self.axis - 1 :]))
        bias = {"bias": weight[:1]} if self.bias else {}
        return {"weight": weight[::-1] if self.transposed else weight, **bias}

    def macs(self, inputs: Sequence[Shape]) -> int:
        return self.features * prod(inputs[0])

    def int8(self, inputs: Sequence[Shape]) -> Int8 | None:
        return "weights" if self.axis == 1 and not self.transposed else None


@dataclass(frozen=True)
class MatMul(Op):
    """The matrix product of the last two axes of two inputs."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        left, right = inputs
        if len(left) < 2 or left[:-2] != right[:-2] or left[-1:] != right[-2:-1]:
            raise ShapeError(f"it cannot multiply {describe(left)} by {describe(right)}.")
        return (*left[:-1], right[-1])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return prod(inputs[0]) * inputs[1][-1]


@dataclass(frozen=True)
class Attention(Op):
    """softmax(scale · q kᵀ + mask) v, over the last two axes. The mask may be left out."""

    scale: float

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        query, key, value, *masks = inputs
        scores = MatMul().shape([query, (*key[:-2], *key[:-3:-1])])
        if masks and Eltwise("sum", broadcast=True).shape([scores, *masks]) != scores:
            raise ShapeError(f"its {describe(masks[0])} mask is larger than its scores.")
        return MatMul().shape([scores, value])

    def macs(self, inputs: Sequence[Shape]) -> int:
        query, key, value = inputs[:3]
        return prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@dataclass(frozen=True)
class CountedBatchNorm(SameShape):
    """Batch norm whose running statistics are weighted means of the batches so far.

    `count` holds the sum of the weights, so the first batch replaces whatever was there.
    """

    eps: float = 1e-5
    decay: float = 0.999
    """What each new batch leaves of the weights of the earlier ones."""
    affine: bool = False
    statistics: Literal["batch", "stored"] | None = None
    """None: the batch's in training, and the stored ones otherwise."""

    @property
    def mixes_samples(self) -> bool:
        return self.statistics == "batch"

    fp32_math = mixes_samples

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        names = ["running_mean", "running_var", *(["weight", "bias"] if self.affine else [])]
        return {f"norm.{name}": inputs[0][:1] for name in names} | {"norm.count": (1,)}


@dataclass(frozen=True)
class LayerNorm(SameShape):
    """Over the last axes, which have `size`, with a learnt factor and bias."""

    size: Shape
    eps: float = 1e-5

    fp32_math = True

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        return {"weight": self.size, "bias": self.size}


@dataclass(frozen=True)
class GroupNorm(Op):
    """To mean 0 and variance 1, within each of `groups` equal blocks of a sample's channels."""

    groups: int
    eps: float = 1e-5

    fp32_math = True

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        check_groups(self.groups, inputs[0][0], inputs[0][0])
        return inputs[0]
