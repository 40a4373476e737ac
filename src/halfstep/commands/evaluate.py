"""Scoring a model's files on a data set."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from halfstep.commands.model_options import ModelOptions
from halfstep.console import progress
from halfstep.data.sources import open_dataset
from halfstep.errors import counted
from halfstep.report.analysis import Analysis
from halfstep.report.page import check_page_name, write_evaluation
from halfstep.tasks.analysis import analyse, illustrate
from halfstep.tasks.evaluate import Scores, Scoring, evaluate, own_scoring
from halfstep.tasks.pipeline import Search

_FINDINGS = ("curves", "by_threshold", "confusion", "worst")


@dataclass(frozen=True)
class Evaluated:
    scores: Scores
    analysis: Analysis
    page: Path | None

    def as_json(self) -> dict[str, Any]:
        findings = {key: x for key, x in asdict(self.analysis).items() if key in _FINDINGS}
        split = self.scores.dataset.split
        return {"split": split, **self.scores.as_json(), **findings, "report": self.page}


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
    out: Path | None,
    **flags: Any,
) -> Evaluated:
    """Takes the command's parameters. None leaves a setting to the model's own rules."""
    check_page_name(out)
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
        scores = evaluate(engine, dataset, scoring, bar)
    if out is None:
        return Evaluated(scores, analyse(scores), None)
    mistakes = illustrate(scores, definition.preprocessing)
    write_evaluation(
        out,
        mistakes,
        model=os.fspath(flags["weights"] or flags["model"]),
        data=data,
        measure=scores.headline[0],
        score=scores.headline[1],
        scored_on=f"On {counted(len(dataset), 'image')} ({dataset.split or 'all'}).",
    )
    return Evaluated(scores, mistakes.analysis, out)
