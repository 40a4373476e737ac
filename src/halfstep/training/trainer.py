"""The one training loop, for any `nn.Module`."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.backends.cuda.capture import fastest_convolutions
from halfstep.data.images import DEFAULT_BUDGET
from halfstep.data.loader import Batch, Loader
from halfstep.data.samples import DataSet
from halfstep.devices import out_of_memory_as
from halfstep.engine.compiler import compile
from halfstep.errors import HalfstepError, warn
from halfstep.formats.model import Weights
from halfstep.network.initialization import warn_if_all_zero
from halfstep.network.network import Network
from halfstep.policy import Policy
from halfstep.precision.audit import Audit, examine
from halfstep.precision.prepare import prepare
from halfstep.precision.repair import DivergenceError
from halfstep.recipe import Recipe
from halfstep.report.meters import Meters
from halfstep.signals import EFFECTS, DeferredSignals, Interrupted
from halfstep.tasks.losses import loss_of
from halfstep.tasks.pipeline import Runner
from halfstep.tasks.task import Task, check_task
from halfstep.training.callbacks import Callback, EvalResult, StepMetrics
from halfstep.training.checkpoint import LastGoodCheckpoint
from halfstep.training.forward import EvalMode, fastest_layout, forward_of, to_device, values_in
from halfstep.training.parallel import Parallelism, Replica, shard_of
from halfstep.training.schedule import Plateau, lr_at
from halfstep.training.update_rule import SolverRule, UpdateRule, WeightAverage
from halfstep.training.warmup import MomentumWarmup


class Trainer:
    """Trains `model` in place by `recipe`. A loaded `Network` brings its own task.

    Logging, evaluation and saving are `callbacks`. `graph` replays the passes as CUDA graphs.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        precision: str | Policy | None,
        device: torch.device,
        *,
        task: Task | None = None,
        callbacks: Iterable[Callback] = (),
        seed: int = 0,
        graph: bool = False,
        parallelism: Parallelism | None = None,
    ) -> None:
        self.model, self.recipe, self.device, self.seed = model.to(device), recipe, device, seed
        self.task = task or Task(
            self.network.definition, loss_of(self.network.graph, recipe.losses)
        )
        self.callbacks = list(callbacks)
        parallelism = parallelism or Parallelism()
        self.group, self.shard = parallelism.group, shard_of(recipe, parallelism)
        self.iteration = 0
        """Batches done, skipped ones included."""
        self.total, self.recent = Meters(), Meters()
        """Over all steps of `fit`, and over those since the last evaluation."""
        self.should_stop = False
        """A callback sets it, on every rank, to end `fit` after this step."""

        self._policy = self.task.definition.precision(precision)
        self._layout = fastest_layout(model, self._policy, device)
        for parameter in model.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=self._layout)
        self.rule: UpdateRule | SolverRule
        if recipe.solver:
            self.rule = SolverRule(model, recipe, recipe.solver)
        else:
            self.rule = UpdateRule(model, recipe, fused=self._policy.weight_type == "fp32")
        clip_norm = recipe.solver.clip_norm if recipe.solver else None
        self.stepper = prepare(model, self.rule.optimizer, self._policy, clip_norm=clip_norm)
        # Only then does none of the user's code run in the closures.
        self.stepper.bare = type(model) is Network and task is None
        self.plateau, self.last_good = Plateau(), LastGoodCheckpoint()
        self.average = WeightAverage(model, recipe)
        self._momentum = MomentumWarmup(model, self.shard) if isinstance(model, Network) else None
        warn_if_all_zero(model.parameters())
        self._replica = Replica(model, parallelism, device) if self.group.size > 1 else None
        self.parallelism = self._replica.parallelism if self._replica else parallelism
        self._residuals: dict[str, Tensor] = {}
        self._graph = graph
        self._forward = self._new_forward()

    @property
    def network(self) -> Network:
        """The model, for what only a loaded one can do."""
        if not isinstance(self.model, Network):
            raise HalfstepError(
                f"a {type(self.model).__name__} has no graph to take a task, CUDA graphs or model "
                "files from. Give it a task and do without the others, or use halfstep.load."
            )
        return self.model

    @property
    def seen(self) -> int:
        """Images trained on."""
        loaded = isinstance(self.model, Network)
        return self.network.seen if loaded else self.iteration * self.recipe.batch

    def fit(
        self,
        dataset: DataSet,
        last: int | None = None,
        *,
        cache_bytes: int = DEFAULT_BUDGET,
        effects: dict[int, str] = EFFECTS,
    ) -> None:
        """Trains up to iteration `last`, by default the recipe's.

        Signals have their `effects` between two steps. A stop raises `Interrupted`.
        """
        last = self.recipe.iterations if last is None else last
        loader, signals = self._loader(dataset, last, cache_bytes), DeferredSignals(effects)
        self.should_stop = False
        for callback in self.callbacks:
            callback.on_start(self)
        with signals.deferred(), loader.stream(self.iteration, last, self.shard.stride) as batches:
            try:
                self._loop(loader, batches, signals)
            except BaseException as error:
                with ExitStack() as stack:  # Each is called, even if another raises.
                    for callback in self.callbacks:
                        stack.callback(callback.on_error, self, error)
                raise
            for callback in reversed(self.callbacks):
                callback.on_end(self)

    def step(self, batch: Batch) -> StepMetrics:
        """One update, or none if the batch is bad. If it raises, nothing has changed."""
        update, recipe, shard, task = self.iteration + 1, self.recipe, self.shard, self.task
        lr = lr_at(recipe.schedule, update, recipe.iterations, self.seed)
        lr = max(lr * self.plateau.factor(recipe.schedule), recipe.schedule.floor) * shard.stride
        changed = self._momentum and self._momentum.before(self.iteration // shard.stride + 1)
        if self.rule.before(update, lr) or changed:
            self._forward = self._new_forward()
        self._reseed(update)

        images = self._to_device(batch.images)
        size, seen = (images.shape[-2], images.shape[-1]), self.seen + shard.rows.start
        # The step averages over passes and ranks, whose numbers of images may differ.
        divisor = shard.images / (shard.passes * self.group.size)
        correct: dict[int, Tensor] = {}
        outputs: dict[str, Tensor] = {}

        def one_pass(rows: slice) -> Tensor:
            self.group.heartbeat()
            values = self._forward(images[rows], task.loss.nodes)
            found = task.loss(values, batch.targets[rows], size, seen + rows.stop)
            outputs.update(found.outputs)
            if found.correct is not None:
                # By pass, so that a replay overwrites it. It arrives while the step waits anyway.
                correct[rows.start] = found.correct.to("cpu", non_blocking=True)
            return self.rule.with_idle_weights(found.loss / divisor)

        passes = [partial(one_pass, rows) for rows in shard.slices]
        if self._replica:
            passes = [partial(self._replica.run, each) for each in passes]
        with fastest_convolutions():
            result = self.stepper.step(passes)
        self.iteration += shard.stride
        if isinstance(self.model, Network):
            self.model.seen += shard.images
        self._residuals = {}
        metrics = StepMetrics(self.iteration, result, lr, shard.images, size, batch)
        if not result.applied:
            metrics.skipped = files = self._bad_files(batch)
            warn(f"iteration {update}: skipped the batch for bad data in {', '.join(files)}.")
            return metrics
        self.rule.after()
        self.average.update(recipe, update, shard.stride)
        metrics.loss, metrics.outputs = result.loss / task.loss.terms, outputs
        metrics.correct = sum(map(int, correct.values())) if correct else None
        self.plateau.update(recipe.schedule, update, metrics.loss)
        self.last_good.update(metrics.loss)
        return metrics

    @contextmanager
    def saving(self, stored: str, *paths: Path) -> Iterator[None]:
        """Tells the callbacks of a block that writes weights of the type `stored` to `paths`."""
        began = time.monotonic()
        for callback in self.callbacks:
            callback.before_save(self)
        yield
        for callback in self.callbacks:
            callback.after_save(self, paths, stored, time.monotonic() - began)

    def evaluated(self, began: float, headline: tuple[str, float], *details: Any) -> EvalResult:
        """Calls `on_evaluation` for one that `began` by `time.monotonic`, and resets the meters."""
        seconds, training, self.recent = time.monotonic() - began, self.recent, Meters()
        evaluation = EvalResult(self.iteration, seconds, training, headline, *details)
        for callback in self.callbacks:
            callback.on_evaluation(self, evaluation)
        return evaluation

    def sync_statistics(self) -> None:
        """Gives every rank the running statistics of rank 0, which are those that get saved."""
        if self.group.size > 1:
            buffers = list(self.model.buffers())
            mains = self.group.broadcast([each.cpu() for each in buffers])
            for ours, main in zip(buffers, mains, strict=True):
                ours.copy_(main)

    def engine(self, weights: Weights | None = None) -> Runner:
        """The model, or `weights`, to evaluate in the run's precision. All ranks call it."""
        self.sync_statistics()
        if weights is None and not isinstance(self.model, Network):
            return self.eval_mode()
        snapshot = Network(self.network.definition, weights or self.network.weights()).eval()
        return compile(snapshot, self._policy, device=self.device)

    def eval_mode(self) -> Runner:
        """The model itself in an engine's place, which spares copying and compiling it."""
        return EvalMode(self.model, self.task.definition, self.device, self._layout)

    def audit(self, batch: Batch, images: int) -> Audit:
        """Audits a training pass on the batch's first `images`. It changes nothing."""
        x, criterion = self._to_device(batch.images[:images]), self.task.loss
        size = (x.shape[-2], x.shape[-1])

        def loss(outputs: Any) -> Tensor:
            # Over the whole batch, so that each image's gradients have their size in a real step.
            found = criterion(values_in(outputs), batch.targets[:images], size, self.seen)
            return found.loss / len(batch.images)

        inputs = (x, criterion.nodes) if isinstance(self.model, Network) else (x,)
        return examine(self.model, inputs, loss, self.shard.smallest_pass)

    def describe_precision(self) -> str:
        """What really runs. Under `auto` that is known after the first update."""
        stepper = self.stepper
        return f"{stepper.plan.summary()}; {stepper.bytes_per_parameter:.3g} bytes per parameter"

    def gather_residuals(self) -> None:
        """Puts the error feedback of all ranks into `state_dict`, until the next update."""
        if self._replica:
            self._residuals = self._replica.compression.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs beside the weights and the iteration, as tensors and JSON."""
        return {
            "stepper": self.stepper.state_dict(),
            "average": self.average.tensors,
            "plateau": asdict(self.plateau),
            "soundness": asdict(self.last_good),
            "residuals": self._residuals,
            "transfer": self._replica.auto_choice() if self._replica else None,
        }

    def load_state_dict(self, state: dict[str, Any], iteration: int) -> None:
        self.iteration = iteration
        self.stepper.load_state_dict(state["stepper"])
        self.average.load(state["average"])
        self.plateau = Plateau(**state.get("plateau", {}))
        self.last_good = LastGoodCheckpoint(**state.get("soundness", {}))
        if self._replica:
            self._replica.compression.load_state_dict(state.get("residuals", {}))
            self._replica.resume_with(state.get("transfer"))
            self.parallelism = self._replica.parallelism

    def _loader(self, dataset: DataSet, last: int, cache_bytes: int) -> Loader:
        definition, recipe = self.task.definition, self.recipe
        check_task(definition.graph, dataset)
        self.group.check_same(
            {
                "number of training images": len(dataset),
                "recipe": recipe,
                "seed": self.seed,
                "first iteration": self.iteration,
                "last iteration": last,
            }
        )
        channels, height, width = next(iter(definition.graph.inputs.values()))
        return Loader(
            dataset,
            (channels, height, width),
            recipe.batch,
            augmentation=recipe.augmentation,
            preprocessing=definition.preprocessing,
            seed=self.seed,
            iterations=recipe.iterations,
            pin_memory=self.device.type == "cuda",
            cache_bytes=cache_bytes,
            rows=self.shard.rows,
            local_ranks=self.group.local_size,
        )

    def _loop(self, loader: Loader, batches: Iterator[Batch], signals: DeferredSignals) -> None:
        group, shard, first = self.group, self.shard, self.iteration + self.shard.stride
        no_batch = (
            f"a batch of {len(shard.rows)} images does not fit the memory. Use a smaller batch, "
            "input or cache of images."
        )
        no_pass = (
            f"a pass of {shard.smallest_pass} images does not fit the memory of {self.device}. "
            "Use more subdivisions, or a smaller input."
        )
        while not self.should_stop:
            loader.iterations = self.recipe.iterations  # A callback may have changed it.
            began, (sent, network) = time.perf_counter(), group.traffic
            with out_of_memory_as(f"iteration {self.iteration + 1}: {no_batch}"):
                if (batch := next(batches, None)) is None:
                    return
            waited = time.perf_counter() - began
            try:
                with out_of_memory_as(f"iteration {self.iteration + 1}: {no_pass}"):
                    step = self.step(batch)
            except DivergenceError:
                group.error_on_all_ranks = True
                raise
            # A signal may reach one rank only, and all must act on it after the same update.
            correct, save, *stops = group.all_reduce(step.correct or 0, *signals.flags())
            step.correct = None if step.correct is None else round(correct)
            step.is_first, step.save_requested = step.iteration == first, bool(save)
            step.seconds, step.waited = time.perf_counter() - began, waited
            step.sent, step.network = group.traffic[0] - sent, group.traffic[1] - network
            self.total.merge(one := Meters.of(step.as_record(), len(step.result.repairs)))
            self.recent.merge(one)
            for callback in self.callbacks:
                callback.on_step(self, step)
            if number := next(compress(signals.effects, stops), group.size == 1 and signals.stop):
                raise Interrupted(number, self.iteration)

    def _to_device(self, images: Tensor) -> Tensor:
        return to_device(images, self.device, self._layout)

    def _new_forward(self) -> Callable[[Tensor, Sequence[str]], Sequence[Tensor]]:
        if not self._graph:
            return forward_of(self.model)
        from halfstep.training.cuda_graphs import graphed

        return graphed(self.network, self.stepper)

    def _reseed(self, update: int) -> None:
        """Dropout then depends on the seed, the rank and the update, whatever ran between."""
        # The CPU's generator keeps 32 bits. An odd factor spreads the seeds over them.
        seed = (self.seed * 0x9E3779B1 + self.group.rank * 0x85EBCA6B + update) % 2**32
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _bad_files(self, batch: Batch) -> tuple[str, ...]:
        """Those of any rank whose pixels or targets are not finite. If there are none, all."""
        parts = (batch.images, batch.targets)
        finite = [part.isfinite().reshape(len(part), -1).all(1).cpu() for part in parts]
        ours = tuple(compress(batch.sources, ~(finite[0] & finite[1])))
        by_rank = self.group.all_gather_object((ours, batch.sources))
        bad, everything = (tuple(chain(*each)) for each in zip(*by_rank, strict=True))
        return bad or everything
