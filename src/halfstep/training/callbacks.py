"""The hooks of the training loop, the metrics that they get, and evaluating and saving."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from halfstep.data.loader import Batch
from halfstep.data.samples import DataSet
from halfstep.errors import HalfstepError, counted, warn
from halfstep.formats.model import Weights
from halfstep.precision.repair import DivergenceError
from halfstep.precision.stepper import StepResult
from halfstep.report.meters import Meters
from halfstep.signals import Interrupted
from halfstep.tasks.evaluate import Progress, Scores, Scoring, evaluate
from halfstep.training.datasets import readable

if TYPE_CHECKING:
    from halfstep.training.trainer import Trainer

Reason = Literal["step", "interrupt", "error", "end"]


@dataclass
class StepMetrics:
    """Loss, accuracy and timing of one training step."""

    iteration: int
    """Counted from 1."""
    result: StepResult
    lr: float
    images: int
    """Of all ranks."""
    size: tuple[int, int]
    batch: Batch = field(repr=False)
    """This rank's part of it."""
    loss: float | None = None
    """Per image, as Darknet prints it. None for a batch that was skipped."""
    correct: int | None = None
    """Of a classifier, before the update. `fit` adds up those of the ranks."""
    skipped: tuple[str, ...] = ()
    """The files for which the batch was skipped."""
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """`LossOutput.outputs` of the last pass, still on the device."""

    # `fit` sets the rest.
    is_first: bool = False
    save_requested: bool = False
    """By a signal."""
    seconds: float = 0.0
    waited: float = 0.0
    """The part of `seconds` spent waiting for the batch."""
    network: float = 0.0
    """The part of `seconds` spent waiting for the other ranks."""
    sent: int = 0
    """Bytes of gradients, by this rank."""
    left: float | None = None
    """The seconds that the run is expected to take from here, if something estimates them."""
    last: int | None = None
    """The iteration that the run is expected to end on, if the clock decides that."""

    def as_record(self) -> dict[str, Any]:
        """The keys of the log's `step` record."""
        record = {
            "loss": self.loss,
            "rate": self.lr,
            "scale": self.result.scale,
            "images": self.images,
            "correct": self.correct,
            "size": self.size,
            "seconds": round(self.seconds, 6),
            "waited": round(self.waited, 6),
        }
        if self.sent:
            record |= {"sent": self.sent, "network": round(self.network, 6)}
        if self.last is not None:
            record["last"] = self.last
        return record if self.left is None else record | {"left": round(self.left, 1)}


@dataclass(frozen=True)
class EvalResult:
    iteration: int
    seconds: float
    training: Meters
    """Of the steps since the evaluation before."""
    headline: tuple[str, float]
    """The main metric's name and value."""
    metrics: dict[str, Any]
    scores: Scores | None = None
    """What `metrics` was made from. A Caffe net's own outputs have none."""
    left_out: Sequence[str] = ()
    """What is wrong with each image that could not be scored."""


class Callback:
    """Hooks run in the order of `Trainer.callbacks`; `on_error` and `on_end` in reverse."""

    def on_start(self, trainer: Trainer) -> None: ...

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None: ...

    def on_evaluation(self, trainer: Trainer, evaluation: EvalResult) -> None: ...

    def before_save(self, trainer: Trainer) -> None: ...

    def after_save(
        self, trainer: Trainer, paths: Sequence[Path], stored: str, seconds: float
    ) -> None: ...

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        """In place of `on_end`. It may raise an error that says more."""

    def on_end(self, trainer: Trainer) -> None: ...


class Evaluator(Callback):
    """Scores the model every `every` iterations before `until`, and calls `on_evaluation`."""

    def __init__(
        self, dataset: DataSet, every: int = 0, scoring: Scoring | None = None, until: float = inf
    ) -> None:
        self.dataset, self.every, self.scoring, self.until = dataset, every, scoring, until
        self._left_out: list[str] = []

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        if self.every and step.iteration % self.every == 0 and step.iteration < self.until:
            self.evaluate(trainer)

    def evaluate(
        self, trainer: Trainer, weights: Weights | None = None, progress: Progress | None = None
    ) -> EvalResult:
        began = time.monotonic()
        scores = self.score(trainer, weights, progress)
        return trainer.evaluated(began, scores.headline, scores.as_json(), scores, self._left_out)

    def score(
        self, trainer: Trainer, weights: Weights | None = None, progress: Progress | None = None
    ) -> Scores:
        """Leaves out images that can no longer be read: they must not cost the run."""
        engine, self._left_out = trainer.engine(weights), []
        try:
            return evaluate(engine, self.dataset, self.scoring, progress, trainer.group)
        except HalfstepError as error:
            depth = trainer.task.definition.preprocessing.bit_depth
            rest, self._left_out = readable(self.dataset, depth)
            if not self._left_out or not len(rest):
                raise
            warn(f"{error} The score leaves out {counted(len(self._left_out), 'such image')}.")
        return evaluate(engine, rest, self.scoring, progress, trainer.group)


class Checkpointer(Callback):
    """Saves however training ends, except in divergence: then it names the last good save."""

    counts_from = 1
    """The number of the first iteration, in messages."""

    def save(self, trainer: Trainer, reason: Reason) -> None:
        """Called on every rank. After an "error", the other ranks may be anywhere."""
        raise NotImplementedError

    def is_due(self, trainer: Trainer) -> bool:
        raise NotImplementedError

    def after_divergence(self, trainer: Trainer) -> str:
        """Tells the user where to go on from. Called on rank 0."""
        raise NotImplementedError

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        if self.is_due(trainer) or step.save_requested:
            self.save(trainer, "step")

    def on_error(self, trainer: Trainer, error: BaseException) -> None:
        if isinstance(error, DivergenceError):
            if trainer.group.is_main:
                at, advice = trainer.iteration + self.counts_from, self.after_divergence(trainer)
                raise HalfstepError(f"iteration {at}: {error} {advice}") from None
        elif isinstance(error, Interrupted | HalfstepError | BrokenPipeError):
            self.save(trainer, "interrupt" if isinstance(error, Interrupted) else "error")

    def on_end(self, trainer: Trainer) -> None:
        self.save(trainer, "end")
