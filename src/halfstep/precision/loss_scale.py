"""The factor that lifts FP16 gradients out of the range where they flush to zero."""

from dataclasses import dataclass, replace

INITIAL = 2.0**16
FLOOR = 2.0**-16
"""Below 1, because a summed loss can overflow unscaled. Above 0, which would erase gradients."""
CEILING = 2.0**32
GROWTH_INTERVAL = 1000


@dataclass(frozen=True)
class LossScale:
    """Off is a fixed scale of 1. A dynamic one is a power of two, so scaling rounds nothing.

    After `GROWTH_INTERVAL` applied steps in a row it doubles. Only a repair lowers it.
    """

    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0

    @classmethod
    def of(cls, setting: str | float) -> "LossScale":
        if not isinstance(setting, str):
            return cls(setting)
        return cls() if setting == "off" else cls(INITIAL, dynamic=True)

    def after_good_step(self) -> "LossScale":
        if not self.dynamic:
            return self
        if self.good_steps + 1 < GROWTH_INTERVAL:
            return LossScale(self.value, True, self.good_steps + 1)
        return LossScale(min(2 * self.value, CEILING), True)

    def lowered_to(self, value: float) -> "LossScale":
        return self if value >= self.value else replace(self, value=value, good_steps=0)
