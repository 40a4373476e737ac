"""What the pages show, from logs and data sets that are made here. Nothing trains."""

import fcntl
import html
import json
import os
import re
import shlex

import cv2
import numpy as np
import pytest

from halfstep.cli.train import command as train
from halfstep.report.history import History
from halfstep.ui import logs
from halfstep.ui.settings import LENGTHS
from tests.report.logs import FIXTURE, read_log, records, template, write
from tests.ui.conftest import MARKUP, draw_digits, text_of


def test_an_empty_folder_says_what_to_do(open_browser, tmp_path):
    browser = open_browser(tmp_path)
    assert "No runs yet" in text_of(browser.settled("/"))
    assert "No data sets in this folder" in browser.text("/datasets")
    assert "Choose a data set" in browser.text("/new")
    assert browser.get("/run", run="runs/gone").status_code == 404
    assert list(tmp_path.iterdir()) == []


def test_each_layout_and_model_is_found_once(open_browser, tmp_path):
    files = {
        "voc/Annotations/a.xml": "",
        "voc/JPEGImages/a.jpg": "",
        "voc/ImageSets/Main/train.txt": "a\n",
        "coco/annotations/instances_train2017.json": "",
        "coco/train2017/a.jpg": "",
        "coco/val2017/a.jpg": "",
        "yolo/data.yaml": "train: images/train\nnames: [a]\n",
        "yolo/images/train/a.jpg": "",
        "yolo/images/val/a.jpg": "",
        "flat/a.jpg": "",
        "flat/classes.txt": "a",
        "pets/cat/a.jpg": "",
        "pets/dog/a.jpg": "",
        "deep/er/mnist/train-images-idx3-ubyte.gz": "",
        "caffe/train_lmdb/data.mdb": "",
        "caffe/test_lmdb/data.mdb": "",
        "table/train.csv": "filename,class,xmin,ymin,xmax,ymax\n",
        "listed/train.txt": "a.jpg 0\n",
        "caffe/solver.prototxt": "base_lr: 0.1",
        "caffe/net.prototxt": "layer {}",
        "tiny.cfg": "# Tiny\n[net]\n",
        "setup.cfg": "[metadata]",
        "ci.yaml": "jobs: 1",
        "other/log.jsonl": "{}\n",
        ".hidden/a.data": "train = a",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    browser = open_browser(tmp_path)
    browser.settled("/datasets")
    found, key = browser.site.catalog.latest, browser.site.workspace.key
    assert [key(each.path) for each in found.datasets] == [
        *("caffe/train_lmdb", "coco", "deep/er/mnist", "flat", "listed/train.txt", "pets"),
        *("table", "voc", "yolo/data.yaml"),
    ]
    assert [key(each.path) for each in found.models] == ["tiny.cfg", "caffe/solver.prototxt"]
    assert found.runs == []


def test_a_data_set_shows_its_counts_boxes_and_problems(browser, root):
    images = root / "shapes/images"
    (images / "train-0000.txt").write_text("3 0.5 0.25 0.2 0.1\n0 0.5 0.5 0 0\n")
    (images / "train-0001.jpg").write_bytes(b"not a picture")
    (root / "shapes/shapes-valid.txt").write_text("images/train-0002.jpg\nimages/valid-0000.jpg\n")
    page = browser.settled("/dataset", data="shapes/shapes.data")
    text, labels = text_of(page), [path.read_text() for path in sorted(images.glob("train*.txt"))]
    boxes = sum(each.count("\n") for each in labels) - 1
    assert f"train trained on 30 images, {boxes} boxes valid scored on 2 images" in text
    assert f"star {sum(len(re.findall('(?m)^3 ', each)) for each in labels)} " in text
    assert "left:40.00%;top:20.00%;width:20.00%;height:10.00%" in page.text
    for problem in ("1 box of zero or negative size", "train-0001.jpg: the file", "shares 1 image"):
        assert problem in text

    with_stars = sum(bool(re.search("(?m)^3 ", each)) for each in labels)
    assert f"{with_stars} with star" in browser.text(
        "/dataset", data="shapes/shapes.data", label="star"
    )
    assert browser.get("/dataset", data="shapes/shapes.data", page=2).text.count("<figure") == 6
    picture = browser.get("/dataset/picture", data="shapes/shapes.data", split="train", index=2)
    shown = cv2.imdecode(np.frombuffer(picture.data, np.uint8), cv2.IMREAD_COLOR)
    original = cv2.imread(str(images / "train-0002.jpg"))
    shrunk = cv2.resize(shown, (64, 64), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(shrunk, original).mean() < 4


def test_a_slow_data_set_holds_up_no_page(browser, root):
    (names := root / "shapes/shapes.names").unlink()
    os.mkfifo(names)  # Reading it waits for ever.
    for _ in range(2):
        assert "Reading the labels" in browser.text("/dataset", data="shapes/shapes.data")
    assert "2 data sets" in text_of(browser.settled("/"))


def test_names_stay_text_and_lead_back_to_their_files(browser, root):
    name = f"-{MARKUP} 100%41\n\udcff"
    draw_digits(root / name, names=(MARKUP, "é"), counts=(1, 1))
    log = records(request=template("start")["request"] | {"model": MARKUP, "data": name})
    stop = log.pop() | {"event": "stop", "reason": MARKUP, "checkpoints": []}
    write(root / "runs" / name, [*log, stop])
    browser.settled("/")
    seen, links = set(), ["/"]
    while links:
        seen.add(link := links.pop())
        response = browser.client.get(link)
        assert response.status_code == 200, link
        assert "<b id=made>" not in response.text
        hrefs = re.findall('href="(/[^"]*)', response.text)
        found = {html.unescape(each).partition("#")[0] for each in hrefs}
        links += [x for x in found - seen - {*links} if not re.search("shapes|digits|picture", x)]
    assert len(seen) > 10
    key = browser.site.workspace.key(root / name)
    assert f"{MARKUP} 1 1" in text_of(browser.settled("/dataset", data=key))
    line = browser.text("/new/command", model="detector", data=key, name="a")
    assert line.startswith("halfstep train detector './-")


@pytest.mark.parametrize("unit", LENGTHS)
def test_the_form_shows_a_command_that_train_takes(browser, unit):
    fields = {"model": "classifier", "data": "digits", "precision": "bf16", "twin": "on"}
    fields |= {"save_precision": "fp16", "length": "3", "unit": unit, "backbone": "random"}
    numbers = {"batch": 4, "subdivisions": 2, "rate": 0.5, "evaluate_every": 0, "bit_depth": 12}
    lines = browser.text("/new/command", **fields, **numbers, seed=7).split(" Copy")[:2]
    first, twin = (train.make_context("train", shlex.split(line)[2:]).params for line in lines)
    common = numbers | {"model": "classifier", "data": "digits", unit: 3, "seed": 7}
    assert first.items() >= (common | {"precision": "bf16", "save_precision": "fp16"}).items()
    assert twin.items() >= (common | {"precision": "fp32", "backbone": "random"}).items()
    assert str(twin["out"]) == f"{first['out']}-fp32" == "runs/digits-classifier-fp32"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"length": "2.5"}, "--epochs is '2.5'. Give a whole number"),
        ({"length": ""}, "mlp does not say how long to train"),
        ({"rate": "nan"}, "--lr is 'nan'"),
        ({"data": "missing"}, "missing: no such file or folder"),
        ({"backbone": "random"}, "A backbone is for the built-in detector"),
        ({"name": "taken"}, "runs/taken is already there"),
    ],
)
def test_a_mistake_in_the_form_is_named_and_queues_nothing(browser, root, fields, message):
    (root / "runs/taken").mkdir(parents=True)
    form = {"model": "mlp", "data": "digits", "length": "2", "unit": "epochs", "batch": "17"}
    response = browser.post("/new", form | fields | {"twin": "on"})
    assert (response.status_code, message in text_of(response)) == (400, True)
    assert 'value="17"' in response.text
    assert os.listdir(root / "runs") == ["taken"]


def test_runs_from_the_command_line_show_their_true_state(browser, root):
    stop = template("end") | {"event": "stop", "iteration": 20, "checkpoints": []}
    endings = {
        "killed": [],
        "training": [],
        "interrupted": [stop | {"reason": "SIGINT after iteration 20"}],
        "diverged": [stop | {"reason": "iteration 21: the loss is NaN."}],
    }
    for name, ending in endings.items():
        write(root / "elsewhere" / name, records(end=False) + ending)
    write(root / "runs/done", records("bf16", score=0.875))
    with open(root / "elsewhere/training/.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        text = text_of(browser.settled("/"))
        assert browser.post("/run/delete", run="elsewhere/training").status_code == 400
        key = browser.queue("next")
        browser.site.queue.advance()
        assert "It waits for elsewhere/training" in browser.text("/run", run=key)
    for row in (
        r"killed [^/]* failed The process ended without a message",
        r"training [^/]* running",
        r"interrupted [^/]* stopped at 20 of 20",
        r"diverged [^/]* failed iteration 21: the loss is NaN",
        r"done [^/]* finished .{16} bf16 100% in 16 bits 87.50%",
    ):
        assert re.search(row, text), row


def test_a_run_from_a_folder_inside_is_cloned_with_its_own_files(browser, root):
    request = template("start")["request"] | {"model": "cnn", "data": "shapes.data", "epochs": 9}
    write(root / "shapes/runs/a", records(request=request | {"iterations": None, "weights": None}))
    text = browser.text("/new", run="shapes/runs/a")
    assert re.search(r"halfstep train cnn shapes/shapes.data .*--epochs 9", text)


def test_a_twin_differs_only_in_precision_or_is_refused(browser, root):
    request = template("start")["request"] | {"model": "cnn", "weights": None, "seed": 3}
    write(root / "a", records("bf16", request=request | {"holdout": False}))
    write(root / "b", records("bf16", request=request | {"names": ["light", "dark"]}))
    assert [browser.post("/run/twin", run=x).status_code for x in "ab"] == [303, 400]
    assert (
        "halfstep train cnn digits --precision fp32 --iterations 3 --seed 3 --no-holdout --out"
        in browser.text("/run/output", run="runs/a-fp32")
    )


def test_runs_are_compared_as_in_the_report(browser, root):
    write(root / "a", records())
    write(root / "b", records("bf16", seconds=0.05))
    assert "Faster: 2.00× the speed" in text_of(browser.settled("/compare", run=["b", "a"]))
    assert browser.get("/compare", run=["a", "a"]).status_code == 400


@pytest.mark.parametrize(("steps", "verdict"), [(20, "As accurate:"), (30, "not like for like")])
def test_a_timed_run_is_like_one_of_as_many_iterations(browser, root, steps, verdict):
    request = template("start")["request"] | {"iterations": None, "minutes": 1}
    timed = records("bf16", request=request, iterations=1000)
    timed[0]["recipe"]["schedule"]["burn_in"] = 250
    write(root / "a", [x | {"last": 20} if x["event"] == "step" else x for x in timed])
    write(root / "b", records(steps=steps))
    assert verdict in text_of(browser.settled("/compare", run=["a", "b"]))


def test_a_log_that_was_cut_short_and_grew_again_is_read_anew(browser, root):
    for steps, score in ((20, 0.25), (30, 0.5), (10, 0.75)):
        write(root / "a", records(steps=steps, score=score))
        assert f"{score:.2%}" in text_of(browser.settled("/run", run="a"))
        assert f"{score:.2%}" in text_of(browser.settled("/"))


@pytest.mark.parametrize("block", [300, 1 << 20])
def test_an_outline_agrees_with_the_whole_history(tmp_path, monkeypatch, block):
    monkeypatch.setattr(logs, "_BLOCK", block)
    log, reader = tmp_path / "log.jsonl", logs.Logs()
    whole = "".join(json.dumps(record) + "\n" for record in read_log(FIXTURE)).encode()
    for length in np.linspace(whole.index(b"\n") + 1, len(whole), 23).astype(int):
        log.write_bytes(whole[:length])
        history = History(log, "")
        history.update()
        assert reader.outline(log, deadline=0) is None
        outline = reader.outline(log, deadline=float("inf"))
        for name in ("state", "iteration", "precision", "shares", "seconds_left"):
            assert getattr(outline, name) == getattr(history, name), (name, length)
        assert outline.scores[-1:] == history.scores[-1:]
        assert outline.repairs == history.counts["repair"]
    assert outline.repairs > 0


def test_a_damaged_log_or_job_breaks_no_page(browser, root):
    log = write(root / "runs/a", records()) / "log.jsonl"
    bad = b'{"event":"evaluation","iteration":"x"}\n{"event":"plan","iteration":3}\n\xff\n'
    log.write_bytes(log.read_bytes() + bad)
    (root / "runs/a/job.json").write_text('{"settings": 3')
    with pytest.warns(UserWarning, match="left out"):
        assert [browser.settled(x, run="runs/a").status_code for x in ("/", "/run")] == [200, 200]


def test_deleting_leaves_what_is_not_the_runs(browser, root, tmp_path):
    run = write(root / "digits", records())
    own = ["model.safetensors", "checkpoints/00000020.safetensors", "exports/best-fp16.onnx"]
    others = ["notes.txt", "checkpoints/keep.safetensors", "exports/mine.onnx"]
    for name in [*own, *others, "../../other/events.out.tfevents.1"]:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("x")
    (run / "tensorboard").symlink_to(tmp_path / "other")
    before = set(tmp_path.rglob("*"))
    assert re.search("They stay.*notes.txt", browser.text("/run/delete", run="digits"))
    assert browser.post("/run/delete", run="digits").status_code == 303
    assert before - set(tmp_path.rglob("*")) == {run / name for name in [*own, "log.jsonl"]}
    assert browser.post("/run/delete", run="digits").status_code == 404
