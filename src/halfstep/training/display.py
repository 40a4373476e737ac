"""What `train` says on standard error while it runs."""

import time

from halfstep.console import Bar, note, roughly
from halfstep.data.holdout import SPLIT
from halfstep.training.callbacks import Callback, EvalResult, StepMetrics
from halfstep.training.run import Run
from halfstep.training.schedule import describe
from halfstep.training.trainer import Trainer

_STEPS, _FEWEST_STEPS, _SECONDS = 20, 3, 5.0
"""The duration is announced after these steps, or after the fewest if they took these seconds."""


def introduce(run: Run, resume: bool) -> None:
    trainer, recipe = run.trainer, run.trainer.recipe
    parameters = sum(tensor.numel() for tensor in trainer.model.parameters())
    passes = f" in {recipe.subdivisions} passes" if recipe.subdivisions > 1 else ""
    epochs = run.last * recipe.batch / len(run.training)
    if trainer.iteration:
        state = f", resumed after iteration {trainer.iteration}"
    else:
        state = ", from the beginning" if resume else ""
    split = run.held_out.split
    scored = f"held out from them, listed in {run.folder.holdout}" if split == SPLIT else split
    note(f"run        {run.folder.path}{state}")
    note(f"report     {run.folder.report}")
    note(f"model      {run.settings.model}, {parameters:,} parameters, on {trainer.device}")
    if backbone := run.settings.backbone:
        _, height, width = next(iter(trainer.task.definition.graph.inputs.values()))
        note(f"backbone   {backbone}, with an input of {width}x{height}")
    note(
        f"data       {len(run.training):,} images of {len(run.training.names)} classes; "
        f"{len(run.held_out):,} to score on ({scored})"
    )
    of = f"iterations of {recipe.batch} images{passes}"
    if minutes := run.settings.minutes:
        note(f"length     as many {of} as fit in {minutes:g} min")
    else:
        note(f"length     {run.last:,} {of}, {epochs:.2f} epochs")
    if trainer.group.size > 1:
        note(f"ranks      {trainer.parallelism}")
    note(f"rate       {describe(recipe.schedule)}")


class Display(Callback):
    def __init__(self, run: Run, bar: Bar) -> None:
        self._run, self._bar, self._began = run, bar, time.monotonic()
        self._loss: float | None = None
        self._steps, self._announced = 0, False

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        if step.is_first:  # Only now has the plan seen the layers' shapes.
            note(f"precision  {trainer.describe_precision()}")
        self._steps += 1
        spent, left = time.monotonic() - self._began, step.left or 0.0
        enough = _FEWEST_STEPS if spent >= _SECONDS else _STEPS
        if not self._announced and (self._steps >= enough or step.iteration >= self._run.last):
            self._announced = True
            advice = ". --minutes or --epochs sets another length" if left > 3600 else ""
            note(f"time       expected to take about {roughly(spent + left)}{advice}")
        if (loss := step.loss) is not None:
            self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
            status = f"loss {self._loss:.4g}, {trainer.total.images_per_second:,.0f} images/s"
            self._bar(step.iteration, self._run.last, status=status, left=left)

    def on_evaluation(self, trainer: Trainer, evaluation: EvalResult) -> None:
        note(score_line(evaluation))


def score_line(evaluation: EvalResult) -> str:
    label, score = evaluation.headline
    line, training = f"iteration {evaluation.iteration}: {label} {score:.2%}", evaluation.training
    if training.loss is not None:
        line += f"; training loss {training.loss:.4g}"
    if training.accuracy is not None:
        line += f", accuracy {training.accuracy:.2%}"
    return line
