"""What goes wrong around a run, and how none of it costs the run."""

import errno
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from halfstep.data.darknet_data import DataFile
from halfstep.training.checkpoint import read_checkpoint
from halfstep.training.run_folder import RunFolder
from tests.cli.test_train import after_step, assert_same_run, in_a_new_process, records
from tests.training import tiny

LENGTH = "--iterations", 6, "--checkpoint-every", 2, "--threads", 1, "-p", "fp32"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny.detector(tmp_path / "detector")


@pytest.fixture
def train(cli, files):
    return lambda out, *words: cli("train", *files, "--out", out, *LENGTH, *words)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


@contextmanager
def shrinking_disk():
    """Yields a function that has the system cut off writes past a size, as a full disk does."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("room", "casualty"), [(50, "log.jsonl"), (20_000, "00000004.safetensors")]
)
def test_a_full_disk_stops_the_run_at_a_checkpoint_that_resumes(train, monkeypatch, room, casualty):
    train("whole")
    with shrinking_disk() as limit, monkeypatch.context() as patch:
        after_step(patch, 3, lambda _: limit(Path("run/log.jsonl").stat().st_size + room))
        stopped = train("run")
    assert stopped.code == 2
    assert f"{casualty}: cannot write it" in stopped.err
    assert f"safe in {Path('run/checkpoints/00000002.safetensors')}" in stopped.err
    assert not list(Path("run").rglob("*.part.*"))
    assert "resumed after iteration 2" in train("run", "--resume").err
    assert_same_run("run", "whole")


def make_read_only(patch, folder):
    """As a remount does. Permissions would not hold back root."""

    def guarded(function):
        def call(path, *args, **options):
            if isinstance(path, str | Path) and Path(path).absolute().is_relative_to(folder):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *args, **options)

        return call

    for name in ("open", "replace", "rename", "unlink", "truncate"):
        patch.setattr(os, name, guarded(getattr(os, name)))


def test_a_folder_that_turns_read_only_goes_on_in_a_copy(train, monkeypatch, tmp_path):
    train("whole")
    with monkeypatch.context() as patch:
        after_step(patch, 3, lambda _: make_read_only(patch, tmp_path / "run"))
        stopped = train("run")
        assert (stopped.code, "Read-only" in stopped.err) == (2, True)
        before, refused = contents("run"), train("run", "--resume")
        assert (refused.code, refused.err.count("\n")) == (2, 1)
        assert "Read-only" in refused.err
        assert contents("run") == before
    shutil.copytree("run", "copy")
    assert "resumed after iteration 2" in train("copy", "--resume").err
    assert_same_run("copy", "whole")


def test_images_that_go_bad_in_mid_run_are_named_and_passed_over(train, files, monkeypatch):
    spoiled = [DataFile.read(files[1]).images(split)[0] for split in ("train", "valid")]
    after_step(monkeypatch, 1, lambda _: [Path(path).write_bytes(b"\xff\xd8") for path in spoiled])
    finished = train("run", "--cache-mb", 0, "--eval-every", 3, "--json")
    assert (finished.json["iterations"], finished.json["metrics"]["images"]) == (6, 3)
    assert all(str(path) in finished.err for path in spoiled)
    assert "leaves out 1 such image" in finished.err
    assert str(spoiled[0]) in records("run", "unreadable")[0]["problems"][0]


def test_a_damaged_checkpoint_is_replaced_and_never_the_only_one(train):
    train("whole", "--iterations", 8)
    train("run")
    for length in (6, 8):
        RunFolder(Path("run")).checkpoints()[0].write_bytes(b"")
        assert "resumed after iteration 4" in train("run", "--resume", "--iterations", length).err
    assert [read_checkpoint(p).iteration for p in RunFolder(Path("run")).checkpoints()] == [8, 6]
    assert_same_run("run", "whole")


def test_a_second_run_aimed_at_the_folder_leaves_the_first_alone(train, files, monkeypatch):
    def intrude(_):
        before = contents("run")
        for words in [(), ("--resume",)]:
            in_a_new_process(*files, "--out", "run", "--lr", 0.1, *words).join()
        assert contents("run") == before
        intruded.append(True)

    intruded = []
    train("whole")
    after_step(monkeypatch, 3, intrude)
    assert train("run").code == 0
    assert intruded
    assert_same_run("run", "whole")
