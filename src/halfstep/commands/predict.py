"""Running a model's files on images, videos, folders of them and cameras."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from halfstep.commands.model_options import ModelOptions
from halfstep.console import note, progress
from halfstep.errors import HalfstepError
from halfstep.tasks.gallery import Gallery
from halfstep.tasks.pipeline import Pipeline, Search
from halfstep.tasks.predict import CAMERAS, Prediction, count_frames, inputs_of, predictions_of


class Predictor:
    """Draws each prediction into the folder `out`, if there is one."""

    def __init__(self, model: ModelOptions, sources: Sequence[str], out: Path | None) -> None:
        first, *others = sources
        is_camera = not others and first in map(str, CAMERAS) and not os.path.lexists(first)
        self._inputs = inputs_of(int(first) if is_camera else sources)
        definition, make_engine = model.for_images()
        self.pipeline = Pipeline(make_engine())
        self.gallery = Gallery(out, [source.name for source in self._inputs]) if out else None
        if not definition.names and self.pipeline.heads:
            note("The model has no class names, so classes go by number. Give --names FILE.")

    def run(
        self, search: Search, top: int
    ) -> Generator[tuple[Prediction, Path | None], None, None]:
        """Each prediction with its drawing. Raises for a bad source after those before it."""
        pipeline, gallery = self.pipeline, self.gallery
        failures: list[HalfstepError] = []
        results = predictions_of(pipeline, self._inputs, search, top, failures)
        saved = gallery.save(results) if gallery else ((found, None) for _, found in results)
        with (
            progress("Predicting", count_frames(self._inputs)) as bar,
            closing(results),
            closing(saved),
        ):
            for each in saved:
                yield each
                bar.advance()
        if failures:
            raise failures[0]
