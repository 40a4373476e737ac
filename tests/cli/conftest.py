import io
import json
from dataclasses import dataclass

import pytest
import torch

from halfstep.cli.main import main


@dataclass(frozen=True)
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        """Standard output of a successful command, which must be one strict JSON value."""
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} in JSON"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `halfstep WORDS...` in this process."""
    threads = torch.get_num_threads()

    def run(*words, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), newline=""))
        code = main([str(word) for word in words])
        return Finished(code, *capsys.readouterr())

    yield run
    torch.set_num_threads(threads)
