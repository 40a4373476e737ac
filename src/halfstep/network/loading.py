"""`halfstep.load`."""

import os
from collections.abc import Sequence
from dataclasses import replace

from halfstep.data.names import read_names
from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.reading import read
from halfstep.graph.classes import class_count
from halfstep.network.network import Network


def load(
    model: StrPath,
    weights: StrPath | None = None,
    *,
    names: StrPath | Sequence[str] | None = None,
    classes: int | None = None,
) -> Network:
    """Loads a model as an `nn.Module` in eval mode."""
    definition, stored = read(model, weights, classes)
    if names is not None:
        listed = read_names(names) if isinstance(names, str | os.PathLike) else names
        definition = replace(definition, names=tuple(listed))
    return Network(definition, stored).eval()
