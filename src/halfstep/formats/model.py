"""What every format is read into and written from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from halfstep.files import StrPath
from halfstep.formats.arrays import Array, DType
from halfstep.ir.graph import Graph, Shape
from halfstep.policy import Policy, as_policy, inference_policy
from halfstep.recipe import Preprocessing, Recipe


@dataclass(frozen=True)
class StoredLayer:
    """A layer in a file that finds its tensors by the layer's name and their position."""

    name: str
    kind: str
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class Definition:
    graph: Graph
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    recipe: Recipe = field(default_factory=Recipe)
    names: tuple[str, ...] = ()
    """Class names, where known."""
    transposed: tuple[str, ...] = ()
    """The layers whose weights a file without shapes holds input-major."""
    layout: tuple[StoredLayer, ...] = ()
    policy: Policy | None = None
    """The precision that the model asks for, should the user not."""
    traced: bool = False
    """Whether it comes from a program, and so holds for its declared input sizes only."""
    holdout: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The digests of the images that `train` held out from a data set without a split for that."""

    def postprocessing(self) -> set[str]:
        """The nodes that stay in FP32 under any policy. A model of layers has heads for that."""
        return self.graph.postprocessing() if self.traced else set()

    def with_bit_depth(self, bits: int | None) -> "Definition":
        """None changes nothing."""
        settings = self.preprocessing
        return replace(self, preprocessing=replace(settings, bit_depth=bits or settings.bit_depth))

    def inference_precision(self, asked: StrPath | Policy | None) -> Policy:
        """As `precision`, with any INT8 left in."""
        return self.precision(None) if asked is None else inference_policy(asked)

    def precision(self, asked: StrPath | Policy | None) -> Policy:
        """What the user asked for, else the model's own policy, else `auto`."""
        return (self.policy or Policy()) if asked is None else as_policy(asked)


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Array]
    """By the keys of `Graph.tensors`, in their stored types. A partial file lacks some."""
    seen: int = 0
    """Images trained on."""
    converted: Mapping[str, DType] = field(default_factory=dict)
    """The stored types of the tensors that had to be worked out from what the file holds."""

    def stored_types(self) -> dict[str, DType]:
        return {key: self.converted.get(key, each.dtype) for key, each in self.tensors.items()}


@dataclass(frozen=True)
class Model:
    """What a reader makes of a model file."""

    definition: Definition
    weights: Weights | None = None
    weights_from: StrPath | None = None
    """The files of weights that the reader has opened besides."""
    unloaded: frozenset[str] = frozenset()
    """The tensors that the model declares absent from its weights file."""


@dataclass(frozen=True)
class ReadOptions:
    """What a reader may need to know that its file does not say."""

    weights: StrPath | None = None
    """The file of weights that goes with the model."""
    named_weights: bool = True
    """Whether, without that, the weights that the model itself names are read."""
    like: Definition | None = None
    """The model as Halfstep saved it earlier."""
    sample: Shape | None = None
    """The input's shape, for a model that leaves it to its data."""
    any_classes: bool = False
    """Whether the weights may be for another number of classes."""


def layer_of(key: str) -> str:
    """The node that owns a tensor."""
    return key.partition(".")[0]
