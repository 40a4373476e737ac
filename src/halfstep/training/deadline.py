"""`--minutes`: a run's length, fitted again and again to the time that it has left."""

import time
from collections.abc import Callable

from halfstep.training.callbacks import Callback, StepMetrics
from halfstep.training.time_left import WARM_UP, TimeLeft
from halfstep.training.trainer import Trainer

ENDLESS = 10**9
"""More iterations than any time holds."""
_RESERVED_SECONDS, _RESERVED_SHARE = 6.0, 0.1
"""For what the run cannot time: starting Python, and writing its files. The less of the two."""


class Deadline(Callback):
    """Calls `refit` with the iteration to end on. It goes after `estimate`.

    The clock `began` by `time.monotonic`. `work` is that of the estimate.
    """

    def __init__(
        self,
        minutes: float,
        began: float,
        estimate: TimeLeft,
        work: Callable[[], tuple[int, int, int]],
        refit: Callable[[int], None],
    ) -> None:
        seconds = 60 * minutes
        self._end = began + seconds - min(_RESERVED_SECONDS, _RESERVED_SHARE * seconds)
        self._estimate, self._work, self._refit = estimate, work, refit
        self._first, self._due, self._last = 0, 0, ENDLESS

    def on_start(self, trainer: Trainer) -> None:
        self._first = trainer.iteration

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        done, left = step.iteration, max(self._end - time.monotonic(), 0.0)
        if self._due <= done < self._last:
            (planned, evaluations, _), scoring = self._work(), self._estimate.scoring
            # All evaluations but the last come with the steps, and would go with them.
            pace = self._estimate.pace + (evaluations - 1) * scoring / max(planned, 1)
            steps, taken = int((left - scoring) / pace), done - self._first
            # The schedule must reach its end, and the first steps say little about the others.
            steps = max(steps, 2 if taken <= WARM_UP and left else 1)
            # The ranks' clocks differ, so that of the first decides.
            self._last = trainer.group.broadcast(done + steps)
            # Often while the pace is new, and again as the end comes near.
            self._due = done + min(taken // 4, (self._last - done) // 20)
            self._refit(self._last)
        step.left, step.last = left, self._last
        trainer.should_stop |= done >= self._last
