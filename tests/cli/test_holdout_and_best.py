"""What `train` holds out, which weights it keeps, and how long it says that it takes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.data.images import write_image
from halfstep.training import time_left
from halfstep.training.trainer import Trainer
from tests.cli.test_train import after_step, assert_same_run, records
from tests.training import tiny


def add_photos(numbers):
    for number in numbers:
        image = np.random.default_rng(number).integers(0, 150, (28, 28, 1), np.uint8)
        image[: 14 * (number % 2)] += 100
        write_image(f"photos/{'ab'[number % 2]}/{number}.png", image)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos(range(40))


@pytest.fixture
def train(cli):
    def run(out, iterations, *more):
        words = "--batch", 8, "-p", "fp32", "--out", out, "--iterations", iterations
        return cli("train", "mlp", "photos", *words, *more)

    return run


def listed(run):
    return json.loads(Path(run, "holdout.json").read_text())["images"]


def test_the_held_out_images_are_never_trained_on(train, monkeypatch):
    seen, step = set(), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, x: seen.update(x.sources) or step(self, x))
    finished = train("run", 10, "--json")
    assert finished.json["metrics"]["images"] == len(listed("run"))
    assert "warning" not in finished.err.replace("warning: mlp: resized", "")
    assert seen == set(map(str, Path("photos").glob("*/*"))) - set(listed("run"))


def test_eval_finds_them_from_every_file_of_the_model(cli, train):
    metrics = train("run", 2, "--json").json["metrics"]
    cli("convert", "run/model.safetensors", "-o", "model.onnx")
    add_photos(range(40, 50))
    darknet = ["run/model.cfg", "-w", "run/model.weights"]
    for model in (["run/best.safetensors"], ["model.onnx"], darknet):
        finished = cli("eval", *model, "photos", "--json")
        assert (finished.json["split"], finished.json["classes"]) == ("holdout", metrics["classes"])
        assert "warning" not in finished.err
    counts = {"val": metrics["images"], "train": 50 - metrics["images"], "all": 50}
    for split, count in counts.items():
        assert (
            cli("eval", "model.onnx", "photos", "--split", split, "--json").json["images"] == count
        )


def test_other_data_and_other_models_are_scored_whole(cli, train):
    train("run", 1)
    train("whole", 1, "--no-holdout")
    assert not Path("whole/holdout.json").exists()
    assert cli("eval", "whole/model.safetensors", "photos", "--json").json["images"] == 40
    assert cli("eval", "whole/model.safetensors", "photos", "--split", "holdout").code == 2
    Path("photos").rename("old")
    add_photos(range(100, 120))
    assert cli("eval", "run/model.safetensors", "photos", "--json").json["images"] == 20


def test_a_resumed_run_keeps_its_split(train):
    train("whole", 6)
    train("parts", 3)
    train("parts", 6, "--resume")
    assert_same_run("parts", "whole")
    train("all", 1, "--no-holdout")
    add_photos(range(40, 80))
    train("parts", 7, "--resume")
    assert listed("parts") == listed("whole")
    assert train("all", 2, "--resume", "--json").json["metrics"]["images"] == 80


def test_the_best_weights_outlive_worse_ones_and_a_resume(cli, train, monkeypatch):
    def spoil(trainer):
        for parameter in trainer.model.parameters():
            parameter.data.zero_()

    train("good", 12, "--lr", 0.05)
    after_step(monkeypatch, 13, spoil)
    train("run", 14, "--lr", 0.05, "--eval-every", 6)
    result = train("run", 19, "--resume", "--json").json
    assert (result["best_iteration"], result["best_score"]) == (12, 1)
    assert result["metrics"]["top1"] < 1
    files = (result["best"], "good/model.safetensors", "good/best.safetensors")
    best, *others = (halfstep.load(path).state_dict() for path in files)
    tiny.assert_identical(others, [best, best])


def test_the_expected_time_follows_the_pace_and_is_printed_to_a_pipe(train, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    clock, step = Clock(), Trainer.step

    def slow_step(self, batch):
        clock.now += 500 if self.iteration == 0 else 60
        return step(self, batch)

    monkeypatch.setattr(time_left, "time", clock)
    monkeypatch.setattr(Trainer, "step", slow_step)
    said = train("run", 30).err
    left = [record["left"] for record in records("run", "step")]
    assert np.diff(left[1:]) == pytest.approx(-60)
    assert 0 < left[-1] < 60
    assert re.findall(r"expected to take about (\d+) min", said) in (["10"], ["11"])
    assert "expected to take" in train("short", 1).err
