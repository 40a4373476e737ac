"""`prepare`, and the all-or-nothing training step that it returns."""

import copy
import inspect
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from halfstep.errors import HalfstepError, HalfstepWarning, warn
from halfstep.files import StrPath
from halfstep.optim.average import MovingAverage
from halfstep.optim.pure import PureUpdate, widen_state
from halfstep.optim.state import decode, encode, load_optimizer
from halfstep.policy import Policy, as_policy
from halfstep.precision import fusion
from halfstep.precision.batch import Batch, Closure, Outcome
from halfstep.precision.loss_scale import LossScale
from halfstep.precision.plan import Plan
from halfstep.precision.probe import eagerly
from halfstep.precision.ranks import Ranks
from halfstep.precision.repair import Repair, check_weights, repair
from halfstep.precision.rollback import Rollback
from halfstep.precision.runtime import Runtime, device_of, distributed_wrapper, install, unwrap
from halfstep.precision.self_check import checking
from halfstep.precision.slow_cards import tell_of_fp32_arithmetic

VERSION = 1


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the closures and the ranks, unscaled."""
    applied: bool
    """False if the batch held bad data, and was skipped."""
    scale: float
    repairs: tuple[Repair, ...] = ()


def prepare(
    model: nn.Module,
    optimizer: Optimizer,
    precision: StrPath | Policy = "auto",
    *,
    clip_norm: float | None = None,
    scheduler: Any = None,
    ema: Any = None,
    loss_scale: str | float | None = None,
    rounding: str | None = None,
) -> "Stepper":
    """Changes `model` in place to run in `precision`, and returns the stepper that trains it.

    precision   a preset, a policy file or a `Policy`
    clip_norm   the largest norm of all gradients together
    scheduler   stepped once after each applied update
    ema         the decay of a moving average of the weights, or an `AveragedModel` to update
    loss_scale  "dynamic", "off" or a number, in place of the policy's
    rounding    "kahan" or "stochastic" for the pure presets, in place of the policy's
    """
    policy = as_policy(precision, loss_scale=loss_scale, rounding=rounding)
    _check_arguments(optimizer, policy, clip_norm, scheduler, ema)
    check_weights(unwrap(model))
    runtime = install(model, policy, training=True)
    tell_of_fp32_arithmetic(runtime.plan, runtime.capabilities)
    widen_state(optimizer)
    if isinstance(ema, int | float):
        ema = MovingAverage(runtime.model, ema)
    ranks = Ranks(distributed_wrapper(model))
    return Stepper(runtime, optimizer, ranks, clip_norm, scheduler, ema)


class Stepper:
    """Owns the order of scaling, repair, clipping, the optimiser, the scheduler and the EMA."""

    def __init__(
        self,
        runtime: Runtime,
        optimizer: Optimizer,
        ranks: Ranks,
        clip_norm: float | None,
        scheduler: Any,
        ema: Any,
    ) -> None:
        self.ema = ema
        self.diagnosing = False
        """True while closures must run eagerly: in the first step, and in a repair."""
        self._runtime, self._optimizer, self._ranks = runtime, optimizer, ranks
        self._clip_norm, self._scheduler = clip_norm, scheduler
        self._scale = LossScale.of(runtime.plan.policy.loss_scale)
        self._rollback = Rollback(runtime.model, runtime.device)
        self._reevaluates = _needs_closure(optimizer)
        self._seed, self._updates, self._checked = torch.initial_seed() % 2**31, 0, False

    @property
    def plan(self) -> Plan:
        """A new object after every change."""
        return self._runtime.plan

    @property
    def bytes_per_parameter(self) -> float:
        """Weights, gradients, optimiser state and EMA as they are now, over the trained weights."""
        trained = [p for p in self._parameters() if p.requires_grad]
        held = [self._optimizer.state_dict()["state"], self.ema and self.ema.state_dict()]
        others = [x for x in torch.utils._pytree.tree_leaves(held) if isinstance(x, Tensor)]
        size = sum(x.numel() * x.element_size() for x in [*trained, *trained, *others])
        return size / max(sum(p.numel() for p in trained), 1)

    def step(self, closure: Closure | Sequence[Closure]) -> StepResult:
        """One update from the mean loss of the closures, or none at all.

        A closure runs the model on its batch and returns the loss. It may be called again, with
        the random generators set back. Raises `DivergenceError` if FP32 would fail too.
        """
        closures = [closure] if callable(closure) else closure
        if not (isinstance(closures, list | tuple) and closures and all(map(callable, closures))):
            raise HalfstepError(
                f"step was given a {type(closure).__name__}. Pass a function that returns the "
                "loss, as in step(lambda: criterion(model(x), y)), or a list of them."
            )
        masters = self.plan.policy.weight_type == "fp32"
        batch = Batch(
            closures, self._parameters(), self._runtime, self._rollback, self._ranks, masters
        )
        if self._reevaluates:
            return self._step_with_search(batch)
        result = self._evaluate(batch)
        if result.applied:
            with _uninterrupted():
                self._update(batch, result.scale)
                self._advance()
        return result

    def state_dict(self) -> dict[str, Any]:
        """All that a run needs to go on exactly, beside the model's and the generators' state.

        It holds only tensors and JSON values, and is refused if the weights are not finite.
        """
        check_weights(self._runtime.model)
        return {
            "version": VERSION,
            "plan": self.plan.as_json(),
            "loss_scale": asdict(self._scale),
            "seed": self._seed,
            "updates": self._updates,
            **{name: encode(part.state_dict()) for name, part in self._parts().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Under another policy than the saved one, all is restored but the plan and the scale."""
        parts = self._parts()
        _check_state(state, parts.keys())
        stored = Plan.from_json(state["plan"])
        same_policy = stored.policy == self.plan.policy
        plan = self._runtime.adopt(stored) if same_policy else self.plan
        for name, part in parts.items():
            try:
                if name == "optimizer":
                    load_optimizer(part, decode(state[name]))
                else:
                    part.load_state_dict(decode(state[name]))
            except (KeyError, RuntimeError, TypeError, ValueError) as error:
                raise HalfstepError(
                    f"the saved {name} does not fit this one ({error}). Build it as the run that "
                    "saved the state did."
                ) from None
        self._seed, self._updates = state["seed"], state["updates"]
        self._runtime.use(plan)
        if same_policy:
            self._scale = LossScale(**state["loss_scale"])
        else:
            warn(
                f"the state was saved under another policy ({stored.policy}), so the run goes on "
                f"in {plan.policy} with a new plan and loss scale."
            )

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self._optimizer, "scheduler": self._scheduler, "ema": self.ema}
        return {name: part for name, part in parts.items() if part is not None}

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _evaluate(self, batch: Batch) -> StepResult:
        """Leaves finite gradients, or leaves no trace of the batch."""
        plan = self.plan
        repairs: list[Repair] = []
        scale = self._scale.value if plan.scales_loss else 1.0
        self._rollback.mark()
        try:
            outcome = batch.run(scale) if self._checked else self._first_run(batch, scale)
            # The first run may have replaced both with those of the first rank.
            plan, scaled = self.plan, self.plan.scales_loss or outcome.scale != 1
            if not outcome.finite:
                self.diagnosing = True
                outcome, repairs = repair(batch, outcome, scaled and self._scale.dynamic)
            for each in repairs:
                if each.action != "lowered the scale":
                    warnings.warn(str(each), HalfstepWarning, stacklevel=3)
        except BaseException:
            self._rollback.restore()
            self._forget(batch, plan)
            raise
        finally:
            self.diagnosing = False
        if not outcome.finite:
            # The generators stay advanced, or a closure that draws its batch would draw it again.
            self._rollback.restore_buffers()
            self._forget(batch, plan)
        elif repairs and scaled:
            self._scale = self._scale.lowered_to(outcome.scale)
        self._runtime.loss_scale = outcome.scale
        return StepResult(outcome.loss, outcome.finite, outcome.scale, tuple(repairs))

    def _forget(self, batch: Batch, plan: Plan) -> None:
        batch.clear_gradients()
        if self.plan is not plan:
            self._runtime.use(plan)

    def _first_run(self, batch: Batch, scale: float) -> Outcome:
        """Also completes the plan, checks the device's kernels, and agrees with the other ranks."""
        runtime, ranks = self._runtime, self._ranks
        if (device := device_of(runtime.model)) != runtime.device:
            raise HalfstepError(
                f"the model was prepared on {runtime.device} and is now on {device}. Move it "
                "first, then call prepare."
            )
        self.diagnosing = True
        with eagerly(), ranks.discovering(runtime.model), checking(runtime) as wrong:
            outcome = batch.run(scale)
        if runtime.plan.pending:
            runtime.use(runtime.plan.settled())
        reports = ranks.gather((runtime.plan, wrong, scale))
        # Ranks that rounded with seeds of their own would drift apart.
        counters = ranks.gather((self._scale, self._seed, self._updates))
        (first, _, scale), (self._scale, self._seed, self._updates) = reports[0], counters[0]
        faults = {name: why for _, wrong, _ in reports for name, why in wrong.items()}
        if faults or any((plan.layers, at) != (first.layers, scale) for plan, _, at in reports):
            runtime.use(runtime.adopt(first))
            runtime.fall_back(faults)
            self._rollback.restore()
            with eagerly():
                outcome = batch.run(scale)
        runtime.plan = fusion.noted(runtime.plan, runtime.layers)
        self._checked = outcome.forward_finite
        return outcome

    def _update(self, batch: Batch, scale: float) -> None:
        if batch.unscales:
            self._clip(batch)
            self._optimizer.step()
            return
        factor: Any = 1 / scale
        if self._clip_norm is not None and (gradients := batch.gradients()):
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
            norm = torch.linalg.vector_norm(torch.stack(norms)) * factor
            factor = factor * (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)
        update = PureUpdate(self._optimizer, self.plan.policy.rounding, self._seed)
        update.step(factor, self._updates)

    def _clip(self, batch: Batch) -> None:
        if self._clip_norm is None:
            return
        for parameter in batch.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        if gradients := batch.gradients():
            norm = nn.utils.get_total_norm(gradients)
            factor = (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, factor)

    def _advance(self) -> None:
        self._updates += 1
        self._ranks.accept()
        if self.plan.scales_loss:
            self._scale = self._scale.after_good_step()
        if self.ema is not None:
            self.ema.update_parameters(self._runtime.model)
        if self._scheduler is not None:
            self._scheduler.step()

    def _step_with_search(self, batch: Batch) -> StepResult:
        """For L-BFGS, which moves the weights between evaluations, so undoing needs a copy."""
        results: list[StepResult] = []

        def evaluate() -> float:
            results.append(self._evaluate(batch))
            if not results[-1].applied:
                raise _Skipped
            self._clip(batch)
            return results[-1].loss

        weights = [parameter.detach().clone() for parameter in batch.parameters]
        state, plan, scale = copy.deepcopy(self._optimizer.state_dict()), self.plan, self._scale
        start = Rollback(self._runtime.model, self._runtime.device)
        start.mark()
        try:
            self._optimizer.step(evaluate)
        except BaseException as error:
            with torch.no_grad():
                torch._foreach_copy_(batch.parameters, weights)
            self._optimizer.load_state_dict(state)
            self._scale = scale
            self._forget(batch, plan)
            if isinstance(error, _Skipped):
                start.restore_buffers()
                return results[-1]
            start.restore()
            raise
        self._advance()
        repairs = tuple(each for result in results for each in result.repairs)
        return StepResult(results[0].loss, True, results[-1].scale, repairs)


class _Skipped(Exception):
    """Unwinds an optimiser's search."""


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back, because half an update could not be undone."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            previous(*held[0])


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _check_arguments(
    optimizer: Optimizer, policy: Policy, clip_norm: object, scheduler: Any, ema: Any
) -> None:
    if not isinstance(optimizer, Optimizer):
        raise HalfstepError(
            f"the optimiser is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, as in "
            'prepare(model, optimizer, "auto").'
        )
    if policy.weight_type != "fp32" and _needs_closure(optimizer):
        raise HalfstepError(
            f"{type(optimizer).__name__} searches with steps too fine for 16-bit weights. Use "
            f'"{policy.weight_type}", which keeps FP32 weights.'
        )
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
        raise HalfstepError(f"clip_norm is {clip_norm!r}. Use a positive number, or None.")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise HalfstepError("ReduceLROnPlateau needs a metric. Leave it out, and step it yourself.")
    if scheduler is not None and not hasattr(scheduler, "step"):
        raise HalfstepError(f"scheduler is {scheduler!r}. Pass one from torch.optim.lr_scheduler.")
    decay = isinstance(ema, int | float) and 0 <= ema < 1
    if not (ema is None or decay or hasattr(ema, "update_parameters")):
        raise HalfstepError(f"ema is {ema!r}. Pass a decay such as 0.999, or an AveragedModel.")


def _check_state(state: Mapping[str, Any], parts: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise HalfstepError(
            f"the stepper's state has version {version}, and this Halfstep reads up to {VERSION}. "
            "Upgrade Halfstep."
        )
    if not isinstance(version, int) or not {"plan", "loss_scale", "seed", "updates"} <= {*state}:
        raise HalfstepError("this is not a stepper's state. Pass what its state_dict() returned.")
    for name in ("optimizer", "scheduler", "ema"):
        if (name in state) != (name in parts):
            has, lacks = ("saved state", "stepper") if name in state else ("stepper", "saved state")
            raise HalfstepError(
                f"the {has} has a {name} and the {lacks} has none. Call prepare as the run that "
                "saved the state did."
            )
