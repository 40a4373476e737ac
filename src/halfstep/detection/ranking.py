"""Precision, recall and F1 at every threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Ranking:
    """Scored answers, best first."""

    scores: NDArray[np.float32]
    hits: NDArray[np.bool_]
    """Which of them are right."""
    truths: int
    """How many right answers there are to give."""

    @classmethod
    def of(cls, scores: NDArray[np.float32], hits: NDArray[np.bool_], truths: int) -> Self:
        """From any order. Scores that are not finite are no answers."""
        order = np.argsort(-scores, kind="stable")
        order = order[np.isfinite(scores[order])]
        return cls(scores[order], hits[order], truths)

    @classmethod
    def pooled(cls, parts: Sequence["Ranking"]) -> Self:
        scores, hits = zip(*((part.scores, part.hits) for part in parts), strict=True)
        return cls.of(np.concatenate(scores), np.concatenate(hits), sum(x.truths for x in parts))

    def above(self, thresholds: NDArray[Any]) -> tuple[Values, Values, Values]:
        """The precision, recall and F1 of the answers that score more than each threshold."""
        return self._of_first(np.searchsorted(-self.scores, -thresholds.astype(np.float32)))

    def precisions(self, steps: int) -> Values:
        """The best precision at a recall of at least 0, 1 / steps, ... 1; 0 past the highest."""
        precision, recall, _ = self._of_first(self._cuts())
        envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        return envelope[np.searchsorted(recall, np.arange(steps + 1) / steps)]

    def best(self, floor: float | None = None) -> tuple[float | None, float]:
        """The threshold with the highest F1, and that F1. None if no answer is right.

        It is a short decimal midway between two scores. Answers under `floor` were never listed.
        """
        if not self.hits.any():
            return None, 0.0
        cuts = self._cuts()
        f1 = self._of_first(cuts)[2]
        kept = cuts[f1.argmax()]
        high = self.scores[kept - 1]
        lowest = floor if floor is not None else 0 if high > 0 else 2 * high - 1
        low = self.scores[kept] if kept < len(self.scores) else np.float32(lowest)
        rounded = (round((float(low) + float(high)) / 2, digits) for digits in range(2, 46))
        threshold = next((x for x in rounded if low <= np.float32(x) < high), float(low))
        return threshold, float(f1.max())

    def _cuts(self) -> NDArray[np.intp]:
        """The numbers of answers that some threshold keeps: none can part equal scores."""
        return np.flatnonzero(np.diff(self.scores, append=-np.inf)) + 1

    def _of_first(self, kept: NDArray[np.intp]) -> tuple[Values, Values, Values]:
        right = np.append(0, self.hits.cumsum())[kept]
        wholes = kept, self.truths, (kept + self.truths) / 2
        precision, recall, f1 = (right / np.maximum(whole, 0.5) for whole in wholes)
        return precision, recall, f1
