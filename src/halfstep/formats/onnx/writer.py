"""An annotated graph and a choice of outputs become an ONNX file."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats import records
from halfstep.formats.arrays import FP32, Array
from halfstep.formats.model import Definition
from halfstep.formats.onnx import VERSION, boxes
from halfstep.formats.onnx.body import Body
from halfstep.formats.onnx.builder import Builder, Dimensions, HalfBuilder
from halfstep.ir.heads import heads_of
from halfstep.ir.losses import Criterion
from halfstep.ir.precision import NodePrecision
from halfstep.ir.ssd import Ssd
from halfstep.recipe import Preprocessing

BATCH = "batch"
_LARGEST_FILE = 2**31 - 2**24
_UNTRAINED = "Untrained: it has random weights."

Outputs = Literal["decoded", "raw", "nms"]


@dataclass(frozen=True, kw_only=True)
class Options:
    outputs: Outputs = "decoded"
    threshold: float = 0.25
    overlap: float | None = None
    """For NMS. None: the model's own, else 0.45."""
    symmetric: bool = False
    """Whether INT8 is signed with a zero of 0, as TensorRT needs it."""

    def __post_init__(self) -> None:
        if self.outputs not in ("decoded", "raw", "nms"):
            raise HalfstepError(f'outputs is {self.outputs!r}. Use "decoded", "raw" or "nms".')


def to_bytes(
    definition: Definition,
    tensors: Mapping[str, Array],
    precisions: Mapping[str, NodePrecision],
    options: Options,
    untrained: bool = False,
) -> bytes:
    """For a model with batch norm folded and every node annotated."""
    graph, halves = definition.graph, any(each.name == "fp16" for each in precisions.values())
    b = HalfBuilder() if halves else Builder()
    heads = heads_of(graph)
    if options.outputs == "nms" and not heads:
        raise HalfstepError("the model has no detection head, so NMS has no boxes. Leave it out.")
    decodes = bool(heads) and options.outputs != "raw"
    wanted = [name for node, _ in heads for name in node.inputs] if decodes else graph.outputs
    nodes = graph.needed_for(wanted)

    for name, shape in graph.inputs.items():
        b.input(name, (BATCH, *shape))
    body = Body(b, graph, tensors, precisions)
    for node in nodes:
        if isinstance(node.op, Criterion):
            raise HalfstepError(
                f"layer {node.name} compares with labels, which a deployed model has none of. "
                "Give the deploy net as the model."
            )
        body.add(node)

    b.layer, b.dtype = "", FP32
    if decodes:
        _add_boxes(b, body, definition, options)
    else:
        shapes, aliases = graph.shapes(), {node: alias for alias, node in graph.aliases.items()}
        for name in dict.fromkeys(graph.outputs):
            mixes = any(node.op.mixes_samples for node in graph.needed_for([name]))
            sizes: Dimensions = (BATCH, *shapes[name])
            dimensions = [None if mixes else size for size in sizes]
            public = aliases.get(name, name)
            b.output(public + "_out" * (public in graph.inputs), body.value(name), dimensions)

    proto = b.model(_metadata(definition, options.outputs if heads else "raw"))
    if untrained:
        proto.doc_string = _UNTRAINED
    if sum(len(each.raw_data) for each in proto.graph.initializer) > _LARGEST_FILE:
        raise HalfstepError("an ONNX file holds 2 GB at most. Use a narrower precision.")
    return bytes(proto.SerializeToString())


def is_own(path: StrPath) -> bool:
    """Whether the file names Halfstep as its producer."""
    return b"halfstep" in _before_graph(path)


def has_random_weights(path: StrPath) -> bool:
    return _UNTRAINED.encode() in _before_graph(path)


def _before_graph(path: StrPath) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(64)
    return b""


def _add_boxes(b: Builder, body: Body, definition: Definition, options: Options) -> None:
    graph, parts = definition.graph, []
    shapes, image = graph.shapes(), next(iter(graph.inputs.values()))
    for node, head in heads_of(graph):
        b.layer, inputs = node.name, node.inputs[:3]
        values = [body.value(name) for name in inputs]
        parts.append(boxes.decode(b, head, values, [shapes[name] for name in inputs], image))
    found = boxes.Decoded(
        b.join([part.boxes for part in parts], 1),
        b.join([part.scores for part in parts], 1),
        sum(part.count for part in parts),
    )
    if options.outputs == "decoded":
        b.output("boxes", found.boxes, (BATCH, found.count, 4))
        b.output("scores", found.scores, (BATCH, found.count, head.classes))
        return
    if head.nms_beta is not None:
        warn("ONNX's NMS compares plain IoU, not the model's DIoU, so it may keep fewer boxes.")
    if isinstance(head, Ssd) and head.selection.decay < 1:
        warn("ONNX's NMS has one overlap and not the model's falling one, so it may keep more.")
    kept = boxes.suppress(b, head, found, options.threshold, options.overlap)
    b.output("detections", kept, ("detections", 7))


def _metadata(definition: Definition, outputs: str) -> dict[str, str]:
    entries: dict[str, object] = {"halfstep": {"version": VERSION, "outputs": outputs}}
    if definition.names:
        entries["names"] = definition.names
    if definition.holdout:
        entries["holdout"] = definition.holdout
    # A PyTorch module does not say how its images are prepared.
    if not definition.traced or definition.preprocessing != Preprocessing():
        entries["preprocessing"] = records.to_json(definition.preprocessing)
    return {key: json.dumps(entry, separators=(",", ":")) for key, entry in entries.items()}
