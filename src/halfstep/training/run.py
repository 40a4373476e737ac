"""One run in its folder: begun or resumed, logged, checkpointed, evaluated and written out."""

import json
import math
import time
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from halfstep import __version__
from halfstep.engine.evaluate import Progress, Scores, evaluate
from halfstep.errors import HalfstepError, HalfstepWarning
from halfstep.files import write_atomically
from halfstep.formats.model import Weights
from halfstep.formats.model_file import read_model
from halfstep.formats.records import to_json
from halfstep.network.network import Network
from halfstep.precision.repair import DivergenceError
from halfstep.training.checkpoint import Checkpoint, write_checkpoint
from halfstep.training.interruption import Interrupted
from halfstep.training.loop import Step, training
from halfstep.training.request import Request
from halfstep.training.run_folder import RunFolder
from halfstep.training.run_log import RunLog
from halfstep.training.start import Start, begin, checkpoint_in, take_up
from halfstep.training.tally import Tally

_CHECKPOINT_SECONDS = 30
_CHECKPOINT_SHARE = 0.02
"""The most of a run's time that checkpoints may take, unless the user spaces them."""


@dataclass(frozen=True)
class Evaluation:
    iteration: int
    scores: Scores
    training: Tally
    """Of the steps since the evaluation before."""


@contextmanager
def open_run(
    folder: RunFolder,
    settings: Mapping[str, Any],
    device: torch.device,
    *,
    resume: bool = False,
    graph: bool = False,
) -> Iterator["Run"]:
    """Holds the folder for a new run, or with `resume` for the one in it, if there is one.

    `settings` are the fields of a `Request` that the user gave.
    """
    with folder.locked():
        checkpoint = checkpoint_in(folder, resume)
        if checkpoint is None:
            start, tallies = begin(Request(**settings), device, graph), [Tally(), Tally()]
            # Before any other file, so that a folder is either empty or can be resumed.
            _write_checkpoint(folder, start, tallies)
        else:
            request = Request.resuming(checkpoint.state["request"], settings)
            start = take_up(checkpoint, request, device, graph)
            tallies = [Tally(**tally) for tally in checkpoint.state["tallies"]]
            folder.tidy_checkpoints(checkpoint.iteration)
        del checkpoint  # It holds a copy of every tensor.
        with RunLog(folder.log, start.learner.iteration, _facts(start)) as log:
            yield Run(folder, start, log, *tallies)


class Run:
    def __init__(
        self, folder: RunFolder, start: Start, log: RunLog, whole: Tally, recent: Tally
    ) -> None:
        self.folder, self.start, self.learner = folder, start, start.learner
        self.whole = whole
        """The sums of all steps."""
        self._recent = recent
        self._log = log
        self._recorded_plan: object = None
        self._saved_at = self.learner.iteration
        self._save_by = time.monotonic() + _CHECKPOINT_SECONDS

    def train(self) -> Generator[Step | Evaluation, None, None]:
        """Trains to the last iteration, telling what happens."""
        last, spacing = self.start.last, self.start.request.evaluate_every
        if spacing is None:
            spacing = min(max(math.ceil(last / 5), 100), 5000)
        with training(self.learner, self.start.training, last) as steps:
            try:
                for step in steps:
                    self._record(step)
                    yield step
                    if spacing and step.iteration % spacing == 0 and step.iteration < last:
                        yield self._evaluate(self.learner.network.weights())
                    if self._checkpoint_is_due():
                        self._save()
            except DivergenceError as error:
                self._log.write("stop", self.learner.iteration + 1, reason=str(error))
                raise HalfstepError(
                    f"iteration {self.learner.iteration + 1}: {error} The last good checkpoint is "
                    f"{self.folder.checkpoint(self._saved_at)}, and --resume goes on from it."
                ) from None
            except (Interrupted, HalfstepError) as stop:
                self._save()
                self._log.write("stop", self.learner.iteration, reason=str(stop))
                raise
            self._save()

    def finish(self, progress: Progress | None = None) -> Evaluation:
        """Writes the model's files, and scores the weights as they are stored there."""
        network, precision = self.learner.network, self.start.request.save_precision
        network.save(self.folder.model, precision)
        if network.definition.layout:
            network.save(self.folder.caffemodel, "fp16" if precision == "fp16" else "fp32")
        else:
            _write_darknet_files(self.folder, network)
        evaluation = self._evaluate(read_model(self.folder.model)[1], progress)
        self._log.write("end", self.learner.iteration, training=self.whole.as_json())
        return evaluation

    def _record(self, step: Step) -> None:
        self.whole.add(step)
        self._recent.add(step)
        lesson = step.lesson
        for repair in lesson.result.repairs:
            self._log.write("repair", step.iteration, **repair.as_json())
        if lesson.skipped:
            self._log.write("skip", step.iteration, files=lesson.skipped)
        self._record_plan()
        self._log.write(
            "step",
            step.iteration,
            loss=lesson.loss,
            rate=lesson.rate,
            scale=lesson.result.scale,
            images=lesson.images,
            correct=lesson.correct,
            size=lesson.size,
            seconds=round(step.seconds, 6),
            waited=round(step.waited, 6),
        )

    def _record_plan(self) -> None:
        plan = self.learner.stepper.plan
        if plan is not self._recorded_plan:
            self._recorded_plan = plan
            write_atomically(self.folder.plan, json.dumps(plan.as_json(), indent=2) + "\n")
            self._log.write("plan", self.learner.iteration, plan=plan.as_json())

    def _evaluate(self, weights: Weights, progress: Progress | None = None) -> Evaluation:
        held_out = self.start.held_out
        scores = evaluate(self.learner.engine(weights), held_out, progress=progress)
        evaluation = Evaluation(self.learner.iteration, scores, self._recent)
        self._recent = Tally()
        self._log.write(
            "evaluation",
            evaluation.iteration,
            split=held_out.split,
            metrics=scores.as_json(),
            training=evaluation.training.as_json(),
        )
        return evaluation

    def _checkpoint_is_due(self) -> bool:
        if spacing := self.start.request.checkpoint_every:
            return self.learner.iteration % spacing == 0
        return time.monotonic() >= self._save_by

    def _save(self) -> None:
        if self._saved_at == self.learner.iteration:
            return
        began = time.monotonic()
        self._log.sync()
        _write_checkpoint(self.folder, self.start, [self.whole, self._recent])
        self._saved_at, now = self.learner.iteration, time.monotonic()
        self._save_by = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)


def _write_checkpoint(folder: RunFolder, start: Start, tallies: list[Tally]) -> None:
    learner, network = start.learner, start.learner.network
    state = {
        "request": asdict(start.request),
        "images": len(start.training),
        "fresh": sorted(network.fresh),
        "tallies": [asdict(tally) for tally in tallies],
        "learner": learner.state(),
    }
    checkpoint = Checkpoint(network.definition, network.weights(), learner.iteration, state)
    write_checkpoint(folder.checkpoint(learner.iteration), checkpoint)
    folder.tidy_checkpoints(learner.iteration)


def _write_darknet_files(folder: RunFolder, network: Network) -> None:
    """They are an extra, so what a .cfg cannot say about a model from elsewhere is no news."""
    cfg, weights, names = folder.darknet_files
    try:
        with warnings.catch_warnings(action="ignore", category=HalfstepWarning):
            network.save(cfg)
    except HalfstepError:
        return
    network.save(weights)
    write_atomically(names, "".join(f"{name}\n" for name in network.definition.names))


def _facts(start: Start) -> dict[str, Any]:
    """What the log records each time the run is started."""
    return {
        "time": round(time.time()),
        "halfstep": __version__,
        "torch": torch.__version__,
        "device": str(start.learner.device),
        "threads": torch.get_num_threads(),
        "request": asdict(start.request),
        "iterations": start.last,
        "recipe": to_json(start.learner.recipe),
        "names": start.training.names,
        "images": {"training": len(start.training), "held_out": len(start.held_out)},
    }
