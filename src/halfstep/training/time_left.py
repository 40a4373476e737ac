"""How much longer a run is expected to take."""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from halfstep.training.callbacks import Callback, EvalResult, StepMetrics
from halfstep.training.trainer import Trainer

WARM_UP = 2
"""The first steps also choose kernels and fill caches."""
_WINDOW = 200
_SCORING_COST = 0.4
"""Until an evaluation has been timed: scoring an image, against training on one."""


class TimeLeft(Callback):
    """Sets `StepMetrics.left` from the recent pace. It goes before the callbacks that read that.

    `work` gives the steps, the evaluations and the images in each that are still to come.
    """

    def __init__(self, work: Callable[[], tuple[int, int, int]]) -> None:
        self._work, self._steps, self._clock = work, 0, 0.0
        self._seconds = deque[float](maxlen=_WINDOW)
        """From one step's end to the next, so saving and reporting count. Scoring does not."""
        self._timed_scoring: float | None = None
        self.pace = self.scoring = 0.0
        """Seconds for a step, and for an evaluation."""

    def on_start(self, trainer: Trainer) -> None:
        self._clock = time.monotonic()

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._steps += 1
        if self._steps <= WARM_UP + 1:
            self._seconds.clear()
        self._seconds.append(max(self._clock - before, 1e-6))
        self.pace, (steps, evaluations, images) = fmean(self._seconds), self._work()
        self.scoring = self._timed_scoring or _SCORING_COST * images * self.pace / step.images
        step.left = steps * self.pace + evaluations * self.scoring

    def on_evaluation(self, trainer: Trainer, evaluation: EvalResult) -> None:
        self._timed_scoring = evaluation.seconds
        self._clock += evaluation.seconds
