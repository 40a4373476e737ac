"""No command replaces a user's file with something worse or unrelated."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.data.images import read_image, write_image
from halfstep.data.video import VideoReader, writing_video
from tests.training import tiny

pytestmark = pytest.mark.filterwarnings("ignore::halfstep.HalfstepWarning")
FILES = ("o.data", "tiny.cfg", "tiny.weights")
MODEL = ("tiny.cfg", "-w", "tiny.weights", "-p", "fp32")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg, data = tiny.detector(Path())
    cfg.write_text(tiny.DETECTOR.replace("max_batches=20", "max_batches=4"))
    Path("o.data").write_text(data.read_text().replace("= shapes", "= shapes/shapes"))
    halfstep.load(cfg).save("tiny.weights")
    write_image("dog.jpg", noise(0))


def noise(seed):
    return np.random.default_rng(seed).integers(0, 255, (48, 64, 3), np.uint8)


def contents(folder=".", pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def clip(path, frames=12):
    with writing_video(path, 10, noise(0).shape[:2]) as write:
        for seed in range(frames):
            write(noise(seed))


def length(path):
    with VideoReader(path) as video:
        return len(list(video))


def train(cli, *words):
    finished = cli("darknet", "detector", "train", *FILES[:2], *words, "-precision", "fp32")
    assert finished.code == 0, finished.err
    return finished


def test_a_second_training_keeps_the_backups_and_the_charts_of_the_first(cli):
    train(cli, "-map")
    first = contents("backup") | contents(".", "chart*")
    assert {"tiny_best.weights", "tiny_final.weights", "chart.png"} < first.keys()
    assert "backup/replaced/1" in train(cli, "backup/tiny_final.weights", "-clear", "-map").err
    assert contents("backup/replaced/1") == first
    assert contents("backup")["tiny_final.weights"] != first["tiny_final.weights"]


@pytest.mark.parametrize(("earlier", "stays"), [(1.0, True), (0.0, False)])
def test_a_run_that_goes_on_must_beat_the_best_weights(cli, monkeypatch, earlier, stays):
    train(cli, "-map")
    best = Path("backup/tiny_best.weights").read_bytes()
    Path("tiny.cfg").write_text(tiny.DETECTOR.replace("max_batches=20", "max_batches=6"))
    monkeypatch.setattr("halfstep.compat.darknet.train.darknet_map", lambda _: earlier)
    train(cli, "backup/tiny_final.weights", "-map")
    assert (Path("backup/tiny_best.weights").read_bytes() == best) == stays


def test_going_on_from_an_early_backup_keeps_the_log_and_its_page_is_apart(cli):
    Path("o.data").write_text(Path("o.data").read_text() + "saveweights = 2\n")
    train(cli, "-map")
    log = Path("backup/tiny_report/log.jsonl").read_bytes()
    train(cli, "backup/tiny_2.weights")
    assert Path("backup/tiny_report/log-1.jsonl").read_bytes() == log
    page = cli("report", "backup/tiny_report/log-1.jsonl", "--json").json["report"]
    assert Path(page).name == "log-1.html"


def test_a_resumed_run_keeps_the_model_that_it_had_finished(cli):
    words = ("train", "tiny.cfg", "o.data", "--out", "run", "-p", "fp32", "--resume")
    cli(*words)
    first = contents("run", "model.*")
    cli(*words)
    assert not Path("run/replaced").exists()
    cli(*words, "--iterations", 6)
    assert contents("run/replaced/1") == first


def test_caffe_keeps_the_snapshot_that_it_started_from(cli):
    Path("list.txt").write_text("dog.jpg 0\ndog.jpg 1\n")
    Path("net.prototxt").write_text("""
    layer { name: "d" type: "ImageData" top: "data" top: "label" transform_param { scale: 0.004 }
      image_data_param { source: "list.txt" batch_size: 2 new_height: 4 new_width: 4 } }
    layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
      inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["ip", "label"] top: "loss" }""")
    Path("s.prototxt").write_text(
        'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 2'
    )
    assert cli("caffe", "train", "-solver", "s.prototxt").code == 0
    first = contents(".", "s_iter_2.*")
    cli("caffe", "train", "-solver", "s.prototxt", "-weights", "s_iter_2.caffemodel")
    assert len(first) == 2
    assert contents("replaced/1") == first


@pytest.mark.parametrize("name", ["a.weights", "a.safetensors", "a.onnx"])
def test_random_weights_never_replace_trained_ones(cli, name):
    cli("convert", "tiny.cfg", "-w", "tiny.weights", "-o", name)
    cli("darknet", "partial", "tiny.cfg", "tiny.weights", "tiny.conv.1", 1)
    before = contents()
    for weights in ((), ("-w", "tiny.conv.1")):
        refused = cli("convert", "tiny.cfg", *weights, "-o", name)
        assert (refused.code, "untrained" in refused.err) == (2, True)
    nets = halfstep.load("tiny.cfg"), halfstep.load("tiny.cfg", "tiny.weights", classes=2)
    for net in [*nets, *[halfstep.compile(nets[0], "fp32")] * (name == "a.onnx")]:
        with pytest.raises(halfstep.HalfstepError, match="untrained"):
            net.save(name)
    assert contents() == before
    next(nets[0].parameters()).data[0] += 1  # as training does
    nets[0].save(name)
    assert contents() != before


def test_save_does_not_put_less_into_the_file_that_was_loaded():
    net = halfstep.load("tiny.cfg", "tiny.weights")
    net.save("tiny.weights")
    net.save("full.safetensors")
    net.save("half.safetensors", "fp16")
    halfstep.load("half.safetensors").save("half.safetensors", "fp16")
    with pytest.raises(halfstep.HalfstepError, match="loaded from this file"):
        net.save("tiny.cfg")
    with pytest.raises(halfstep.HalfstepError, match="loaded from this file"):
        halfstep.load("full.safetensors").save("full.safetensors", "fp16")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("predictions.jpg", "detector test {} dog.jpg"),
        ("dog.txt", "detector test {} dog.jpg -save_labels"),
        ("out.mp4", "detector demo {} in.avi -out_filename out.mp4 -precision fp32"),
        ("f_00000002.jpg", "detector demo {} in.avi -prefix f -precision fp32"),
        ("anchors.txt", "detector calc_anchors o.data -width 32 -height 32 -num_of_clusters 1"),
        ("good.weights", "partial tiny.cfg tiny.weights good.weights 1"),
    ],
)
def test_darknet_keeps_a_file_whose_name_it_needs(cli, name, line):
    clip("in.avi", 2)
    Path(name).write_text("mine")
    for _ in range(2):
        assert cli("darknet", *line.format(" ".join(FILES)).split()).code == 0
    assert [path.read_text() for path in Path("replaced").glob("*/*")] == ["mine"]
    assert Path(name).read_bytes() != b"mine"


def test_darknets_json_replaces_only_results_and_only_with_results(cli):
    test = ("darknet", "detector", "test", *FILES)
    cli(*test, "dog.jpg", "-out", "out.json")
    before = contents()
    assert cli(*test, "dog.jpg", "-out", "tiny.weights").code == 2
    assert cli(*test, "typo.jpg", "-out", "out.json").code == 2
    assert contents() == before
    cli(*test, "-out", "out.json", stdin="dog.jpg\ndog.jpg\n")
    assert len(json.loads(Path("out.json").read_text())) == 2


@pytest.mark.parametrize("form", ["voc", "coco", "kitti"])
def test_valid_keeps_the_results_of_other_weights(cli, form):
    def valid(weights):
        assert cli("darknet", "detector", "valid", *FILES[:2], weights).code == 0

    Path("o.data").write_text(Path("o.data").read_text() + f"\neval = {form}\n")
    valid("tiny.weights")
    first = contents("results", "**/*")
    valid("tiny.weights")
    assert not Path("results/replaced").exists()
    other = halfstep.load("tiny.cfg", "tiny.weights")
    other.state_dict()["4.conv.bias"].add_(1)
    other.save("other.weights")
    valid("other.weights")
    assert contents("results/replaced/1") == first


def test_report_keeps_a_page_that_is_not_its_own(cli):
    Path("index.html").write_text("mine")
    log = Path(__file__).parents[1] / "fixtures/run-log-v1.jsonl"
    for _ in range(2):
        cli("report", log, "-o", "index.html")
    assert [path.read_text() for path in Path("replaced").glob("*/*")] == ["mine"]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.avi", "a.mp4"])
def test_predict_replaces_its_own_pictures_and_no_others(cli, name):
    clip(name, 2) if name[2:] in ("avi", "mp4") else write_image(name, noise(1))
    Path("album").mkdir()
    write_image("album/x.png", noise(2))
    mine = Path("album/x.png").rename(f"album/{name}").read_bytes()
    for _ in range(2):
        drawn = Path(cli("predict", *MODEL, name, "-o", "album", "--json").json[0]["output"])
    assert contents("album") == {name: mine, name.replace("a.", "a-2."): drawn.read_bytes()}
    assert length(drawn) == 2 if name[2:] in ("avi", "mp4") else read_image(drawn).any()


def test_jsonl_has_the_entries_of_json(cli):
    clip("in.avi", 3)
    words = ("predict", *MODEL, "dog.jpg", "in.avi")
    assert (
        list(map(json.loads, cli(*words, "--jsonl").out.splitlines())) == cli(*words, "--json").json
    )
    assert cli(*words, "--json", "--jsonl").code == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_predict_keeps_what_it_has(cli, monkeypatch, number):
    clip("in.avi")
    words = ("predict", *MODEL, "in.avi", "--json")
    whole, video = cli(*words).json, Path("predictions/in.avi").read_bytes()

    def advance(bar):
        if bar._done == 3:
            signal.raise_signal(number)
        bar(bar._done + 1)

    monkeypatch.setattr("halfstep.console.Bar.advance", advance)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        stopped = cli(*words)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (stopped.code, json.loads(stopped.out)) == (128 + number, whole[:4])
    assert Path("predictions/in.avi").read_bytes() == video
    assert 4 <= length("predictions/in-part1.avi") < 12


def test_a_damaged_source_does_not_cost_the_results_before_it(cli):
    clip("in.avi")
    Path("bad.mp4").write_text("not a video")
    stopped = cli("predict", *MODEL, "in.avi", "bad.mp4", "--json")
    assert (stopped.code, len(json.loads(stopped.out)), length("predictions/in.avi")) == (2, 12, 12)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv"])
def test_a_full_disk_leaves_the_earlier_video(name):
    resource = pytest.importorskip("resource")
    clip(name, 40)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[name]) // 2, limits[1]))
    try:
        with pytest.raises(halfstep.HalfstepError, match="cannot write it"):
            clip(name, 40)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


@pytest.mark.parametrize("name", ["a.cfg", "a.weights", "a.onnx"])
def test_convert_keeps_another_models_file(cli, name):
    Path(name).write_text("mine")
    for _ in range(2):
        assert cli("convert", "tiny.cfg", "-w", "tiny.weights", "-o", name).code == 0
    assert [path.read_text() for path in Path("replaced").glob("*/*")] == ["mine"]
