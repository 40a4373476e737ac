"""Any model and any weights, read and matched to each other."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from halfstep import limits
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats.builtin import BUILTIN
from halfstep.formats.model import Definition, Model, ReadOptions, Weights, layer_of
from halfstep.formats.model_file import read_model
from halfstep.formats.registry import HALFSTEP, format_for_model, format_for_weights
from halfstep.ir.classes import class_count, with_classes
from halfstep.ir.graph import Graph, Shape, ShapeError, describe


def read(
    model: StrPath,
    weights: StrPath | None = None,
    classes: int | None = None,
    sample: Shape | None = None,
) -> tuple[Definition, Weights | None]:
    """The definition, for `classes` classes if given, and the stored tensors that fit it.

    `sample` is the input's shape for a model that leaves it to its data.
    """
    saved = read_model(weights) if weights and format_for_weights(weights) is HALFSTEP else None
    options = ReadOptions(
        weights=None if saved else weights,
        named_weights=weights is None,
        like=saved[0] if saved else None,
        sample=sample,
        any_classes=classes is not None,
    )
    found = _read_model(model, options)
    definition, stored = found.definition, found.weights
    if weights is not None and saved:
        origin, stored = saved
        _check_same_model(origin.graph, definition.graph, weights, options.any_classes)
        definition = definition.with_bit_depth(origin.preprocessing.bit_depth)
        definition = replace(definition, holdout=origin.holdout)
        if class_count(origin.graph) == class_count(definition.graph):
            definition = replace(definition, names=origin.names or definition.names)
    elif found.weights_from:
        weights = found.weights_from
    elif weights is not None and (read_weights := format_for_weights(weights).read_weights):
        stored = read_weights(weights, found, options.any_classes)

    if classes is not None and classes != class_count(definition.graph):
        if classes < 1:
            raise HalfstepError(f"{model}: cannot build it for {classes} classes. Give 1 or more.")
        limits.CLASSES.check(classes, model, "the model that is asked for")
        try:
            graph = with_classes(definition.graph, classes)
        except ShapeError as error:
            raise HalfstepError(f"{model}: {error}") from None
        if stored is None:
            warn(f"{model}: resized from {class_count(definition.graph)} classes to {classes}.")
        definition = replace(definition, graph=graph, names=())
    return definition, stored and _matching_tensors(stored, definition.graph, weights or model)


def read_without_weights(model: StrPath, like: Definition | None = None) -> Definition:
    """Opens none that the model names. What it leaves to its weights or data is as in `like`."""
    return _read_model(model, ReadOptions(named_weights=False, like=like)).definition


def weight_files(model: StrPath, weights: StrPath | None) -> Sequence[StrPath]:
    """The one that is given, or else those that the model names."""
    if weights or str(model) in BUILTIN:
        return [weights] if weights else []
    return format_for_model(model).named_weights(model)


def _read_model(model: StrPath, options: ReadOptions) -> Model:
    if str(model) in BUILTIN:
        return Model(BUILTIN[str(model)])
    found = format_for_model(model)
    if found.read_model is None:
        raise HalfstepError(f"{model}: {found.no_model}")
    return found.read_model(model, options)


def _check_same_model(origin: Graph, graph: Graph, path: StrPath, any_classes: bool) -> None:
    if any_classes:
        graph = with_classes(graph, class_count(origin))
    found, needed = origin.tensors(), graph.tensors()
    for key in needed | found:
        if found.get(key) != needed.get(key):
            has, wants = (describe(each.get(key, ())) or "absent" for each in (found, needed))
            raise HalfstepError(
                f"{path}: tensor {key} is {has} here and {wants} in the model. Give this file as "
                "the model: it carries its own definition."
            )


def _matching_tensors(stored: Weights, graph: Graph, path: StrPath) -> Weights:
    """Leaves out what was made for another number of classes, and says what starts fresh."""
    shapes = graph.tensors()
    tensors = {key: each for key, each in stored.tensors.items() if each.shape == shapes[key]}
    resized = len(tensors) < len(stored.tensors)
    if fresh := {layer_of(key) for key in shapes if key not in tensors}:
        reason = (
            f"it was trained for another number of classes than {class_count(graph)}"
            if resized
            else "it supplies only part of the model"
        )
        warn(f"{path}: {reason}. Layers that start fresh: {_ranges(fresh, graph)}.")
    return replace(stored, tensors=tensors, seen=0 if resized else stored.seen)


def _ranges(names: set[str], graph: Graph) -> str:
    """`3, 57-80`, where a range may span layers that store nothing."""
    storing = dict.fromkeys(map(layer_of, graph.tensors()))
    runs = [list(run) for chosen, run in groupby(storing, names.__contains__) if chosen]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
