"""Classification sets given as a list, with an image's path and its class's number on each line."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from halfstep import limits
from halfstep.data.images import is_image
from halfstep.data.locate import Locator, as_path, missing_images, surroundings
from halfstep.data.names import classes_of, read_names
from halfstep.data.samples import TRAINING, VALIDATION, ClassificationSet, Splits
from halfstep.data.text import lines_of, unquoted, whole_number_in
from halfstep.errors import HalfstepError, place, shortened

_LINE = re.compile(r"(.*?\S)[\s,;]+([^\s,;]+)[,;]*")
_SPLITS = (*TRAINING, *VALIDATION, "test")


def is_labelled_list(path: Path) -> bool:
    parts = _LINE.fullmatch(next((line for _, line in lines_of(path, limits.DATA_FILE)), ""))
    return parts is not None and is_image(unquoted(parts[1]))


def list_splits(path: Path) -> Splits:
    """The list, and its siblings if they have names such as `train.txt` and `val.txt`."""
    own = path.stem.lower() if path.stem.lower() in _SPLITS else "train"
    files = {split: path.with_stem(split) for split in _SPLITS if path.stem.lower() in _SPLITS}
    files = {split: file for split, file in files.items() if file.is_file()} | {own: path}
    listing = path.with_name("labels.txt")
    names = read_names(listing) if listing.is_file() and listing != path else ()
    readers = {
        split: partial(read_labelled_list, file, "", _usual_folders(file), names)
        for split, file in files.items()
    }
    splits = Splits.by_convention(readers)
    return Splits(readers, splits.training or own, splits.held_out, own)


def _usual_folders(path: Path) -> list[Path]:
    return [Path(), *surroundings(path), path.with_suffix(""), path.with_name("images")]


def read_labelled_list(
    path: Path, root: str, folders: Iterable[Path], names: tuple[str, ...] = ()
) -> ClassificationSet:
    """`root` is put before each path as it stands. The result is looked for under `folders`."""
    locator = Locator(folders)
    images, labels, places, missing = [], [], [], []
    for number, line in lines_of(path, limits.DATA_FILE):
        where, parts = place(path, number), _LINE.fullmatch(line)
        if parts is None or is_image(unquoted(line)):
            raise HalfstepError(
                f"{where}: found {shortened(line)!r}. Write an image's path, a space, and the "
                "number of its class."
            )
        labels.append(whole_number_in(unquoted(parts[2]), where, "the class"))
        places.append(where)
        written = as_path(root + unquoted(parts[1]))
        # Lists are often made with a leading slash, to follow a root that lacks its own.
        image = locator.find(written, Path(*written.parts[written.is_absolute() :]))
        if image is None or image.is_dir():
            missing.append((where, f"{written}{locator.searched(written)}"))
        else:
            images.append(image)
    if missing:
        raise missing_images(*missing[0], len(missing), len(images))
    if not images:
        raise HalfstepError(f"{path}: the list is empty. Put a path and a class on each line.")
    return ClassificationSet(
        classes_of(labels, names, places.__getitem__), images, np.array(labels)
    )
