"""A data set as its page shows it: splits, class counts, problems and labelled pictures."""

import os
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from halfstep.console import plain_warnings
from halfstep.data.images import decoded_size, read_image
from halfstep.data.samples import DataSet, DetectionSet, files_of, images_of
from halfstep.data.sources import open_every_split
from halfstep.detection.boxes import corners
from halfstep.errors import HalfstepError, counted, some_of
from halfstep.training.datasets import count_shared
from halfstep.ui.pictures import MOST_BOXES, Mark, jpeg_of

PAGE = 24
_CHECKED_AT_FIRST = 2000
"""Images that are decoded without being asked for, since that slows a run in training."""
_MOST_PROBLEMS, _MOST_CLASSES = 100, 1000


@dataclass(frozen=True)
class Split:
    name: str
    role: str
    images: int
    labels: int
    counts: dict[str, int]
    """Of boxes or images, by class."""


@dataclass(frozen=True)
class Summary:
    detects: bool
    splits: list[Split]
    classes: list[str]
    """The first of them."""
    class_count: int
    problems: list[str]
    files: int
    time: float
    checked: int = 0
    unreadable: int = 0
    is_checking: bool = False


@dataclass(frozen=True)
class Picture:
    index: int
    name: str
    marks: list[Mark] = field(default_factory=list)


class DataView:
    def __init__(self, source: str) -> None:
        problems: list[str] = []
        with plain_warnings(problems.append):
            splits, self._sets = open_every_split(source)
        roles = {splits.held_out: "scored on", splits.training: "trained on"}
        order = sorted(self._sets, key=lambda x: (x != splits.training, x != splits.held_out))
        self._labels = {name: _labels_of(self._sets[name]) for name in order}
        names = list(dict.fromkeys(chain(*(self._sets[name].names for name in order))))
        parts = [self._split(name, roles.get(name, "")) for name in order]
        training, held_out = (self._sets.get(x or "") for x in (splits.training, splits.held_out))
        if training and (absent := [name for name in names if not parts[0].counts.get(name)]):
            problems.append(f"`{training.split}` has no example of {some_of(absent, 10)}.")
        if training and held_out and (shared := count_shared(training, held_out)):
            problems.append(
                f"`{held_out.split}` shares {counted(shared, 'image')} with `{training.split}`, "
                "so scores on it will be too high."
            )
        files = list(dict.fromkeys(chain(*map(files_of, self._sets.values()))))
        # In a random order, the first are a fair sample.
        self._files = [files[at] for at in np.random.default_rng(0).permutation(len(files))]
        self._checked, self._unreadable = 0, list[str]()
        detects = isinstance(self._sets[order[0]], DetectionSet)
        self._summary = Summary(
            detects, parts, names[:_MOST_CLASSES], len(names), problems, len(files), time.time()
        )
        self._checker = threading.Thread()
        self.check(_CHECKED_AT_FIRST)

    def summary(self) -> Summary:
        is_checking, problems = self._checker.is_alive(), self._summary.problems + self._unreadable
        return replace(
            self._summary,
            problems=problems[:_MOST_PROBLEMS],
            checked=self._checked,
            unreadable=len(self._unreadable),
            is_checking=is_checking,
        )

    def check(self, count: int | None = None) -> None:
        """Decodes the first `count` files in the background, or all."""

        def decode() -> None:
            while self._checked < min(self._wanted, len(self._files)):
                try:
                    decoded_size(self._files[self._checked])
                except HalfstepError as error:
                    self._unreadable.append(str(error))
                self._checked += 1

        self._wanted = count or len(self._files)
        if not self._checker.is_alive():
            self._checker = threading.Thread(target=decode, daemon=True)
            self._checker.start()

    def pictures(self, split: str, name: str | None, page: int) -> tuple[list[Picture], int]:
        """A page of the images that have the class `name`, or of all, and how many there are."""
        dataset = self._set(split)
        rows = np.arange(len(dataset))
        if name is not None:
            labels, owners = self._labels[split]
            label = dataset.names.index(name) if name in dataset.names else -1
            rows = np.unique(owners[labels == label])
        shown = rows[page * PAGE : (page + 1) * PAGE].tolist()
        return [_picture(dataset, row) for row in shown], len(rows)

    def jpeg(self, split: str, index: int, side: int) -> bytes:
        images = images_of(self._set(split))
        if not 0 <= index < len(images):
            raise HalfstepError(f"`{split}` has no image {index}.")
        image = images[index]
        with plain_warnings(lambda _: None):
            return jpeg_of(image if isinstance(image, np.ndarray) else read_image(image), side)

    def _set(self, split: str) -> DataSet:
        if split not in self._sets:
            raise HalfstepError(f"There is no split `{split}`, only {some_of(list(self._sets))}.")
        return self._sets[split]

    def _split(self, name: str, role: str) -> Split:
        dataset, (labels, _) = self._sets[name], self._labels[name]
        counts = Counter(map(dataset.names.__getitem__, labels.tolist()))
        return Split(name, role, len(dataset), len(labels), dict(counts))


def _labels_of(dataset: DataSet) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every label, and the image that it belongs to."""
    rows = np.arange(len(dataset))
    if not isinstance(dataset, DetectionSet):
        return dataset.labels, rows
    classes = [sample.classes for sample in dataset.samples]
    return np.concatenate([rows[:0], *classes]), rows.repeat(list(map(len, classes)))


def _picture(dataset: DataSet, row: int) -> Picture:
    if isinstance(dataset, DetectionSet):
        sample = dataset.samples[row]
        boxes = zip(sample.classes.tolist(), corners(sample.boxes).clip(0, 1).tolist(), strict=True)
        marks = [Mark(label, dataset.names[label], tuple(box)) for label, box in boxes]
        return Picture(row, os.path.basename(sample.path), marks[:MOST_BOXES])
    image, label = dataset.images[row], int(dataset.labels[row])
    name = f"image {row}" if isinstance(image, np.ndarray) else os.path.basename(image)
    return Picture(row, name, [Mark(label, dataset.names[label])])
