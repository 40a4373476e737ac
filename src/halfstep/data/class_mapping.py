"""Maps a data set's class ids to a model's, by name."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfstep.data.names import numbered
from halfstep.data.samples import ClassificationSet, DataSet, images_of, subset
from halfstep.errors import HalfstepError, counted, some_of, warn
from halfstep.files import StrPath
from halfstep.formats.lines import as_name

# VOC's words, which Darknet's coco.names also uses, for COCO's classes.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def remap_classes(dataset: DataSet, names: Sequence[str], source: StrPath) -> DataSet:
    """The data set with a model's classes. What the model has no class for is left out."""
    names = tuple(names)
    targets = np.array(match_classes(dataset.names, names, source), np.int64)
    if np.array_equal(targets, np.arange(len(targets))):
        return replace(dataset, names=names)

    if isinstance(dataset, ClassificationSet):
        _report_left_out(dataset.labels[targets[dataset.labels] < 0], "image", dataset, source)
        kept = np.flatnonzero(targets[dataset.labels] >= 0)
        if not len(kept):
            raise HalfstepError(
                f"{source}: no image is of one of the model's classes ({some_of(names)}). "
                "Check the model and --names."
            )
        images = images_of(subset(dataset, kept.tolist()))
        labels, unknown = targets[dataset.labels[kept]], len(dataset) - len(kept)
        return replace(dataset, names=names, images=images, labels=labels, unknown_class=unknown)

    classes = np.concatenate([sample.classes for sample in dataset.samples])
    _report_left_out(classes[targets[classes] < 0], "object", dataset, source)
    mapped = (replace(sample, classes=targets[sample.classes]) for sample in dataset.samples)
    return replace(dataset, names=names, samples=[one.keeping(one.classes >= 0) for one in mapped])


def match_classes(own: tuple[str, ...], model: tuple[str, ...], source: StrPath) -> list[int]:
    """For each of a data set's classes, its number in the model, or -1."""
    in_order = list(range(len(own)))
    if own == model:
        return in_order

    exact = {name: index for index, name in enumerate(model)}
    loose = {_spelling(name): index for index, name in enumerate(model)}
    targets = [exact.get(name, loose.get(_spelling(name), -1)) for name in own]
    if -1 not in targets:
        return targets
    if len(own) <= len(model) and own == numbered(len(own)):
        return in_order
    if len(own) == len(model):
        if model == numbered(len(model)):
            return in_order
        if all(target in (-1, index) for index, target in enumerate(targets)):
            pairs = [f"{own[i]!r} as {model[i]!r}" for i in in_order if targets[i] < 0]
            warn(
                f"{source}: some class names differ from the model's, so their order decides: "
                f"reading {some_of(pairs)}."
            )
            return in_order
    if max(targets) < 0:
        raise HalfstepError(
            f"{source}: none of its {len(own)} classes ({some_of(own)}) is among the model's "
            f"{len(model)} ({some_of(model)}). Use a model trained on these classes, or give "
            "the model's names with --names."
        )
    return targets


def _spelling(name: str) -> str:
    """A name without its case, spacing and VOC's own spellings, for comparing."""
    plain = re.sub(r"[\s_-]", "", as_name(name).casefold())
    return _SYNONYMS.get(plain, plain)


def _report_left_out(
    classes: NDArray[np.int64], noun: str, dataset: DataSet, source: StrPath
) -> None:
    if len(classes):
        names = [dataset.names[index] for index in np.unique(classes)]
        warn(
            f"{source}: left out {counted(len(classes), noun)} of classes that the model lacks: "
            f"{some_of(names)}."
        )
