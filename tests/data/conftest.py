import warnings
from pathlib import Path

import numpy as np
import pytest

from halfstep.data.images import is_image, write_image
from halfstep.errors import HalfstepWarning


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    with warnings.catch_warnings(action="error", category=HalfstepWarning):
        yield


@pytest.fixture
def tree(tmp_path):
    """Writes {path: content} into a folder. An image path with None becomes a 60x40 picture."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / "set" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None and is_image(path):
                write_image(path, np.full((40, 60, 3), 90, np.uint8))
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Path(tmp_path, "set")

    return write
