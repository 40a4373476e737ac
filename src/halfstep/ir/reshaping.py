"""The operations that only move values, at any rank. The batch is axis 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from halfstep.ir.graph import Op, Shape, ShapeError, describe
from halfstep.ir.ops import Pair

END = 2**62
"""Past the end of any axis."""


@dataclass(frozen=True)
class Reshape(Op):
    """Replaces `count` axes from `axis` on by `sizes`: 0 keeps a size, and -1 takes the rest."""

    sizes: tuple[int, ...]
    axis: int
    count: int
    batch: int = 1
    """The batch size to work shapes out for, should the batch axis take part."""

    @property
    def kind(self) -> str:
        return "Flatten" if self.sizes == (-1,) else "Reshape"

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0 and (self.count == 0 or self.sizes[:1] != (0,))

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return self.applied_to((self.batch, *inputs[0]))[1:]

    def applied_to(self, full: Shape) -> Shape:
        """The result's shape for an input's, both with the batch axis."""
        sizes = [
            full[place] if size == 0 and place < len(full) else size
            for place, size in enumerate(self.sizes, start=self.axis)
        ]
        result = [*full[: self.axis], *sizes, *full[self.axis + self.count :]]
        if result.count(-1) == 1 and (known := -prod(result)) > 0:
            result[result.index(-1)] = prod(full) // known
        if min(result, default=1) < 1 or prod(result) != prod(full):
            raise ShapeError(
                f"it cannot give its {describe(full)} input the sizes {list(self.sizes)}. "
                "Change them so that the number of values stays the same."
            )
        return tuple(result)


@dataclass(frozen=True)
class Permute(Op):
    order: tuple[int, ...]
    """Of a sample's axes, from 0. Those left out follow in their old order."""
    batch_to: int = 0
    """The place of the batch axis among them."""

    @property
    def mixes_samples(self) -> bool:
        return self.batch_to != 0

    def axes(self, rank: int) -> tuple[int, ...]:
        """The order of all axes, batch included, for samples that have `rank`."""
        order = (*self.order, *(axis for axis in range(rank) if axis not in self.order))
        axes = [axis + 1 for axis in order]
        return (*axes[: self.batch_to], 0, *axes[self.batch_to :])

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        full, axes = (1, *inputs[0]), self.axes(len(inputs[0]))
        if sorted(axes) != list(range(len(full))):
            raise ShapeError(
                f"its order does not fit an input of Nx{describe(inputs[0])}. Name each of those "
                "axes once at most."
            )
        return tuple(full[axis] for axis in axes)[1:]


@dataclass(frozen=True)
class Slice(Op):
    """Piece `part` of the input, cut along `axis` at `cuts`, or else into `parts` equal pieces."""

    axis: int
    part: int
    parts: int
    cuts: tuple[int, ...] = ()

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        if self.axis == 0:
            return inputs[0]
        shape, axis = inputs[0], self.axis - 1
        return (*shape[:axis], len(self.span(shape[axis])), *shape[axis + 1 :])

    def span(self, size: int) -> range:
        piece = size // self.parts
        edges = [0, *(self.cuts or [piece * k for k in range(1, self.parts)]), size]
        if edges != sorted(set(edges)) or (not self.cuts and size % self.parts):
            how = f"at {list(self.cuts)}" if self.cuts else f"into {self.parts} equal pieces"
            raise ShapeError(
                f"it cannot cut an axis of {size} {how}. Give rising positions inside the axis."
            )
        return range(edges[self.part], edges[self.part + 1])


@dataclass(frozen=True)
class Narrow(Op):
    """Python's `start:stop:step` along one axis."""

    axis: int
    start: int = 0
    stop: int = END
    step: int = 1

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        full = [1, *inputs[0]]
        full[self.axis] = len(range(full[self.axis])[self.start : self.stop : self.step])
        return tuple(full[1:])


@dataclass(frozen=True)
class CropLike(Op):
    """The first input, cut to the sizes that the second has in its last axes."""

    offsets: tuple[int, ...]
    """Where the window starts in each of those axes."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        source, model = inputs
        windows = zip(self.offsets[::-1], model[::-1], source[::-1], strict=False)
        if len(source) != len(model) or any(at + size > room for at, size, room in windows):
            raise ShapeError(
                f"it cannot cut {describe(model)} out of {describe(source)} at the offsets "
                f"{list(self.offsets)}. Lower them, or swap its inputs."
            )
        kept = max(len(source) - len(self.offsets), 0)
        return (*source[:kept], *model[kept:])


@dataclass(frozen=True)
class Expand(Op):
    """Repeats axes of size 1."""

    sizes: tuple[int, ...]
    """For each axis, batch included. 1 leaves it as it is."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return tuple(map(max, self.sizes[1:], inputs[0]))


@dataclass(frozen=True)
class Pad(Op):
    sides: tuple[Pair, ...]
    """Before and after each of the last axes."""
    mode: Literal["constant", "reflect", "replicate"] = "constant"
    value: float = 0.0

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        added = [0] * (len(inputs[0]) - len(self.sides)) + [*map(sum, self.sides)]
        return tuple(size + more for size, more in zip(inputs[0], added, strict=True))
