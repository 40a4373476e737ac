"""Error feedback: what rounding took from one step's gradients is added to the next step's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Residuals:
    """Flat FP32 vectors without the loss scale, by parameter. A pass writes to a draft."""

    def __init__(self) -> None:
        self.kept: dict[Tensor, Tensor] = {}
        self._drafts: dict[Tensor, Tensor] = {}

    def of(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Those to add, and the drafts to fill."""
        for parameter in parameters:
            if parameter not in self.kept:
                self.kept[parameter] = parameter.new_zeros(parameter.numel(), dtype=torch.float32)
            self._drafts[parameter] = torch.empty_like(self.kept[parameter])
        return [self.kept[p] for p in parameters], [self._drafts[p] for p in parameters]

    def keep(self, condition: Tensor | None = None) -> None:
        """Accepts the latest pass; with a condition, only if it holds, which the device decides."""
        for parameter, draft in self._drafts.items():
            before = self.kept[parameter]
            self.kept[parameter] = draft if condition is None else draft.where(condition, before)
        self._drafts = {}

    def load(self, residuals: Mapping[Tensor, Tensor]) -> None:
        self._drafts = {}
        self.kept = {
            parameter: residual.to(parameter.device, torch.float32, copy=True)
            for parameter, residual in residuals.items()
        }
