import copy
import json

import pytest
import torch
from torch import nn

from benchmarks.training import __main__ as benchmark
from benchmarks.training import fine_tune
from benchmarks.training.report import markdown, sweep_summary
from benchmarks.training.worker import Worker
from halfstep.kernels import cpu
from halfstep.timing import Timing


def test_a_race_has_ratios_to_its_own_fp32_and_the_gradients_error():
    worker = Worker(".")
    cells = worker.race("mlp", 2, 8, ["loop", "step"], 0)
    for name, cell in cells.items():
        assert cell["first_loss"] == pytest.approx(cell["fp32_first_loss"], rel=1e-3)
        assert cell["runs"] == 3
        assert cell["speedup"] > 0
        assert worker.errors()[name]["error"] < 1e-2
    assert 0 < worker.errors()["loop"]["rounding_error"] < 1e-1


@pytest.mark.parametrize(("first", "expected"), [(1.05, 0.9), (1.5, 1.5)])
def test_a_close_race_counts_by_its_rerun_even_if_that_is_worse(monkeypatch, first, expected):
    def interleave(steps, seconds, warm_up):
        return {"fp32": Timing(({1: first, 3: 0.9}[seconds],)), "loop": Timing((1.0,))}

    monkeypatch.setattr("benchmarks.training.worker.interleave", interleave)
    assert Worker(".").race("mlp", 2, 8, ["loop"], 1, 3)["loop"]["speedup"] == expected


@pytest.mark.slow
@pytest.mark.skipif(cpu.status().isa is None, reason=cpu.status().reason)
def test_a_row_runs_in_its_own_process(tmp_path):
    arguments = f"--data . --models yolov3 --size 64 --seconds 0 --output {tmp_path}/r.json"
    assert benchmark.main([*arguments.split(), "--contenders", "loop"]) == 0
    cell = json.loads((tmp_path / "r.json").read_text())["models"]["yolov3"]["loop"]
    assert 0 < cell["saved_share"] < 1


def test_a_partial_run_replaces_only_its_cells(tmp_path, monkeypatch):
    def run(speedup, arguments):
        def measure(model, batch, size, options):
            return {name: {"speedup": speedup, "fp32_ms": 10.0} for name in options.contenders}

        monkeypatch.setattr(benchmark, "measure", measure)
        benchmark.main(["--data", ".", "--output", str(tmp_path / "r.json"), *arguments.split()])
        return json.loads((tmp_path / "r.json").read_text())["models"]

    run(2.0, "--models yolov3 resnet-18 --contenders loop step")
    rows = run(3.0, "--models yolov3 --contenders step compile")
    assert markdown(rows).splitlines()[4:] == [
        "| resnet-18 | 8 x 224 | 10 | 2.00x | 2.00x |  |  |  |",
        "| yolov3 | 4 x 416 | 10 | 2.00x | 3.00x | 3.00x |  |  |",
    ]
    monkeypatch.setitem(benchmark.ROWS, "yolov3", ("darknet/yolov3", 2, 416))
    assert "loop" not in run(3.0, "--models yolov3 --contenders step")["yolov3"]
    assert list(run(4.0, "--models vit-tiny --threads 1")) == ["vit-tiny"]


def test_the_sweep_counts_a_failure_as_its_lowest():
    cells = {"a": {"speedup": 1.5}, "b": {"failed": "exit status 1"}, "c": {"speedup": 0.9}}
    models = {name: {"2x64": {"loop": cell}} for name, cell in cells.items()}
    assert "| 3 | 0.00x (b) | 0.90x | 1.50x |" in sweep_summary(models)


def test_fine_tuning_gives_both_precisions_the_batches_of_its_seed():
    torch.manual_seed(0)
    crops, model = (torch.randn(40, 3, 2, 2), torch.arange(40) % 2), nn.Linear(12, 2)

    def batches(precision, seed):
        seen, trained = [], nn.Sequential(nn.Flatten(), copy.deepcopy(model))
        trained.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
        fine_tune.fine_tune(trained, precision, seed, 2, crops)
        assert not torch.equal(trained[1].weight, model.weight)
        return torch.stack(seen)

    assert torch.equal(batches("auto", 0), batches("fp32", 0))
    assert not torch.equal(batches("fp32", 1), batches("fp32", 0))
