"""Scoring an engine on a data set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.samples import ClassificationSet, DataSet, DetectionSet
from halfstep.detection.average_precision import (
    Counts,
    Matches,
    Objects,
    Pairing,
    PascalMatches,
    in_pixels,
)
from halfstep.detection.coco import CocoScorer
from halfstep.detection.decode import Detections
from halfstep.detection.ranking import Ranking
from halfstep.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from halfstep.errors import HalfstepError
from halfstep.formats.model import Definition
from halfstep.ir.heads import heads_of
from halfstep.ir.ssd import Ssd
from halfstep.recipe import Evaluation
from halfstep.tasks.pipeline import Pipeline, Runner, Search, Times
from halfstep.tasks.task import check_task

Progress = Callable[[int, int], None]
"""Called with the images done and their total."""

_ALL_PLAUSIBLE = Search(threshold=0.005)
_TABULATED = 100
"""The most classes for which every score of every image is kept."""


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The defaults are those of Darknet's `map`."""

    overlap: float = 0.5
    """The IoU that a detection must exceed to find a truth."""
    threshold: float = 0.25
    """The score above which detections are counted. AP does not depend on it."""
    points: int = 0
    """The recalls at which AP samples the curve. 0: the area under it."""
    search: Search = _ALL_PLAUSIBLE
    rules: Evaluation | None = None
    """A model's own, in place of Darknet's and of `points`."""
    coco: bool = False
    top: int = 5
    """The k of a classifier's top-k."""

    def __post_init__(self) -> None:
        if self.points < 0 or self.points == 1:
            raise HalfstepError(
                f"AP cannot be taken at {self.points} recall points. Use 0 for the area under the "
                "curve, 11 for VOC 2007 or 101 for COCO."
            )


def own_scoring(definition: Definition) -> Scoring:
    """What the model's definition asks to be measured by."""
    rules, heads = definition.recipe.evaluation, heads_of(definition.graph)
    if rules is None or not heads or not isinstance(head := heads[-1][1], Ssd):
        return Scoring()
    search = Search(threshold=min(head.selection.threshold, 1))
    points = 11 if rules.curve == "11point" else 0
    return Scoring(overlap=rules.overlap, points=points, search=search, rules=rules)


@dataclass(frozen=True)
class ClassScore:
    name: str
    ap: float | None
    """None for a class that has no truths."""
    counts: Counts


@dataclass(frozen=True)
class DetectionScores:
    scoring: Scoring
    classes: tuple[ClassScore, ...]
    map50: float
    """As `map`, at an IoU of 0.5 whatever the scoring's."""
    coco: Mapping[str, float | None] | None
    times: Times
    matches: Matches = field(compare=False, repr=False)
    dataset: DetectionSet = field(compare=False, repr=False)
    paired: Sequence[tuple[Detections, Objects, Pairing]] = field(compare=False, repr=False)
    """Of each image."""

    @cached_property
    def best(self) -> tuple[float | None, float]:
        """The threshold with the highest F1 over all classes, and that F1."""
        return Ranking.pooled(self.matches.rankings()).best(self.scoring.search.threshold)

    @property
    def map(self) -> float:
        """The mean AP of the classes that have truths."""
        return _mean([score.ap for score in self.classes])

    @property
    def counts(self) -> Counts:
        return sum((score.counts for score in self.classes), Counts())

    @property
    def headline(self) -> tuple[str, float]:
        return f"mAP@{self.scoring.overlap:g}", self.map

    def headline_on(self, images: NDArray[np.int64]) -> float:
        """Of these rows of the data set."""
        return _mean(self.matches.of_images(images).average_precisions(self.scoring.points))

    def as_json(self) -> dict[str, Any]:
        return {
            "images": self.times.images,
            "map50": self.map50,
            "map": self.map,
            "iou": self.scoring.overlap,
            "points": self.scoring.points,
            "threshold": self.scoring.threshold,
            **self.counts.as_json(),
            "best_threshold": self.best[0],
            "best_f1": self.best[1],
            "classes": [
                {"class_id": label, "name": score.name, "ap": score.ap, **score.counts.as_json()}
                for label, score in enumerate(self.classes)
            ],
            **({} if self.coco is None else {"coco": dict(self.coco)}),
        }


@dataclass(frozen=True, eq=False)
class ClassificationScores:
    dataset: ClassificationSet
    ranks: NDArray[np.int64]
    """For each image, how many classes came before the true one."""
    predicted: NDArray[np.int64]
    """-1 where a score is not finite."""
    confidences: NDArray[np.float32]
    """The scores of those classes."""
    table: NDArray[np.float32]
    """(images, classes). It has no columns if there are very many classes."""
    k: int
    times: Times

    @property
    def names(self) -> tuple[str, ...]:
        return self.dataset.names

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.dataset.labels

    @property
    def top1(self) -> float:
        return int((self.ranks == 0).sum()) / len(self.ranks)

    @property
    def topk(self) -> float:
        return int((self.ranks < self.k).sum()) / len(self.ranks)

    @property
    def headline(self) -> tuple[str, float]:
        return "top-1", self.top1

    def headline_on(self, images: NDArray[np.int64]) -> float:
        """Of these rows of the data set."""
        return float((self.ranks[images] == 0).mean())

    def by_class(self) -> Iterator[tuple[str, int, int]]:
        """Each class's name, its images, and how many of them were right."""
        images, right = (
            np.bincount(labels, minlength=len(self.names)).tolist()
            for labels in (self.labels, self.labels[self.ranks == 0])
        )
        return zip(self.names, images, right, strict=True)

    def as_json(self) -> dict[str, Any]:
        return {
            "images": len(self.ranks),
            "top1": self.top1,
            "topk": self.topk,
            "k": self.k,
            "classes": [
                {"class_id": label, "name": name, "images": images, "correct": right}
                for label, (name, images, right) in enumerate(self.by_class())
            ],
        }


Scores = DetectionScores | ClassificationScores


def evaluate(
    engine: Runner,
    dataset: DataSet,
    scoring: Scoring | None = None,
    progress: Progress | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Scores:
    """Each rank of `group` runs its part of the images, and all get the scores of the whole."""
    pipeline = Pipeline(engine, dataset=dataset)
    check_task(pipeline.definition.graph, dataset)
    if len(dataset.names) != pipeline.classes:
        raise HalfstepError(
            f"the model has {pipeline.classes} classes and the data set {len(dataset.names)}. "
            "Give the model's class names with --names, and classes are matched by name."
        )
    if not len(dataset):
        raise HalfstepError("the data set has no images to score. Choose another split.")
    scoring, progress = scoring or own_scoring(pipeline.definition), progress or (lambda *_: None)
    if isinstance(dataset, DetectionSet):
        return _score_detector(pipeline, dataset, scoring, progress, group)
    part = group.shard(len(dataset))
    ours = replace(dataset, images=dataset.images[part], labels=dataset.labels[part])

    def judged() -> Iterator[tuple[NDArray[Any], ...]]:
        done, columns = 0, pipeline.classes if pipeline.classes <= _TABULATED else 0
        for scores in _class_scores(pipeline, ours):
            ranks = _ranks(scores, ours.labels[done : (done := done + len(scores))])
            predicted = np.where(np.isfinite(scores).all(1), scores.argmax(1), -1)
            yield ranks, predicted, scores.max(1), scores[:, :columns].copy()
            progress(done * len(dataset) // len(ours), len(dataset))

    parts = zip(*group.all_gather(judged()), strict=True)
    ranks, predicted, confidences, table = map(np.concatenate, parts)
    k = min(scoring.top, pipeline.classes)
    return ClassificationScores(dataset, ranks, predicted, confidences, table, k, pipeline.times)


def _score_detector(
    pipeline: Pipeline,
    dataset: DetectionSet,
    scoring: Scoring,
    progress: Progress,
    group: ProcessGroup,
) -> DetectionScores:
    rules = scoring.rules
    matches = {
        overlap: PascalMatches(pipeline.classes, replace(rules, overlap=overlap))
        if rules
        else Matches(pipeline.classes, overlap)
        for overlap in (scoring.overlap, 0.5)
    }
    coco = CocoScorer(pipeline.classes) if scoring.coco else None

    paired, ours = [], dataset.samples[group.shard(len(dataset))]
    jobs = (pipeline.file_job(sample.path) for sample in ours)
    with closing(pipeline.detect(jobs, scoring.search)) as detected:
        results = group.all_gather((frame.size, found) for frame, found in detected)
        for done, ((size, found), sample) in enumerate(zip(results, dataset.samples, strict=True)):
            objects = Objects(sample.boxes, sample.classes, sample.difficult, sample.crowd)
            if coco:
                coco.add(found, objects, size, sample.areas)
            both = found, objects
            measured = in_pixels(*both, size) if rules and rules.in_pixels else both
            pairings = {overlap: each.add(*measured) for overlap, each in matches.items()}
            paired.append((*both, pairings[scoring.overlap]))
            progress(done + 1, len(dataset))

    asked = matches[scoring.overlap]
    columns = (
        dataset.names,
        asked.average_precisions(scoring.points),
        asked.counts(scoring.threshold),
    )
    return DetectionScores(
        scoring,
        tuple(ClassScore(*row) for row in zip(*columns, strict=True)),
        _mean(matches[0.5].average_precisions(scoring.points)),
        coco.summary() if coco else None,
        replace(pipeline.times, images=len(dataset)),
        asked,
        dataset,
        paired,
    )


def _class_scores(pipeline: Pipeline, dataset: ClassificationSet) -> Iterator[NDArray[np.float32]]:
    """(images, classes), some images at a time."""
    images = dataset.images
    if not isinstance(images, np.ndarray):
        yield from (scores[None] for _, scores in pipeline.classify(map(pipeline.file_job, images)))
        return
    for start in range(0, len(images), pipeline.batch):
        yield pipeline.classify_pixels(images[start : start + pipeline.batch])


def _ranks(scores: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Ties go to the lower class number, and scores that are not finite are never right."""
    classes = scores.shape[1]
    true = np.take_along_axis(scores, labels[:, None], 1)
    before = (scores > true) | ((scores == true) & (np.arange(classes) < labels[:, None]))
    return np.where(np.isfinite(scores).all(1), before.sum(1), classes)


def _mean(precisions: list[float | None]) -> float:
    return fmean([ap for ap in precisions if ap is not None] or [0.0])
