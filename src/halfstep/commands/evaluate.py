"""Scoring a model's files on a data set."""

from dataclasses import dataclass
from typing import Any

from halfstep.commands.model_options import ModelOptions
from halfstep.console import progress
from halfstep.data.samples import DataSet
from halfstep.data.sources import open_dataset
from halfstep.tasks.evaluate import Scores, Scoring, evaluate, own_scoring
from halfstep.tasks.pipeline import Search


@dataclass(frozen=True)
class Evaluated:
    dataset: DataSet
    scores: Scores

    def as_json(self) -> dict[str, Any]:
        return {"split": self.dataset.split} | self.scores.as_json()


def evaluate_model(
    *,
    data: str,
    split: str | None,
    iou: float | None,
    points: int | None,
    threshold: float,
    min_score: float | None,
    nms: float | None,
    coco: bool,
    top: int,
    **flags: Any,
) -> Evaluated:
    """Takes the command's parameters. None leaves a setting to the model's own rules."""
    definition, make_engine = ModelOptions(**flags).for_images(scoring=True)
    own = own_scoring(definition)
    floor = own.search.threshold if min_score is None else min_score
    scoring = Scoring(
        overlap=own.overlap if iou is None else iou,
        threshold=max(threshold, floor),  # No box under the floor is there to be counted.
        points=own.points if points is None else points,
        search=Search(threshold=floor, overlap=nms),
        rules=own.rules if points is None else None,
        coco=coco,
        top=top,
    )
    dataset = open_dataset(data, split, definition.names or None, definition.holdout)
    engine = make_engine()
    with progress("Scoring", len(dataset)) as bar:
        return Evaluated(dataset, evaluate(engine, dataset, scoring, bar))
