"""The fuzzer still runs, and what it has found stays fixed."""

from itertools import islice

import pytest

from fuzz.search import attempt, trials
from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_seed_is_read_and_its_first_changes_are_read_or_refused(project, name):
    seed = (project / name).read_bytes()
    assert attempt(project, name, seed).error is None
    first = list(islice(trials(project, name, seed=0), 12))
    assert any(trial.content != seed for trial in first)
    assert not [(trial.outcome, trial.content) for trial in first if trial.failed]


def test_a_crash_is_noticed(project, monkeypatch):
    monkeypatch.setitem(TARGETS, "obj.names", lambda path: path.read_text("ascii"))
    assert any(trial.failed for trial in islice(trials(project, "obj.names", seed=0), 12))
