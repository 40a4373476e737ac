"""The callback that writes the run log and refreshes the report.

Nothing here changes a result, so it may all go by the clock.
"""

import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from halfstep import __version__
from halfstep.data.loader import Batch
from halfstep.data.samples import DataSet
from halfstep.errors import HalfstepError, warn
from halfstep.files import write_atomically
from halfstep.formats.records import to_json
from halfstep.kernels.native.tuning import cpu_name
from halfstep.report.log import RunLog
from halfstep.report.page import LiveReport
from halfstep.tasks.analysis import illustrate
from halfstep.training.callbacks import Callback, EvalResult, StepMetrics
from halfstep.training.datasets import checksum_of, image_counts
from halfstep.training.parallel import checksum_of_layers
from halfstep.training.report_images import ReportImages
from halfstep.training.run_folder import RunFolder
from halfstep.training.trainer import Trainer

_SHARE = 0.0075
"""Of the run's time, for audits, and as much again for the page."""
_PAGE_SECONDS, _AUDIT_SECONDS = 5.0, 30.0
"""The shortest pauses. A run of under half a minute is audited only at its end."""
_AUDIT_GROWTH = 0.1
"""Audits grow rarer by this share of the run's age, which keeps a long run's log small."""
_AUDITED_PART = 4
"""A watched pass in FP32 must not need more memory than a real one in 16 bits."""
_AUDIT_COST = 10
"""Roughly, in images trained on for each one audited."""
_NOT_LOGGED = ("kind", "asked", "reason", "emulated", "headroom")


class _PeriodicJob:
    """Work between steps that takes no more than its share of the time, and may fail."""

    def __init__(self, name: str, work: Callable[[], None], first_after: float) -> None:
        self._name, self._work, self._last_problem = name, work, ""
        self.due = self.affordable = time.monotonic() + first_after

    def run(self, pause: float = 0.0) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        try:
            self._work()
        except Exception as error:  # Whatever it is, it is not worth a run.
            problem = str(error) if isinstance(error, HalfstepError) else f"{error!r}."
            if problem != self._last_problem:
                warn(f"{self._name}: {problem} The training is not affected.")
            self._last_problem = problem
        seconds = time.monotonic() - began
        self.affordable = began + seconds / _SHARE
        self.due = max(self.affordable, began + pause)
        return seconds


class Logger(Callback):
    """For rank 0. As a context manager, it joins the callbacks and records how the block ends.

    With `essential`, as in a run folder, it also keeps plan.json, and a log that cannot be written
    is an error. Without, that is a warning.
    """

    def __init__(
        self,
        folder: RunFolder,
        trainer: Trainer,
        request: Mapping[str, Any],
        training: DataSet,
        held_out: DataSet,
        last: int,
        essential: bool = True,
    ) -> None:
        self._folder, self._trainer, self._held_out = folder, trainer, held_out
        opening = {"time": _now(), "request": dict(request), "iterations": last}
        opening |= _run_info(trainer, training, held_out)
        self._log = RunLog(folder.log, trainer.iteration, opening)
        self._log.essential, self._opened = essential, time.monotonic()
        self._audit = _PeriodicJob(
            "the report lacks the layers' ranges or its samples", self._record_audit, _AUDIT_SECONDS
        )
        self._page = _PeriodicJob(
            "the report is not up to date", LiveReport(folder.log, folder.report).refresh, 0
        )
        self._analysis = _PeriodicJob("the report lacks the mistakes", self._record_analysis, 0)
        self._evaluation: EvalResult | None = None
        """The latest."""
        self._plan: object = None
        self._batch: Batch | None = None
        """The latest that was trained on, unless it has been audited."""
        self._samples: ReportImages | None = None
        self._unreadable: set[str] = set()
        self._left_out: Sequence[str] = ()
        self._queued, self._images = _seconds_queued(), 0
        self._unlogged_seconds = self._page.run()
        # The first page has paid for the imports and the templates, and the next need not wait.
        self._page.due = time.monotonic() + _PAGE_SECONDS

    def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
        for repair in step.result.repairs:
            self._write("repair", **repair.as_json())
        if step.skipped:
            self._write("skip", files=step.skipped)
        if problems := sorted(set(step.batch.unreadable) - self._unreadable):
            self._unreadable.update(problems)
            self._write("unreadable", problems=problems)
        if (plan := trainer.stepper.plan) is not self._plan:
            self._plan, self._audit.due = plan, self._audit.affordable
            held = trainer.stepper.bytes_per_parameter
            self._write("plan", plan=plan.as_json(), bytes_per_parameter=held)
            if self._log.essential:
                write_atomically(self._folder.plan, json.dumps(plan.as_json(), indent=2) + "\n")
        self._write("step", **step.as_record())
        self._images += len(step.batch.images)
        if step.result.applied:
            self._batch = step.batch
        now = time.monotonic()
        if now >= self._audit.due and self._batch is not None and self._can_afford_audit():
            pause = max(_AUDIT_SECONDS, (now - self._opened) * _AUDIT_GROWTH)
            self._unlogged_seconds += self._audit.run(pause)
        if now >= self._page.due:
            self._log.flush()
            self._unlogged_seconds += self._page.run(_PAGE_SECONDS)

    def on_evaluation(self, trainer: Trainer, evaluation: EvalResult) -> None:
        if evaluation.left_out and evaluation.left_out != self._left_out:
            self._left_out = evaluation.left_out
            self._write("left_out", problems=evaluation.left_out)
        self._evaluation, (measure, score) = evaluation, evaluation.headline
        self._write(
            "evaluation",
            split=self._held_out.split,
            measure=measure,
            score=score if math.isfinite(score) else None,
            metrics=evaluation.metrics,
            seconds=round(evaluation.seconds, 4),
            training=evaluation.training.as_json(),
        )

    def before_save(self, trainer: Trainer) -> None:
        self._log.flush(sync=True)  # No checkpoint is ever ahead of the log.

    def after_save(
        self, trainer: Trainer, paths: Sequence[Path], stored: str, seconds: float
    ) -> None:
        files = {self._name_of(path): path.stat().st_size for path in paths if path.exists()}
        seconds, kept = round(seconds, 4), self._checkpoints()
        self._write("snapshot", files=files, stored=stored, seconds=seconds, checkpoints=kept)

    def __enter__(self) -> None:
        self._trainer.callbacks.insert(0, self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                if self._batch is not None:
                    self._unlogged_seconds += self._audit.run()
                self._unlogged_seconds += self._analysis.run()
                self._write("end", training=self._trainer.total.as_json())
            else:
                self._log.essential = False  # A second error would hide the first.
                self._unlogged_seconds += self._analysis.run()
                reason = str(error) or type(error).__name__
                self._write("stop", reason=reason, checkpoints=self._checkpoints())
        finally:
            self._log.close()
            self._page.run()

    def _write(self, event: str, **fields: Any) -> None:
        """Each record but a step has the time, and two sums of seconds since the last one."""
        if event != "step":
            before, self._queued = self._queued, _seconds_queued()
            fields |= {
                "time": _now(),
                "reporting": round(self._unlogged_seconds, 4),
                "queued": round(self._queued - before, 4),
            }
            self._unlogged_seconds = 0.0
        self._log.write(event, self._trainer.iteration, **fields)

    def _checkpoints(self) -> list[str]:
        return [self._name_of(path) for path in self._folder.checkpoints()]

    def _name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._folder.path)).as_posix()

    def _audited_images(self) -> int:
        images = self._trainer.shard.smallest_pass
        return min(max(math.ceil(images / _AUDITED_PART), 2), images)

    def _can_afford_audit(self) -> bool:
        """The first cannot go by the time of the one before, so it goes by the work done."""
        return self._images * _SHARE >= _AUDIT_COST * self._audited_images()

    def _record_analysis(self) -> None:
        if (evaluation := self._evaluation) and evaluation.scores:
            preprocessing = self._trainer.task.definition.preprocessing
            found = illustrate(evaluation.scores, preprocessing, evaluation.iteration)
            self._write("mistakes", **asdict(found))

    def _record_audit(self) -> None:
        trainer, batch, self._batch = self._trainer, self._batch, None
        if batch is not None:
            images = self._audited_images()
            audit = trainer.audit(batch, images)
            layers = [asdict(layer, dict_factory=_brief) for layer in audit.layers]
            self._write("audit", images=images, loss_scale=audit.loss_scale, layers=layers)
        if self._samples is None:
            self._samples = ReportImages(trainer, self._held_out)
            self._write("pictures", split=self._held_out.split, images=self._samples.pictures())
        self._write("predictions", images=self._samples.predictions())


def _run_info(trainer: Trainer, training: DataSet, held_out: DataSet) -> dict[str, Any]:
    """The machine, the model and the data, for the `start` and `resume` records."""
    device, graph = trainer.device, trainer.task.definition.graph
    shapes = graph.shapes()
    return {
        "halfstep": __version__,
        "torch": torch.__version__,
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name(),
        "threads": torch.get_num_threads(),
        "ranks": trainer.group.size,
        "compress": trainer.parallelism.format,
        "compress_reason": trainer.parallelism.reason,
        "recipe": to_json(trainer.recipe),
        "names": training.names,
        "images": image_counts(training, held_out),
        "input": next(iter(graph.inputs.values())),
        "parameters": sum(each.numel() for each in trainer.model.parameters()),
        "multiply_adds": {x.name: x.op.macs([shapes[k] for k in x.inputs]) for x in graph.nodes},
        "checksums": {
            "network": checksum_of_layers(trainer.model),
            "training": checksum_of(training),
            "held_out": checksum_of(held_out),
        },
    }


def _brief(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A part of an audit, to four digits and without what the plan's record says."""
    kept = ((key, value) for key, value in fields if key not in _NOT_LOGGED)
    return {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in kept}


def _seconds_queued() -> float:
    """How long this thread has had to wait for a core. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def _now() -> float:
    return round(time.time(), 3)
