"""`halfstep.train`, `evaluate`, `convert` and `tune`."""

import signal
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
from halfstep import HalfstepError, console
from halfstep.data.sources import open_dataset
from halfstep.runtime import Session
from tests.cli.conftest import cli
from tests.cli.test_holdout_and_best import add_photos
from tests.cli.test_train import after_step, assert_same_run
from tests.presets.tiny import write_resnet
from tests.training import tiny
from tests.training.test_plain_modules import Classifier

__all__ = ["cli"]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return tiny.digits(tmp_path_factory.mktemp("digits"), 100)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_functions_give_what_the_commands_do(cli, digits, capsys):
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    run = halfstep.train("mlp", digits, iterations=4, lr=0.1, precision="fp32", threads=1, seed=3)
    assert capsys.readouterr().out == ""
    assert (torch.get_num_threads(), torch.get_rng_state().equal(random)) == (threads, True)
    words = "--iterations", 4, "--lr", 0.1, "-p", "fp32", "--threads", 1, "--seed", 3
    printed = cli("train", "mlp", digits, *words, "--out", "command", "--json").json
    assert_same_run(run.run, "command")
    assert (run.keys(), run.metrics.top1) == (printed.keys(), printed["metrics"]["top1"])

    scores = halfstep.evaluate(run.weights, digits, top=2, names=list("0123456789"))
    assert scores.as_json() == cli("eval", run.weights, digits, "--top", 2, "--json").json
    assert scores.classes[3].images == 10
    assert len(repr(scores)) < 300
    converted = halfstep.convert(run.best, "model.onnx", precision="fp16")
    assert converted.bytes == converted.file.stat().st_size
    tuned = halfstep.tune(run.weights, digits, 1, goal="size", allow=["fp16", "fp32"], images=8)
    assert (tuned["for"], tuned.policy.exists(), tuned.images.search) == ("size", True, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 1}, "no option 'epoch'. Use epochs"),
        ({"epochs": 0}, "--epochs"),
        ({"epochs": 1.5}, "--epochs"),
        ({"resume": "no"}, "True or False"),
        ({"precision": halfstep.Policy()}, "precision is a Policy"),
    ],
)
def test_a_mistake_is_a_halfstep_error(digits, options, message):
    with pytest.raises(HalfstepError, match=message):
        halfstep.train("mlp", digits, **options)


def test_a_preset_takes_a_backbone_and_a_time():
    add_photos(range(20))
    write_resnet("tiny.safetensors")
    run = halfstep.train("classifier", "photos", backbone=Path("tiny.safetensors"), minutes=0.001)
    assert 0 < run.iterations < 10
    assert "tiny.safetensors" in run.report.read_text().partition("starting weights")[2]
    scores = halfstep.evaluate(run.best, Path("photos"))
    assert (scores.split, scores.images) == ("holdout", run.metrics.images)


def test_a_module_is_trained_in_place_and_saved_without_its_code(digits):
    model = Classifier(0.1)
    run = halfstep.train(model, digits, iterations=20, lr=0.02, eval_every=0)
    assert (run.run.name, run.metrics.top1 > 0.9) == ("Classifier", True)
    assert not any("forward" in vars(layer) for layer in model.modules())
    images = open_dataset(digits).images[:3]
    expected = model(torch.tensor(images).reshape(3, 1, 28, 28) / 255).softmax(1).max(1)
    found = [each.classes[0] for each in Session(run.best, precision="fp32").predict(images)]
    assert [each.name for each in found] == list(map(str, expected.indices.tolist()))
    assert [each.score for each in found] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert halfstep.evaluate(run.weights, digits).top1 == run.metrics.top1


class Branching(Classifier):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
@pytest.mark.parametrize("make", [Branching, lambda: halfstep.load("mlp")], ids=["own", "loaded"])
def test_a_module_that_is_interrupted_resumes_exactly(digits, monkeypatch, make):
    whole, options = make(), {"iterations": 6, "precision": "fp32"}
    parts = deepcopy(whole)
    halfstep.train(whole, digits, out="whole", **options)
    after_step(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        halfstep.train(parts, digits, out="parts", **options)
    run = halfstep.train(fresh := make(), digits, out="parts", resume=True)
    tiny.assert_identical(fresh.state_dict(), whole.state_dict())
    tiny.assert_identical(load_file(run.weights), dict(whole.state_dict()))


def test_a_module_that_does_not_fit_the_data_is_refused(digits, tmp_path):
    with pytest.raises(HalfstepError, match=r"gives 3 scores for an image, and .* has 10 classes"):
        halfstep.train(nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), digits)
    with pytest.raises(HalfstepError, match="for images of 1x32x32"):
        halfstep.train(Classifier(), digits, size=32)
    with pytest.raises(HalfstepError, match="gives each image boxes"):
        halfstep.train(Classifier(), tiny.detector(tmp_path / "boxes")[1])
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_several_processes_from_python(digits):
    run = halfstep.train("mlp", digits, iterations=2, nproc=2)
    assert (run.ranks, run.best.exists()) == (2, True)


def test_a_notebook_gets_one_bar_that_is_updated_in_place(monkeypatch, capsys):
    outputs = []

    def display(content, display_id):
        outputs.append([content])
        return SimpleNamespace(update=outputs[-1].append)

    shell = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython", shell)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(HTML=str, display=display))
    monkeypatch.setattr(console, "_REDRAW_INTERVAL", 0)
    with console.progress("<training>", 4) as bar:
        bar(1, left=180)
        bar(4)
    assert outputs == [
        [
            '<progress max="4" value="1"></progress> &lt;training&gt; 1/4  3 min left',
            '<progress max="4" value="4"></progress> &lt;training&gt; 4/4',
            "",
        ]
    ]
    assert capsys.readouterr().err == ""
