import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import halfstep
from halfstep.cli.darknet import parse
from halfstep.cli.main import main
from halfstep.compat.darknet.arguments import Syntax
from halfstep.data.images import read_image, write_image
from halfstep.data.video import VideoReader, writing_video

FILES = ("obj.data", "net.cfg", "net.weights")
THRESHOLDS = {"cli_map": 0.43, "cli_map_letterbox": 0.83}
DECIMAL = re.compile(r"-?\d+\.\d+")


@pytest.fixture
def project(request, shared, tmp_path, monkeypatch):
    """Runs the test inside a copy of a folder in which Darknet itself was run."""
    case = getattr(request, "param", "cli_map")
    shutil.copytree(
        shared / "golden/darknet" / case,
        tmp_path,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    monkeypatch.chdir(tmp_path)
    return THRESHOLDS[case]


both_projects = pytest.mark.parametrize("project", THRESHOLDS, indirect=True)


def untimed(text):
    return re.sub(r"in \d+\.\d{6} milli", "in milli", text)


def darknets_frames(threshold):
    return json.loads(Path(f"test_thresh_{threshold}.json").read_text())


@both_projects
@pytest.mark.parametrize("precision", [(), ("-precision", "fp32")], ids=["default", "fp32"])
def test_test_prints_and_writes_what_darknet_does(cli, project, precision):
    flags = ("-ext_output", "-dont_show", "-thresh", project, "-out", "out.json", *precision)
    run = cli("darknet", "detector", "test", *FILES, *flags, stdin=Path("valid.txt").read_text())
    assert run.code == 0
    assert untimed(run.out) == untimed(Path(f"test_thresh_{project}.txt").read_text())

    ours, theirs = (Path(name).read_text() for name in ("out.json", f"test_thresh_{project}.json"))
    assert DECIMAL.sub("#", ours) == DECIMAL.sub("#", theirs)
    numbers = [np.array(DECIMAL.findall(text), float) for text in (ours, theirs)]
    np.testing.assert_allclose(*numbers, rtol=0, atol=1e-5)
    assert read_image("predictions.jpg").shape == read_image("img/4.ppm").shape


@both_projects
@pytest.mark.parametrize(("points", "overlap"), [(0, "0.50"), (11, "0.50"), (101, "0.75")])
def test_map_prints_darknets_lines(cli, project, points, overlap):
    run = cli("darknet", "detector", "map", "-points", points, *FILES, "-iou_thresh", overlap)
    expected = Path(f"map_points_{points}_iou_{overlap}.txt").read_text().splitlines()
    assert [line for line in run.out.splitlines() if line][-len(expected) :] == expected


@both_projects
@pytest.mark.parametrize("precision", ["auto", "int16"])
def test_map_in_16_bits_is_close_to_darknets(cli, project, precision):
    ours = cli("darknet", "detector", "map", *FILES, "-precision", precision, "-threads", 1).out
    theirs = Path("map_points_0_iou_0.50.txt").read_text()
    found, expected = (float(re.search(r"0\) = (.*?),", text)[1]) for text in (ours, theirs))
    assert found == pytest.approx(expected, abs=0.003)


def test_a_pipe_gets_each_answer_before_the_next_path_is_read(project, monkeypatch, capsys):
    heard = []

    class Pipe(io.RawIOBase):
        lines = iter([b"img/0.ppm\n", b"\n", b"img/1.ppm\n", b""])

        def readable(self):
            return True

        def readinto(self, buffer):
            heard.append((capsys.readouterr().out, Path("predictions.jpg").exists()))
            line = next(self.lines)
            buffer[: len(line)] = line
            return len(line)

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(Pipe())))
    assert main(["darknet", "detector", "test", *FILES]) == 0
    assert [text.count("Predicted in") for text, _ in heard] == [0, 1, 0, 1]
    assert all(text.endswith("Enter Image Path: ") for text, _ in heard)
    assert [drawn for _, drawn in heard] == [False, True, True, True]


def test_an_untidy_list_is_read_and_a_missing_image_fails_last(cli, project):
    shutil.copy("img/0.ppm", 'a "b".ppm')
    listing = '\ufeffimg\\1.ppm \r\n\r\ngone.jpg\ra "b".ppm'
    run = cli("darknet", "detector", "test", *FILES, "-out", "out.json", stdin=listing)
    frames = json.loads(Path("out.json").read_text())
    assert [frame["filename"] for frame in frames] == ["img\\1.ppm", 'a "b".ppm']
    assert run.code == 2
    assert "gone.jpg" in run.err


@pytest.mark.parametrize("project", ["cli_map_letterbox"], indirect=True)
def test_the_letter_box_flag_hidden_classes_and_saved_labels(cli, project):
    cfg = Path("net.cfg")
    cfg.write_text(re.sub(r"letter_box *= *1", "", cfg.read_text()))
    Path("obj.names").write_text("cat\ndont_show sign\nbird\n")
    flags = ("-letter_box", "-save_labels", "-thresh", project)
    run = cli("darknet", "detector", "test", *FILES, "img/0.ppm", *flags)
    assert run.out.splitlines()[2:] == ["cat: 85%"]
    best = [found for found in darknets_frames(project)[0]["objects"] if found["class_id"] == 1]
    expected = [[1, *found["relative_coordinates"].values()] for found in best]
    np.testing.assert_allclose(np.loadtxt("img/0.txt"), expected, atol=6e-5)


def test_detect_takes_its_names_from_cocos_data_file(cli, project):
    Path("cfg").mkdir()
    Path("cfg/coco.data").write_text("names = other.txt\n")
    Path("other.txt").write_text("a\nb\nc\n")
    run = cli("darknet", "-nogpu", "detect", *FILES[1:], "img/0.ppm", "-thresh", 0.535)
    assert run.out.splitlines()[2:] == ["b: 54%"]


@pytest.mark.parametrize(
    ("kind", "file", "line"),
    [
        ("voc", "comp4_det_test_road sign.txt", "0 {score} {x1} {y1} {X1} {Y1}\n"),
        ("imagenet", "imagenet-detection.txt", "1 2 {score} {x} {y} {X} {Y}\n"),
        (
            "kitti",
            "kitti_results/data/0.txt",
            "road sign -1 -1 -10 {x} {y} {X} {Y} -1 -1 -1 -1000 -1000 -1000 -10 {score}\n",
        ),
        (
            "coco",
            "coco_results.json",
            '{{"image_id":0, "category_id":2, "bbox":[{x}, {y}, {w}, {h}], "score":{score}}}',
        ),
        (
            "bdd",
            "bdd_results.json",
            '"name":"0",\n\t\t"category":"road sign",\n\t\t"bbox":[{x}, {y}, {X}, {Y}],\n'
            '\t\t"score":{score}\n',
        ),
    ],
)
def test_valid_writes_each_benchmarks_form(cli, project, kind, file, line):
    Path("obj.data").write_text(Path("obj.data").read_text() + f"eval = {kind}\n")
    assert cli("darknet", "detector", "valid", *FILES).code == 0
    text = Path("results", file).read_text()
    assert not file.endswith("json") or len(json.loads(text)) > 1000

    best = darknets_frames(project)[0]["objects"][0]
    height, width, _ = read_image("img/0.ppm").shape
    cx, cy, w, h = np.array([*best["relative_coordinates"].values()]) * ([width, height] * 2)
    x, y = cx - w / 2, cy - h / 2
    assert y + h > height, "the box should need clipping"
    values = {"x": x, "y": y, "X": x + w, "Y": height, "w": w, "h": height - y}
    values |= {"x1": x + 1, "y1": y + 1, "X1": x + w + 1, "Y1": height, "score": best["confidence"]}
    expected = line.format(**{name: f"{value:f}" for name, value in values.items()})
    pattern = r"(-?\d+\.\d{6})".join(map(re.escape, DECIMAL.split(expected)))
    rows = np.array(re.findall(pattern, text), float)
    assert np.abs(rows - np.array(DECIMAL.findall(expected), float)).max(1).min() < 1e-3


@pytest.fixture
def clip(project):
    with writing_video("clip.avi", 10, (48, 64)) as write:
        for index in range(3):
            write(np.resize(read_image(f"img/{index}.ppm"), (48, 64, 3)))
    return "clip.avi"


def test_demo_reports_and_saves_every_frame(cli, clip):
    flags = ("-out_filename", "out.avi", "-prefix", "f/p", "-json_file_output", "out.json")
    run = cli("darknet", "detector", "demo", *FILES, clip, *flags, "-ext_output", "-thresh", 0.4)
    assert len(re.findall(r"(?ms)^Objects:$.*?^FPS:[\d.]+ \t AVG_FPS:[\d.]+$", run.out)) == 3
    frames = json.loads(Path("out.json").read_text())
    assert [list(frame) for frame in frames] == [["frame_id", "objects"]] * 3
    assert run.out.count("% \t(left_x:") == sum(len(frame["objects"]) for frame in frames) > 0
    assert sorted(path.name for path in Path("f").iterdir())[-1] == "p_00000003.jpg"
    with VideoReader("out.avi") as video:
        assert (video.fps, len(list(video))) == (10, 3)


def test_demo_benchmarks_one_frame_until_its_time_is_up(cli, clip):
    run = cli("darknet", "detector", "demo", *FILES, clip, "-benchmark", "-time_limit_sec", 1)
    assert run.code == 0
    assert len(set(re.findall(r"(?s)Objects:.*?FPS", run.out))) == 1


def test_calc_anchors(cli, project):
    Path("obj.data").write_text("classes=3\ntrain=valid.txt\n")
    for index in range(5):
        Path(f"img/{index}.txt").write_text("2 .5 .5 .5 .25\n0 .5 .5 .1 .1\n2 .5 .5 .5 .25\n")
    words = ("darknet", "detector", "calc_anchors", "obj.data", "-num_of_clusters")
    out = cli(*words, 2, "-width", 400, "-height", 200).out
    assert Path("anchors.txt").read_text() == " 40, 20, 200, 50"
    assert Path("counters_per_class.txt").read_text() == "counters_per_class = 5, 0, 10"
    assert " avg IoU = 100.00 % " in out
    assert "anchors =  40, 20, 200, 50\n" in out
    assert "1.3000,1.3000, 6.5000,3.2500" in cli(*words, 2, "-width", 13, "-height", 13).out
    assert "2 sizes, too few for 3" in cli(*words, 3, "-width", 13, "-height", 13).err


def test_partial_writes_the_start_of_the_file(cli, project):
    assert cli("darknet", "partial", *FILES[1:], "net.conv.1", 1).code == 0
    part, whole = Path("net.conv.1").read_bytes(), Path("net.weights").read_bytes()
    first = halfstep.load(*FILES[1:]).get_submodule("0").state_dict().values()
    assert part[12:] == bytes(8) + whole[20 : 20 + 4 * sum(tensor.numel() for tensor in first)]


def test_classifier_valid_and_predict(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.cfg").write_text(
        "[net]\nwidth=4\nheight=4\nchannels=3\n[avgpool]\n"
        "[connected]\noutput=3\nactivation=linear\n[softmax]\n"
    )
    net = halfstep.load("net.cfg")
    net.load_state_dict({"1.linear.weight": torch.eye(3), "1.linear.bias": torch.zeros(3)})
    net.save("net.weights")
    colours = {"1_red": (255, 0, 0), "2_green": (255, 99, 0), "3_blue": (255, 99, 0)}
    for name, colour in colours.items():
        write_image(f"{name}.png", np.full((6, 9, 3), colour, np.uint8))
    Path("valid.txt").write_text("".join(f"{name}.png\n" for name in colours))
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Path("obj.data").write_text("classes=3\nvalid=valid.txt\nlabels=labels.txt\ntop=2\n")

    assert cli("darknet", "classifier", "valid", *FILES).out.splitlines() == [
        "0: top 1: 1.000000, top 2: 1.000000",
        "1: top 1: 0.500000, top 2: 1.000000",
        "2: top 1: 0.333333, top 2: 0.666667",
    ]
    out = cli("darknet", "classifier", "predict", *FILES, stdin="1_red.png\n").out
    assert untimed(out) == (
        "Enter Image Path: 1_red.png: Predicted in milli-seconds.\n"
        "red: 0.576117\ngreen: 0.211942\nEnter Image Path: "
    )
    out = cli("darknet", "classifier", "predict", *FILES, "1_red.png", "-t", 1).out
    assert out.splitlines()[1:] == ["red: 0.576117"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("detector test {} -tresh .5", "Did you mean -thresh?"),
        ("detector test {} -frobnicate", "-frobnicate is not a flag of `detector test`"),
        ("detector test {} -thresh", "-thresh has no value"),
        ("detector test {} -out -ext_output", "-out has no value"),
        ("detector test {} -thresh 0,25", "-thresh is '0,25'"),
        ("detector test {} a.jpg b.jpg", "'b.jpg' is one word too many"),
        ("detector test {} gone.jpg", "gone.jpg: cannot read it"),
        ("detector map obj.data net.cfg", "WEIGHTS is missing"),
        ("detector map {} -points x", "-points is 'x'"),
        ("detector recall {}", "`darknet detector recall` is not a command"),
        ("detector demo {} -json_port 8070", "does not stream over the network"),
        ("detector demo {} -mjpeg_port 8090", "Use -out_filename"),
        ("detector demo {} nothing://example.invalid/a.mp4", "does not read from the network"),
        ("detector demo {} a.avi -out_filename ./a.avi", "is the video being read"),
        ("detector calc_anchors obj.data", "-width W -height H"),
        ("classifier predict {}", "it describes a detector"),
        ("partial net.cfg net.weights net.weights 1", "same file as WEIGHTS"),
        ("partial net.cfg net.weights out 99", "cannot keep 99 layers"),
    ],
)
def test_mistakes_get_a_message(cli, project, line, message):
    run = cli("darknet", *line.format(" ".join(FILES)).split())
    assert run.code == 2
    assert message in run.err


def test_flags_that_do_nothing_are_reported_and_passed_over(cli, project):
    run = cli("darknet", "detector", "map", *FILES, "-ext_output", "-thresh", 0.3, "-thresh", 0.4)
    assert "conf_thresh = 0.30" in run.out
    assert "-ext_output has no effect" in run.err
    assert "-thresh is given twice" in run.err


@given(st.permutations([None, None, None, "-thresh .5", "-map", "-i -1", "--precision fp16"]))
def test_flags_may_stand_anywhere(order):
    words = iter("abc")
    line = " ".join(part or next(words) for part in order).split()
    args = parse(Syntax("test", "A B [C] [D]", "-thresh -map"), line)
    assert args == {
        "A": "a",
        "B": "b",
        "C": "c",
        "-thresh": ".5",
        "-map": "",
        "-i": "-1",
        "-precision": "fp16",
    }


def test_help(cli):
    assert "detector calc_anchors DATA" in cli("darknet").out
    assert "-iou_thresh" in cli("darknet", "detector", "map", "--help").out
