"""Opens a data set of any format, or that of a Caffe data layer."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from halfstep.data.class_folders import class_folder_splits
from halfstep.data.class_mapping import remap_classes
from halfstep.data.csv_boxes import csv_splits, csv_splits_in, is_box_table
from halfstep.data.darknet_data import DataFile
from halfstep.data.holdout import SPLIT, find_again
from halfstep.data.idx import idx_splits, is_idx
from halfstep.data.image_list import is_labelled_list, list_splits, read_labelled_list
from halfstep.data.images import entries_of, is_image
from halfstep.data.lmdb_sets import lmdb_splits, read_lmdb
from halfstep.data.mnist import fetch_mnist
from halfstep.data.samples import DataSet, DetectionSet, files_of
from halfstep.data.splits import SPLITS, TRAINING, VALIDATION, Splits, siblings, splits_among
from halfstep.data.voc import is_voc, voc_splits
from halfstep.data.yolo_labels import labelled_splits
from halfstep.data.yolo_yaml import yaml_splits
from halfstep.errors import EmptySplitError, HalfstepError, counted, some_of, warn
from halfstep.files import StrPath, check_confined
from halfstep.formats.caffe.database import is_database
from halfstep.formats.caffe.ssd import read_label_map
from halfstep.formats.caffe.text import find_file, search_folders
from halfstep.formats.paths import Locator, suffix_of, surroundings
from halfstep.recipe import Feed

_KINDS = (
    "Give a Darknet .data, a YOLO data.yaml, a COCO JSON, a CSV of boxes, a VOC folder, a folder "
    "of class folders, a folder of IDX files, an LMDB, a list of images and classes, or `mnist`."
)
_FOR_SCORING = (None, "test", *VALIDATION, SPLIT)
_DESCRIPTIONS = (".data", ".dataset", ".yaml", ".yml")


Divide = Callable[[DataSet], tuple[DataSet, DataSet] | None]
"""Makes a training part and a held-out part of a lone split, if it can."""


def open_dataset(
    source: StrPath,
    split: str | None = None,
    names: Sequence[str] | None = None,
    holdout: Sequence[str] = (),
) -> DataSet:
    """One split of a data set, its classes numbered as in `names` if those are given.

    Without `split` it is the part to score on. "train" is always the part that training uses,
    and "test" is the held-out part where none has that name. `holdout` is a model's: if `train`
    held those images out of this data set, they are that part, and "all" is both parts.
    """
    splits = _splits_of(source, names)
    while True:
        chosen = _choose(splits, split, source)
        try:
            dataset = _read(splits, chosen, names, source)
            break
        except EmptySplitError:
            if chosen != splits.held_out or chosen == splits.named or len(splits.readers) == 1:
                raise
            splits = _without_empty(splits, source)
    if chosen != splits.training or split not in (*_FOR_SCORING, *TRAINING):
        return dataset
    if parts := find_again(dataset, holdout):
        return parts[split not in TRAINING]
    if split == SPLIT:
        raise HalfstepError(
            f"{source}: the model's file names no images that were held out from it. Give the "
            "model and the data set of one run, or choose another split."
        )
    if split not in TRAINING and chosen not in (split or splits.named, "test", *VALIDATION):
        _warn_of_training_images(source)
    return dataset


def open_for_training(
    source: StrPath, names: Sequence[str] | None = None, divide: Divide = lambda _: None
) -> tuple[DataSet, DataSet]:
    """The training split and the held-out split, with the same classes."""
    splits = _splits_of(source, names)
    training = _read(splits, splits.training or _choose(splits, "train", source), names, source)
    while splits.held_out is not None and splits.held_out != training.split:
        try:
            held_out = _read(splits, splits.held_out, training.names, source)
            break
        except EmptySplitError:
            splits = _without_empty(splits, source)
    else:
        if parts := divide(training):
            return parts
        _warn_of_training_images(source)
        return training, training
    if shared := _paths_of(training) & _paths_of(held_out):
        warn(
            f"{source}: `{held_out.split}` shares {counted(len(shared), 'image')} of its "
            f"{len(held_out)} with `{training.split}`, so scores on it will be too high."
        )
    return training, held_out


def open_every_split(source: StrPath) -> tuple[Splits, dict[str, DataSet]]:
    """A fault in a split that training does not need is only a warning."""
    splits, sets = _splits_of(source, None), {}
    for name in tuple(splits.readers):
        try:
            sets[name] = _read(splits, name, None, source)
        except HalfstepError as error:
            if name == splits.training or len(splits.readers) == 1:
                raise
            if name == splits.held_out and isinstance(error, EmptySplitError):
                splits = splits.without_held_out()
            warn(str(error))
    if not sets:
        raise HalfstepError(f"{source}: none of its splits can be read. {_KINDS}")
    return splits, sets


def open_feed(feed: Feed, names: Sequence[str] | None = None) -> DataSet:
    """The feed's samples, their classes numbered as in `names` if those are given."""
    if feed.unread:
        raise HalfstepError(
            f"layer {some_of(feed.unread)}: it feeds the net beside the layer for {feed.source}, "
            "and Halfstep reads one data layer in a phase. Keep each image with its class in one "
            "layer, or feed the net from Python, with halfstep.prepare."
        )
    folder = Path(feed.folder)
    source = find_file(feed.source, folder)
    if source is None:
        searched = Locator(search_folders(folder)).searched(Path(feed.source))
        raise HalfstepError(
            f"{feed.source}: cannot find the data that the model names{searched}. Correct that "
            "path, or give a data set in its place."
        )
    dataset: DataSet
    if feed.kind == "list":
        folders = [*search_folders(folder), *surroundings(source)]
        dataset = read_labelled_list(source, feed.root, folders)
        check_confined(*files_of(dataset))
    else:
        label_map = feed.label_map and find_file(feed.label_map, folder)
        own_names = read_label_map(label_map, feed.background) if label_map else ()
        dataset = read_lmdb(source, own_names, feed.background)
    if feed.agnostic and isinstance(dataset, DetectionSet):
        samples = [replace(sample, classes=sample.classes * 0) for sample in dataset.samples]
        dataset = DetectionSet(tuple(names or ["object"]), samples)
    dataset = replace(dataset, split=source.name, in_order=not feed.shuffle, unscaled=feed.unscaled)
    return remap_classes(dataset, names, source) if names else dataset


def _read(splits: Splits, split: str, names: Sequence[str] | None, source: StrPath) -> DataSet:
    dataset = replace(splits.readers[split](), split=split)
    check_confined(*(file for file in files_of(dataset) if isinstance(file, Path)))
    return remap_classes(dataset, names, source) if names else dataset


def _without_empty(splits: Splits, source: StrPath) -> Splits:
    warn(f"{source}: `{splits.held_out}` has no images, so it does not count as a split.")
    return splits.without_held_out()


def _choose(splits: Splits, asked: str | None, source: StrPath) -> str:
    candidates: tuple[str | None, ...] = (asked,)
    if asked is None:
        candidates = (splits.named, splits.held_out)
    elif asked in TRAINING:
        candidates = (asked, splits.training) if splits.named else (splits.training,)
    elif asked in VALIDATION:
        candidates = (asked, *VALIDATION)
    elif asked == "test":
        candidates = (asked, splits.held_out, *VALIDATION)
    for name in candidates:
        if name is not None and name in splits.readers:
            return name
    lone = asked in (*_FOR_SCORING, "all") and not splits.held_out
    if splits.training and (lone or asked == SPLIT):
        return splits.training
    raise HalfstepError(
        f"{source}: it has no `{asked or 'test'}` split, only {some_of(list(splits.readers), 10)}. "
        "Add that split, or choose one of these."
    )


def _warn_of_training_images(source: StrPath) -> None:
    warn(
        f"{source}: it has no held-out split, so scoring uses the training images. "
        "Expect a lower score on new ones."
    )


def _paths_of(dataset: DataSet) -> set[str]:
    return set(map(os.path.abspath, files_of(dataset)))


def _splits_of(source: StrPath, names: Sequence[str] | None) -> Splits:
    path = Path(source)
    if is_database(path) and (splits := lmdb_splits(path)):
        return splits
    if os.path.isdir(path):
        return _splits_in(path, names)
    if not os.path.exists(path):
        if os.fspath(source).lower() == "mnist":
            return idx_splits(fetch_mnist())
        raise HalfstepError(f"{source}: no such file or folder. {_KINDS}")
    if path.is_file() and not path.stat().st_size:
        raise HalfstepError(f"{source}: the file is empty. Export or copy it again.")
    suffix = suffix_of(path)
    if suffix == ".json":
        return _coco_splits(path)
    if suffix in (".yaml", ".yml"):
        return yaml_splits(path)
    if is_image(path) or suffix in (".xml", ".gz", ".zip", ".cfg", ".names", ".weights"):
        raise HalfstepError(f"{source}: this file does not describe a data set. {_KINDS}")
    if suffix not in _DESCRIPTIONS and is_box_table(path):
        return csv_splits(path)
    if suffix not in _DESCRIPTIONS and is_labelled_list(path):
        return list_splits(path)
    return csv_splits(path) if suffix in (".csv", ".tsv") else DataFile.read(path).splits(names)


def _splits_in(folder: Path, names: Sequence[str] | None) -> Splits:
    if is_idx(folder):
        return idx_splits(folder)
    if is_voc(folder):
        return voc_splits(folder)
    entries = entries_of(folder)
    described = [path for path in entries if suffix_of(path) in _DESCRIPTIONS and path.is_file()]
    if len(described) == 1:
        return _splits_of(described[0], names)
    if described:
        raise HalfstepError(
            f"{folder}: it holds {some_of([path.name for path in described])}. Give one of them."
        )
    if file := _coco_file_in(folder):
        return replace(_coco_splits(file), named=None)
    folders = [path for path in entries if path.is_dir()]
    if not any(map(_has_voc_folders, folders)) and (
        splits := lmdb_splits(folder)
        or class_folder_splits(folder)
        or csv_splits_in(folder)
        or labelled_splits(folder)
    ):
        return splits
    if inner := [str(path) for path in folders if is_voc(path)]:
        raise HalfstepError(f"{folder}: the VOC folders are inside it. Give {some_of(inner)}.")
    raise HalfstepError(f"{folder}: found no data set in this folder. {_KINDS}")


def _coco_splits(path: Path) -> Splits:
    from halfstep.data.coco import read_coco  # It alone needs msgspec.

    return splits_among(*siblings(path), read_coco)


def _coco_file_in(folder: Path) -> Path | None:
    """The training annotations of a folder laid out as COCO's or as an export tool's."""
    inside = [Locator([folder]).find(Path(name)) for name in ("annotations", *SPLITS, "trainval")]
    for parent in filter(os.path.isdir, filter(None, inside)):
        files = [path for path in entries_of(parent) if path.suffix.lower() == ".json"]
        files = [path for path in files if re.search("instances|coco", path.name)] or (
            files if parent.name.lower() == "annotations" else []
        )
        if files:
            return next((path for path in files if "train" in path.name), files[0])
    return None


def _has_voc_folders(folder: Path) -> bool:
    return (folder / "Annotations").is_dir() and (folder / "JPEGImages").is_dir()
