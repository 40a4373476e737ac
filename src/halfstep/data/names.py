"""Class names: reading them, and numbering a data set's classes as a model does."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfstep import limits
from halfstep.data.images import entries_of
from halfstep.data.samples import ClassificationSet, DataSet
from halfstep.errors import HalfstepError, counted, some_of, warn
from halfstep.files import StrPath
from halfstep.formats.caffe.label_map import read_label_map
from halfstep.formats.lines import lines_of

# VOC's words, which Darknet's coco.names also uses, for COCO's classes.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def read_names(path: StrPath) -> tuple[str, ...]:
    """One name a line, or a label map. Blank lines and comments are not classes."""
    if Path(path).suffix.lower() == ".prototxt":
        return read_label_map(path)
    names = tuple(as_name(line) for _, line in islice(lines_of(path), limits.CLASSES.most + 1))
    if len(names) > limits.CLASSES.most:
        raise limits.CLASSES.passed(path)
    if not names:
        raise HalfstepError(f"{path}: found no class names. Write one on each line.")
    return names


def as_name(text: str) -> str:
    """Names that look alike are made equal: plain single spaces, accents composed."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def names_file_in(folder: Path) -> Path | None:
    """The folder's one `*.names` or `classes.txt`."""
    found = [
        path
        for path in entries_of(folder)
        if path.suffix.lower() == ".names" or path.name.lower() == "classes.txt"
    ]
    if len({read_names(path) for path in found}) > 1:
        raise HalfstepError(
            f"{folder}: {some_of([path.name for path in found])} list different classes. "
            "Keep one of them there."
        )
    return found[0] if found else None


def class_ids(names: Sequence[str]) -> dict[str, int]:
    """Of two equal names the first counts."""
    return {name: index for index, name in reversed(list(enumerate(names)))}


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(count)))


def classes_of(
    labels: Sequence[int], names: tuple[str, ...], where: Callable[[int], str]
) -> tuple[str, ...]:
    """`names`, or else numbers up to the highest label. `where` places a label by its index."""
    count = len(names) or limits.CLASSES.most
    for label in (min(labels), max(labels)):
        if not 0 <= label < count:
            limit = f" to {count - 1}, as there are {count} names" if names else " up, without gaps"
            raise HalfstepError(
                f"{where(labels.index(label))}: the class is {label}. Number them from 0{limit}."
            )
    return names or numbered(max(labels) + 1)


def in_sorted_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorted as text, or by value if all are numbers, so that class "10" is not the third."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered)


def renumbered(dataset: DataSet, names: Sequence[str], source: StrPath) -> DataSet:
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
        images = dataset.images
        images = (
            images[kept] if isinstance(images, np.ndarray) else [images[i] for i in kept.tolist()]
        )
        return replace(dataset, names=names, images=images, labels=targets[dataset.labels[kept]])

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
    """What is left of a name when case, spacing and VOC's dialect are set aside."""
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
