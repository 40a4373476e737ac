"""The one schedule that watches the loss."""

import math
from dataclasses import dataclass, field

from halfstep.recipe import Schedule


@dataclass
class Plateau:
    """Cuts the rate once the smoothed loss has set no record for the next of `schedule.steps`."""

    cuts: int = 0
    lowest: float | None = None
    last_event: int = 0
    """The iteration, counted from 0, of the latest record or cut."""
    recent: list[float] = field(default_factory=list)

    def factor(self, schedule: Schedule) -> float:
        return math.prod(schedule.scales[: self.cuts])

    def follow(self, schedule: Schedule, update: int, loss: float) -> None:
        if schedule.policy != "plateau":
            return
        self.recent = [*self.recent, loss][-schedule.smoothing :]
        smoothed = sum(self.recent) / len(self.recent)
        if self.lowest is None or smoothed < self.lowest:
            self.lowest, self.last_event = smoothed, update - 1
        if (
            self.cuts < len(schedule.steps)
            and update >= self.last_event + schedule.steps[self.cuts]
        ):
            self.cuts, self.last_event = self.cuts + 1, update
