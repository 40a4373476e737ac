"""`make gpu-check`, rehearsed on the CPU at tiny sizes."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.cuda import __main__ as command
from benchmarks.cuda import check, contenders, report
from benchmarks.cuda.check import Job

TINY = contenders.Settings("cpu", 32, 16, 8, 2, seconds=0, warm_up=1, compiler="aot_eager")


def test_without_a_gpu_it_says_so_fails_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main(["--output", str(tmp_path / "cuda.json")]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_whole_run(tmp_path, capsys):
    tests, output = tmp_path / "test_some.py", tmp_path / "cuda.json"
    tests.write_text(
        "import pytest\n"
        "@pytest.mark.cuda\n"
        "@pytest.mark.parametrize('n', [1, 2])\n"
        "def test_marked(n): assert n == 1\n"
        "def test_other(): assert False\n"
    )
    jobs = [
        Job("tiny-yolo-voc", "inference", ("halfstep", "fp32", "tf32", "amp", "unknown"), 300),
        Job("tiny-yolo-voc", "training", ("halfstep", "fp32"), 0.05),
    ]
    assert not check.check(TINY, jobs, [tests], output, budget=600)

    record = json.loads(output.read_text())
    assert record["tests"]["passed"] == 1
    assert [name[-14:] for name in record["tests"]["failed"]] == ["test_marked[2]"]
    timed, stopped = record["results"]["tiny-yolo-voc"].values()
    assert "KeyError" in timed.pop("unknown")["failed"]
    assert all(each["runs"] >= 5 and each["error"] < 0.01 for each in timed.values())
    assert stopped["fp32"] == {"failed": "stopped at its limit of 0 s"}
    floors = [goal["ratio"] for goal in record["goals"] if goal["kind"] == "floor"]
    assert floors == [timed["fp32"]["median_ms"] / timed["halfstep"]["median_ms"], None]
    assert "not measured" in capsys.readouterr().out


def test_no_job_starts_after_the_time_is_up():
    assert "not started" in check.run_job(check.all_jobs()[0], TINY, left=1)["fp32"]["failed"]


def test_the_jobs_cover_the_table_and_the_tests_are_found():
    jobs = {(job.model, job.task, name) for job in check.all_jobs() for name in job.names}
    for model, tasks in report.DARKNET.items():
        for task in tasks:
            assert {
                (model, task, n) for n in ("halfstep", "fp32", "tf32", "amp", "compile")
            } <= jobs
    assert {"test_graph_mode.py", "test_cards.py"} <= {p.name for p in check.cuda_test_files()}


def test_every_contender_trains_on_the_same_loss():
    names = ["halfstep-graph", "halfstep", "fp32", "tf32", "amp"]
    records = contenders.measure("tiny-yolo-voc", "training", names, replace(TINY, size=64))
    assert {name: each.get("failed") for name, each in records.items()} == dict.fromkeys(names)
    assert max(each["error"] for each in records.values()) < 0.01
    assert "needs a CUDA device" in records["halfstep-graph"]["fallbacks"][0]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["inference", "training"])
def test_the_compiled_baseline(task):
    job = Job("tiny-yolo-voc", task, ("fp32", "compile"), 600)
    records = check.run_job(job, replace(TINY, size=64), left=600)
    assert records["compile"].get("error", 1) < 0.01, records


@pytest.mark.parametrize("wrong", [None, 0.3])
def test_a_goal_takes_the_best_variant_that_gave_the_right_result(wrong):
    def timed(ms, error=0.0):
        return {"median_ms": ms, "error": error}

    cell = {
        "halfstep": timed(4),
        "halfstep-graph": timed(1, wrong),
        "fp32": timed(8),
        "amp": timed(5),
    }
    floor, target = report.goals({"yolov3": {"training": cell}})
    assert (floor["ratio"], floor["met"], target["ratio"], target["met"]) == (2, True, 1.25, False)
