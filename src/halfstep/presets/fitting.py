"""The input size and the recipe, as functions of the data set alone, so that a run repeats."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from halfstep.data.images import decoded_size
from halfstep.data.samples import ClassificationSet, DataSet, DetectionSet, Size, images_of
from halfstep.errors import HalfstepError
from halfstep.formats.model import Weights, layer_of
from halfstep.ir.graph import Graph
from halfstep.presets.backbones import INPUT, PREFIX, STRIDES
from halfstep.recipe import Augmentation, LayerTraining, Recipe, Schedule, Update, Zoom

_MEASURED_IMAGES, _MEASURED_LABELS = 32, 2000
_SMALL_OBJECT = 24
"""Pixels across that the smaller objects should have in the input: three finest cells."""
_DETECTOR_SIDES, _CLASSIFIER_SIDES = (256, 640), (96, 224)
"""The range of the square root of the input's area."""
_LARGE_OBJECT = 0.35
"""Of the image's side. Such pictures are like those that the backbone was trained on."""
_LARGE_OBJECT_IMAGES = 20_000
"""Large objects vary more in looks, so their run is doubled, up to so many images."""
_USUAL_WEIGHT = 0.25
"""The root mean square of the pretrained weights that take the full rate."""


@dataclass(frozen=True)
class Fitted:
    size: Size
    batch: int
    images: float
    """To train on in all."""
    rate: float
    augmentation: Augmentation
    backbone_factor: float = 1.0
    """For the rate of pretrained layers."""


def for_detection(dataset: DetectionSet) -> Fitted:
    samples = dataset.samples[:: len(dataset) // _MEASURED_LABELS + 1]
    boxes = np.concatenate([each.boxes[~each.crowd] for each in samples])
    classes = np.concatenate([each.classes[~each.crowd] for each in samples])
    shares = np.sqrt(boxes[:, 2] * boxes[:, 3]) if len(boxes) else np.ones(1)
    # Every class counts alike in mAP, however rare it is.
    order = shares.argsort()
    weights = (1 / np.bincount(classes)[classes])[order] if len(boxes) else np.ones(1)
    small = shares[order][weights.cumsum().searchsorted(0.2 * weights.sum())]

    sizes = _image_sizes(dataset)
    side = min(_SMALL_OBJECT / max(small, 1e-6), np.median(np.sqrt(sizes.prod(1))))
    side = float(np.clip(side, *_DETECTOR_SIDES))
    aspect = math.sqrt(np.clip(np.exp(np.log(sizes[:, 1] / sizes[:, 0]).mean()), 1 / 4, 4))
    size = _whole_cells(side / aspect), _whole_cells(side * aspect)

    # An image with many objects teaches more, and a larger set needs fewer passes.
    crowded = max(len(boxes) / len(samples), 1) ** 0.45
    images = max(250 * len(dataset) ** 0.7 / crowded, 5 * len(dataset), 1600)
    large = np.median(shares) > _LARGE_OBJECT
    zoom = Zoom(scale=(0.75, 1.3), aspect=1.2, shift=0.05, mosaic=0.5, mosaic_until=0.85)
    if large:  # They vary more in size and place, and a mosaic's tiles cut them to pieces.
        zoom = replace(zoom, scale=(0.55, 1.3), aspect=1.25, shift=0.1, mosaic=0.35)
        images = max(images, min(2 * images, _LARGE_OBJECT_IMAGES))
    augmentation = Augmentation(flip=True, hue=0.015, saturation=1.4, exposure=1.3, zoom=zoom)
    batch = 8 if len(dataset) < 2000 else 16
    return Fitted(size, batch, images, 2e-3, augmentation, 0.25 if large else 1.0)


def for_classification(dataset: ClassificationSet) -> Fitted:
    side = np.clip(np.median(np.sqrt(_image_sizes(dataset).prod(1))), *_CLASSIFIER_SIDES)
    zoom = Zoom(scale=(1.0, 1.3), aspect=1.2, shift=0.03)
    augmentation = Augmentation(flip=True, hue=0.015, saturation=1.3, exposure=1.3, zoom=zoom)
    images = max(200 * len(dataset) ** 0.5, 3 * len(dataset), 1600)
    size = _whole_cells(side), _whole_cells(side)
    return Fitted(size, 16 if len(dataset) < 1000 else 32, images, 1e-3, augmentation)


def recipe_for(fitted: Fitted, graph: Graph, weights: Weights, batch: int | None) -> Recipe:
    """`weights` are those that the run starts from. With none it is three times as long."""
    batch = batch or fitted.batch
    iterations = 10 * math.ceil(fitted.images * (1 if weights.tensors else 3) / batch / 10)
    burn_in = min(max(iterations // 20, 20), 500, iterations // 4)
    return Recipe(
        batch=batch,
        iterations=iterations,
        update=Update(rule="adamw", decay=0.05, betas=(0.9, 0.99), eps=1e-8),
        schedule=Schedule(rate=fitted.rate, policy="poly", power=1.0, burn_in=burn_in),
        augmentation=fitted.augmentation,
        average=0.05,
        layers=_backbone_rates(weights, fitted.backbone_factor) | _frozen_start(graph, weights),
    )


def _backbone_rates(weights: Weights, common: float) -> dict[str, LayerTraining]:
    """Adam's steps have one size, and one training recipe leaves weights ten times another's.

    Powers of two keep the optimiser's groups few.
    """
    layers = {}
    for key, tensor in weights.tensors.items():
        if key.startswith(PREFIX) and key.endswith(".conv.weight"):
            level = math.sqrt(np.square(tensor, dtype=np.float32).mean()) / _USUAL_WEIGHT
            factor = 2.0 ** round(math.log2(min(max(level, 1 / 16), 1)))
            layers[layer_of(key)] = LayerTraining(rate_factor=common * factor)
    return layers


def _frozen_start(graph: Graph, weights: Weights) -> dict[str, LayerTraining]:
    """The pretrained layers before the first level. They suit any task, and cost the most."""
    shapes, pretrained = graph.shapes(), set(map(layer_of, weights.tensors))
    height = shapes[INPUT][1] // STRIDES[0]
    early = takewhile(lambda node: shapes[node.name][1] != height, graph.nodes)
    return {node.name: LayerTraining(frozen=True) for node in early if node.name in pretrained}


def _image_sizes(dataset: DataSet) -> NDArray[np.float64]:
    """The heights and widths of a few images from all over the set."""
    images, sizes = images_of(dataset), []
    for index in range(0, len(images), len(images) // _MEASURED_IMAGES + 1):
        with suppress(HalfstepError):  # Training names an image that cannot be read.
            image = images[index]
            sizes.append(image.shape[:2] if isinstance(image, np.ndarray) else decoded_size(image))
    return np.array(sizes or [(1, 1)], float)


def _whole_cells(pixels: float) -> int:
    return STRIDES[-1] * round(pixels / STRIDES[-1])
