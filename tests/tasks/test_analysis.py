"""Curves, the best threshold, the confusion matrix and the worst images, against recounts."""

import base64
import json
import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import halfstep
from halfstep.data.images import write_image
from halfstep.detection.average_precision import Matches, Objects, PascalMatches
from halfstep.detection.decode import Detections
from halfstep.detection.outcomes import outcomes
from halfstep.detection.ranking import Ranking
from halfstep.recipe import Evaluation
from tests.cli.conftest import cli
from tests.cli.test_predict_and_eval import MODEL, project
from tests.cli.test_train import records
from tests.report.test_in_a_browser import MARKUP
from tests.training import tiny

__all__ = ["cli", "project"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recount(scores, hits, truths, threshold):
    kept = [hit for score, hit in zip(scores, hits, strict=True) if score > threshold]
    precision, recall = sum(kept) / max(len(kept), 1), sum(kept) / truths
    return precision, recall, 2 * precision * recall / (precision + recall) if sum(kept) else 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "spread",
    [lambda x: x, lambda x: x.round(1), lambda x: 1 - x * 1e-6, lambda x: 40 * x - 50],
    ids=["distinct", "tied", "saturated", "logits"],
)
def test_a_ranking_agrees_with_a_recount_at_every_threshold(seed, spread):
    random = np.random.default_rng(seed)
    scores, hits = spread(random.random(60)).astype(np.float32), random.random(60) < 0.6
    ranking, thresholds = Ranking.of(scores, hits, 50), np.append(scores, np.float32(-99))
    expected = np.array([recount(scores, hits, 50, each) for each in thresholds])
    np.testing.assert_allclose(np.transpose(ranking.above(thresholds)), expected)
    threshold, f1 = ranking.best()
    assert [f1, recount(scores, hits, 50, threshold)[2]] == pytest.approx([max(expected[:, 2])] * 2)
    envelope = [expected[expected[:, 1] >= k / 10, 0].max(initial=0) for k in range(11)]
    np.testing.assert_allclose(ranking.precisions(10), envelope)


def test_nothing_right_has_no_best_threshold():
    for scores in ([], [0.5, np.nan]):
        ranking = Ranking.of(np.float32(scores), np.isnan(scores), 3)
        assert (ranking.best(), ranking.precisions(4).tolist()) == ((None, 0), [0] * 5)


@pytest.mark.parametrize(
    "matches", [Matches(3, 0.5), PascalMatches(3, Evaluation(difficult=False))]
)
def test_each_box_and_object_has_one_outcome(matches):
    def boxes(places):
        return np.float32([[0.1 * place, 0.5, 0.08, 0.5] for place in places])

    difficult = np.arange(5) == 0
    objects = Objects(
        boxes([5, 1, 2, 3, 4]), np.array([0, 0, 1, 2, 2]), difficult, difficult & False
    )
    places, classes, scores = zip(
        (5, 0, 0.95),  # On the difficult object.
        (1, 1, 0.9),  # Of another class, on an object that the next box finds.
        (1, 0, 0.8),
        (1, 0, 0.7),  # A second one.
        (2, 0, 0.6),
        (2, 2, 0.5),  # Its object is already confused.
        (3, 2, 0.2),  # Under the threshold.
        strict=True,
    )
    found = Detections(boxes(places), np.float32(scores), np.array(classes), np.arange(7))
    judged = outcomes(found, objects, matches.add(found, objects), 0.25, 0.5)
    assert [(each.label, each.predicted, round(10 * each.box[0])) for each in judged] == [
        *[(None, 1, 1), (0, 0, 1), (None, 0, 1), (1, 0, 2), (None, 2, 2)],
        *[(2, None, 3), (2, None, 4)],
    ]


def test_a_detectors_findings_agree_with_its_counts(cli, project):
    def scored(*more):
        return cli("eval", *MODEL, "obj.data", *more, "--json").json

    scores = scored()
    cells = Counter({(x["label"], x["predicted"]): x["count"] for x in scores["confusion"]})
    for row in scores["classes"]:
        at = row["class_id"]
        sums = [sum(n for pair, n in cells.items() if pair[side] == at) for side in (0, 1)]
        assert [cells[at, at], *sums] == [row["tp"], row["truths"], row["tp"] + row["fp"]]
    for curve in scores["curves"]:
        assert np.mean(curve["precision"]) == pytest.approx(curve["ap"], abs=0.015)
    mistakes = [sum(x[key] for key in ("false", "missed", "confused")) for x in scores["worst"]]
    assert mistakes == sorted(mistakes, reverse=True)
    assert sum(mistakes) == sum(n for (label, found), n in cells.items() if label != found)

    table, best = scores["by_threshold"], scored("--threshold", scores["best_threshold"])
    assert best["f1"] == pytest.approx(scores["best_f1"])
    assert scores["f1"] < max(table["f1"]) <= best["f1"] + 1e-4
    for key in ("precision", "recall", "f1"):
        assert table[key][table["thresholds"].index(0.25)] == pytest.approx(scores[key], abs=1e-4)


def test_eval_prints_its_findings_and_draws_them_on_request(cli, project):
    before, scores = set(Path().iterdir()), cli("eval", *MODEL, "obj.data", "--json").json
    printed = cli("eval", *MODEL, "obj.data").out
    assert f"with --threshold {scores['best_threshold']}." in printed
    assert "Confusion matrix" in printed
    assert scores["worst"][0]["source"] in printed
    assert set(Path().iterdir()) == before
    assert "ends in .html" in cli("eval", *MODEL, "obj.data", "-o", "obj.data").err

    Path("eval.html").write_text("mine")
    for _ in range(2):
        cli("eval", *MODEL, "obj.data", "-o", "eval.html")
    assert [path.read_text() for path in Path().glob("replaced/*/*")] == ["mine"]
    page = Path("eval.html").read_text()
    assert page.count('class="box missed') == sum(image["missed"] for image in scores["worst"])
    for jpeg, image in zip(re.findall('base64,([^"]+)', page), scores["worst"], strict=True):
        shown = cv2.imdecode(np.frombuffer(base64.b64decode(jpeg), np.uint8), cv2.IMREAD_COLOR)
        assert shown.shape == cv2.imread(image["source"]).shape


@pytest.mark.filterwarnings("ignore:.*no held-out split")
def test_a_classifiers_findings_equal_a_recount():
    net, random = halfstep.load("mlp"), np.random.default_rng(0)
    images = random.integers(256, size=(40, 28, 28, 1), dtype=np.uint8)
    labels = np.arange(40) // 4
    for index, image in enumerate(images):
        write_image(f"digits/{labels[index]}/{index:02}.png", image)
    net.save("mlp.safetensors")
    with torch.no_grad():
        (table,) = net.double()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    table = table.flatten(1).numpy()
    scores = halfstep.evaluate("mlp.safetensors", "digits", precision="fp32", out="eval.html")

    cells = {(cell.label, cell.predicted): cell["count"] for cell in scores.confusion}
    assert cells == Counter(zip(labels.tolist(), table.argmax(1).tolist(), strict=True))
    wrong = sorted(np.flatnonzero(table.argmax(1) != labels), key=lambda at: -table[at].max())
    assert [int(Path(image.source).stem) for image in scores.worst] == wrong[:12]
    for curve, column in zip(scores.curves, table.T, strict=True):
        f1 = [recount(column, labels == curve.class_id, 4, each)[2] for each in (*column, 0)]
        assert curve.best_f1 == pytest.approx(max(f1))
    assert scores.report.read_text().count("<img") == 12


def test_a_runs_page_leads_with_its_score_and_shows_what_eval_finds(cli, tmp_path):
    cfg, data = tiny.detector(tmp_path)
    network = halfstep.load(cfg)
    network.get_submodule("4").conv.bias.data[4:6] = 3
    network.save("eager.weights")
    run = halfstep.train(cfg, data, weights="eager.weights", iterations=1, precision="fp32")
    scores = cli("eval", run.weights, data, "-p", "fp32", "--json").json
    (logged,) = records(run.run, "mistakes")
    for key in ("best_threshold", "curves", "confusion", "worst"):
        assert logged["analysis"][key] == scores[key]
    text = re.sub(r"<[^>]*>", " ", run.report.read_text().partition("<main>")[2]).split()
    assert text[:2] == ["mAP@0.5", f"{scores['map50']:.2%}"]
    assert "Confusion" in text

    logged["analysis"]["names"] = [MARKUP] * 4
    logged["analysis"]["worst"][0]["source"] = "<b id=made>.jpg"
    with (run.run / "log.jsonl").open("a") as log:
        log.write(json.dumps(logged) + "\n")
    assert cli("report", run.run).code == 0
    page = run.report.read_text()
    assert page.count("&lt;b id=made") > 9
    assert "<b id=made" not in page
