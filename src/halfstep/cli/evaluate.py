"""`halfstep eval`."""

from typing import TYPE_CHECKING, Any

import click

from halfstep.cli import options
from halfstep.console import hint, show, show_json, table
from halfstep.errors import counted

if TYPE_CHECKING:
    from halfstep.detection.average_precision import Counts
    from halfstep.report.analysis import Analysis
    from halfstep.tasks.evaluate import ClassificationScores, DetectionScores

_LISTED = 30
"""The most classes of a classifier that get a row each. The JSON has them all."""
_IN_MATRIX, _WORST = 10, 5


@click.command("eval")
@options.model
@click.argument("data")
@click.option("--split", metavar="NAME", help="The part to score on.  [default: the held-out one]")
@options.iou("--iou", help="The overlap that a box must exceed to find an object.  [default: 0.5]")
@options.whole("--points", help="AP at N recalls: 11 for VOC 2007, 101 for COCO.  [default: area]")
@options.threshold(help="Precision, recall and the counts are of the boxes that score more.")
@options.score("--min-score", help="AP is of the boxes that score more.  [default: 0.005]")
@options.switch("--coco", help="Also COCO's AP and AR. Needs the coco extra.")
@options.file("--out", "-o", help="Also write an HTML page: curves, and the worst images drawn.")
@options.inference
def command(data: str, as_json: bool, **flags: Any) -> None:
    """Score a detector or a classifier on a data set."""
    from halfstep.commands.evaluate import evaluate_model
    from halfstep.tasks.evaluate import DetectionScores

    result = evaluate_model(data=data, **flags)
    dataset, scores = result.scores.dataset, result.scores
    if as_json:
        show_json(result.as_json())
    else:
        images = f"on the {counted(len(dataset), 'image')} of {dataset.split or data}"
        _show_mistakes(result.analysis)
        if isinstance(scores, DetectionScores):
            _show_detection(scores, images)
        else:
            _show_classification(scores, images)
        if result.page:
            show(f"wrote {result.page}")
        else:
            hint("For precision-recall curves and the worst images drawn, add --out eval.html.")
    hint(scores.times.summary())


def _show_mistakes(analysis: "Analysis") -> None:
    if not analysis.worst:
        return
    classes, left_out = analysis.matrix(_IN_MATRIX)
    if left_out:
        rows = table("label", "predicted", "count", left=(0, 1))
        for cell in [x for x in analysis.confusion if x.label != x.predicted][:_IN_MATRIX]:
            rows.add_row(analysis.name(cell.label), analysis.name(cell.predicted), str(cell.count))
    else:
        rows = table("label \\ predicted", *map(analysis.name, classes))
        for label in classes:
            counts = (str(analysis.counts[label, column] or "-") for column in classes)
            rows.add_row(analysis.name(label), *counts)
    show("The commonest mistakes:" if left_out else "Confusion matrix:")
    show(rows)
    show("\nMost wrong:")
    for image in analysis.worst[:_WORST]:
        truth, predicted = map(analysis.name, (image.marks[0].label, image.marks[0].predicted))
        what = image.summary if analysis.has_boxes else f"{predicted}, labelled {truth}"
        show(f"  {image.source}: {what}")
    show()


def _show_detection(scores: "DetectionScores", images: str) -> None:
    def cells(ap: float | None, counts: "Counts") -> list[str]:
        shares = counts.precision, counts.recall, counts.f1, counts.average_iou
        numbers = counts.true_positives, counts.false_positives, counts.false_negatives
        if ap is None:
            return ["0", *"-----", *map(str, numbers)]
        return [str(counts.truths), *(f"{x:.3f}" for x in (ap, *shares)), *map(str, numbers)]

    rows = table("class", "objects", "AP", "precision", "recall", "F1", "IoU", "TP", "FP", "FN")
    for score in scores.classes:
        if score.ap is not None or score.counts.false_positives:
            rows.add_row(score.name, *cells(score.ap, score.counts))
    rows.add_row("all", *cells(scores.map, scores.counts), style="bold")
    show(rows)

    scoring, (label, value) = scores.scoring, scores.headline
    form = f"{scoring.points} recall points" if scoring.points else "area under the curve"
    show(f"\n{label} = {value:.4f} ({form}) {images}", style="bold")
    show(f"Columns after AP count the boxes that score over {scoring.threshold:g}.")
    if (best := scores.best[0]) is not None:
        show(f"F1 is highest, {scores.best[1]:.3f}, with --threshold {best}.")
    if absent := sum(score.ap is None for score in scores.classes):
        show(f"Classes without objects, left out of the mean: {absent} of {len(scores.classes)}.")
    if scores.coco:
        figures = [f"{name} {'-' if x is None else f'{x:.3f}'}" for name, x in scores.coco.items()]
        show(f"\nCOCO  {'  '.join(figures[:6])}\n      {'  '.join(figures[6:])}")


def _show_classification(scores: "ClassificationScores", images: str) -> None:
    present = [row for row in scores.by_class() if row[1]]
    if len(present) <= _LISTED:
        rows = table("class", "images", "correct", "top-1")
        for name, count, right in present:
            rows.add_row(name, str(count), str(right), f"{right / count:.4f}")
        show(rows)
        show()
    also = f", top-{scores.k} = {scores.topk:.4f}" if 1 < scores.k < len(scores.names) else ""
    show(f"top-1 = {scores.top1:.4f}{also} {images}", style="bold")
