"""A preset's definition and starting weights for a data set."""

from dataclasses import replace

from halfstep.data.samples import DataSet, DetectionSet
from halfstep.errors import HalfstepError
from halfstep.formats.model import Definition, Weights
from halfstep.formats.reading import read
from halfstep.ir.heads import heads_of
from halfstep.presets import fitting, networks
from halfstep.presets.backbones import INPUT, PREFIX, load_backbone
from halfstep.recipe import Preprocessing

PRESETS = ("detector", "classifier")
DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"


def preset_for(
    preset: str,
    dataset: DataSet,
    backbone: str | None = None,
    weights: str | None = None,
    batch: int | None = None,
) -> tuple[Definition, Weights]:
    """`weights` is a model that the same preset trained, to start from in place of a backbone."""
    detects, classes = isinstance(dataset, DetectionSet), len(dataset.names)
    if detects != (preset == "detector"):
        labels, other = ("boxes", "detector") if detects else ("a class", "classifier")
        raise HalfstepError(
            f"the data set gives each image {labels}, which cannot train a {preset}. "
            f"Train a {other}, or give other data."
        )
    if backbone and weights:
        raise HalfstepError("found both --backbone and --weights. Give one of them.")
    if isinstance(dataset, DetectionSet):
        fitted, build = fitting.for_detection(dataset), networks.detector
    else:
        fitted, build = fitting.for_classification(dataset), networks.classifier

    if weights:
        definition, start = _trained_before(preset, weights, classes)
        graph = replace(definition.graph, inputs={INPUT: (3, *fitted.size)})
        definition = replace(definition, graph=graph)
    else:
        body = load_backbone(backbone or DEFAULT_BACKBONE)
        preprocessing = Preprocessing(
            fit="letterbox" if detects else "stretch",
            interpolation="area",
            padding=tuple(float(round(level)) for level in body.mean),
            mean=body.mean,
            scale=body.scale,
        )
        definition = Definition(build(body, classes, fitted.size), preprocessing)
        used = definition.graph.tensors()
        start = Weights({key: each for key, each in body.tensors.items() if key in used})
    recipe = fitting.recipe_for(fitted, definition.graph, start, batch)
    return replace(definition, recipe=recipe), start


def _trained_before(preset: str, path: str, classes: int) -> tuple[Definition, Weights]:
    if path.lower().endswith(".safetensors"):
        definition, stored = read(path, classes=classes)
        graph = definition.graph
        is_preset = graph.nodes[0].name.startswith(PREFIX) and list(graph.inputs) == [INPUT]
        if stored and is_preset and bool(heads_of(graph)) == (preset == "detector"):
            return definition, stored
    raise HalfstepError(
        f"{path}: it is not a model that `halfstep train {preset}` wrote. To fine-tune it, give "
        f"it, or its .cfg or .prototxt, in place of `{preset}`."
    )
