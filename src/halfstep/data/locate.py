"""Finding the files that a data set names, however its author wrote their paths."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from halfstep import limits
from halfstep.data.images import SUFFIXES, is_image
from halfstep.data.text import lines_of, unquoted
from halfstep.errors import HalfstepError, counted, place, shortened, some_of


def as_path(written: str) -> Path:
    """A path from any system: quotes off, backslashes as separators, `~` as the home folder."""
    text = unquoted(written).replace("\\", "/").replace("\0", "")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:  # An ASCII locale, though the names on disk are UTF-8.
        text = os.fsdecode(text.encode(errors="replace"))
    return Path(os.path.expanduser(text))


def surroundings(path: Path) -> list[Path]:
    """A file's folder and the two above: `data/obj.data` tends to say `data/train.txt`."""
    folder = path.parent
    return [folder, *Path(os.path.abspath(folder)).parents[:2]]


class Locator:
    """Looks for relative paths under each of some folders in turn."""

    def __init__(self, folders: Iterable[Path] = (Path(),)) -> None:
        distinct: dict[str, Path] = {}
        for folder in folders:
            distinct.setdefault(os.path.abspath(folder), folder)
        self.folders = list(distinct.values())
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, *paths: Path) -> Path | None:
        """The first that exists. Failing that, one that Windows or macOS would take for it."""
        candidates = [folder / path for path in paths for folder in self.folders]
        exact = next(filter(os.path.exists, candidates), None)
        return exact or next(filter(None, map(self._in_any_case, candidates)), None)

    def find_image(self, stem: str) -> Path | None:
        """The image whose path, without its extension, is `stem`."""
        return self.find(*(as_path(stem + suffix) for suffix in SUFFIXES))

    def searched(self, path: Path) -> str:
        """For a message: where `path` was not found."""
        if path.is_absolute():
            return ""
        return f" (looked under {some_of([os.path.abspath(folder) for folder in self.folders])})"

    def _in_any_case(self, path: Path) -> Path | None:
        if path.parent not in self._listings:
            self._listings[path.parent] = {}
            exists = os.path.isdir(path.parent)
            folder = path.parent if exists else self._in_any_case(path.parent)
            if folder is not None and os.path.isdir(folder) and os.access(folder, os.R_OK):
                self._listings[path.parent] = {
                    _folded(name): os.path.join(folder, name) for name in sorted(os.listdir(folder))
                }
        found = self._listings[path.parent].get(_folded(path.name))
        return Path(found) if found and os.path.exists(found) else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_image_list(path: Path, folders: Iterable[Path]) -> list[Path]:
    """The images of a list with one on each line, relative to any of `folders`."""
    locator = Locator(folders)
    images: list[Path] = []
    missing: list[tuple[int, str]] = []
    for number, line in lines_of(path, limits.DATA_FILE):
        image = locator.find(as_path(line))
        if image is not None and not image.is_dir():
            images.append(image)
        else:
            missing.append((number, line))
    if missing:
        number, line = missing[0]
        if not is_image(unquoted(line)):
            raise HalfstepError(
                f"{place(path, number)}: {shortened(line)!r} is not an image file. "
                "Put one image's path on each line, with its extension and nothing else."
            )
        raise missing_images(
            place(path, number), line + locator.searched(as_path(line)), len(missing), len(images)
        )
    if not images:
        raise HalfstepError(f"{path}: the list is empty. Put one image's path on each line.")
    return images


def missing_images(where: str, first: str, missing: int, found: int) -> HalfstepError:
    others = f" In all, {missing} of {counted(missing + found, 'image')} are missing."
    return HalfstepError(
        f"{where}: cannot find the image {first}.{others if missing > 1 else ''} "
        "Correct the path, restore the image or remove the entry."
    )
