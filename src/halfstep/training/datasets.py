"""The data to train and score a model on: opening it, and what a run's log says of it."""

import hashlib
import json
import os
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.bit_depth import bit_depth_for_training
from halfstep.data.images import decoded_size, read_image
from halfstep.data.samples import DataSet, DetectionSet, files_of, images_of, subset
from halfstep.data.sources import Divide, open_feed
from halfstep.errors import EmptySplitError, HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats.image_file import UNSUPPORTED
from halfstep.formats.model import Definition
from halfstep.ir.classes import class_count
from halfstep.ir.graph import Shape
from halfstep.recipe import Feed

_SAMPLED = 1000


def open_own_data(
    definition: Definition, model: StrPath, divide: Divide = lambda _: None
) -> tuple[DataSet, DataSet]:
    """The images to train on and to score on, from the model's data layers."""
    recipe = definition.recipe
    training = open_own(definition, recipe.training_feed, model)
    if recipe.test_feed is not None:
        with suppress(EmptySplitError):
            return training, open_feed(recipe.test_feed, training.names)
    if parts := divide(training):
        return parts
    warn(f"{model}: it has no test data, so the scores are on the training images.")
    return training, training


def open_own(definition: Definition, feed: Feed | None, model: StrPath) -> DataSet:
    if feed is None:
        raise HalfstepError(f"{model}: it has no data layer for this. Give it a data set.")
    return with_all_classes(open_feed(feed, definition.names), feed.source, definition, model)


def with_all_classes(
    dataset: DataSet, source: object, definition: Definition, model: StrPath
) -> DataSet:
    """With one name for each of the model's classes, whichever of them the data uses."""
    if (found := len(dataset.names)) > (count := class_count(definition.graph)):
        raise HalfstepError(
            f"{source}: it has {found} classes, and {model} has {count}. Number the labels from 0, "
            "and give the model one output for each, as `halfstep train MODEL DATA` does."
        )
    return replace(dataset, names=(*dataset.names, *map(str, range(found, count))))


def with_bit_depth_of(
    definition: Definition, parts: Sequence[DataSet], asked: int | None
) -> Definition:
    """With the one bit depth that it is trained, scored and saved with."""
    own = definition.preprocessing.bit_depth
    return definition.with_bit_depth(bit_depth_for_training(parts, asked, own))


def sample_shape(dataset: DataSet) -> Shape:
    """Of the first image, for a model that takes its input's size from its data."""
    first = images_of(dataset)[0]
    height, width, channels = (
        first.shape if isinstance(first, np.ndarray) else (*decoded_size(first), 3)
    )
    return channels, height, width


def readable(dataset: DataSet, bit_depth: int | None) -> tuple[DataSet, list[str]]:
    """The images that can be read, and what is wrong with each of the others."""
    problems = []

    def opens(path: StrPath) -> bool:
        try:
            read_image(path, 3, bit_depth)
        except HalfstepError as error:
            problems.append(str(error))
            return False
        return True

    rows = [row for row, path in enumerate(files_of(dataset)) if opens(path)]
    return subset(dataset, rows) if problems else dataset, problems


def checksum_of(dataset: DataSet) -> int:
    """Of the class names and of some labels. It reads no file, and survives moving the data."""
    checksum = zlib.crc32(json.dumps([dataset.names, len(dataset)]).encode())
    some = slice(None, None, len(dataset) // _SAMPLED + 1)
    parts: list[NDArray[Any]]
    if isinstance(dataset, DetectionSet):
        parts = [part for each in dataset.samples[some] for part in (each.boxes, each.classes)]
    else:
        parts = [dataset.labels[some]]
        if isinstance(dataset.images, np.ndarray):
            parts.append(dataset.images[:4])
    for part in parts:
        checksum = zlib.crc32(part.tobytes(), checksum)
    return checksum


def image_counts(training: DataSet, scored: DataSet) -> dict[str, int]:
    """Also those of `scored` that are trained on, and those that are missing from it."""
    return {
        "training": len(training),
        "held_out": len(scored),
        "shared": count_shared(training, scored),
        "unknown_class": 0 if isinstance(scored, DetectionSet) else scored.unknown_class,
        "unknown_format": _count_unsupported(scored),
    }


def _count_unsupported(dataset: DataSet) -> int:
    """The pictures beside its images that it does not list, because of their format."""
    files = {file for file in files_of(dataset) if isinstance(file, Path)}
    beside = (path for folder in {file.parent for file in files} for path in folder.glob("[!.]*"))
    return sum(path.suffix.lower() in UNSUPPORTED and path not in files for path in beside)


def count_shared(training: DataSet, scored: DataSet) -> int:
    """The same file by any path, a copy of it under the same name, or the same pixels in memory."""
    if scored is training:
        return len(scored)
    trained, images = images_of(training), images_of(scored)
    if isinstance(trained, np.ndarray) or isinstance(images, np.ndarray):
        if type(trained) is not type(images):
            return 0
        seen = {hash(np.asarray(each).tobytes()) for each in trained}
        return sum(hash(np.asarray(each).tobytes()) in seen for each in images)
    # Only files that are alike in name and size are worth reading.
    outlines = [list(map(_outline, paths)) for paths in (trained, images)]
    alike = set(outlines[0]) & set(outlines[1])

    def identities(path: StrPath, outline: tuple[str, int]) -> Iterator[Hashable]:
        yield os.path.abspath(path)
        with suppress(OSError):
            if (status := os.stat(path)).st_ino:  # Some network drives have no such numbers.
                yield status.st_dev, status.st_ino
            if outline in alike:
                with open(path, "rb") as file:
                    yield hashlib.file_digest(file, "sha1").digest()

    known = {key for each in map(identities, trained, outlines[0]) for key in each}
    return sum(not known.isdisjoint(each) for each in map(identities, images, outlines[1]))


def _outline(path: StrPath) -> tuple[str, int]:
    return os.path.basename(path), os.path.getsize(path) if os.path.isfile(path) else 0
