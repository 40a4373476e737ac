"""Finding the files that a prototxt names."""

import os
from pathlib import Path


def search_folders(folder: Path) -> list[Path]:
    """Caffe looks in the working folder, which is usually the prototxt's or one above it."""
    return [Path(), folder, *Path(os.path.abspath(folder)).parents[:4]]


def find_file(written: str, folder: Path) -> Path | None:
    """The file or folder that a prototxt in `folder` means."""
    path = Path(os.path.expanduser(written.replace("\\", "/").replace("\0", "")))
    candidates = (base / path for base in search_folders(folder))
    return next(filter(os.path.exists, candidates), None) if written else None
