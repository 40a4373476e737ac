"""`halfstep predict`."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from halfstep.cli import options
from halfstep.console import hint, note, show, show_json
from halfstep.errors import HalfstepError
from halfstep.signals import terminating_gently

if TYPE_CHECKING:
    from halfstep.tasks.predict import Prediction

_LISTED = 12
"""The most boxes of one image that are listed one by one."""


@click.command("predict")
@options.model
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@options.threshold(help="Keep the boxes that score more.")
@options.folder("--out", "-o", default="predictions", help="Where the drawn images and videos go.")
@options.switch("--no-draw", help="Write no files.")
@options.inference
@options.switch("--jsonl", help="Print a line of JSON for each image or frame as it finishes.")
def command(
    sources: tuple[str, ...], out: Path, no_draw: bool, as_json: bool, jsonl: bool, **flags: Any
) -> None:
    """Find and draw boxes or classes in images, videos and folders.

    A number such as 0, as the only SOURCE, is a camera, which runs until Ctrl-C.
    """
    from halfstep.commands.model_options import ModelOptions
    from halfstep.commands.predict import Predictor
    from halfstep.tasks.pipeline import Search

    if as_json and jsonl:
        raise HalfstepError("found both --json and --jsonl. Give one of them.")
    search, top = (
        Search(threshold=flags.pop("threshold"), overlap=flags.pop("nms")),
        flags.pop("top"),
    )
    predictor = Predictor(ModelOptions(**flags), sources, None if no_draw else out)
    records = []
    try:
        results = predictor.run(search, top)
        with terminating_gently(), closing(results):
            for prediction, path in results:
                if as_json:
                    records.append(prediction.as_json() | {"output": path})
                elif jsonl:
                    show_json(prediction.as_json() | {"output": path}, indent=None)
                else:
                    show(_describe(prediction))
    except (KeyboardInterrupt, HalfstepError):
        if records:
            show_json(records)
        raise

    if as_json:
        show_json(records)
    hint(predictor.pipeline.times.summary())
    if drawn := predictor.gallery and predictor.gallery.written:
        note(f"Drawn in {drawn[0] if len(drawn) == 1 else out}")


def _describe(prediction: "Prediction") -> str:
    still, detections = prediction.frame is None, prediction.detections
    title = prediction.source if still else f"{prediction.source}, frame {prediction.frame}"
    if prediction.classes:
        return f"{title}: " + ", ".join(
            f"{one.name} ({one.score:.3f})" for one in prediction.classes
        )
    counts = Counter(found.name for found in detections).most_common()
    lines = [f"{title}: " + (", ".join(f"{name} x{n}" for name, n in counts) or "nothing found")]
    if still and len(detections) <= _LISTED:
        width = max((len(name) for name, _ in counts), default=0)
        lines += [
            f"  {found.name:{width}}  {found.score:.2f}" + "".join(f"{x:6.0f}" for x in found.box)
            for found in detections
        ]
    return "\n".join(lines)
