"""Any model file as ONNX, which is the one form that a session runs and checks.

What only other formats need is imported when it is needed: the time to a first result counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.arrays import Array
from halfstep.formats.onnx.reading.file import OnnxFile, is_onnx
from halfstep.ir.folding import fold_batchnorm
from halfstep.ir.precision import NodePrecision

if TYPE_CHECKING:
    from halfstep.formats.model import Definition

Names = StrPath | Sequence[str] | None


@dataclass(frozen=True)
class Opened:
    file: OnnxFile
    definition: "Definition | None" = None
    """How images are prepared and outputs read. None: as the file's metadata says."""
    names: Names = None
    """In place of the metadata's, as is `bit_depth`."""
    bit_depth: int | None = None

    @cached_property
    def task(self) -> "Definition":
        """Raises for a file that does not say how its images are prepared and its outputs read."""
        from halfstep.formats.onnx.reading.metadata import task_of

        found = (self.definition or task_of(self.file)).with_bit_depth(self.bit_depth)
        if self.names is None:
            return found
        from halfstep.data.model_names import with_names

        return with_names(found, self.names, self.file.place)


def open_model(
    model: StrPath | bytes, weights: StrPath | None = None, names: Names = None
) -> Opened:
    if isinstance(model, bytes) or is_onnx(model):
        if weights is not None:
            raise HalfstepError(f"{weights}: an ONNX model has its own weights. Leave these out.")
        return Opened(OnnxFile(model), names=names)
    from halfstep.data.model_names import read_named

    definition, stored = read_named(model, weights, names)
    tensors = stored.tensors if stored else {}
    if not tensors.keys() >= definition.graph.tensors().keys():
        raise HalfstepError(f"{model}: some of its layers have no weights. Give a file with all.")
    return Opened(as_onnx(definition, tensors, str(model)), definition)


def as_onnx(definition: "Definition", tensors: Mapping[str, Array], place: str = "") -> OnnxFile:
    """In FP32, with the outputs that calling the network gives."""
    from halfstep.formats.onnx.writer import Options, to_bytes

    graph, folded = fold_batchnorm(definition.graph, tensors)
    precisions = {node.name: NodePrecision("fp32") for node in graph.nodes}
    model = to_bytes(replace(definition, graph=graph), folded, precisions, Options(outputs="raw"))
    return OnnxFile(model, place)
