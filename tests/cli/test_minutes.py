"""`train --minutes`, on a clock that only steps and evaluations move."""

import signal
from pathlib import Path

import pytest

from halfstep.report.history import History
from halfstep.training import callbacks, deadline, run, time_left, trainer
from halfstep.training.callbacks import Evaluator
from halfstep.training.trainer import Trainer
from tests.cli.test_holdout_and_best import add_photos
from tests.cli.test_train import after_step, records


class Clock:
    now, step, scoring = 0.0, 1.0, 5.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos(range(40))
    clock, step, score = Clock(), Trainer.step, Evaluator.score

    def timed_step(self, batch):
        clock.now += clock.step + 10 * (self.iteration == 0)
        return step(self, batch)

    def timed_score(self, *arguments):
        clock.now += clock.scoring
        return score(self, *arguments)

    for module in (callbacks, deadline, run, time_left, trainer):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Trainer, "step", timed_step)
    monkeypatch.setattr(Evaluator, "score", timed_score)
    return clock


@pytest.fixture
def train(cli):
    words = "train", "mlp", "photos", "--batch", 4, "-p", "fp32", "--out", "run", "--json"
    return lambda *more: cli(*words, *more)


@pytest.mark.parametrize("later_step", [0.5, 1, 3])
def test_the_run_fills_its_time_and_ends_its_schedule_at_any_pace(
    train, clock, monkeypatch, later_step
):
    lengths = []
    after_step(monkeypatch, 60, lambda _: setattr(clock, "step", later_step))
    monkeypatch.setattr(run.Run, "on_end", lambda self, _: lengths.append(self.trainer.recipe))
    finished = train("--minutes", 5)
    assert 285 < clock.now <= 300
    last = finished.json["iterations"]
    assert [recipe.iterations for recipe in lengths] == [last]
    assert "as fit in 5 min" in finished.err
    (history := History(Path("run/log.jsonl"), "run")).update()
    assert (history.settings.iterations, history.state) == (last, "finished")


def test_a_resumed_run_has_what_is_left_of_its_time(train, clock, monkeypatch):
    after_step(monkeypatch, 50, lambda _: signal.raise_signal(signal.SIGINT))
    assert train("--minutes", 2).code == 130
    clock.now += 1000
    last = train("--resume").json["iterations"]
    assert 1110 < clock.now <= 1120
    assert train("--resume").json["iterations"] == last
    assert train("--resume", "--minutes", 3).json["iterations"] == pytest.approx(last + 55, abs=6)
    assert train("--resume", "--iterations", 200).json["iterations"] == 200
    assert [record["iteration"] for record in records("run", "step")] == [*range(1, 201)]


def test_a_time_too_short_for_a_step_still_leaves_a_model(train):
    assert train("--minutes", 0.01).json["iterations"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [(("--epochs", 1), "both --epochs and --minutes"), (("--minutes", "nan"), "--minutes")],
)
def test_a_length_that_makes_no_sense_is_refused(train, words, message):
    finished = train("--minutes", 1, *words)
    assert finished.code == 2
    assert message in finished.err
