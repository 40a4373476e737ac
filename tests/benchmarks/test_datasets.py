import cProfile
import pstats

import pytest

from benchmarks.datasets import SOURCES, Writer
from halfstep.data.sources import open_for_training


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folders = {images: tmp_path_factory.mktemp("set") for images in (100, 1000)}
    for images, folder in folders.items():
        Writer(folder, images).write()
    return folders


@pytest.mark.parametrize("source", SOURCES.values())
def test_ten_times_the_data_takes_at_most_ten_times_the_calls(roots, source):
    """Calls, unlike seconds, are the same on a busy machine."""
    open_for_training(roots[100] / source)  # Imports and compiles what it needs.
    calls = []
    for images, root in roots.items():
        with cProfile.Profile() as profile:
            parts = open_for_training(root / source)
        assert sum(map(len, parts)) == images
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] <= 10 * calls[0]
