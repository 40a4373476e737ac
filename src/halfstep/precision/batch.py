"""One batch's forward and backward passes, which can be run again from the same start."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep.errors import HalfstepError
from halfstep.kernels.cpu.finite import surely_finite
from halfstep.precision.boundary import BypassError
from halfstep.precision.context import StepState, stepping
from halfstep.precision.nan_check import check_and_multiply, gradients_of, guard_suspended, peaks_of
from halfstep.precision.probe import NanTracer, Origin
from halfstep.precision.ranks import Ranks
from halfstep.precision.step_scope import StepScope
from halfstep.precision.storage import TO_FP32
from halfstep.precision.tf32 import tf32
from halfstep.torch_compat import is_reentrant_checkpoint, leaf_of, nodes_behind

Closure = Callable[[], Tensor]


class PassResult(NamedTuple):
    """The loss of a batch's passes and whether they were finite, over all ranks."""

    loss: float
    scale: float
    forward_finite: bool
    """The loss and the running statistics."""
    finite: bool
    """The gradients too."""
    peak: float
    """The largest of the gradients that are stored in 16 bits, or 0."""


class Replay(NamedTuple):
    """What tracing every operation of a batch showed, over all ranks."""

    outcome: PassResult
    origin: Origin | None
    rank: int | None
    peaks: dict[tuple[str | None, str], float]
    fp16_gradient: tuple[float, str | None]


class Batch:
    def __init__(
        self,
        closures: Sequence[Closure],
        parameters: list[Tensor],
        scope: StepScope,
        ranks: Ranks,
        dynamic: bool,
        bare: bool,
    ) -> None:
        """`bare`: the closures are Halfstep's own code, so the scale may go on the loss itself."""
        self.closures, self.parameters, self.scope, self.ranks = closures, parameters, scope, ranks
        self.masters = scope.runtime.plan.policy.weight_type == "fp32"
        """False where gradients are in 16 bits, and must stay scaled until they are upcast."""
        self._dynamic, self._bare, self._runtime = dynamic, bare, scope.runtime
        self._owned = set(map(id, parameters))
        self._unowned: dict[Tensor, Tensor | None] = {}
        """The leaves outside the optimiser, inputs among them, with their earlier gradients."""

    def carried(self, scale: float) -> float:
        """What the loss is multiplied by. Otherwise each model applies the scale inside itself."""
        return scale if self._bare or not self.masters else 1.0

    def run(self, scale: float, nan_safe: bool = False) -> PassResult:
        """Leaves the gradient of the mean loss in the parameters."""
        try:
            return self._check(self._passes(scale, nan_safe), scale)
        except RuntimeError as error:
            if nan_safe or "should be between 0 and 1" not in str(error):
                raise
        # Watching every operation would slow each healthy step, and a CPU survives this error.
        self.scope.snapshot.restore()
        return self.run(scale, nan_safe=True)

    def replay(self, scale: float) -> Replay:
        scope, plans = self.scope, len(self.scope.runtimes)
        scope.snapshot.restore()
        probe = NanTracer(nn.ModuleList(scope.modules), scope.layers)
        with scope.discovering(), probe.watching():
            loss = self._passes(scale, True, probe)
        # Batch norm's kernel changes its statistics without returning them.
        origin = (
            probe.origin_of([loss])
            or probe.origin_of(scope.snapshot.statistics())
            or probe.origin_of(gradients_of([*self.parameters, *self._unowned]))
            or probe.likeliest
        )
        outcome = self._check(loss, scale)
        if any(self.ranks.gather(len(scope.runtimes) > plans)):
            return self.replay(scale)  # This probe did not know the new model's layers.

        reports = self.ranks.gather((origin, probe.peaks, probe.fp16_gradient))
        origins = [(each, rank) for rank, (each, _, _) in enumerate(reports) if each is not None]
        origin, rank = min(origins, key=_blame, default=(None, None))
        peaks: dict[tuple[str | None, str], float] = defaultdict(float)
        for _, theirs, _ in reports:
            peaks.update({key: max(peak, peaks[key]) for key, peak in theirs.items()})
        gradient = max((each for _, _, each in reports), key=lambda found: found[0])
        return Replay(outcome, origin, rank if len(reports) > 1 else None, peaks, gradient)

    def clear_gradients(self) -> None:
        for parameter in (*self.parameters, *self._unowned):
            parameter.grad = None

    @torch.no_grad()
    def merge_unowned_gradients(self, scale: float) -> None:
        """They gain what one plain backward pass would add: no scale, and nothing of a replay."""
        for leaf, earlier in self._unowned.items():
            if (gradient := leaf.grad) is None:
                leaf.grad = earlier
                continue
            if self.carried(scale) != 1:
                gradient.div_(scale)
            # DDP can make a gradient a view of its bucket, which the next pass overwrites.
            if earlier is not None and not _same_memory(earlier, gradient):
                leaf.grad = gradient.add_(earlier) if earlier.is_sparse else earlier.add_(gradient)
        self._unowned = {}

    def _set_aside_unowned_gradients(self, loss: Tensor) -> None:
        for node in nodes_behind([loss]):
            leaves: Iterable[Tensor] = () if (leaf := leaf_of(node)) is None else [leaf]
            if is_reentrant_checkpoint(node):  # It hides its weights.
                leaves = (each for module in self.scope.modules for each in module.parameters())
            for each in leaves:
                if id(each) not in self._owned and each.requires_grad and each not in self._unowned:
                    self._unowned[each], each.grad = each.grad, None

    def _passes(self, scale: float, nan_safe: bool, probe: NanTracer | None = None) -> Tensor:
        with suppress(BypassError):
            return self._accumulate(scale, nan_safe, probe)
        self.scope.snapshot.restore()  # The model hands out FP32 from now on.
        return self._accumulate(scale, nan_safe, probe)

    def _accumulate(self, scale: float, nan_safe: bool, probe: NanTracer | None) -> Tensor:
        self.clear_gradients()
        count, losses, carried = len(self.closures), [], self.carried(scale)
        inside = scale / carried if self.scope.scales_loss else None
        step = StepState(inside, self._dynamic and self.masters, self._bare)
        on_gpu = self._runtime.device.type == "cuda"
        flags = tf32(self._runtime.plan.tf32) if on_gpu else nullcontext()
        nan_safe = not self._bare and (nan_safe or on_gpu)
        with torch.enable_grad(), flags, stepping(step):
            for index, closure in enumerate(self.closures):
                if probe is not None:
                    probe.start_closure(index)
                with self.ranks.accumulating() if index + 1 < count else nullcontext():
                    with _NanSafeLosses() if nan_safe else nullcontext():
                        loss = _checked(closure())
                    self._set_aside_unowned_gradients(loss)
                    with self.ranks.on_trial(carried):
                        _backward(loss, carried / count, step)
                losses.append(loss.detach())
        return losses[0] if count == 1 else torch.stack(losses).mean()

    def _check(self, loss: Tensor, scale: float) -> PassResult:
        """Checks loss, statistics and gradients for NaN on all ranks, with one host sync."""
        own, others = gradients_of(self.parameters), gradients_of(self._unowned)
        flags = torch.zeros(4, dtype=torch.float32, device=self._runtime.device)
        forward, backward, mean, peak = flags.unbind()
        mean.copy_(loss)
        one = torch.ones_like(mean)
        if not surely_finite(statistics := self.scope.snapshot.statistics()):
            check_and_multiply(statistics, forward, one)
        if self.masters:
            if self.carried(scale) != 1 or not surely_finite(own):
                check_and_multiply(own, backward, one / self.carried(scale))
        elif narrow := [each for each in own if each.dtype.itemsize == 2] or own:
            peak.copy_(peaks_of(narrow).amax())
        check_and_multiply(others if self.masters else own + others, backward, one)
        self.ranks.mean_(flags)
        bad_forward, bad_backward, number, largest = flags.tolist()
        sound = math.isfinite(number) and not bad_forward
        return PassResult(number, scale, sound, sound and not bad_backward, largest)


class _NanSafeLosses(TorchFunctionMode):
    """Lets a NaN through `binary_cross_entropy`, which would raise, or end the CUDA context."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.binary_cross_entropy:
            return _binary_cross_entropy(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _binary_cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    x, y = (torch.where(each.isfinite(), each, 0.5) for each in (input, target))
    loss = torch.nn.functional.binary_cross_entropy(x, y, *args, **kwargs)
    return loss + (input.detach().sum() + target.detach().sum()) * 0


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return not (a.is_sparse or b.is_sparse) and a.data_ptr() == b.data_ptr()


def _blame(found: tuple[Origin, int]) -> tuple[Any, ...]:
    origin, rank = found
    return not origin.in_data, origin.direction != "forward", origin.source, origin.order, rank


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise HalfstepError(f"the closure returned {found}. Return the loss as a scalar tensor.")
    if not loss.requires_grad:
        raise HalfstepError(
            "the closure's loss does not depend on any trainable weight. Call the model inside "
            "the closure, and return the loss without detach() or no_grad()."
        )
    return TO_FP32(loss.reshape(()) if loss.dim() else loss)


def _backward(loss: Tensor, factor: float, step: StepState) -> None:
    # Autocast around the step would also narrow the operations of the backward pass.
    device, step.in_backward = loss.device.type, True
    narrows = torch.is_autocast_enabled(device)
    try:
        with guard_suspended(), torch.autocast(device, enabled=False) if narrows else nullcontext():
            loss.backward(torch.full_like(loss, factor))
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise HalfstepError(
            "the loss's graph has already been used for a backward pass. Run the whole forward "
            "pass inside the closure, and leave backward() to the step."
        ) from error
    finally:
        step.in_backward = False
