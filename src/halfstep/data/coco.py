"""COCO's JSON annotations."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from halfstep import limits
from halfstep.data.image_list import missing_images
from halfstep.data.images import entries_of, read_image
from halfstep.data.samples import VALIDATION, DetectionSet, Size, Splits
from halfstep.data.survey import Label, Survey, box_from_corners
from halfstep.errors import HalfstepError, place, shortened, warn
from halfstep.files import read_text
from halfstep.formats.lines import as_name, number_in
from halfstep.formats.paths import Locator, as_path, surroundings

_SPLIT = re.compile(r"(?<![a-z])(?:trainval|train|validation|valid|val|test)(?![a-z])")
_SPLITS = ("train", "trainval", "val", "valid", "validation", "test")


def coco_splits(path: Path) -> Splits:
    """The file, and its siblings whose path differs only in the split's name."""
    own, files = _siblings(path)
    readers = {name: partial(read_coco, file) for name, file in files.items()}
    others = {"train": _SPLITS[2:], "trainval": ("test",)}.get(own, ())
    held_out = next((name for name in others if name in readers), None)
    return Splits(readers, training=own, held_out=held_out, named=own)


def coco_file_in(folder: Path) -> Path | None:
    """The training annotations of a folder laid out as COCO's or as an export tool's."""
    inside = [Locator([folder]).find(Path(name)) for name in ("annotations", *_SPLITS)]
    for parent in filter(os.path.isdir, filter(None, inside)):
        files = [path for path in entries_of(parent) if path.suffix.lower() == ".json"]
        files = [path for path in files if re.search("instances|coco", path.name)] or (
            files if parent.name.lower() == "annotations" else []
        )
        if files:
            return next((path for path in files if "train" in path.name), files[0])
    return None


def _siblings(path: Path) -> tuple[str, dict[str, Path]]:
    """`instances_train2017.json` says its split in its name, `train/labels.json` in its folder."""
    folder = Path(os.path.abspath(path.parent))
    if match := _SPLIT.search(path.name):
        own = match[0]
        files = {name: path.with_name(_SPLIT.sub(name, path.name, 1)) for name in _SPLITS}
    elif match := _SPLIT.search(folder.name):
        own = match[0]
        files = {
            name: folder.with_name(_SPLIT.sub(name, folder.name, 1)) / path.name for name in _SPLITS
        }
    else:
        return "all", {"all": path}
    return own, {name: file for name, file in files.items() if file.is_file()} | {own: path}


@dataclass(frozen=True, slots=True)
class _Record:
    """A JSON object that can say where it is."""

    fields: dict[str, Any]
    where: str

    def get(self, key: str) -> Any:
        if self.fields.get(key) is None:
            raise HalfstepError(f"{self.where}: it has no {key!r}. Export the set as COCO JSON.")
        return self.fields[key]

    def records(self, key: str) -> Iterator["_Record"]:
        items = self.get(key)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.refusal(key, "a list of objects")
        return (_Record(item, f"{self.where} {key}[{at}]") for at, item in enumerate(items))

    def identifier(self, key: str) -> int | str:
        """Tools write one and the same id as 7, 7.0 and "7"."""
        value = self.get(key)
        if isinstance(value, str):
            return int(value) if value.strip().isdecimal() and len(value) < 100 else value
        if not (number := self._number(value, key)).is_integer():
            raise self.refusal(key, "a whole number")
        return value if isinstance(value, int) else int(number)

    def number(self, key: str, default: float) -> float:
        value = self.fields.get(key)
        return default if value is None else self._number(value, key)

    def name(self) -> str:
        if not (name := as_name(str(self.get("name")))):
            raise self.refusal("name", "the class's name")
        return name

    def box(self) -> list[float]:
        value = self.get("bbox")
        if not isinstance(value, list) or len(value) != 4:
            raise self.refusal("bbox", "[left, top, width, height] in pixels")
        return [self._number(item, "bbox") for item in value]

    def refusal(self, key: str, expected: str) -> HalfstepError:
        found = shortened(json.dumps(self.fields[key], ensure_ascii=False))
        return HalfstepError(f"{self.where}: {key!r} is {found}. Write {expected}.")

    def _number(self, value: object, key: str) -> float:
        if isinstance(value, str):
            return number_in(value.strip(), self.where, repr(key))
        if not isinstance(value, int | float) or not abs(value) < 1e30:
            raise self.refusal(key, "finite numbers")
        return float(value)


def read_coco(path: Path) -> DetectionSet:
    """Classes are the categories in the order of their ids, which may have gaps."""
    with limits.bounded_nesting(path):
        return _dataset(_load(path), path)


def _dataset(document: _Record, path: Path) -> DetectionSet:
    annotations = list(document.records("annotations"))
    categories = _without_headings(_by_id(document, "categories"), annotations)
    ordered = sorted(categories, key=lambda key: (isinstance(key, str), key))
    class_ids = {key: index for index, key in enumerate(ordered)}
    images = _by_id(document, "images")
    files = dict(zip(images, _find_images(path, list(images.values())), strict=True))
    sizes = {key: _size_of(record, files[key]) for key, record in images.items()}

    labels: dict[int | str, list[Label]] = {key: [] for key in images}
    for record in annotations:
        image, category = record.identifier("image_id"), record.identifier("category_id")
        if image not in images:
            raise record.refusal("image_id", "the id of one of the images, or remove the entry")
        if category not in class_ids:
            raise record.refusal("category_id", "the id of one of the categories")
        labels[image].append(_label(record, class_ids[category], sizes[image]))
    _check_pixels(labels, sizes, path)

    survey = Survey()
    numeric = all(isinstance(key, int) for key in images)
    samples = [
        survey.annotate(files[key], labels[key], int(key) if numeric else index)
        for index, key in enumerate(images)
    ]
    survey.report(path)
    return DetectionSet(tuple(categories[key].name() for key in ordered), samples)


def _load(path: Path) -> _Record:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            for key, value in pairs:
                if fields[key] != value:
                    raise HalfstepError(
                        f"{path}: duplicate key: an object has two different {key!r}. Delete one."
                    )
        # Outlines are most of a COCO file's memory, and are not used.
        fields.pop("segmentation", None)
        return fields

    try:
        document = json.loads(
            read_text(path, limits.DATA_FILE), object_pairs_hook=without_duplicates
        )
    except json.JSONDecodeError as error:
        near = " ".join(error.doc[max(error.pos - 20, 0) : error.pos + 20].split())
        raise HalfstepError(
            f"{place(path, error.lineno)}: this is not valid JSON ({error.msg}, column "
            f"{error.colno}, near {near!r}). JSON has no comments, and no comma after a last item. "
            "Repair the file, or export it again."
        ) from None
    except ValueError:
        raise HalfstepError(f"{path}: a number has thousands of digits. Export it again.") from None
    if not isinstance(document, dict):
        raise HalfstepError(
            f"{path}: expected an object with COCO's images, annotations and categories. "
            "Give the annotation file, not a list of results."
        )
    return _Record(document, str(path))


def _by_id(document: _Record, key: str) -> dict[int | str, _Record]:
    records: dict[int | str, _Record] = {}
    for record in document.records(key):
        if records.setdefault(record.identifier("id"), record).fields != record.fields:
            raise record.refusal("id", f"an id that no other of the {key} has")
    if not records:
        raise document.refusal(key, "at least one")
    return records


def _without_headings(
    categories: dict[int | str, _Record], annotations: list[_Record]
) -> dict[int | str, _Record]:
    """Roboflow lists the project's name as a category. As a class it would score 0 in a mean."""
    parents = {str(record.fields.get("supercategory")) for record in categories.values()}
    used = cache(lambda: {one.identifier("category_id") for one in annotations})
    kept = dict(categories)
    for key, record in categories.items():
        name = record.get("name")
        is_heading = record.fields.get("supercategory") == "none" != name and str(name) in parents
        if is_heading and key not in used():
            warn(f"{record.where}: left out {name!r}, which only heads the other categories.")
            del kept[key]
    return kept


def _find_images(path: Path, records: list[_Record]) -> list[Path]:
    """The JSON does not say where its images are, so the usual places are tried."""
    written = [as_path(str(record.get("file_name"))) for record in records]
    splits = [path.stem.rpartition("_")[2], *_SPLIT.findall(path.name), path.stem]
    splits += VALIDATION if set(splits) & set(VALIDATION) else ()
    inner = [
        *(folder for split in splits for folder in (split, f"images/{split}", f"{split}/images")),
        *("", "images", "JPEGImages", "data"),
    ]
    folders = [root / folder for root in surroundings(path)[:2] for folder in inner]
    locator = Locator([*filter(os.path.isdir, folders), Path()])
    # Labelling tools often leave their own machine's folders in the name.
    found = [locator.find(name, name.name) for name in written]
    if missing := [at for at, file in enumerate(found) if file is None]:
        name = written[missing[0]]
        raise missing_images(
            records[missing[0]].where,
            f"{name}{locator.searched(name)}",
            len(missing),
            len(found) - len(missing),
        )
    return [file for file in found if file]


def _size_of(record: _Record, image: Path) -> Size:
    height, width = round(record.number("height", 0)), round(record.number("width", 0))
    if height <= 0 or width <= 0:
        height, width, _ = read_image(image, 1).shape
    return height, width


def _label(record: _Record, class_id: int, size: Size) -> Label:
    left, top, width, height = record.box()
    return Label(
        record.where,
        class_id,
        box_from_corners(left, top, left + width, top + height, size),
        crowd=bool(record.number("iscrowd", 0)),
        area=record.number("area", 0) or width * height,
    )


def _check_pixels(
    labels: dict[int | str, list[Label]], sizes: dict[int | str, Size], path: Path
) -> None:
    sides = [
        max(label.box[2] * sizes[key][1], label.box[3] * sizes[key][0])
        for key, found in labels.items()
        for label in found
    ]
    if 0 < max(sides, default=0) <= 1:
        raise HalfstepError(
            f"{path}: no box is larger than a pixel, so they look like fractions of the image. "
            "COCO's boxes are in pixels: multiply by the image's width and height."
        )
