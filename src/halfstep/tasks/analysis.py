"""From a model's scores on a data set to its curves, its confusions and its worst images."""

import base64
import heapq
import os
from collections import Counter
from collections.abc import Iterable

import cv2
import numpy as np

from halfstep.data.images import read_image, to_opencv
from halfstep.data.preprocess import preprocessing_for
from halfstep.data.samples import Image, images_of
from halfstep.detection.boxes import corners
from halfstep.detection.outcomes import Outcome, outcomes
from halfstep.detection.ranking import Ranking, Values
from halfstep.errors import HalfstepError
from halfstep.recipe import Preprocessing
from halfstep.report.analysis import (
    STEPS,
    Analysis,
    ByThreshold,
    Cell,
    ClassCurve,
    Illustrated,
    Mark,
    Thumbnail,
    WrongImage,
)
from halfstep.tasks.evaluate import ClassificationScores, DetectionScores, Scores

_DETECTOR_IMAGES, _CLASSIFIER_IMAGES = 6, 12
_DETECTOR_SIDE, _CLASSIFIER_SIDE = 480, 160
_MOST_MARKS = 200

_Pair = tuple[int | None, int | None]


def analyse(scores: Scores) -> Analysis:
    return _analysed(scores)[0]


def illustrate(
    scores: Scores, preprocessing: Preprocessing, iteration: int | None = None
) -> Illustrated:
    (analysis, rows), images = _analysed(scores), images_of(scores.dataset)
    side = _DETECTOR_SIDE if analysis.has_boxes else _CLASSIFIER_SIDE
    bit_depth = preprocessing_for(scores.dataset, preprocessing).bit_depth

    def picture(row: int) -> Thumbnail | None:
        if isinstance(image := images[row], np.ndarray):
            return thumbnail(image, side)
        try:
            return thumbnail(read_image(image, 3, bit_depth), side)
        except HalfstepError:  # It has gone since it was scored. The page says so.
            return None

    return Illustrated(analysis, list(map(picture, rows)), iteration)


def thumbnail(image: Image, side: int) -> Thumbnail:
    pixels, (height, width) = to_opencv(image), image.shape[:2]
    if (factor := side / max(height, width)) < 1:
        height, width = max(round(height * factor), 1), max(round(width * factor), 1)
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    quality = 80 if max(height, width) > 128 else 95  # Small ones are shown enlarged.
    _, encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return Thumbnail((height, width), base64.b64encode(encoded.tobytes()).decode())


def _analysed(scores: Scores) -> tuple[Analysis, list[int]]:
    """Also the rows of the worst images in the data set."""
    return _of_detector(scores) if isinstance(scores, DetectionScores) else _of_classifier(scores)


def _of_detector(scores: DetectionScores) -> tuple[Analysis, list[int]]:
    scoring, floor = scores.scoring, scores.scoring.search.threshold

    def outcomes_in(row: int) -> list[Outcome]:
        return outcomes(*scores.paired[row], scoring.threshold, scoring.overlap)

    pairs, mistakes = Counter[_Pair](), {}
    for row in range(len(scores.paired)):
        found = [(each.label, each.predicted) for each in outcomes_in(row)]
        pairs.update(found)
        if wrong := sum(label != predicted for label, predicted in found):
            mistakes[row] = wrong, wrong / len(found)
    rows = heapq.nlargest(_DETECTOR_IMAGES, mistakes, key=mistakes.__getitem__)
    sources = _sources(scores, rows)
    worst = [_wrong_image(sources[row], map(_mark, outcomes_in(row))) for row in rows]

    rankings = scores.matches.rankings()
    curves = [
        _curve(class_id, ranking, scores.classes[class_id].ap, floor)
        for class_id, ranking in enumerate(rankings)
        if ranking.truths
    ]
    thresholds = np.unique(np.maximum(np.arange(STEPS + 1) / STEPS, floor))
    by_threshold = ByThreshold(
        *map(_rounded, (thresholds, *Ranking.pooled(rankings).above(thresholds)))
    )
    names, best = list(scores.dataset.names), scores.best
    analysis = Analysis(names, scoring.threshold, *best, by_threshold, curves, _cells(pairs), worst)
    return analysis, rows


def _of_classifier(scores: ClassificationScores) -> tuple[Analysis, list[int]]:
    labels, confidences = scores.labels.tolist(), scores.confidences
    predicted = [None if each < 0 else each for each in scores.predicted.tolist()]
    wrong = np.flatnonzero(scores.ranks)
    rows = wrong[np.argsort(-confidences[wrong], kind="stable")][:_CLASSIFIER_IMAGES].tolist()
    sources, worst = _sources(scores, rows), []
    for row in rows:
        score = None if predicted[row] is None else round(float(confidences[row]), 4)
        worst.append(_wrong_image(sources[row], [Mark(labels[row], predicted[row], score, None)]))
    curves = [
        _curve(class_id, Ranking.of(column, hits, int(hits.sum())))
        for class_id, column in enumerate(scores.table.T)
        if (hits := scores.labels == class_id).any()
    ]
    cells = _cells(Counter(zip(labels, predicted, strict=True)))
    return Analysis(list(scores.names), None, None, None, None, curves, cells, worst), rows


def _curve(
    class_id: int, ranking: Ranking, ap: float | None = None, floor: float | None = None
) -> ClassCurve:
    return ClassCurve(class_id, ap, *ranking.best(floor), _rounded(ranking.precisions(STEPS)))


def _cells(pairs: Counter[_Pair]) -> list[Cell]:
    return [Cell(*pair, count) for pair, count in pairs.most_common()]


def _sources(scores: Scores, rows: list[int]) -> dict[int, str]:
    images = images_of(scores.dataset)
    if isinstance(images, np.ndarray):
        return {row: f"image {row}" for row in rows}
    return {row: os.fspath(images[row]) for row in rows}


def _mark(outcome: Outcome) -> Mark:
    left, top, right, bottom = _rounded(np.nan_to_num(corners(outcome.box)).clip(0, 1))
    score = outcome.score and round(outcome.score, 4)
    return Mark(outcome.label, outcome.predicted, score, (left, top, right, bottom))


def _wrong_image(source: str, marks: Iterable[Mark]) -> WrongImage:
    ordered = sorted(marks, key=lambda mark: (mark.kind == "hit", mark.kind == "false"))
    kinds = Counter(mark.kind for mark in ordered)
    counts = kinds["false"], kinds["missed"], kinds["confused"]
    return WrongImage(source, *counts, ordered[:_MOST_MARKS])


def _rounded(values: Values) -> list[float]:
    return [round(value, 4) for value in values.tolist()]
