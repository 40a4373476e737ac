import json

import numpy as np
import pytest

from benchmarks.detectors.__main__ import score_peer
from benchmarks.detectors.report import markdown
from halfstep.data.images import write_image
from halfstep.files import write_atomically


def test_a_peers_boxes_are_scored_in_pixels_and_by_their_names(tmp_path):
    write_image(tmp_path / "images/a.png", np.zeros((100, 200, 3), np.uint8))
    write_atomically(tmp_path / "labels/a.txt", "0 0.25 0.5 0.1 0.4\n1 0.75 0.5 0.1 0.4\n")
    write_atomically(tmp_path / "data.yaml", "train: images\ntest: images\nnames: [a, b]\n")
    right, wrong = [40, 30, 60, 70, 0.5, 1], [0, 0, 20, 20, 0.9, 0]
    boxes = {"a": [right, wrong, [140, 30, 160, 70, 0.5, 0]]}
    result = {"seconds": 1, "own_map": 0, "names": ["b", "a"], "boxes": boxes}
    write_atomically(path := tmp_path / "result.json", json.dumps(result))
    assert score_peer(path, tmp_path / "data.yaml")["score"] == pytest.approx(0.75)


def test_a_partial_record_shows_what_it_has():
    runs = {"1": {"score": 0.8, "seconds": 10}, "0": {"score": 0.9, "seconds": 20}}
    text = markdown({"fp32": runs, "yolo11n-5": {"0": runs["0"]}})
    assert "| `detector bccd -p fp32` | 0.900, 0.800 | 0.850 | 15 |" in text
    assert "| 5 |  |  | 0.900 | 20 |" in text
