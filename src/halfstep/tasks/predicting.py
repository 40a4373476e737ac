"""`predict` and `stream`, which engines and sessions share. OpenCV loads at their first use."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfstep.tasks.pipeline import Runner
    from halfstep.tasks.predict import Prediction, Sources


class Predicting:
    def predict(
        self,
        sources: Sources,
        *,
        threshold: float = 0.25,
        overlap: float | None = None,
        top: int = 5,
        bgr: bool = False,
    ) -> list[Prediction]:
        """Boxes or classes for each image, and for each frame of each video.

        Args:
            sources: Images, videos, folders of them or uint8 arrays. Or the index of a camera,
                which takes one picture.
            threshold: A detector keeps the boxes that score more.
            overlap: It drops a box that overlaps a better one of its class by more. By default
                the model's own, else 0.45.
            top: How many classes a classifier gives.
            bgr: Whether arrays have OpenCV's order of channels: those given, and those drawn.
        """
        from halfstep.tasks.pipeline import Search
        from halfstep.tasks.predict import predict

        search = Search(threshold=threshold, overlap=overlap)
        return predict(self._runner(), sources, search, top, bgr)

    def stream(
        self,
        sources: Sources,
        *,
        threshold: float = 0.25,
        overlap: float | None = None,
        top: int = 5,
        bgr: bool = False,
    ) -> Generator[Prediction, None, None]:
        """As `predict`, one at a time, so that a video of any length fits in memory.

        A camera runs until the loop is left. It and a generator of frames are not read ahead.
        """
        from halfstep.tasks.pipeline import Search
        from halfstep.tasks.predict import stream

        search = Search(threshold=threshold, overlap=overlap)
        return stream(self._runner(), sources, search, top, bgr)

    def _runner(self) -> Runner:
        raise NotImplementedError
