import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.compat.darknet.chart import Chart
from halfstep.data.images import read_image, write_image
from halfstep.training.trainer import Trainer
from tests.training import tiny

ITERATION = re.compile(
    r"^ (\d+): (\d+\.\d{6}), (\d+\.\d{6}) avg loss, (\d\.\d{6}) rate, \d+\.\d{6} seconds, "
    r"(\d+) images, \d+\.\d{6} hours left$",
    re.MULTILINE,
)


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """`detector train` for six iterations, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    _, data = tiny.detector(tmp_path)
    data.write_text(data.read_text() + "backup = kept\nsaveweights = 4\nsavelast = 3\n")

    def run(*words, edit=("", "")):
        text = tiny.DETECTOR.replace("max_batches=20", "max_batches=6").replace(*edit)
        Path("tiny.v2.cfg").write_text(text)
        return cli("darknet", "detector", "train", data, "tiny.v2.cfg", *words, "-dont_show")

    return run


def backups():
    return {
        path.stem: halfstep.load("tiny.v2.cfg", path).seen
        for path in Path("kept").glob("*.weights")
    }


def iterations(finished):
    return [int(line[0]) for line in ITERATION.findall(finished.out)]


def test_lines_backups_and_charts(train):
    finished = train("-map")
    assert finished.code == 0, finished.err
    number, loss, average, rate, images = np.array(ITERATION.findall(finished.out), float).T
    assert (number.tolist(), images.tolist()) == ([1, 2, 3, 4, 5, 6], [4, 8, 12, 16, 20, 24])
    assert rate == pytest.approx(0.002 * np.minimum(number / 4, 1) ** 4, abs=1e-6)
    assert average == pytest.approx([loss[0], *(0.9 * average[:-1] + 0.1 * loss[1:])], abs=1e-5)
    assert "mean average precision (mAP@0.50)" in finished.out
    assert backups() == {"tiny_4": 16, "tiny_last": 24, "tiny_best": 24, "tiny_final": 24}
    assert np.array_equal(read_image("chart.png"), read_image("chart_tiny.png"))


def test_seen_decides_where_training_starts(train):
    train()
    assert iterations(train("kept/tiny_4.weights")) == [5, 6]
    finished = train("kept/tiny_final.weights")
    assert (finished.code, iterations(finished)) == (0, [])
    assert "-clear" in finished.err
    assert iterations(train("kept/tiny_final.weights", "-clear")) == [1, 2, 3, 4, 5, 6]


def test_the_average_is_backed_up_once_it_exists(train):
    train(edit=("[net]", "[net]\nema_alpha=.9"))
    assert "tiny_ema" in backups()


def test_ctrl_c_writes_the_last_weights(train, monkeypatch):
    original = Trainer.step

    def interrupted(self, batch):
        os.kill(os.getpid(), signal.SIGINT)
        return original(self, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)
    assert train().code == 130
    assert backups() == {"tiny_last": 4}


@pytest.mark.parametrize(
    ("words", "edit", "message"),
    [
        (["-gpus", "0,x"], ("", ""), "whole number"),
        ([], ("max_batches=6", ""), "max_batches"),
        ([], ("batch=4\nsubdivisions=2", "batch=1"), "batch=1"),
        ([], ("learning_rate=0.002", "learning_rate=1e15"), "recision is not the cause"),
    ],
)
def test_refusals(train, words, edit, message):
    refused = train(*words, edit=edit)
    assert refused.code == 2
    assert message in refused.err
    assert "tiny_final" not in backups()


def test_classifier(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [f"{index}_{name}.png" for index in range(4) for name in ("dark", "light")]
    for path in paths:
        write_image(path, np.full((8, 8, 3), 230 if "light" in path else 20, np.uint8))
    Path("list.txt").write_text("\n".join(paths))
    Path("labels.txt").write_text("dark\nlight\n")
    Path("c.data").write_text("classes=2\ntrain=list.txt\nvalid=list.txt\nlabels=labels.txt\ntop=1")
    Path("c.cfg").write_text(
        "[net]\nbatch=4\nwidth=8\nheight=8\nchannels=3\nmax_batches=30\nlearning_rate=.2\n"
        "[convolutional]\nfilters=2\nactivation=linear\n[avgpool]\n[softmax]\n"
    )
    finished = cli("darknet", "classifier", "train", "c.data", "c.cfg", "-topk")
    assert re.search(
        r"^30, 15\.000: \S+, \S+ avg, 0\.200000 rate, .* 120 images", finished.out, re.M
    )
    assert "top1 = 1.000000" in finished.out
    assert halfstep.load("c.cfg", "backup/c_final.weights").seen == 120


def test_a_chart_continues_an_earlier_one(tmp_path):
    losses = [(iteration, 100 / iteration) for iteration in range(1, 101)]
    write_image(tmp_path / "chart.png", Chart("net", 100, "", losses[:60]).draw())
    whole, later = Chart("net", 100, "", losses), Chart("net", 100, "", losses[49:])
    without = (later.draw() != whole.draw()).any(2).sum()
    later.continue_from(tmp_path / "chart.png", 50)
    assert (later.draw() != whole.draw()).any(2).sum() < without / 50
