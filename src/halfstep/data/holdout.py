"""Holding out a fifth of a data set that has no validation split, and finding it again.

The content of a picture decides its side, so the order, names and places of the files do not
matter, and new pictures leave the others where they were.
"""

import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from halfstep.console import progress
from halfstep.data.duplicates import (
    DIGEST_BYTES,
    Fingerprint,
    Stored,
    copies_among,
    digest_of,
    fingerprint_of,
)
from halfstep.data.images import single_threaded_opencv
from halfstep.data.samples import DataSet, DetectionSet, files_of, images_of, subset
from halfstep.errors import warn
from halfstep.files import StrPath, write_atomically

SPLIT = "holdout"
RECORD = "holdout.json"

_SHARE = 0.2
_LEAST, _MOST = 0.1, 0.3
"""Chance can give a small class far more or less than its share. Then some pictures are moved."""
_FEWEST = 5

Result = TypeVar("Result")


def hold_out(dataset: DataSet, source: StrPath) -> tuple[DataSet, DataSet] | None:
    """The part to train on and the part to score on. None if there are too few pictures."""
    found = _of_each_image(fingerprint_of, dataset, "looking for duplicates")
    rows = [row for row, each in enumerate(found) if each]  # Training names the unreadable ones.
    images = [each for each in found if each]
    if len(images) < _FEWEST:
        return None
    if isinstance(dataset, DetectionSet):
        strata = [int(len(dataset.samples[row].classes) > 0) for row in rows]
    else:
        strata = dataset.labels[rows].tolist()
    chosen = _choose(images, strata, copies_among(images))
    if len(chosen) < _LEAST * len(images) / 2:
        exact = _choose(images, strata, copies_among(images, exact=True))
        if len(exact) > len(chosen):
            chosen = exact
            warn(
                f"{source}: most of its images look alike, so some of those held out resemble "
                "training images. Expect a lower score on other scenes."
            )
    return _parts(dataset, {rows[at]: images[at].digest for at in chosen}) if chosen else None


def find_again(dataset: DataSet, digests: Collection[str]) -> tuple[DataSet, DataSet] | None:
    """The two parts, if this is the data set from which the images of `digests` were held out."""
    if not digests:
        return None
    wanted, found = set(digests), _of_each_image(digest_of, dataset, "finding the held-out images")
    held = {row: digest for row, digest in enumerate(found) if digest and digest in wanted}
    # A set that merely shares a few pictures with it is another one.
    if 2 * len(set(held.values())) < len(wanted) or len(held) == len(dataset):
        return None
    return _parts(dataset, held)


def write_record(path: Path, held_out: DataSet) -> None:
    record = {"images": list(map(os.fspath, files_of(held_out))), "digests": held_out.digests}
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def recorded_beside(weights: StrPath) -> tuple[str, ...]:
    """For a run folder's Darknet and Caffe files, which have no room for the digests."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (path := Path(weights)).stem == "model":
            return tuple(map(str, json.loads(path.with_name(RECORD).read_bytes())["digests"]))
    return ()


def _of_each_image(work: Callable[[Stored], Result], dataset: DataSet, label: str) -> list[Result]:
    images, results = images_of(dataset), []
    with (
        single_threaded_opencv(),
        ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool,
        progress(label, len(dataset)) as bar,
    ):
        for result in (pool.map if files_of(dataset) else map)(work, images):
            results.append(result)
            bar.advance()
    return results


def _choose(
    images: Sequence[Fingerprint], strata: Sequence[int], groups: Iterable[list[int]]
) -> list[int]:
    """Whole groups, by a number from 0 to 1 that each one's original has."""
    by_stratum: dict[int, list[tuple[float, list[int]]]] = {}
    for group in groups:
        original = max(group, key=lambda at: (images[at].quality, images[at].digest, strata[at]))
        lot = int(images[original].digest, 16) / 256**DIGEST_BYTES
        by_stratum.setdefault(strata[original], []).append((lot, group))
    chosen: list[int] = []
    for lots in by_stratum.values():
        total, taken = sum(len(group) for _, group in lots), list[int]()
        least, most = math.ceil(_LEAST * total), min(round(_MOST * total), total - 1)
        for lot, group in sorted(lots):
            if (lot < _SHARE or len(taken) < least) and len(taken) + len(group) <= most:
                taken += group
        chosen += taken
    return chosen


def _parts(dataset: DataSet, held: dict[int, str]) -> tuple[DataSet, DataSet]:
    training = subset(dataset, [row for row in range(len(dataset)) if row not in held])
    digests = tuple(sorted(set(held.values())))
    return training, replace(subset(dataset, sorted(held)), split=SPLIT, digests=digests)
