"""What every format is read into and written from."""

from dataclasses import dataclass, field

from torch import Tensor

from halfstep.graph.graph import Graph
from halfstep.recipe import Preprocessing, Recipe


@dataclass(frozen=True)
class Definition:
    graph: Graph
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    recipe: Recipe = field(default_factory=Recipe)
    names: tuple[str, ...] = ()
    """Class names, where known."""


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    """By the keys of `Graph.tensors`, in their stored types. A partial file lacks some."""
    seen: int = 0
    """Images trained on."""
