"""A trained model that is tried on uploaded photographs, as `halfstep predict` would run it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from halfstep.commands.model_options import ModelOptions
from halfstep.data.images import image_from_bytes
from halfstep.tasks.pipeline import Frame, Pipeline, Search
from halfstep.tasks.predict import predictions
from halfstep.ui.pictures import MOST_BOXES, Mark, jpeg_of

LOWEST_THRESHOLD = 0.01
"""NMS drops a box only for a better one, so the page can apply any higher threshold by itself."""
_SIDE, _TOP = 1280, 5


@dataclass(frozen=True)
class Trial:
    jpeg: bytes
    detects: bool
    marks: list[Mark]
    """Best first."""


class ModelView:
    def __init__(self, path: str) -> None:
        self._pipeline = Pipeline(ModelOptions(path).for_images()[1]())

    def predict(self, encoded: bytes, name: str) -> Trial:
        pipeline = self._pipeline
        decode = partial(image_from_bytes, encoded, name, bit_depth=pipeline.bit_depth)
        job = partial(Frame, name, decode(pipeline.channels))
        ((frame, found),) = predictions(pipeline, [job], Search(threshold=LOWEST_THRESHOLD), _TOP)
        size = np.array(frame.size[::-1] * 2)
        marks = [Mark(each.class_id, each.name, None, each.score) for each in found.classes] + [
            Mark(each.class_id, each.name, tuple((each.box / size).tolist()), each.score)
            for each in found.detections[:MOST_BOXES]
        ]
        shown = frame.image if pipeline.channels == 3 else decode(3)
        return Trial(jpeg_of(shown, _SIDE), bool(pipeline.heads), marks)
