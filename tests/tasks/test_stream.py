"""Videos, cameras and OpenCV's frames, and predictions that draw themselves."""

import json
import pickle
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

import halfstep
from halfstep import HalfstepError
from halfstep.data.images import read_image
from halfstep.data.video import writing_video
from halfstep.runtime import Session
from halfstep.tasks.drawing import class_colour
from tests.cli.conftest import cli
from tests.training import tiny

__all__ = ["cli"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    network = halfstep.load(tiny.detector(folder)[0])
    network.get_submodule("4").conv.bias.data[4:6] = 3
    network.save(folder / "model.safetensors")
    photos = sorted(folder.glob("shapes/images/*.jpg"))[:5]
    with writing_video(folder / "clip.avi", 12, (48, 48)) as write:
        for path in photos:
            write(read_image(path))
    return folder, photos


@pytest.fixture(scope="module", params=["engine", "session"])
def model(request, project):
    path = project[0] / "model.safetensors"
    if request.param == "session":
        return Session(path, precision="fp32")
    return halfstep.compile(halfstep.load(path), "fp32")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def camera(project, monkeypatch):
    """Camera 2 shows the photographs, and then Ctrl-C is pressed. No other is connected."""
    frames, files = [cv2.imread(path) for path in project[1]], cv2.VideoCapture

    class Camera:
        taken, is_open = 0, False

        def __init__(self, index):
            Camera.taken, Camera.is_open = 0, index == 2

        def isOpened(self):
            return Camera.is_open

        def get(self, _):
            return 0

        def read(self):
            if Camera.taken == len(frames):
                raise KeyboardInterrupt
            Camera.taken += 1
            return True, frames[Camera.taken - 1]

        def release(self):
            Camera.is_open = False

    monkeypatch.setattr(cv2, "VideoCapture", lambda x: (Camera if type(x) is int else files)(x))
    return Camera


def scores(predictions):
    return np.array([sorted(found.score for found in each.detections) for each in predictions])


def test_opencvs_frames_give_what_their_files_give_and_are_drawn_in_its_order(model, project):
    path = project[1][0]
    frame = cv2.imread(path)
    (theirs,), (ours,) = model.predict(frame, bgr=True), model.predict(path)
    assert theirs.detections == ours.detections != model.predict(frame)[0].detections
    drawn = theirs.draw("drawn.png")
    assert np.array_equal(drawn, cv2.imread("drawn.png"))
    assert np.array_equal(drawn[..., ::-1], pickle.loads(pickle.dumps(ours)).draw())
    assert (ours.draw() == class_colour(0)).all(2).any()
    assert np.array_equal(frame, cv2.imread(path))
    with pytest.raises(HalfstepError, match=r"Use \.jpg or \.png"):
        ours.draw("drawn.txt")


def test_a_video_streams_what_opencv_decodes(model, project):
    clip = project[0] / "clip.avi"
    capture = cv2.VideoCapture(str(clip))
    frames = [capture.read()[1] for _ in range(5)]
    streamed, listed = list(model.stream(clip, bgr=True)), model.predict(clip)
    assert ([each.frame for each in streamed], streamed) == ([0, 1, 2, 3, 4], listed)
    for ours, theirs in zip(streamed, model.predict(frames, bgr=True), strict=True):
        assert np.array_equal(ours.draw(), theirs.draw())
    with pytest.raises(HalfstepError, match="loop over `stream`"):
        listed[0].draw()


def test_a_generator_is_not_read_ahead_and_may_reuse_its_array(model, project):
    taken, frame = [], np.zeros((48, 48, 3), np.uint8)

    def frames():
        for path in project[1]:
            taken.append(path)
            frame[:] = read_image(path)
            yield frame

    first, second = islice(model.stream(frames()), 2)
    assert (len(taken), second.source) == (2, "array 1")
    assert np.array_equal(first.draw(), model.predict(taken[0])[0].draw())
    assert np.array_equal(scores(model.predict(frames())), scores(model.predict(project[1])))


def test_a_camera_is_answered_frame_by_frame_and_released(model, project, camera):
    expected = [model.predict(path)[0].detections for path in project[1][:3]]
    for found in model.stream(2):
        assert (camera.taken, found.source) == (found.frame + 1, "camera 2")
        assert found.detections == expected[found.frame]
        if found.frame == 2:
            break
    assert not camera.is_open
    (picture,) = model.predict(2)
    assert (picture.detections, picture.draw().shape) == (expected[0], (48, 48, 3))
    assert (camera.taken, camera.is_open) == (1, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (1, "camera 1: cannot open"),
        (-1, "not a camera's index"),
        (True, "not a camera's index"),
        (b"\x02", "is a bytes"),
        ([2], "is a int"),
    ],
)
def test_only_a_lone_index_is_a_camera(model, camera, source, message):
    with pytest.raises(HalfstepError, match=message):
        model.predict(source)


def test_the_command_records_a_camera_until_it_is_stopped(cli, project, camera):
    line = "predict", project[0] / "model.safetensors", "-p", "fp32"
    stopped = cli(*line, 2, "--jsonl")
    printed = list(map(json.loads, stopped.out.splitlines()))
    assert (stopped.code, camera.is_open) == (130, False)
    assert [each["frame"] for each in printed][:4] == [0, 1, 2, 3]
    assert cv2.VideoCapture(printed[0]["output"]).get(cv2.CAP_PROP_FRAME_COUNT) >= len(printed)
    assert "camera 0: cannot open" in cli(*line, 0).err

    Path("2").mkdir()
    Path("2/a.jpg").write_bytes(project[1][0].read_bytes())
    assert [each["source"] for each in cli(*line, 2, "--json").json] == [str(Path("2/a.jpg"))]
