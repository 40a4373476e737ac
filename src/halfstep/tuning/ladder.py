"""The plans of one precision, from the boldest to the most careful."""

import glob
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from halfstep.policy import Policy, Rule

_KEPT = 0.4
"""The share of its error that a plan leaves to the next."""
_RUNGS = 10
_LEAST_GAIN = 0.1
"""Of the mean. Even a layer that gains nothing is not free to widen: its values are converted."""


@dataclass(frozen=True)
class Ladder:
    base: Policy
    errors: Mapping[str, float]
    """What each layer adds to the squared error in this precision."""
    gains: Mapping[str, float]
    """The seconds or bytes that it saves each layer."""
    wider: Mapping[str, str]
    """What each layer may run in instead. One that is absent may not."""
    first: tuple[str, ...] = ()
    """The layers that are widened from the start."""

    def __iter__(self) -> Iterator[Policy]:
        """Each step widens the layers with the most error for what they save."""
        overflowing = [name for name, error in self.errors.items() if not math.isfinite(error)]
        widened = [
            name for name in dict.fromkeys([*self.first, *overflowing]) if name in self.wider
        ]
        floor = _LEAST_GAIN * sum(map(abs, self.gains.values())) / max(len(self.gains), 1) or 1.0
        waiting = sorted(
            (name for name in self.errors if name in self.wider and name not in widened),
            key=lambda name: self.errors[name] / max(self.gains.get(name, 0.0), floor),
        )
        for _ in range(_RUNGS):
            rules = [Rule(match=glob.escape(x), forward_type=self.wider[x]) for x in widened]
            yield replace(self.base, rules=rules)
            goal = _KEPT * sum(map(self.errors.__getitem__, waiting))
            while sum(map(self.errors.__getitem__, waiting)) > goal:
                widened.append(waiting.pop())
            if not waiting or not goal:
                return
