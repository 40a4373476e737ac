from pathlib import Path

import pytest

from halfstep.bench import demo
from halfstep.data.images import read_image


def test_a_short_demo_measures_both_precisions(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_TRAINING_IMAGES", 16)
    monkeypatch.setattr(demo, "_TEST_IMAGES", 4)
    finished = cli("demo", "--out", tmp_path, "--iterations", 2, "--json")
    runs = finished.json["runs"]
    assert [(run["precision"], run["iterations"]) for run in runs] == [("fp32", 2), ("auto", 2)]
    assert all(run["seconds"] > 0 and run["memory"] > 0 for run in runs)
    assert 0 < runs[1]["saved"] <= runs[0]["saved"]
    assert read_image(finished.json["picture"]).std() > 0
    assert "Too short to time" in Path(finished.json["report"]).read_text()
    assert "synthetic" in finished.err
    assert "not an empty folder" in cli("demo", "--out", tmp_path).err


@pytest.mark.slow
def test_the_demo_scores_alike_in_both_precisions_and_far_from_the_ceiling(cli, tmp_path):
    fp32, auto = (run["map50"] for run in cli("demo", "--out", tmp_path, "--json").json["runs"])
    assert 0.85 < fp32 < 0.95
    assert auto == pytest.approx(fp32, abs=0.015)
