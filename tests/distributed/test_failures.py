"""A job ends with one message, and loses no more than what came after its last checkpoint."""

import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest

from tests.distributed.ranks import command_on_ranks
from tests.distributed.test_training import after_step, records, to_itself

slow = partial(pytest.param, marks=pytest.mark.slow)


def hang():
    threading.Event().wait()


@pytest.fixture
def line(digits):
    return ("train", "mlp", digits, "-p", "fp32", "--iterations", 9, "--out", "run")


@pytest.mark.parametrize(
    ("whom", "action", "message"),
    [
        (1, partial(to_itself, signal.SIGKILL), "error: rank 1 has died."),
        (1, hang, "error: rank 1 has kept the others waiting for 5 s."),
        slow(0, partial(to_itself, signal.SIGKILL), "error: rank 0 has died."),
        slow(0, hang, "error: rank 0 has kept the others waiting for 5 s."),
        slow(1, partial(divmod, 1, 0), "error: rank 1 failed:\nTraceback"),
    ],
)
def test_a_lost_rank_is_named_and_the_run_goes_on_from_its_checkpoint(
    cli, line, whom, action, message
):
    def then(rank):
        return partial(after_step, 5, rank, action)

    job = command_on_ranks(2, *line, "--checkpoint-every", 2, "--timeout", 5, first=then(whom))
    assert job.codes[1 - whom] == 1
    assert job.codes[whom] in (1, -signal.SIGKILL)
    assert job.err.count("error: ") == 1
    assert message in job.err
    assert "resumed after iteration 4" in cli(*line, "--resume").err
    assert [step["iteration"] for step in records("run")] == list(range(1, 10))


def elsewhere(rank):
    if rank:
        os.chdir("empty")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--batch", 1), "cannot be divided among 2 ranks"),
        slow(("--lr", 1e30), "The last good checkpoint is run/checkpoints"),
    ],
)
def test_a_mistake_that_all_ranks_meet_is_told_once(line, words, message):
    job = command_on_ranks(2, *line, *words)
    assert (job.codes, job.err.count("error: "), job.out) == ([2, 2], 1, "")
    assert message in job.err


@pytest.mark.slow
def test_a_file_that_one_machine_lacks(digits):
    Path("empty").mkdir()
    Path("digits").symlink_to(digits)
    job = command_on_ranks(2, "train", "mlp", "digits", "--epochs", 1, first=elsewhere)
    assert (job.codes, job.err.count("error: ")) == ([2, 2], 1)
    assert "error: rank 1: digits" in job.err


def test_nproc_must_agree_with_the_launcher(cli, line, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "3")
    refused = cli(*line, "--nproc", 2)
    assert (refused.code, "MPICH has started 3" in refused.err) == (2, True)
