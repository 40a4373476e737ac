"""`halfstep caffe`, and the other commands on Caffe's files."""

import math
import os
import re
import signal
from pathlib import Path

import pytest
import torch

import halfstep
from halfstep.formats.caffe.caffemodel import read_caffemodel
from halfstep.training.trainer import Trainer

PREFIX = r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] "
HALF = "default_forward_type: FLOAT16 default_backward_type: FLOAT16\n"


def edit(name, old="", new=""):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new, 1))


def tensors(path):
    return [
        torch.from_numpy(blob.tensor) for blobs in read_caffemodel(path).values() for blob in blobs
    ]


def train(cli, *flags, code=0):
    result = cli("caffe", "train", "-solver", "solver.prototxt", *flags)
    assert result.code == code, result.err
    return result.err


def test_tests_and_snapshots_come_when_the_solver_says(lmdb_case, cli):
    edit("solver.prototxt", "max_iter: 3", "max_iter: 5 test_iter: 2 test_interval: 2 snapshot: 4")
    edit("solver.prototxt", '"snap"', '"new/folder/run"')
    log = train(cli, "-weights", "before.caffemodel")
    assert all(re.match(PREFIX, line) for line in log.splitlines())
    assert re.findall(r"Iteration (\d+), Testing net \(#0\)", log) == ["0", "2", "4"]
    assert len(re.findall(r"Test net output #0: acc = \S+\n", log)) == 3
    assert len(re.findall(r"Test net output #1: loss = (\S+) \(\* 1 = \1 loss\)", log)) == 3
    assert len(re.findall(r"Train net output #0: loss = (\S+) \(\* 1 = \1 loss\)", log)) == 5
    assert sorted(path.name for path in Path("new/folder").glob("*.*")) == [
        f"run_iter_{at}.{suffix}" for at in (4, 5) for suffix in ("caffemodel", "solverstate")
    ]


def test_a_resumed_run_ends_where_the_whole_one_does(lmdb_case, cli):
    edit("solver.prototxt", "max_iter: 3", "max_iter: 6 snapshot: 1")
    train(cli, "-weights", "before.caffemodel", "-precision", "fp32")
    whole = tensors("snap_iter_6.caffemodel")
    Path("snap_iter_6.caffemodel").unlink()
    log = train(cli, "-snapshot", "snap_iter_1.solverstate", "-precision", "fp32")
    assert re.findall(r"Iteration (\d), lr", log) == list("12345")
    torch.testing.assert_close(tensors("snap_iter_6.caffemodel"), whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("solver", "flags", "said", "dtype"),
    [
        ("", (), "FLOAT", torch.float32),
        ("", ("-save_precision", "fp16"), "FLOAT16", torch.float16),
        ("solver_data_type: FLOAT16", (), "FLOAT16", torch.float16),
        ("solver_data_type: FLOAT16 store_blobs_in_old_format: true", (), "FLOAT", torch.float32),
    ],
)
def test_an_fp16_run_says_what_its_snapshots_hold(lmdb_case, cli, solver, flags, said, dtype):
    edit("train_val.prototxt", new=HALF)
    edit("solver.prototxt", new=f"{solver}\n")
    Path("snap_iter_3.caffemodel").unlink()
    log = train(cli, "-weights", "before.caffemodel", *flags)
    assert f"Snapshots hold {said} weights" in log
    assert re.search(r"Precision: (pure-)?fp16", log)
    assert {each.dtype for each in tensors("snap_iter_3.caffemodel")} == {dtype}


@pytest.mark.parametrize(
    ("number", "flags", "code", "snapshots"),
    [
        (signal.SIGINT, (), 130, [2]),
        (signal.SIGINT, ("-sigint_effect", "none"), 0, [3]),
        (signal.SIGHUP, (), 0, [2, 3]),
        (signal.SIGHUP, ("-sighup_effect", "stop"), 129, [2]),
    ],
)
def test_signals_have_their_effects(lmdb_case, cli, monkeypatch, number, flags, code, snapshots):
    def step(self, batch, original=Trainer.step):
        if self.iteration == 1:
            os.kill(os.getpid(), number)
        return original(self, batch)

    monkeypatch.setattr(Trainer, "step", step)
    log = train(cli, *flags, code=code)
    assert re.findall(r"snap_iter_(\d)\.solverstate", log) == list(map(str, snapshots))


def test_snapshots_with_five_blobs_are_not_said_to_open_in_bvlc_caffe(lmdb_case, cli):
    norm = 'type: "BatchNorm" batch_norm_param { scale_bias: true }'
    edit("train_val.prototxt", 'type: "ReLU"', norm)
    assert "BVLC Caffe does not read" in train(cli)


def test_glogs_flags_are_reported_and_passed_over(lmdb_case, cli):
    words = ("-log_dir", "logs", "train", "-logtostderr", "-solver", "solver.prototxt", "--v=2")
    result = cli("caffe", *words)
    assert result.code == 0, result.err
    assert re.findall(r"(\S+) has no effect", result.err) == ["-log_dir", "-logtostderr", "--v"]
    train(cli, "-log_folder", "logs", code=2)


def test_a_solverstate_of_another_solver_type_is_refused(lmdb_case, cli):
    edit("solver.prototxt", new='type: "Adam"\n')
    log = train(cli, "-snapshot", "snap_iter_3.solverstate", code=2)
    assert "history of 4 blobs" in " ".join(log.split())


def test_a_v1_snapshot_resumes_on_other_data(models, shared, cli, tmp_path, monkeypatch):
    source = models / "pretrained" / "lenet-v1-format"
    monkeypatch.chdir(tmp_path)
    for name, target in (("lenet_solver", "solver"), ("lenet_train_test", "lenet_train_test")):
        Path(f"{target}.prototxt").write_text((source / f"{name}.prototxt").read_text())
    edit("solver.prototxt", "max_iter: 10000", "max_iter: 10001")
    edit("solver.prototxt", "test_iter: 100", "test_iter: 10")
    mnist = shared / "data" / "datasets" / "mnist"
    log = train(cli, "-snapshot", source / "lenet_iter_10000.solverstate", "-data", mnist)
    assert float(re.search(r"accuracy = (\S+)", log)[1]) > 0.98
    assert f"Iteration 10000, lr = {0.01 * 2**-0.75:g}" in log
    assert Path("examples/mnist/lenet_iter_10001.caffemodel").is_file()


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_time_accounts_for_every_layer(lmdb_case, cli, phase):
    result = cli("caffe", "time", "-model", "train_val.prototxt", "-iterations=2", "-phase", phase)
    assert result.code == 0, result.err
    for word in ("forward", "backward"):
        times = dict(re.findall(rf"(\S+)\t{word}: (\S+) ms\.", result.err))
        assert list(times) == ["c1", "r1", "fc", *["acc"] * (phase == "TEST"), "loss"]
        assert float(times["c1"]) > 0
        total = re.search(rf"Average {word.title()} pass: (\S+) ms\.", result.err)[1]
        assert sum(map(float, times.values())) == pytest.approx(float(total), rel=1e-4)


def test_time_takes_weights(lmdb_case, cli):
    def loss(*flags):
        result = cli("caffe", "time", "-model", "train_val.prototxt", "-iterations", 1, *flags)
        assert result.code == 0, result.err
        return re.search(r"Initial loss: (\S+)", result.err)[1]

    # The net's fillers are zeros, which make its three classes equally likely.
    assert loss() == f"{math.log(3):g}" != loss("-weights", "before.caffemodel")


def test_time_runs_a_detectors_loss(models, cli, tmp_path):
    text = (
        models / "pretrained/yufacedetectnet-v1/yufacedetectnet-open-v1.train.prototxt"
    ).read_text()
    (tmp_path / "net.prototxt").write_text(re.sub(r"batch_size: \d+", "batch_size: 1", text))
    result = cli("caffe", "time", "-model", tmp_path / "net.prototxt", "-iterations", "1")
    assert float(re.search(r"Initial loss: (\S+)", result.err)[1]) > 0
    assert float(re.search(r"conv1_1\tbackward: (\S+)", result.err)[1]) > 0


def test_train_reads_the_nets_own_data_and_resumes(golden, lmdb_case, cli):
    start = ("train", "solver.prototxt", "--out", "run", "--json")
    as_caffe = ("-w", "before.caffemodel", "-p", "fp32", "--no-holdout")
    assert cli(*start, *as_caffe, "--iterations", "2").code == 0
    result = cli(*start, "--resume", "--iterations", "3")
    assert result.json["iterations"] == 3, result.err
    expected = tensors(golden / "lmdb_datum" / "snap_iter_3.caffemodel")
    torch.testing.assert_close(tensors("run/model.caffemodel"), expected)
    assert halfstep.load("run/model.safetensors").definition.preprocessing.mean_image


def test_train_without_data_says_so(cli, tmp_path):
    result = cli("train", "mlp", "--iterations", "1", "--out", tmp_path / "run")
    assert (result.code, "no data layer" in result.err) == (2, True)


def test_predict_takes_its_levels_from_the_net_or_from_options(lmdb_case, cli):
    def scores(model, *options):
        words = ("predict", model, "images", "-w", "snap_iter_3.caffemodel", "--no-draw", "--json")
        records = cli(*words, "-p", "fp32", *options).json
        return [[each["score"] for each in record["classes"]] for record in records]

    channels, height, width = halfstep.load("train_val.prototxt").graph.inputs["data"]
    body = Path("train_val.prototxt").read_text().splitlines()[2:5]
    Path("deploy.prototxt").write_text(
        f'input: "data" input_dim: [1, {channels}, {height}, {width}]\n{"".join(body)}\n'
        'layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }'
    )
    own, levels = scores("train_val.prototxt"), ("--mean", "mean.binaryproto", "--scale", "1/128")
    assert scores("deploy.prototxt", *levels) == own
    assert scores("deploy.prototxt", *levels, "--channel-order", "rgb") != own
    assert scores("deploy.prototxt") == own  # From the files beside it.
    assert scores("deploy.prototxt", "--mean", "0", "--scale", "1") != own


@pytest.mark.parametrize("option", [("--mean", "1,2"), ("--mean", "gone"), ("--scale", "1/0")])
def test_bad_levels_are_refused(lmdb_case, cli, option):
    assert cli("predict", "train_val.prototxt", "images", "--no-draw", *option).code == 2


def test_inspect_prints_the_types_that_a_file_holds(golden, cli):
    folder = golden / "nvcaffe_fp16"
    report = cli(
        "inspect", folder / "deploy.prototxt", "-w", folder / "model.caffemodel", "--json"
    ).json
    stored = {layer["name"]: layer["stored"] for layer in report["layers"] if layer["stored"]}
    assert stored == {"c1": ["fp16"], "bn1": ["fp32"], "c2": ["fp16"], "fc": ["fp32"]}


@pytest.mark.parametrize("audit", [(), ("--audit",)])
def test_inspect_says_that_the_loss_of_an_fp16_net_stays_fp32(lmdb_case, cli, audit):
    edit("train_val.prototxt", new=HALF)
    result = cli("inspect", "solver.prototxt", "--json", *audit)
    layers = {layer["name"]: layer for layer in result.json["layers"]}
    assert layers["c1"]["resolved"]["forward_type"] == "fp16"
    assert layers["loss"]["resolved"]["forward_type"] == "fp32"
    assert "FP32" in layers["loss"]["reason"]


def test_bench_trains_a_net_with_labels(lmdb_case, cli):
    result = cli("bench", "solver.prototxt", "--train", "-p", "fp16", "--seconds", "0.01", "--json")
    assert result.code == 0, result.err
