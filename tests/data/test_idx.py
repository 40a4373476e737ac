import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep.data import mnist
from halfstep.data.idx import read_idx
from halfstep.data.sources import open_dataset, open_for_training
from halfstep.errors import HalfstepError, HalfstepWarning

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def idx(values):
    values = np.asarray(values, np.uint8)
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


FILES = {
    "train-images-idx3-ubyte": idx(PIXELS),
    "train-labels-idx1-ubyte": idx([2, 0]),
    "t10k-images-idx3-ubyte": idx(PIXELS[:1]),
    "t10k-labels-idx1-ubyte": idx([1]),
}
ARCHIVES = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}


@pytest.mark.parametrize(
    "files",
    [
        FILES,
        ARCHIVES,
        FILES | ARCHIVES,
        {f"{name}.gz": content for name, content in FILES.items()},
        {name.replace("-idx", ".idx"): content for name, content in FILES.items()},
        {f"{name}/{name}": content for name, content in FILES.items()},
        {"emnist-digits-" + name.replace("t10k", "test"): raw for name, raw in FILES.items()},
    ],
)
def test_the_usual_forms_read_alike(tree, files):
    training, test = open_for_training(tree(files))
    assert training.names == test.names == ("0", "1", "2")
    assert np.array_equal(training.images, PIXELS[..., None])
    assert (training.labels.tolist(), test.labels.tolist()) == ([2, 0], [1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"t10k-images-idx3-ubyte": idx(PIXELS)}, "1 labels for the 2 images"),
        ({"t10k-images-idx3-ubyte": idx([1])}, "Store images as bytes"),
        ({"t10k-labels-idx1-ubyte": idx(PIXELS)}, "are not labels"),
        ({"t10k-labels-idx1-ubyte": b"Not found"}, "not an IDX file"),
        ({"val-images-idx3-ubyte": idx(PIXELS)}, "no file of labels"),
        ({"other-train-images-idx3-ubyte": idx(PIXELS)}, "different sets"),
    ],
)
def test_mistakes_are_named(tree, changes, message):
    with pytest.raises(HalfstepError, match=message):
        open_dataset(tree(FILES | changes))


@given(st.booleans(), st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, packed, share):
    whole = gzip.compress(idx(PIXELS)) if packed else idx(PIXELS)
    path = tmp_path_factory.getbasetemp() / "cut-idx"
    path.write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(HalfstepError, match="Download or unpack it again"):
        read_idx(path)


def test_mnist_has_its_published_counts_and_our_checksums(shared):
    folder = shared / "data/datasets/mnist"
    training, test = open_for_training(folder)
    assert (training.images.shape, len(test)) == ((60000, 28, 28, 1), 10000)
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    for name, checksum in mnist.CHECKSUMS.items():
        with gzip.open(folder / f"{name}.gz") as file:
            assert hashlib.sha256(file.read()).hexdigest() == checksum


@pytest.fixture
def mirror(tree, tmp_path, monkeypatch):
    """Makes `mnist` the tiny set above, with two mirrors on a loopback server."""
    handler = partial(SimpleHTTPRequestHandler, directory=tree({"index.html": ""}))
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(mnist, "MIRRORS", (f"{address}/first/", f"{address}/second/"))
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setattr(mnist, "CHECKSUMS", sums)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        yield lambda name, files: tree({f"{name}/{file}": raw for file, raw in files.items()})
        server.shutdown()


def test_mnist_is_downloaded_once_from_a_mirror_that_has_it_right(mirror):
    mirror("first", {"t10k-labels-idx1-ubyte.gz": gzip.compress(idx([2]))})
    mirror("second", ARCHIVES)
    with pytest.warns(HalfstepWarning, match="downloading 4 of"):
        assert open_dataset("mnist").labels.tolist() == [1]
    (mnist.cache_folder() / "t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    with pytest.warns(HalfstepWarning, match="downloading 1 of"):
        open_dataset("mnist")
    mirror("second", dict.fromkeys(ARCHIVES, b""))
    assert open_dataset("mnist").labels.tolist() == [1]


def test_a_failed_download_gives_every_reason_and_keeps_nothing(mirror):
    mirror("first", dict.fromkeys(ARCHIVES, b"<html>Sign in</html>"))
    with (
        pytest.warns(HalfstepWarning),
        pytest.raises(HalfstepError, match=r"wrong checksum.*not found.*folder of IDX files"),
    ):
        open_dataset("mnist")
    assert not mnist.cache_folder().exists()


def test_offline_the_message_says_where_to_put_the_files(mirror, monkeypatch):
    def unreachable(url, timeout):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(mnist.urllib.request, "urlopen", unreachable)
    with (
        pytest.warns(HalfstepWarning),
        pytest.raises(HalfstepError, match=r"Network is unreachable.*files in .*cache"),
    ):
        open_dataset("mnist")
