"""Builds the graph nodes of one layer of a prototxt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, get_args

from halfstep.errors import HalfstepError
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.schema import Message
from halfstep.formats.caffe.text import Text
from halfstep.ir.arithmetic import Detach
from halfstep.ir.graph import Node, Op, Shape, ShapeError, checked_shape, describe
from halfstep.ir.names import node_name
from halfstep.recipe import Distribution, Fan, Filler

MANY = range(1, 1 << 16)
"""One or more bottoms or tops."""

_FANS: Mapping[str, Fan] = {"FAN_IN": "in", "FAN_OUT": "out", "AVERAGE": "mean"}


@dataclass(frozen=True)
class Value:
    """What a bottom or a top holds."""

    node: str
    """A node or an input of the graph."""
    shape: Shape
    """As Caffe has it, with the batch first. A scalar has no axes."""


@dataclass(frozen=True)
class BlobSpec:
    """One of a layer's blobs."""

    tensor: str
    """Its name among `Op.tensors`."""
    filler: Filler
    tunable: bool = True
    """Whether a `param` block may set its multipliers."""


@dataclass
class LayerBuilder:
    text: Text
    """The layer's block, in today's form even if the file is V1."""
    phase: str
    """`"TRAIN"` or `"TEST"`."""
    bottoms: list[Value]
    taken: set[str]
    """The node names in use."""
    stored_blobs: int | None = None
    """How many blobs the weights hold for this layer, if it is in them."""
    nodes: list[Node] = field(default_factory=list)
    slots: list[tuple[str, BlobSpec, Shape]] = field(default_factory=list)
    """For each blob: its node, its slot and its tensor's shape."""

    @property
    def spec(self) -> Message:
        return self.text.message

    def fail(self, problem: str, *fields: str) -> NoReturn:
        """`fields` lead from the layer's block to the setting at fault."""
        raise HalfstepError(f"{self.where(*fields)}: {problem}")

    def where(self, *fields: str) -> str:
        return f"{self.text.place(*fields)}: layer {self.spec.name}"

    def expect(self, bottoms: int | range, tops: int | range, maps: bool = False) -> None:
        for word, found, allowed in (
            ("bottom", len(self.spec.bottom), bottoms),
            ("top", len(self.spec.top), tops),
        ):
            counts = range(allowed, allowed + 1) if isinstance(allowed, int) else allowed
            if found not in counts:
                more = " or more" if counts.stop == MANY.stop else f" to {counts[-1]}"
                self.fail(
                    f"it has {found} {word}(s), but {self.spec.type} takes "
                    f"{counts.start}{more if len(counts) > 1 else ''}. Correct its `{word}` lines."
                )
        for bottom in self.bottoms:
            if maps and len(bottom.shape) != 4:
                self.fail(
                    f"its bottom is {describe(bottom.shape) or 'a scalar'}, but {self.spec.type} "
                    "needs four axes here: batch, channels, height and width. Reshape it first."
                )

    def axis(self, axis: int) -> int:
        """`axis` of the first bottom, counted from 0 even if the file counts it from the end."""
        shape = self.bottoms[0].shape
        if not -len(shape) <= axis < len(shape):
            self.fail(f"its {describe(shape) or 'scalar'} bottom has no axis {axis}. Change it.")
        return axis % len(shape)

    def filler(self, settings: Message, name: str, otherwise: float = 0.0) -> Filler:
        """The filler in the field `name` of `settings`, or the constant `otherwise`."""
        if not settings.HasField(name):
            return Filler(value=otherwise)
        spec = getattr(settings, name)
        if spec.type not in get_args(Distribution):
            known = ", ".join(get_args(Distribution))
            self.fail(f"its {name} has the type {spec.type!r}. Use one of {known}.")
        if spec.std < 0 or spec.min > spec.max:
            self.fail(f"its {name} needs std >= 0 and min <= max. Correct them.")
        return Filler(
            distribution=spec.type,
            value=spec.value,
            bounds=(spec.min, spec.max),
            mean=spec.mean,
            std=spec.std,
            sparse=spec.sparse if spec.sparse >= 0 else None,
            fan=_FANS[schema.word(spec, "variance_norm")],
        )

    def claim(self, wanted: str) -> str:
        """A node name that is free, and as close to `wanted` as can be."""
        name = node_name(wanted, self.taken)
        self.taken.add(name)
        return name

    def add(
        self,
        op: Op,
        inputs: Sequence[Value] | None = None,
        blobs: Sequence[BlobSpec] = (),
        batch: int | None = None,
        scalar: bool = False,
        shares: Value | None = None,
    ) -> Value:
        """Adds a node that reads `inputs`, which default to all the bottoms.

        `blobs` continue the layer's blobs in stored order. `batch` is the result's first axis
        where that differs from the first input's, and `scalar` says that it has no axes.
        """
        inputs = self.bottoms if inputs is None else inputs
        shapes = [value.shape[1:] for value in inputs]
        try:
            shape, tensors = checked_shape(op, shapes), op.tensors(shapes)
        except ShapeError as error:
            self.fail(error.problem)
        name = self.spec.name or self.spec.type
        named = any(not isinstance(node.op, Detach) for node in self.nodes)
        name = self.claim(f"{name}/{op.kind.lower()}" if named else name)
        sources = tuple(value.node for value in inputs)
        self.nodes.append(Node(name, op, sources, shares.node if shares else None))
        self.slots += [(name, slot, tensors[slot.tensor]) for slot in blobs]
        leading = inputs[0].shape[:1] if batch is None else (batch,)
        return Value(name, () if scalar else (*leading, *shape))


class Converter(NamedTuple):
    """How one type of layer is read."""

    add_nodes: Callable[[LayerBuilder], Value | Sequence[Value]]
    """Returns what the tops hold. Tops that it leaves out cannot be used."""
    bottoms: int | range = 1
    tops: int | range = 1
    takes_maps: bool = False
