"""Darknet's and YOLO's label files: `class x y w h` on a line, in a .txt for each image."""

import re
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.images import images_in
from halfstep.data.names import names_file_in, read_names
from halfstep.data.samples import Annotated, DetectionSet, Splits
from halfstep.data.survey import Label, Survey
from halfstep.errors import HalfstepError, place, shortened, some_of
from halfstep.formats.lines import lines_of, number_in, whole_number_in
from halfstep.formats.paths import Locator

_FIELDS = ("x", "y", "the width", "the height")
_LARGEST_FRACTION = 2.0
"""A box may poke past the edge, but a value beyond this was never a fraction of the image."""
_COCO_FOLDER = re.compile(r"(train|val)(2014|2017)")


def labelled_splits(folder: Path) -> Splits | None:
    """A folder as LabelImg and Label Studio leave it: images, label files and `classes.txt`."""
    inner = Locator([folder]).find("images")
    images = images_in(inner, recursive=True) if inner and inner.is_dir() else images_in(folder)
    if not images or not (file := names_file_in(folder)):
        return None
    names = read_names(file)
    return Splits.by_convention(
        {"train": lambda: DetectionSet(names, read_labelled(images, len(names), str(folder)))}
    )


def label_path(image: Path) -> Path:
    """The image's label file, or where Darknet would put one."""
    places = _label_places(image)
    return Locator().find(*places) or places[0]


def _label_places(image: Path) -> list[Path]:
    """Darknet's rule first, then beside the image, then YOLO's `images/` to `labels/`."""
    beside = image.with_suffix(".txt")
    # An image named from inside `images/` has no such folder in its relative path.
    parts = (beside if _names_its_folder(beside) else beside.absolute()).parts

    def in_labels(index: int) -> Path:
        return Path(*parts[:index], "labels", *parts[index + 1 :])

    folders = list(enumerate(parts[:-1]))
    darknet = [
        in_labels(index)
        for index, name in folders
        if name == "JPEGImages" or (name == "images" and _COCO_FOLDER.fullmatch(parts[index + 1]))
    ]
    yolo = [in_labels(index) for index, name in reversed(folders) if name.lower() == "images"]
    return list(dict.fromkeys([*darknet[:1], beside, *yolo[:1]]))


def _names_its_folder(path: Path) -> bool:
    return any(name.lower() in ("images", "jpegimages") for name in path.parts)


def read_labelled(images: Sequence[Path], classes: int, source: str) -> list[Annotated]:
    """Each image with the objects of its label file. Without one it shows only background."""
    survey, locator = Survey(), Locator()
    files = [locator.find(*_label_places(image)) for image in images]
    if not any(files):
        places = [str(path) for path in _label_places(images[0])]
        raise HalfstepError(
            f"{source}: no image has a label file. For {images[0]}, looked for {some_of(places)}. "
            "Put each image's .txt beside it, or in a labels folder that mirrors images."
        )
    samples = [
        survey.annotate(image, read_labels(file, classes)) if file else survey.unlabelled(image)
        for image, file in zip(images, files, strict=True)
    ]
    survey.report(source)
    return samples


def read_labels(path: Path, classes: int) -> list[Label]:
    labels = []
    for number, line in lines_of(path):
        if words := _words(line.partition("#")[0]):
            labels += _labels_on_line(words, classes, place(path, number))
    return labels


def _words(line: str) -> list[str]:
    words = [word for word in re.split(r"[\s;]+", line) if word]
    # With five words, a comma inside one can only be a decimal comma.
    if len(words) >= 5:
        return [word.strip('",') for word in words if word != ","]
    by_comma = [word.strip('"') for word in re.split(r"[\s;,]+", line) if word]
    return by_comma if len(by_comma) == 5 or len(words) == 1 else words


def _labels_on_line(words: list[str], classes: int, where: str) -> list[Label]:
    # To Darknet line breaks mean nothing, so some tools put several objects on a line.
    if len(words) == 5 or (words and len(words) % 5 == 0 and all(map(str.isdecimal, words[::5]))):
        return [_label(words[at : at + 5], classes, where) for at in range(0, len(words), 5)]
    if not words:
        return []
    way_out = "Write one object on each line."
    if len(words) == 6:
        way_out = "If the extra one is a score or a track's number, remove that column."
    elif len(words) > 6:
        way_out = "If this is an outline, a turned box or key points, export plain boxes."
    raise HalfstepError(
        f"{where}: expected the 5 columns `class x y w h`, found {len(words)}: "
        f"{shortened(' '.join(words))!r}. {way_out}"
    )


def _label(words: list[str], classes: int, where: str) -> Label:
    class_id = whole_number_in(words[0], where, "the class")
    x, y, w, h = (
        number_in(word, where, what) for word, what in zip(words[1:], _FIELDS, strict=True)
    )
    if max(map(abs, (x, y, w, h))) > _LARGEST_FRACTION:
        raise HalfstepError(
            f"{where}: the box {' '.join(words[1:])} looks like pixel coordinates. Write its "
            "centre and size as fractions: divide x and w by the image's width, y and h by its "
            "height."
        )
    if not 0 <= class_id < classes:
        raise HalfstepError(
            f"{where}: class {class_id} is out of range: the data set's classes are numbered 0 to "
            f"{classes - 1}. Correct the label, or add the class to the names."
        )
    return Label(where, class_id, (x, y, w, h))
