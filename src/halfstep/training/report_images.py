"""A few held-out images, and what the network in training sees in them, for the run's report."""

from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.images import with_channels
from halfstep.data.samples import DataSet, DetectionSet, images_of
from halfstep.detection.boxes import corners
from halfstep.errors import HalfstepError
from halfstep.tasks.analysis import thumbnail
from halfstep.tasks.pipeline import Frame, Pipeline, Search
from halfstep.tasks.predict import predictions
from halfstep.training.trainer import Trainer

_DETECTOR_IMAGES, _CLASSIFIER_IMAGES = 6, 12
_DETECTOR_SIDE, _CLASSIFIER_SIDE = 400, 160
_MOST_BOXES = 100
_GOLDEN = 0.618034


class ReportImages:
    """The same images in every run on the same data, so that runs can be compared on them."""

    def __init__(self, trainer: Trainer, dataset: DataSet) -> None:
        # One image at a time needs less memory than any training pass.
        self._pipeline, self._dataset = Pipeline(trainer.eval_mode(), 1, dataset), dataset
        detects = isinstance(dataset, DetectionSet)
        count = min(_DETECTOR_IMAGES if detects else _CLASSIFIER_IMAGES, len(dataset))
        self._side = _DETECTOR_SIDE if detects else _CLASSIFIER_SIDE
        # Spread over the set, but not evenly, which could meet the same class every time.
        share = len(dataset) / count
        self._indices = [int(at * share) + int(at * _GOLDEN % 1 * share) for at in range(count)]

    def pictures(self) -> list[dict[str, Any]]:
        """Each image as a small JPEG, with its labels."""
        return [
            {"index": index, "source": Path(frame.source).name, "truth": self._truth(index)}
            | asdict(thumbnail(frame.image, self._side))
            for index, frame in self._frames().items()
        ]

    def predictions(self) -> list[dict[str, Any]]:
        frames, found = self._frames(), []
        jobs = [partial(frames.get, index) for index in frames]
        results = list(predictions(self._pipeline, jobs, Search(), top=3))
        for index, (frame, prediction) in zip(frames, results, strict=True):
            size = np.array(frame.size[::-1] * 2)
            rows = [[each.class_id, each.score] for each in prediction.classes] + [
                [each.class_id, each.score, *(each.box / size).tolist()]
                for each in prediction.detections[:_MOST_BOXES]
            ]
            finite = [_rounded(row) for row in rows if np.isfinite(row).all()]
            found.append({"index": index, "found": finite})
        return found

    def _frames(self) -> dict[int, Frame]:
        images, frames, pipeline = images_of(self._dataset), {}, self._pipeline
        for index in self._indices:
            if isinstance(source := images[index], np.ndarray):
                frames[index] = Frame(f"image {index}", with_channels(source, pipeline.channels))
                continue
            with suppress(HalfstepError):  # The evaluation names it.
                frames[index] = pipeline.file_job(source)()
        return frames

    def _truth(self, index: int) -> list[list[float]]:
        if not isinstance(self._dataset, DetectionSet):
            return [[int(self._dataset.labels[index])]]
        sample = self._dataset.samples[index]
        rows = zip(sample.classes.tolist(), corners(sample.boxes).tolist(), strict=True)
        return [_rounded([label, *box]) for label, box in rows][:_MOST_BOXES]


def _rounded(row: list[float]) -> list[float]:
    return [round(value, 4) for value in row]
