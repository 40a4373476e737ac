"""One batch's forward and backward passes, which can be run again from the same start."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.errors import HalfstepError
from halfstep.precision.company import Company
from halfstep.precision.judge import Judge, Outcome
from halfstep.precision.outsiders import Outsiders
from halfstep.precision.probe import Origin, Probe
from halfstep.precision.ranks import Ranks
from halfstep.precision.storage import WIDE
from halfstep.precision.tf32 import tf32

Closure = Callable[[], Tensor]


@dataclass(frozen=True)
class Findings:
    """What a watched pass showed, over all ranks."""

    outcome: Outcome
    origin: Origin | None
    rank: int | None
    peaks: dict[tuple[str | None, str], float]
    fp16_gradient: tuple[float, str | None]


class Batch:
    def __init__(
        self,
        closures: Sequence[Closure],
        parameters: list[Tensor],
        company: Company,
        ranks: Ranks,
        judge: Judge,
        unscales: bool,
    ) -> None:
        self.closures, self.parameters = closures, parameters
        self.company, self.ranks, self.judge = company, ranks, judge
        self.unscales = unscales
        """False where gradients are in 16 bits, and must stay scaled until they are widened."""
        self.outsiders = Outsiders(parameters)
        self._runtime, self._rollback = company.runtime, company.rollback

    def run(self, scale: float) -> Outcome:
        """Leaves the gradient of the mean loss in the parameters."""
        return self._judge(self._passes(scale), scale)

    def explore(self, scale: float) -> Outcome:
        """As `run`, and finds out what else the closures touch."""
        with self.company.discovering():
            return self._judge(self._passes(scale, follows=True), scale)

    def replay(self, scale: float) -> Findings:
        self._rollback.restore()
        company, plans = self.company, len(self.company.runtimes)
        probe = Probe(nn.ModuleList([self._runtime.model, *company.guests]), company.layers)
        with company.discovering(), probe.watching():
            loss = self._passes(scale, probe, follows=True)
        # Batch norm's kernel changes its statistics without returning them.
        origin = (
            probe.origin_of([loss])
            or probe.origin_of(self._rollback.statistics())
            or probe.origin_of([*self.gradients(), *_gradients_of(self.outsiders.parameters)])
            or probe.likeliest
        )
        outcome = self._judge(loss, scale)
        if any(self.ranks.gather(len(company.runtimes) > plans)):
            return self.replay(scale)  # This probe did not know the new model's layers.

        reports = self.ranks.gather((origin, probe.peaks, probe.fp16_gradient))
        origins = [(each, rank) for rank, (each, _, _) in enumerate(reports) if each is not None]
        origin, rank = min(origins, key=_blame, default=(None, None))
        peaks: dict[tuple[str | None, str], float] = defaultdict(float)
        for _, theirs, _ in reports:
            peaks.update({key: max(peak, peaks[key]) for key, peak in theirs.items()})
        gradient = max((each for _, _, each in reports), key=lambda found: found[0])
        return Findings(outcome, origin, rank if len(reports) > 1 else None, peaks, gradient)

    def gradients(self) -> list[Tensor]:
        return _gradients_of(self.parameters)

    def clear_gradients(self) -> None:
        for parameter in (*self.parameters, *self.outsiders.parameters):
            parameter.grad = None

    def _passes(self, scale: float, probe: Probe | None = None, follows: bool = False) -> Tensor:
        self.outsiders.set_aside(self.company.parameters)
        self.clear_gradients()
        count, losses = len(self.closures), []
        on_card = self._runtime.device.type == "cuda"
        with torch.enable_grad(), tf32(self._runtime.plan.tf32) if on_card else nullcontext():
            for index, closure in enumerate(self.closures):
                if probe is not None:
                    probe.start_closure(index)
                with self.ranks.accumulating() if index + 1 < count else nullcontext():
                    loss = _checked(closure())
                    if follows:
                        self.company.follow(loss)
                        self.outsiders.set_aside(self.company.parameters, probe is not None)
                    with self.ranks.on_trial(scale):
                        _backward(loss, scale / count)
                losses.append(loss.detach())
        return losses[0] if count == 1 else torch.stack(losses).mean()

    def _judge(self, loss: Tensor, scale: float) -> Outcome:
        own, others = self.gradients(), _gradients_of(self.outsiders.parameters)
        gradients = (own, others) if self.unscales else ([], own + others)
        return self.judge.outcome(loss, scale, self._rollback.statistics(), *gradients)


def _blame(found: tuple[Origin, int]) -> tuple[Any, ...]:
    origin, rank = found
    return not origin.in_data, origin.direction != "forward", origin.source, origin.order, rank


def _gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """As dense real tensors that share the gradients' memory."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    return [_dense(g) if g.is_sparse or g.is_complex() else g for g in gradients]


def _dense(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else torch.view_as_real(gradient)


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise HalfstepError(f"the closure returned {found}. Return the loss as a scalar tensor.")
    if not loss.requires_grad:
        raise HalfstepError(
            "the closure's loss does not depend on any trainable weight. Call the model inside "
            "the closure, and return the loss without detach() or no_grad()."
        )
    return WIDE(loss.reshape(()) if loss.dim() else loss)


def _backward(loss: Tensor, factor: float) -> None:
    try:
        # Autocast around the step would also narrow the operations of the backward pass.
        if torch.is_autocast_enabled(loss.device.type):
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward(torch.full_like(loss, factor))
        else:
            loss.backward(torch.full_like(loss, factor))
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise HalfstepError(
            "the loss's graph has already been used for a backward pass. Run the whole forward "
            "pass inside the closure, and leave backward() to the step."
        ) from error
