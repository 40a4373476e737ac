"""`caffe train`: the one training loop, with Caffe's tests, snapshots and log lines."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from halfstep.cli import ranks
from halfstep.cli.caffe.common import Flags, WeightFiles, listed, log, output_lines
from halfstep.cli.caffe.test import Test
from halfstep.data.names import renumbered
from halfstep.data.samples import DataSet
from halfstep.data.sources import open_for_training
from halfstep.distributed.team import Team
from halfstep.errors import HalfstepError, warn
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.net import Hints, Net
from halfstep.formats.caffe.prototxt import is_solver, read_prototxt, solver_net
from halfstep.formats.caffe.solver import named_weights
from halfstep.formats.caffe.solverstate import read_solverstate
from halfstep.formats.caffe.text import Text
from halfstep.formats.model import Definition, Weights
from halfstep.graph.classes import class_count
from halfstep.precision.repair import DivergenceError
from halfstep.training.interruption import Interrupted
from halfstep.training.journal import Journal
from halfstep.training.learner import Learner
from halfstep.training.loop import Step, training
from halfstep.training.memory import reporting_memory
from halfstep.training.model_data import open_own, sample_shape
from halfstep.training.share import Sharing
from halfstep.training.side_journal import folder_beside, side_journal
from halfstep.training.snapshots import restore_snapshot, snapshot_files, write_snapshot
from halfstep.training.tally import Tally

_WITHOUT_EFFECT = ("snapshot_diff", "debug_info", "test_and_snapshot_last_epochs")
_WAY_ON = "Give the last solverstate as -snapshot to go on from it."


@dataclass(frozen=True, kw_only=True)
class TrainFlags(Flags):
    solver: Path
    weights: str | None
    snapshot: Path | None
    sigint_effect: str
    sighup_effect: str
    save_precision: str | None
    data: str | None
    compress: str
    timeout: int


def run(flags: TrainFlags) -> None:
    if flags.weights and flags.snapshot:
        raise HalfstepError("give -snapshot to resume or -weights to fine-tune, but not both.")
    solver = read_prototxt(flags.solver)
    if not is_solver(solver):
        raise HalfstepError(f"{flags.solver}: it is a net. Give -solver the solver that names it.")

    def work(team: Team) -> None:
        ranks.refuse_a_restart(team, _WAY_ON)
        with reporting_memory(flags.solver):
            _Training(flags, solver, team).run()

    ranks.on_every_rank(work, len(flags.gpus) or None, "-gpu", flags.timeout, _WAY_ON)


class _Training:
    _journal: Journal

    def __init__(self, flags: TrainFlags, solver: Text, team: Team) -> None:
        self._flags, self._spec, self._team = flags, (spec := solver.message), team
        wants_gpu = spec.HasField("solver_mode") and schema.word(spec, "solver_mode") == "GPU"
        device = _device(flags, team, spec.device_id if wants_gpu else None)
        files = WeightFiles(_weight_paths(flags, solver))
        given = open_for_training(flags.data) if flags.data else None
        hints = Hints(sample=sample_shape(given[0]) if given else None)

        def built(test: int | None) -> Net:
            return solver_net(solver, files.layers, hints, flags.state("TRAIN"), test)

        self._net = built(None)
        definition = self._net.definition
        self._images = _data_for(definition, "TRAIN", given and given[0], flags)
        self._tests = []
        for index, batches in enumerate(spec.test_iter if spec.test_interval else ()):
            net = built(index)
            if given or net.definition.recipe.test_feed:
                images = _data_for(net.definition, "TEST", given and given[1], flags)
                self._tests.append(Test(net, images, batches, device, team))

        seed = spec.random_seed if spec.random_seed >= 0 else 0
        torch.manual_seed(seed)
        network = files.network(self._net)
        sharing = Sharing(team, "caffe", flags.compress)
        self._learner = Learner(
            network, definition.recipe, flags.precision, device, seed=seed, sharing=sharing
        )
        if flags.snapshot:
            restore_snapshot(self._learner, flags.snapshot)
            log(f"Resuming from {flags.snapshot}")
        self._prefix = _prefix(solver) if team.leads else ""
        self._stored = flags.save_precision or self._usual_snapshot_type()
        self._saved_at = self._learner.iteration if flags.snapshot else None
        self._losses: deque[float] = deque(maxlen=spec.average_loss)
        self._shown = (self._learner.iteration, time.perf_counter())
        self._tally = Tally()
        for name in _WITHOUT_EFFECT:
            if getattr(spec, name):
                warn(f"{solver.place(name)}: {name} has no effect.")
        if schema.word(spec, "snapshot_format") == "HDF5":
            warn(f"{solver.place('snapshot_format')}: writing BINARYPROTO in place of HDF5.")

    def run(self) -> None:
        flags, learner, folder = self._flags, self._learner, folder_beside(self._prefix)
        request = {
            "model": str(flags.solver),
            "data": flags.data,
            "weights": flags.weights,
            "seed": learner.seed,
        }
        sets = self._images, self._tests[0].dataset if self._tests else self._images
        with side_journal(folder, "snapshot_prefix", learner, request, *sets) as self._journal:
            log(f"Report: {folder.report}")
            self._train()

    def _train(self) -> None:
        learner, spec = self._learner, self._spec
        log(f"Solving {self._flags.solver}")
        log(f"Learning Rate Policy: {spec.lr_policy}")
        log(self._snapshot_notice())
        if self._team.size > 1:
            log(f"Ranks: {learner.sharing}")
            log(
                f"Each rank takes {learner.share.smallest_pass} images of the batch_size of "
                f"{learner.recipe.batch // learner.recipe.subdivisions}, as in NVCaffe."
            )
        first = learner.iteration + 1
        if learner.iteration or spec.test_initialization:
            self._test_if_due()
        try:
            with (
                training(learner, self._images, spec.max_iter) as steps,
                _noted_signals(self._flags) as requests,
            ):
                for step in steps:
                    if step.iteration == first:
                        log(f"Precision: {learner.describe_precision()}")
                    self._journal.step(step)
                    self._tally.add(step)
                    self._display(step)
                    effects = [requests.pop() for _ in range(len(requests))]
                    snapshot, stop = self._team.sum("snapshot" in effects, "stop" in effects)
                    due = spec.snapshot and step.iteration % spec.snapshot == 0
                    if due or snapshot:
                        self._snapshot()
                    if stop:
                        raise Interrupted(signal.SIGHUP, step.iteration)
                    self._test_if_due()
        except DivergenceError as error:
            good = learner.soundness.last_good
            way = f"resume from the last good snapshot, {good}" if good else "start as before"
            raise HalfstepError(
                f"iteration {learner.iteration}: {error} Lower base_lr, and {way}."
            ) from None
        except Interrupted:
            self._finish("Optimization stopped early.")
            raise
        self._finish("Optimization Done.")

    def _finish(self, message: str) -> None:
        if self._spec.snapshot_after_train:
            self._snapshot()
        if self._tally.sent:
            log(f"Traffic: {ranks.traffic(self._tally.sent, self._tally.network)}")
        log(message)

    def _display(self, step: Step) -> None:
        lesson, iteration = step.lesson, step.iteration - 1
        if lesson.loss is None:
            return
        self._losses.append(lesson.loss)
        if not self._spec.display or iteration % self._spec.display:
            return
        count, seconds = step.iteration - self._shown[0], time.perf_counter() - self._shown[1]
        self._shown = (step.iteration, time.perf_counter())
        log(
            f"Iteration {iteration} ({count / seconds:g} iter/s, {seconds:g}s/{count} iters), "
            f"loss = {sum(self._losses) / len(self._losses):g}"
        )
        lines = output_lines(self._net, lesson.measures)
        if not lesson.measures:  # A detector's loss is its head's.
            lines = [f"{blob} = {lesson.loss:g}" for blob in list(self._net.results)[:1]]
        for index, line in enumerate(lines):
            log(f"    Train net output #{index}: {line}")
        log(f"Iteration {iteration}, lr = {lesson.rate:g}")

    def _test_if_due(self) -> None:
        learner, spec = self._learner, self._spec
        if not self._tests or learner.iteration % spec.test_interval:
            return
        trained = learner.weights()
        for number, test in enumerate(self._tests):
            log(f"Iteration {learner.iteration}, Testing net (#{number})")
            began, definition = time.monotonic(), test.net.definition
            weights = _by_layer_name(trained, self._net.definition, definition)
            policy = definition.precision(self._flags.precision)
            result = test.run(weights, policy, by_class=spec.show_per_class_result)
            if number == 0 and result.headline:
                self._journal.evaluation(began, result.headline, result.metrics)
            if spec.test_compute_loss:
                log(f"Test loss: {result.loss:g}")
            for index, line in enumerate(result.lines):
                log(f"    Test net output #{index}: {line}")

    def _usual_snapshot_type(self) -> str:
        half = self._learner.stepper.plan.policy.weight_type == "fp16"
        return "fp16" if half and not self._spec.store_blobs_in_old_format else "fp32"

    def _snapshot_notice(self) -> str:
        layout = self._net.definition.layout
        if any(layer.kind == "BatchNorm" and len(layer.tensors) == 5 for layer in layout):
            return (
                f"Snapshots hold {'FLOAT16' if self._stored == 'fp16' else 'FLOAT'} weights for "
                "NVCaffe. BVLC Caffe does not read its BatchNorm layers of five blobs, in any type."
            )
        if self._stored == "fp16":
            return (
                "Snapshots hold FLOAT16 weights, which NVCaffe and OpenCV read. For BVLC Caffe, "
                "add -save_precision fp32."
            )
        return (
            "Snapshots hold FLOAT weights, which every Caffe reads. For FLOAT16 at half the size, "
            "add -save_precision fp16."
        )

    def _snapshot(self) -> None:
        if self._saved_at == self._learner.iteration or not self._team.leads:
            return
        weights, state = snapshot_files(self._prefix, self._learner.iteration)
        with self._journal.snapshot(self._stored, weights):
            write_snapshot(self._learner, self._prefix, self._stored)
        self._saved_at = self._learner.iteration
        log(f"Snapshotting to binary proto file {weights}")
        log(f"Snapshotting solver state to binary proto file {state}")


def _device(flags: TrainFlags, team: Team, wanted: int | None) -> torch.device:
    if team.size == 1:
        return flags.device(wanted)
    on_gpus = bool(flags.gpus) or wanted is not None
    if on_gpus and not torch.cuda.is_available():
        warn(f"GPUs are asked for, and PyTorch finds none. Running {team.size} ranks on the CPU.")
    device = ranks.set_up(team, None if on_gpus else "cpu", flags.threads, flags.gpus)
    log("Use CPU." if device.type == "cpu" else f"Using GPUs {flags.gpu or 'by local rank'}")
    return device


def _weight_paths(flags: TrainFlags, solver: Text) -> list[Path]:
    if flags.snapshot:
        return [read_solverstate(flags.snapshot).weights]
    return list(map(Path, listed(flags.weights))) if flags.weights else named_weights(solver)


def _data_for(
    definition: Definition, phase: str, given: DataSet | None, flags: TrainFlags
) -> DataSet:
    if given is None:
        recipe = definition.recipe
        feed = recipe.training_feed if phase == "TRAIN" else recipe.test_feed
        return open_own(definition, feed, flags.solver)
    if definition.names:
        return renumbered(given, definition.names, flags.data or "")
    if len(given.names) > (count := class_count(definition.graph)):
        raise HalfstepError(
            f"{flags.data}: it has {len(given.names)} classes, and the net has {count}. Change the "
            "net, or use `halfstep train`, which resizes it."
        )
    return replace(given, names=(*given.names, *map(str, range(len(given.names), count))))


def _by_layer_name(weights: Weights, source: Definition, target: Definition) -> Weights:
    held = {layer.name: layer.tensors for layer in source.layout}
    shapes = target.graph.tensors()
    tensors: dict[str, torch.Tensor] = {}
    for layer in (layer for layer in target.layout if layer.name in held):
        blobs = [weights.tensors[key] for key in held[layer.name]]
        if [blob.shape for blob in blobs] != [shapes[key] for key in layer.tensors]:
            raise HalfstepError(
                f"layer {layer.name}: its blobs have other shapes in the test net than in the "
                "training net. Give it the same settings and input size in both."
            )
        tensors |= dict(zip(layer.tensors, blobs, strict=True))
    return Weights(tensors)


def _prefix(solver: Text) -> str:
    """Its folder is made now, so that a bad path is not found out at the first snapshot."""
    prefix = solver.message.snapshot_prefix or str(solver.path.with_suffix(""))
    if os.path.isdir(prefix) or prefix.endswith("/"):
        prefix = os.path.join(prefix, solver.path.stem)
    try:
        Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        solver.fail(f"cannot make the snapshots' folder ({error}). Change it.", "snapshot_prefix")
    return prefix


@contextmanager
def _noted_signals(flags: TrainFlags) -> Iterator[list[str]]:
    """Collects the effects of the signals that arrive. The loop itself stops for SIGINT."""
    requests: list[str] = []
    effects = {} if flags.sigint_effect == "stop" else {signal.SIGINT: flags.sigint_effect}
    if hasattr(signal, "SIGHUP"):
        effects[signal.SIGHUP] = flags.sighup_effect
    if threading.current_thread() is not threading.main_thread():
        effects = {}  # Python delivers signals to the main thread only.
    before = {
        number: signal.signal(
            number, lambda sent, _: requests.append(effects[signal.Signals(sent)])
        )
        for number in effects
    }
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
