"""Finding the files that a prototxt names."""

import os
from pathlib import Path

from halfstep.formats.paths import Locator, as_path


def search_folders(folder: Path) -> list[Path]:
    """Caffe looks in the working folder, which is usually the prototxt's or one above it."""
    return [Path(), folder, *Path(os.path.abspath(folder)).parents[:4]]


def find_file(written: str, folder: Path) -> Path | None:
    """The file or folder that a prototxt in `folder` means."""
    return Locator(search_folders(folder)).find(as_path(written)) if written else None
