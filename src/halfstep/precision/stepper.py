"""The all-or-nothing training step."""

import copy
import inspect
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.errors import HalfstepError, HalfstepWarning, check_version, warn
from halfstep.optim.average import update_average
from halfstep.optim.pure import PureUpdate
from halfstep.optim.state import decode, encode, load_optimizer
from halfstep.precision import fused_layers
from halfstep.precision.batch import Batch, Closure, PassResult
from halfstep.precision.diagnosis import Repair
from halfstep.precision.examination import Findings
from halfstep.precision.loss_scale import LossScale
from halfstep.precision.nan_check import gradients_of
from halfstep.precision.plan import Plan
from halfstep.precision.probe import eagerly
from halfstep.precision.ranks import Ranks
from halfstep.precision.repair import check_weights, repair
from halfstep.precision.runtime import Runtime
from halfstep.precision.self_check import checking
from halfstep.precision.step_scope import StepScope
from halfstep.precision.wrappers import device_of
from halfstep.signals import handling
from halfstep.torch_compat import foreach_copy_, foreach_mul_, tree_leaves

VERSION = 1


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the closures and the ranks, unscaled."""
    applied: bool
    """False if the batch held bad data, and was skipped."""
    scale: float
    repairs: tuple[Repair, ...] = ()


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
        self.bare = False
        """For Halfstep's own trainer. No user code runs in its closures, so the loss carries the
        scale, and DDP can send each gradient while the next is computed."""
        self._runtime, self._optimizer, self._ranks = runtime, optimizer, ranks
        self._clip_norm, self._scheduler = clip_norm, scheduler
        self._scope = StepScope(runtime)
        self._scale = LossScale.of(runtime.plan.policy.loss_scale)
        self._seed, self._updates, self._checked = torch.initial_seed() % 2**31, 0, False
        self._reevaluates = runtime.plan.policy.weight_type == "fp32" and takes_closure(optimizer)

    @property
    def plan(self) -> Plan:
        """A new object after every change."""
        return self._runtime.plan

    @property
    def bytes_per_parameter(self) -> float:
        """Weights, gradients, optimiser state and EMA as they are now, over the trained weights."""
        trained = [p for p in self._parameters() if p.requires_grad]
        held = [self._optimizer.state_dict()["state"], self.ema and self.ema.state_dict()]
        others = [x for x in tree_leaves(held) if isinstance(x, Tensor)]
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
        batch = Batch(
            closures, self._parameters(), self._scope, self._ranks, self._scale.dynamic, self.bare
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
            "findings": {name: asdict(each) for name, each in self._runtime.findings.items()},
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
            found = copy.deepcopy(state.get("findings", {}))
            self._runtime.findings = {name: Findings(**each) for name, each in found.items()}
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
        """Gets finite gradients out of the batch, or leaves no trace of it."""
        scope = self._scope
        repairs: list[Repair] = []
        before, scale = self._scale, self._scale.value if scope.scales_loss else 1.0
        scope.snapshot = snapshot = scope.take_snapshot()
        scope.mark_plans()
        try:
            outcome = batch.run(scale) if self._checked else self._first_run(batch, scale)
            outcome = self._lifted(batch, outcome)
            if not outcome.finite:
                outcome, repairs = self._repair(batch, outcome)
        except BaseException:
            self._scale = before
            snapshot.restore()
            self._forget(batch)
            raise
        finally:
            self.diagnosing = False
        if outcome.finite:
            batch.merge_unowned_gradients(outcome.scale)
        else:
            # The generators stay advanced, or a closure that draws its batch would draw it again.
            snapshot.restore_modules()
            self._forget(batch)
        self._runtime.loss_scale = outcome.scale
        return StepResult(outcome.loss, outcome.finite, outcome.scale, tuple(repairs))

    def _forget(self, batch: Batch) -> None:
        batch.clear_gradients()
        batch.merge_unowned_gradients(1.0)
        self._scope.restore_plans()

    def _lifted(self, batch: Batch, outcome: PassResult) -> PassResult:
        """Under pure-fp16, tiny gradients have lost bits. The batch is redone at a larger scale."""
        lifts = self._scale.dynamic and self.plan.policy.weight_type == "fp16"
        while lifts and outcome.finite and outcome.loss:
            if (scale := self._scale.raised_for(outcome.peak)) == self._scale:
                break
            self._scope.snapshot.restore()
            self._scale, outcome = scale, batch.run(scale.value)
        return outcome

    def _repair(self, batch: Batch, failed: PassResult) -> tuple[PassResult, list[Repair]]:
        self.diagnosing = True
        scale, scaled = self._scale, self._scope.scales_loss or failed.scale != 1
        outcome, repairs = repair(batch, failed, scaled and scale.dynamic)
        if outcome.finite and repairs and scaled:
            # The scale of the first update is only a guess, and nothing to go back to.
            scale = scale.lowered_to(outcome.scale, proven=self._updates > 0)
        for each in repairs:
            if each.action != "lowered the scale":
                warnings.warn(str(each), HalfstepWarning, stacklevel=4)
            elif collapse := _collapse(self._scale, scale):
                warnings.warn(f"{each} {collapse}", HalfstepWarning, stacklevel=4)
        self._scale = scale
        return outcome, repairs

    def _first_run(self, batch: Batch, scale: float) -> PassResult:
        """Also finds the other modules, checks the kernels, and agrees with the other ranks."""
        scope, runtime, ranks = self._scope, self._runtime, self._ranks
        if (device := device_of(runtime.model)) != runtime.device:
            raise HalfstepError(
                f"the model was prepared on {runtime.device} and is now on {device}. Move it "
                "first, then call prepare."
            )
        self.diagnosing = True
        with (
            eagerly(),
            ranks.discovering(runtime.model),
            scope.discovering(),
            checking(runtime) as wrong,
        ):
            outcome = batch.run(scale, nan_safe=True)
        runtime.checked.add("")
        wanted = self._scale.value if scope.scales_loss else scale
        reports = ranks.gather((runtime.plan, wrong, scale, wanted))
        # Ranks that rounded with seeds of their own would drift apart.
        self._scale, self._seed, self._updates = ranks.gather(
            (self._scale, self._seed, self._updates)
        )[0]
        first, _, _, scale = reports[0]
        faults = {name: why for _, wrong, _, _ in reports for name, why in wrong.items()}
        if faults or any((plan.layers, at) != (first.layers, scale) for plan, _, at, _ in reports):
            runtime.use(runtime.adopt(first))
            runtime.fall_back(faults)
            scope.snapshot.restore()
            with eagerly():
                outcome = batch.run(scale)
        runtime.plan = fused_layers.noted(runtime.plan, runtime.layers)
        scope.mark_plans()  # What has been settled stays, whatever becomes of this batch.
        self._checked = outcome.forward_finite
        return outcome

    def _update(self, batch: Batch, scale: float) -> None:
        if batch.masters:
            self._clip(batch)
            self._optimizer.step()
            return
        factor: Any = 1 / scale
        if self._clip_norm is not None and (gradients := gradients_of(batch.parameters)):
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
            norm = torch.linalg.vector_norm(torch.stack(norms)) * factor
            factor = factor * (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)
        update = PureUpdate(self._optimizer, self.plan.policy.rounding, self._seed)
        update.step(factor, self._updates)
        if scale != 1 and (gradients := gradients_of(batch.parameters)):
            foreach_mul_(gradients, 1 / scale)

    def _clip(self, batch: Batch) -> None:
        if self._clip_norm is None:
            return
        for parameter in batch.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        if gradients := gradients_of(batch.parameters):
            norm = nn.utils.get_total_norm(gradients)
            factor = (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)
            foreach_mul_(gradients, factor)

    def _advance(self) -> None:
        self._updates += 1
        self._ranks.accept()
        if self._scope.scales_loss:
            self._scale = self._scale.after_good_step()
        if self.ema is not None:
            update_average(self.ema, self._runtime.model)
        if hasattr(self._scheduler, "step_update"):  # timm's
            self._scheduler.step_update(self._updates)
        elif self._scheduler is not None:
            self._scheduler.step()

    def _step_with_search(self, batch: Batch) -> StepResult:
        """For an optimiser that may move the weights and ask again, as L-BFGS and SAM do."""
        results: list[StepResult] = []
        states: list[Any] = []

        def evaluate() -> None:
            results.append(self._evaluate(batch))
            if not results[-1].applied:
                raise _Skipped
            self._clip(batch)

        def closure() -> Tensor:
            # Some want the gradients before the call, and most ask for those same ones first.
            unmoved = len(results) == 1 and all(map(torch.equal, batch.parameters, weights))
            if not (unmoved and gradients_of(batch.parameters)):
                if not states:
                    states.append(copy.deepcopy(self._optimizer.state_dict()))
                evaluate()
            return torch.tensor(results[-1].loss, dtype=torch.float64)

        weights = [parameter.detach().clone() for parameter in batch.parameters]
        if needs_closure(self._optimizer):
            states.append(copy.deepcopy(self._optimizer.state_dict()))
        plan, scale, start = self.plan, self._scale, self._scope.take_snapshot()
        try:
            evaluate()
            self._optimizer.step(closure)  # type: ignore[arg-type]
        except BaseException as error:
            with torch.no_grad():
                foreach_copy_(batch.parameters, weights)
            for state in states:
                self._optimizer.load_state_dict(state)
            self._scale = scale
            batch.clear_gradients()
            self._runtime.go_back_to(plan)
            if isinstance(error, _Skipped):
                start.restore_modules()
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
    held: list[int] = []
    try:
        with handling([signal.SIGINT] if signal.getsignal(signal.SIGINT) else [], held.append):
            yield
    finally:
        if held:
            signal.raise_signal(signal.SIGINT)


def _collapse(before: LossScale, after: LossScale) -> str | None:
    """What to say of a fall that may cost the small gradients. Lesser ones are routine."""
    if after.climbing_to:
        return "If that batch was an outlier, the scale is back within a few steps."
    if after.value < 1 <= before.value:
        return (
            f"At this scale FP16 loses gradients under {2**-25 / after.value:.1g}. Check the "
            'learning rate and the size of the loss, or use "bf16".'
        )
    return None


def takes_closure(optimizer: Optimizer) -> bool:
    """Whether to pass one. Outside PyTorch a closure that looks optional may be needed."""
    step = type(optimizer).step
    names = inspect.signature(step).parameters
    foreign = not step.__module__.startswith(("torch.optim.", "halfstep."))
    return needs_closure(optimizer) or (foreign and "closure" in names)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _check_state(state: Mapping[str, Any], parts: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int):
        check_version("the stepper's state", version, VERSION)
    if not isinstance(version, int) or not {"plan", "loss_scale", "seed", "updates"} <= {*state}:
        raise HalfstepError("this is not a stepper's state. Pass what its state_dict() returned.")
    for name in ("optimizer", "scheduler", "ema"):
        if (name in state) != (name in parts):
            has, lacks = ("saved state", "stepper") if name in state else ("stepper", "saved state")
            raise HalfstepError(
                f"the {has} has a {name} and the {lacks} has none. Call prepare as the run that "
                "saved the state did."
            )
