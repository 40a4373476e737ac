"""How a file's images are prepared and its outputs read, by Halfstep's or Ultralytics' metadata."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from halfstep import limits
from halfstep.errors import HalfstepError, check_version, warn
from halfstep.formats import records
from halfstep.formats.model import Definition
from halfstep.formats.onnx import VERSION
from halfstep.formats.onnx.reading.file import OnnxFile
from halfstep.ir.decoded import DecodedBoxes, Layout
from halfstep.ir.graph import Graph, Node, Shape, ShapeError, describe
from halfstep.ir.names import node_name
from halfstep.ir.ssd import Selection
from halfstep.recipe import Preprocessing

_LETTERBOX = Preprocessing(fit="letterbox", interpolation="linear", padding=(114.0,))
_CENTRE = Preprocessing(fit="cover", interpolation="area")
_ALL = Selection(candidates=None, kept=None, overlap=1.0)
_ULTRALYTICS_NMS = Selection(candidates=None, kept=300, overlap=0.7)
_OWN_KEYS = ("halfstep", "names", "holdout", "preprocessing")
_GUESS = 320
_MALFORMED = (ValueError, TypeError, LookupError, SyntaxError, AttributeError, RecursionError)


class NotDescribed(HalfstepError):
    """The file runs, but only on arrays."""


def example_shapes(file: OnnxFile, sample: Shape | None = None) -> dict[str, Shape]:
    """The inputs' shapes at a batch of 1, unless that is fixed.

    Other free sizes are those of `sample`, or the ones that Ultralytics exported for, or a guess.
    """
    with suppress(*_MALFORMED):
        sample = sample or (3, *map(int, _literal(file.metadata["imgsz"])))
    shapes = {}
    for each in file.inputs:
        if each.shape is None:
            raise _not_described(file, f"input {each.name!r} has no declared shape")
        known = sample is not None and len(sample) + 1 == len(each.shape) and min(sample) > 0
        free = (1, *sample) if sample and known else (1, *[_GUESS] * len(each.shape))
        sizes = zip(each.shape, free, strict=False)
        shapes[each.name] = tuple(size if isinstance(size, int) else x for size, x in sizes)
        if not known and each.at_batch_1 is None:
            taken = describe(shapes[each.name])
            warn(f"{file.place}: input {each.name!r} has free sizes. Taking {taken}.")
    return shapes


def task_of(file: OnnxFile) -> Definition:
    """For `predict` and `eval`. Its graph leads only from the file's outputs to their head."""
    _check_described(file)
    shapes = example_shapes(file)
    if len(shapes) != 1 or len(image := next(iter(shapes.values()))) != 4:
        raise _not_described(file, "its input is not one batch of images")
    outputs = [each.at_batch_1 for each in file.outputs]
    if [each.name for each in file.outputs] == ["detections"] and "halfstep" in file.metadata:
        outputs = [(1, 1, 7)]  # The rows of each image are set apart.
    elif None in outputs:
        zeros = {each.name: np.zeros(image, each.dtype) for each in file.inputs}
        outputs = [np.shape(each) for each in file.whole(alone=False)(zeros)]
    samples = {f"output{at}": (shape or ())[1:] for at, shape in enumerate(outputs)}
    return with_task(file, Graph({"input": image[1:], **samples}, (), tuple(samples)))


def _check_described(file: OnnxFile) -> None:
    if "halfstep" not in file.metadata and not {"names", "stride"} <= file.metadata.keys():
        raise _not_described(
            file, "it does not say how its images are prepared or its outputs read"
        )


def with_task(file: OnnxFile, graph: Graph) -> Definition:
    """`graph`, whose outputs are the file's, with the head that reads them."""
    _check_described(file)
    try:
        return (_own if "halfstep" in file.metadata else _ultralytics)(file, graph)
    except (*_MALFORMED, ShapeError) as error:
        problem = str(error).rstrip(".")[:200]
        raise NotDescribed(
            f"{file.place}: its metadata does not fit it ({problem}). Export it again."
        ) from None


def _own(file: OnnxFile, graph: Graph) -> Definition:
    version = json.loads(file.metadata["halfstep"])["version"]
    check_version(f"{file.place}: its metadata", version, VERSION, NotDescribed)
    entries = {key: json.loads(text) for key, text in file.metadata.items() if key in _OWN_KEYS}
    if "preprocessing" not in entries:
        raise _not_described(file, "a PyTorch module does not say how its images are prepared")
    names, holdout = (
        records.from_json(tuple[str, ...], entries.get(key, [])) for key in ("names", "holdout")
    )
    preprocessing = records.from_json(Preprocessing, entries["preprocessing"])
    found = Definition(graph, preprocessing, names=names, holdout=holdout)
    outputs, shapes = entries["halfstep"]["outputs"], graph.shapes()
    if outputs == "decoded":
        selection = replace(_ALL, overlap=0.45)
        return _detector(found, graph.outputs, "corners", shapes[graph.outputs[1]][1], selection)
    if outputs == "nms":
        # Each class of each image is an item for NMS, and a division finds the image again.
        divisors = [file.constants.get(x.inputs[1]) for x in file.layers if x.kind == "Div"]
        return _detector(found, graph.outputs, "numbered", len(names) or divisors[-1].item(), _ALL)  # type: ignore[union-attr]
    scores = [name for name in graph.outputs if _are_scores(shapes[name], names)]
    if not scores:
        raise NotDescribed(
            f"{file.place}: its outputs are raw maps, neither boxes nor class scores. Convert a "
            "detector with --outputs decoded."
        )
    return found


def _ultralytics(file: OnnxFile, graph: Graph) -> Definition:
    metadata, first = file.metadata, graph.outputs[:1]
    listed, task = _literal(metadata["names"]), metadata.get("task", "detect")
    names = tuple(str(listed[at]) for at in range(len(listed)))
    if task == "classify":
        return Definition(graph, _CENTRE, names=names)
    decoder = metadata.get("head") == "RTDETRDecoder" or "RT-DETR" in metadata.get(
        "description", ""
    )
    if task not in ("detect", "segment", "pose") or decoder:
        raise _not_described(
            file, f"Halfstep cannot read {'RT-DETR' if decoder else task!r}'s outputs"
        )
    found, shape = Definition(graph, _LETTERBOX, names=names), graph.shapes()[first[0]]
    arguments: Mapping[str, Any] = _literal(metadata.get("args", "{}"))
    if arguments.get("nms") or metadata.get("end2end") == "True" or _selects(file):
        return _detector(found, first, "detections", len(names), _ALL)
    if shape[0] > shape[1] and "task" not in metadata:  # From the YOLOv5 repository
        return _detector(
            found, first, "objectness", len(names), replace(_ULTRALYTICS_NMS, overlap=0.45)
        )
    return _detector(found, first, "columns", len(names), _ULTRALYTICS_NMS)


def _selects(file: OnnxFile) -> bool:
    return any(node.kind in ("TopK", "NonMaxSuppression") for node in file.layers)


def _detector(
    found: Definition, inputs: Sequence[str], layout: Layout, classes: int, selection: Selection
) -> Definition:
    graph = found.graph
    op = DecodedBoxes(classes=classes, layout=layout, selection=selection)
    head = Node(node_name("head", graph.shapes()), op, tuple(inputs))
    return replace(found, graph=replace(graph, nodes=(*graph.nodes, head)))


def _are_scores(shape: Shape, names: Sequence[str]) -> bool:
    return prod(shape) == max(shape) and len(names) in (0, prod(shape))


def _literal(text: str) -> Any:
    """Ultralytics stores the text of Python values."""
    if len(text) > limits.TEXT_FILE.most >> 4:
        raise ValueError("an entry is too long")
    return ast.literal_eval(text)


def _not_described(file: OnnxFile, problem: str) -> NotDescribed:
    return NotDescribed(f"{file.place}: {problem}. Run it on arrays with halfstep.runtime.Session.")
