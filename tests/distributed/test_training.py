"""The training commands on several ranks, against the same commands in one process."""

import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep.data.loader import Loader
from halfstep.distributed import link
from halfstep.formats.caffe.caffemodel import read_caffemodel
from halfstep.training.checkpoint import read_checkpoint
from halfstep.training.trainer import Trainer
from tests.compat.darknet.test_darknet_train import ITERATION
from tests.distributed.ranks import command_on_ranks
from tests.report.logs import read_log
from tests.training import tiny

EXACT = ("-p", "fp32", "--compress", "none")
WITHOUT_CHANCE = tiny.DETECTOR.replace("probability=.2", "probability=0")


def weights(run):
    return dict(halfstep.load(f"{run}/model.safetensors").named_parameters())


def records(run, event="step"):
    return [record for record in read_log(Path(run, "log.jsonl")) if record["event"] == event]


def after_step(iteration, whom, action, rank):
    """For `first`: rank `whom` calls `action` once it has made that update."""
    original = Trainer.step

    def step_then_act(self, batch):
        metrics = original(self, batch)
        if (rank, self.iteration) == (whom, iteration):
            action()
        return metrics

    Trainer.step = step_then_act


def to_itself(number):
    os.kill(os.getpid(), number)


def in_a_folder_of_its_own(rank):
    if rank:
        os.makedirs(f"machine-{rank}", exist_ok=True)
        os.chdir(f"machine-{rank}")


def test_uneven_ranks_and_then_other_ones_train_and_score_as_one_process_does(cli, digits):
    line = ("train", "mlp", digits, *EXACT, "--json", "--out")
    alone = cli(*line, "alone", "--iterations", 8).json
    for size, last in ((3, 4), (2, 8)):
        words = (*line, "ranks", "--iterations", last, "--resume")
        job = command_on_ranks(size, *words, first=in_a_folder_of_its_own)

    torch.testing.assert_close(weights("ranks"), weights("alone"), rtol=1e-4, atol=1e-7)
    assert job.json["metrics"] == alone["metrics"]
    for ours, theirs in zip(records("ranks"), records("alone"), strict=True):
        assert (ours["images"], ours["correct"]) == (theirs["images"], theirs["correct"])
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert 0 < ours["network"] < ours["seconds"]
    assert records("ranks")[-1]["sent"] == pytest.approx(4 * 79_510, rel=1e-3)
    assert job.json["training"]["sent"] == sum(step["sent"] for step in records("ranks"))
    assert (job.json["ranks"], job.json["compress"], alone["compress"]) == (2, "none", None)
    assert job.err.count("resumed after iteration 4") == 1
    assert not [*Path().glob("machine-*/*")]


def test_a_detector_gets_the_same_images_in_the_same_passes(cli, detector):
    Path("net.cfg").write_text(WITHOUT_CHANCE)
    line = ("train", "net.cfg", detector[1], *EXACT, "--iterations", 5, "--json", "--out")
    cli(*line, "alone")
    metrics = command_on_ranks(2, *line, "ranks").json["metrics"]
    torch.testing.assert_close(weights("ranks"), weights("alone"), rtol=1e-3, atol=1e-5)
    scored = cli("eval", "ranks/model.safetensors", detector[1], "-p", "fp32", "--json").json
    assert metrics == {key: scored[key] for key in metrics}


def on_a_gigabit_link(then, rank):
    link.own_endpoint = partial(link.Endpoint, f"machine {rank}", 1000)
    if then:
        then(rank)


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_exactly_on_another_link(detector):
    line = ("train", *detector, "-p", "fp16", "--iterations", 6, "--bucket-mb", 0.01, "--out")
    job = command_on_ranks(2, *line, "whole", first=partial(on_a_gigabit_link, None))
    assert "gradients travel in fp16 (the slowest network card has 1 Gbit/s)" in job.err
    stop = partial(after_step, 3, 1, partial(to_itself, signal.SIGTERM))
    job = command_on_ranks(2, *line, "halves", first=partial(on_a_gigabit_link, stop))
    assert (job.codes, job.err.count("SIGTERM after iteration 3")) == ([143, 143], 1)
    job = command_on_ranks(2, *line, "halves", "--resume")
    assert re.search(r"rank 0 sent 0.\d MB of gradients, and waited \d+.\d s", job.out)
    assert "gradients travel in fp16 (as before the run was resumed)" in job.err
    assert [each["compress"] for each in records("halves", "resume")] == ["fp16"]
    tiny.assert_identical(weights("halves"), weights("whole"))


@pytest.mark.slow
def test_sums_of_three_ranks_in_fp32_resume_exactly(digits):
    line = ("train", "mlp", digits, "--iterations", 6, "--bucket-mb", 0.01, "--json", "--out")
    assert command_on_ranks(3, *line, "whole").json["compress"] == "none"
    stop = partial(after_step, 3, 1, partial(to_itself, signal.SIGTERM))
    assert command_on_ranks(3, *line, "halves", first=stop).codes == [143] * 3
    command_on_ranks(3, *line, "halves", "--resume")
    tiny.assert_identical(weights("halves"), weights("whole"))


def with_a_bad_image(rank):
    make = Loader._make

    def spoiled(self, iteration, *arguments):
        batch = make(self, iteration, *arguments)
        if (rank, iteration) == (1, 1):
            batch.images[0] = torch.nan
            halfstep.errors.warn("only rank 1 knows this.")
        return batch

    Loader._make = spoiled


@pytest.mark.parametrize(
    "precision",
    [
        "pure-bf16",
        *(pytest.param(p, marks=pytest.mark.slow) for p in ("auto", "int16", "bf16", "pure-fp16")),
    ],
)
def test_bad_data_on_one_rank_is_skipped_by_all_and_residuals_are_saved(digits, precision):
    line = ("train", "cnn", digits, "-p", precision, "--batch", 8, "--out", "run", "--json")
    feedback = ("--error-feedback", "--compress", "bf16", "--compress-clip", 0.0123)
    job = command_on_ranks(2, *line, *feedback, "--iterations", 3, first=with_a_bad_image)
    assert job.json["training"]["skipped"] == 1
    assert len(records("run", "skip")[0]["files"]) == 1
    assert job.err.count("only rank 1 knows this") == job.err.count("skipped the batch") == 1
    assert "Warning" not in job.err
    saved = read_checkpoint(Path("run/checkpoints/00000003.safetensors")).state["learner"]
    assert len(saved["residuals"]) >= 8
    assert all(each.isfinite().all() for each in saved["residuals"].values())


def test_darknet_takes_a_batch_for_each_gpu_at_that_many_times_the_rate(cli, detector):
    cfg = WITHOUT_CHANCE.replace("max_batches=20", "max_batches=6").replace("burn_in=4", "")
    cfg = cfg.replace("random=1", "").replace(
        "activation=leaky", "activation=leaky\nstopbackward=3", 1
    )
    Path("two.cfg").write_text(cfg)
    Path("my.data").write_text(detector[1].read_text() + "backup = kept\nsaveweights = 3\n")
    line = ("darknet", "detector", "train", detector[1], "two.cfg", "-gpus", "0,1", "-map")
    job = command_on_ranks(2, *line)
    assert job.codes == [0, 0], job.err
    lines = [(int(n), float(r), int(seen)) for n, _, _, r, seen in ITERATION.findall(job.out)]
    assert lines == [(2, 0.004, 8), (4, 0.004, 16), (6, 0.004, 24)]
    assert job.out.count("mean_average_precision") == 1
    assert "gradients travel in fp32 (the link is the loopback)" in job.err


def test_caffe_divides_its_batch_and_its_tests(lmdb_case, cli):
    solver = Path("solver.prototxt")
    solver.write_text(solver.read_text() + " test_iter: 3 test_interval: 3")
    line = ("caffe", "train", "-solver", solver, "-weights", "before.caffemodel")
    alone = cli(*line, "-precision", "fp32").err
    shutil.move("snap_iter_3.caffemodel", "alone.caffemodel")
    job = command_on_ranks(2, *line, "-precision", "fp32", "-gpu", "0,1")
    assert job.codes == [0, 0], job.err
    assert "gradients travel in fp32 (the link is the loopback)" in job.err

    found, expected = (
        [
            torch.from_numpy(blob.tensor)
            for blobs in read_caffemodel(Path(name)).values()
            for blob in blobs
        ]
        for name in ("snap_iter_3.caffemodel", "alone.caffemodel")
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    found, expected = (
        list(map(float, re.findall(r"Test net output #\d: \w+ = (\S+)", log)))
        for log in (job.err, alone)
    )
    assert len(found) == 4
    assert found == pytest.approx(expected, rel=1e-4)
