import html
import re
import shutil
import subprocess
import sys
import time
from http.client import HTTPConnection
from urllib.parse import urlencode

import numpy as np
import pytest

from halfstep.data.images import write_image
from halfstep.data.synthetic import draw_dataset

pytest.importorskip("flask")

from halfstep.ui.access import Gate
from halfstep.ui.app import create_app
from halfstep.ui.site import Site
from halfstep.ui.workspace import Workspace

MARKUP = "\"'><b id=made>{{ 7*7 }}&amp;"


class Browser:
    """A signed-in client of a server in this process. The test advances the queue."""

    def __init__(self, root):
        self.site, self.gate = Site(Workspace(root)), Gate("127.0.0.1")
        self.app = create_app(self.site, self.gate)
        self.client = self.app.test_client()
        self.get("/", token=self.gate.token)

    def get(self, path, **query):
        return self.client.get(path, query_string=query)

    def post(self, path, form=None, **query):
        return self.client.post(path, data=form, query_string=query)

    def text(self, path, **query):
        return text_of(self.get(path, **query))

    def settled(self, path, **query):
        """The page once it no longer asks to be fetched again at once."""

        def page():
            response = self.get(path, **query)
            return None if re.search(r'data-poll="(0\.\d+|1)"', response.text) else response

        return eventually(page)

    def queue(self, name, **fields):
        form = {"model": "mlp", "data": "digits", "length": "2", "unit": "iterations", "name": name}
        response = self.post("/new", form | fields)
        assert response.status_code == 303, text_of(response)
        return f"runs/{name}"

    def state(self, key):
        return self.site.status(key).state

    def wait_for(self, key, state):
        eventually(lambda: (self.site.queue.advance(), self.state(key))[1] == state)


class Server:
    """`halfstep ui` in a process of its own."""

    def __init__(self, root):
        line = [sys.executable, "-m", "halfstep", "ui", root, "--port", "0", "--no-browser"]
        self.process = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().strip()
        found = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=(\S{32})", self.address)
        self.port, self.token = int(found[1]), found[2]

    def ask(self, method, path, **form):
        connection = HTTPConnection("127.0.0.1", self.port)
        headers = {
            "Authorization": f"token {self.token}",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        connection.request(method, path, urlencode(form), headers)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def eventually(check, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return result


def draw_digits(folder, names=("dark", "light"), counts=(6, 2)):
    random = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        for label, name in enumerate(names):
            for index in range(count):
                pixels = random.integers(0, 100, (28, 28, 1), np.uint8) + np.uint8(150 * label)
                write_image(folder / split / name / f"{index}.png", pixels)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    draw_digits(folder / "digits")
    draw_dataset(folder / "shapes", train=30, test=4, size=64)
    return folder


@pytest.fixture
def root(samples, tmp_path):
    """The server's folder. `tmp_path` itself is outside it."""
    return shutil.copytree(samples, tmp_path / "folder")


@pytest.fixture
def open_browser():
    browsers = []

    def opened(root):
        browsers.append(Browser(root))
        return browsers[-1]

    yield opened
    for each in browsers:
        each.site.close()
        for child in each.site.queue._children:
            child.kill()
            child.wait()


@pytest.fixture
def browser(root, open_browser):
    return open_browser(root)
