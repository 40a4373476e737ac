"""`halfstep train`: one run in its folder, from its first checkpoint to its model files."""

import math
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from halfstep.data.holdout import write_record
from halfstep.data.names import write_names
from halfstep.devices import out_of_memory_as
from halfstep.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from halfstep.errors import HalfstepError, HalfstepWarning, warn
from halfstep.files import WriteError, replacing
from halfstep.formats.model import Weights
from halfstep.formats.model_file import read_model
from halfstep.network.network import Network
from halfstep.replaced_files import Keeper
from halfstep.report.meters import Meters
from halfstep.tasks.evaluate import Progress
from halfstep.training.best import BestModel
from halfstep.training.callbacks import Callback, Checkpointer, EvalResult, Evaluator, Reason
from halfstep.training.checkpoint import Checkpoint, write_checkpoint
from halfstep.training.deadline import ENDLESS, Deadline
from halfstep.training.logger import Logger
from halfstep.training.parallel import Parallelism
from halfstep.training.run_folder import RunFolder, default_folder
from halfstep.training.schedule import rescaled
from halfstep.training.start_or_resume import TrainOptions, new_run, resumed_run
from halfstep.training.time_left import TimeLeft
from halfstep.training.trainer import Trainer
from halfstep.training.user_module import UserModule, save_module

_FOR_RANKS = ("compress", "compress_clip", "error_feedback", "bucket_mb")
"""The options that are fields of `Parallelism`, in its order."""
_CHECKPOINT_SECONDS = 30
_CHECKPOINT_SHARE = 0.02
"""The most of a run's time that checkpoints may take, unless the user spaces them."""


@contextmanager
def open_run(
    out: Path | None,
    given: Mapping[str, Any],
    device: torch.device,
    *,
    resume: bool = False,
    graph: bool = False,
    group: ProcessGroup = SINGLE_PROCESS,
    module: UserModule | None = None,
) -> Iterator["Run"]:
    """Holds the folder `out` for a new run, or with `resume` for the one in it, if there is one.

    `given` are the fields of `TrainOptions` that the user gave. A `module` takes the place of the
    model's file. Only rank 0 of `group` touches the folder, so the ranks need no file system in
    common.
    """
    for name in _FOR_RANKS if group.size == 1 else ():
        if name in given:
            warn(f"--{name.replace('_', '-')} has no effect on one process. See --nproc.")
    resume = resume or group.restarted
    folder = RunFolder(out) if out else default_folder(Path(given["model"]).stem, resume=resume)
    with ExitStack() as stack:
        if group.is_main:
            stack.enter_context(folder.locked())
        stack.enter_context(out_of_memory_as())
        run = Run(folder, given, device, resume, graph, group, module)
        if group.is_main:
            request, sets = asdict(run.settings), (run.training, run.held_out)
            stack.enter_context(Logger(folder, run.trainer, request, *sets, run.last))
        yield run


class Run(Checkpointer):
    """A trainer and its data. As a callback, it keeps the folder's checkpoints and best model."""

    def __init__(
        self,
        folder: RunFolder,
        given: Mapping[str, Any],
        device: torch.device,
        resume: bool,
        graph: bool,
        group: ProcessGroup,
        module: UserModule | None = None,
    ) -> None:
        self._began = time.monotonic()
        checkpoint = group.broadcast(folder.checkpoint_to_resume(resume) if group.is_main else None)
        request = checkpoint.state["request"] if checkpoint else None
        settings = TrainOptions.resuming(request, given) if request else TrainOptions(**given)
        model: Any
        task = None
        if module:
            model = module.module
            task, self.training, self.held_out = module.start(settings, checkpoint)
        elif checkpoint:
            model, self.training, self.held_out = resumed_run(settings, checkpoint)
        else:
            model, self.training, self.held_out = new_run(settings)
        self.folder, self.settings, recipe = folder, settings, (task or model).definition.recipe
        self.last = settings.length(recipe, len(self.training))
        """The iteration to stop after."""
        self._written, self._minutes = recipe, settings.minutes
        if checkpoint and request:
            self._began -= checkpoint.state.get(
                "seconds", checkpoint.state["tallies"][0]["seconds"]
            )
            if settings.minutes:
                self.last = max(checkpoint.state.get("last", 0), checkpoint.iteration)
                if self.last == checkpoint.iteration and settings.minutes == request.get("minutes"):
                    self._minutes = None  # It has had its time.
        compression = (getattr(settings, name) for name in _FOR_RANKS)
        self.trainer = trainer = Trainer(
            model,
            rescaled(recipe, self.last),
            settings.precision,
            device,
            task=task,
            seed=settings.seed,
            graph=graph,
            parallelism=Parallelism(group, "halfstep", *compression),
        )
        if checkpoint:
            trainer.load_state_dict(checkpoint.state["learner"], checkpoint.iteration)
            trainer.total, trainer.recent = (Meters(**each) for each in checkpoint.state["tallies"])
        if group.is_main and checkpoint:
            folder.tidy_checkpoints(checkpoint.iteration, trainer.last_good.name)
        elif group.is_main:  # Before any other file, so that a folder is empty or can be resumed.
            self._write_checkpoint()
        if group.is_main and self.held_out.digests:
            write_record(folder.holdout, self.held_out)
        self.best = BestModel(folder, self.held_out)
        self._evaluator = Evaluator(self.held_out, self._evaluate_every(), until=self.last)
        self._saved_at, self._save_by = trainer.iteration, time.monotonic() + _CHECKPOINT_SECONDS

    def train(self, callbacks: Iterable[Callback] = ()) -> None:
        """Trains to the last iteration, with evaluations and checkpoints after `callbacks`."""
        trainer, before = self.trainer, self.trainer.callbacks
        estimate, last = TimeLeft(self._work_left), ENDLESS if self._minutes else self.last
        trainer.callbacks = [estimate, *before, *callbacks, self._evaluator, self]
        if self._minutes:
            deadline = Deadline(self._minutes, self._began, estimate, self._work_left, self._refit)
            trainer.callbacks.insert(1, deadline)
        try:
            trainer.fit(self.training, last, cache_bytes=self.settings.cache_mb << 20)
        finally:
            trainer.callbacks = before

    def finish(self, progress: Progress | None = None) -> EvalResult:
        """Writes the model's files, and scores the weights as they are stored there."""
        folder, group, stored = self.folder, self.trainer.group, None
        if group.is_main:  # A finished run that was resumed may well end worse than it was.
            with Keeper().keeping(folder.model, folder.caffemodel, *folder.darknet_files):
                stored = self._write_model()
        evaluation = self._evaluator.evaluate(self.trainer, group.broadcast(stored), progress)

        def copy() -> None:
            with replacing(folder.best) as scratch:
                shutil.copyfile(folder.model, scratch)

        self._keep_if_best(evaluation, copy)
        return evaluation

    def as_json(self, evaluation: EvalResult) -> dict[str, Any]:
        folder, trainer = self.folder, self.trainer
        return {
            "run": folder.path,
            "weights": folder.model,
            "best": folder.best,
            "best_score": self.best.score,
            "best_iteration": self.best.iteration,
            "report": folder.report if folder.report.exists() else None,
            "iterations": evaluation.iteration,
            "metrics": evaluation.metrics,
            "precision": str(trainer.stepper.plan.policy),
            "bytes_per_parameter": trainer.stepper.bytes_per_parameter,
            "ranks": trainer.group.size,
            "compress": trainer.parallelism.format,
            "compress_reason": trainer.parallelism.reason,
            "training": trainer.total.as_json(),
        }

    def on_evaluation(self, trainer: Trainer, evaluation: EvalResult) -> None:
        self._keep_if_best(evaluation, lambda: self._save_weights(self.folder.best))

    def is_due(self, trainer: Trainer) -> bool:
        if self.settings.checkpoint_every:
            return trainer.iteration % self.settings.checkpoint_every == 0
        due = trainer.group.is_main and time.monotonic() >= self._save_by
        # Only residuals involve the other ranks, whose clocks differ.
        return bool(trainer.group.all_reduce(due)[0]) if self.settings.error_feedback else due

    def save(self, trainer: Trainer, reason: Reason) -> None:
        if self._saved_at == trainer.iteration:
            return
        if reason != "error":
            trainer.gather_residuals()
        if not trainer.group.is_main:
            self._saved_at = trainer.iteration
            return
        began, stored = time.monotonic(), trainer.stepper.plan.policy.weight_type
        with trainer.saving(stored, self.folder.checkpoint(trainer.iteration)):
            self._write_checkpoint()
            self._saved_at, now = trainer.iteration, time.monotonic()
        self._save_by = now + max(_CHECKPOINT_SECONDS, (now - began) / _CHECKPOINT_SHARE)

    def after_divergence(self, trainer: Trainer) -> str:
        good = self.folder.go_back_to(trainer.last_good.name)
        return f"The last good checkpoint is {good}, and --resume goes on from it."

    def _evaluate_every(self) -> int:
        if (every := self.settings.evaluate_every) is not None:
            return every
        return min(max(math.ceil(self.last / 5), 100), 5000)

    def _refit(self, last: int) -> None:
        trainer, evaluator = self.trainer, self._evaluator
        self.last = evaluator.until = last
        trainer.recipe = rescaled(self._written, last)
        if self.settings.evaluate_every is None:
            # Once the first is near, a change could skip one or make two. None comes just before
            # that of the finished model.
            if 2 * trainer.iteration < evaluator.every:
                evaluator.every = self._evaluate_every()
            evaluator.until -= evaluator.every // 2

    def _work_left(self) -> tuple[int, int, int]:
        done, every = self.trainer.iteration, self._evaluator.every
        until = int(self._evaluator.until)
        evaluations = 1 + (len(range(-(-done // every) * every, until, every)) if every else 0)
        return self.last - done, evaluations, len(self.held_out)

    def _keep_if_best(self, evaluation: EvalResult, write: Callable[[], None]) -> None:
        def save() -> None:
            with self.trainer.saving(self.settings.save_precision, self.folder.best):
                write()

        if self.trainer.group.is_main:
            self.best.offer(evaluation, save)

    def _write_checkpoint(self) -> None:
        trainer, model = self.trainer, self.trainer.model
        path = self.folder.checkpoint(trainer.iteration)
        trainer.last_good.saved(path.name)
        state = {
            "request": asdict(self.settings),
            "images": len(self.training),
            "tallies": [asdict(trainer.total), asdict(trainer.recent)],
            "seconds": time.monotonic() - self._began,
            "last": self.last,
            "learner": trainer.state_dict(),
        }
        if isinstance(model, Network):
            weights, state["fresh"] = model.weights(), sorted(model.fresh)
        else:
            weights, state["module"] = Weights({}, trainer.seen), model.state_dict()
        checkpoint = Checkpoint(trainer.task.definition, weights, trainer.iteration, state)
        write_checkpoint(path, checkpoint)
        self.folder.tidy_checkpoints(trainer.iteration, trainer.last_good.name)

    def _save_weights(self, path: Path) -> None:
        model, precision = self.trainer.model, self.settings.save_precision
        if isinstance(model, Network):
            model.save(path, precision)
        else:
            save_module(model, self.trainer.task.definition, path, precision)

    def _write_model(self) -> Weights | None:
        """Returns the weights as they are stored. A user's module is scored as it is."""
        trainer, network, folder = self.trainer, self.trainer.model, self.folder
        precision = self.settings.save_precision
        with trainer.saving(precision, folder.model):
            self._save_weights(folder.model)
        if not isinstance(network, Network):
            return None
        if network.definition.layout:
            precision = "fp16" if precision == "fp16" else "fp32"
            with trainer.saving(precision, folder.caffemodel):
                network.save(folder.caffemodel, precision)
        else:
            with trainer.saving("fp32", folder.model.with_suffix(".weights")):
                _write_darknet_files(folder, network)
        return read_model(folder.model)[1]


def _write_darknet_files(folder: RunFolder, network: Network) -> None:
    """They are an extra, so what a .cfg cannot say about a model from elsewhere is no news."""
    cfg, weights, names = folder.darknet_files
    try:
        with warnings.catch_warnings(action="ignore", category=HalfstepWarning):
            network.save(cfg)
    except WriteError:
        raise
    except HalfstepError:
        return
    network.save(weights)
    write_names(names, network.definition.names)
