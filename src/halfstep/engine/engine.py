"""A model made ready for inference on one device."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from operator import is_
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from halfstep.backends.arguments import Arguments, Call, call, map_tensors, tensors_of, unpacked
from halfstep.backends.base import Visit
from halfstep.backends.concurrency import InferenceScope, setting_up
from halfstep.backends.cuda.capture import upload
from halfstep.backends.exporter import Exporter
from halfstep.backends.guard import AccuracyGuard
from halfstep.backends.locks import ForkSafeLock
from halfstep.backends.reference import INPUT_ERRORS, refusal, run_or_refuse
from halfstep.engine.model_copy import ModelCopy
from halfstep.engine.options import CompileOptions
from halfstep.engine.snapshot import snapshot
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats.onnx import writer
from halfstep.formats.onnx.writer import Outputs
from halfstep.kernels.native import library
from halfstep.kernels.native.pages import give_back
from halfstep.network.network import Network
from halfstep.policy import Policy, inference_policy
from halfstep.precision.plan import Plan
from halfstep.precision.planner import warn_of_fp32_arithmetic
from halfstep.precision.tf32 import tf32
from halfstep.tasks.predicting import Predicting

MAX_SIGNATURES = 16
"""Each distinct set of arguments other than tensors is compiled on its own."""
_ONE_TENSOR = "one tensor"
_LARGE = 1 << 21
"""Input values, past which a call leaves enough freed memory in the heap to be worth returning."""


class Engine(Predicting):
    """What `halfstep.compile` returns."""

    def __init__(
        self, model: nn.Module, options: CompileOptions, promoted: Mapping[str, str] | None = None
    ) -> None:
        """With `promoted`, `model` is a copy of another engine's snapshot, and is taken over."""
        self.definition = options.definition
        """None for a plain PyTorch module."""
        self.device = options.device
        self._options, self._lock = options, ForkSafeLock()
        self._scope = partial(InferenceScope, self.device, options.threads)
        self._example: Call | None = None
        """A module's latest arguments, without their values."""
        self._ready: object = None
        """The form of the latest input, which the next needs no conversion to have."""
        self._size = 0
        """The number of values in the latest input."""
        self._guards: dict[Hashable, AccuracyGuard] = {}
        """By signature. None has the model's own code."""
        self._guard: AccuracyGuard | None = None
        """The latest to be needed. A module has none before its first input."""
        self._promoted, self._told = dict(promoted or {}), set[str]()
        with self._lock, self._scope(), setting_up():
            copy = snapshot(model, self.device) if promoted is None else model
            self._copy = ModelCopy(model, copy, self.device)
            if promoted is None and not options.policy.uses_int8:
                warn_of_fp32_arithmetic(self.plan, options.capabilities)
            if self.definition is not None:
                self._guard_for(None, _ONE_TENSOR)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy packs its weights again, for the CPU that it finds itself on."""
        with self._lock:
            arguments = self._copy.model, self._options, self._promotions()
            return Engine, arguments, {"_example": self._example}

    @property
    def plan(self) -> Plan:
        """What each layer runs in now, after any fallback."""
        guard = self._guard
        return guard.selection.plan if guard else self._options.first_plan(self._copy.model)

    def __repr__(self) -> str:
        guard = self._guard
        backend = f"; {guard.selection.backend.name} back end" if guard else ""
        return f"<Engine: {self.plan.summary()}{backend}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the model gives in eval mode: in FP32, on the engine's device, without gradients."""
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(x, Tensor) and (x.shape, x.dtype, x.device) == self._ready:
            return self._run(x, _ONE_TENSOR)
        x, signature = self._accept(*args, **kwargs)
        if not (size := sum(each.numel() for each in tensors_of(x))):
            with self._lock, self._scope():
                return call(self._copy.model, x)
        outputs, lone = self._run(x, signature), isinstance(x, Tensor)
        self._ready = (x.shape, x.dtype, x.device) if lone else None
        if self.definition is None:
            empty = map_tensors(lambda each: each.to("meta"), x)
            self._example = unpacked(empty) if signature else None
        # Not between calls of one size, which would fault the same pages in again.
        if size != self._size and max(size, self._size) > _LARGE:
            library.drop_workspace()
            give_back()
        self._size = size
        return outputs

    def _runner(self) -> "Engine":
        return self

    def save(
        self,
        path: StrPath,
        precision: StrPath | Policy | None = None,
        *,
        outputs: Outputs = "decoded",
        symmetric: bool = False,
    ) -> None:
        """Writes an `.onnx` file, or a PyTorch module's `.safetensors`, for batches of any size.

        A module is written for inputs like those that it was last called with. For ONNX,
        `precision` defaults to the engine's own, with its calibration. Otherwise it is the type
        that the weights are stored in, by default FP32.
        """
        suffix, options = (
            Path(path).suffix.lower(),
            writer.Options(outputs=outputs, symmetric=symmetric),
        )
        if self.definition is not None and suffix != ".onnx":
            raise HalfstepError(
                f"{path}: the engine of a loaded model is saved as ONNX. End the name in .onnx, "
                "or call the model's own `save`."
            )
        if suffix not in (".onnx", ".safetensors"):
            raise HalfstepError(f"{path}: the suffix picks the format. Use .onnx or .safetensors.")
        if self.definition is None and self._example is None:
            raise HalfstepError(
                "the size of the model's input is unknown. Call the engine first, with tensors "
                "and plain values."
            )
        default = self._options.policy if suffix == ".onnx" else Policy("fp32")
        policy = default if precision is None else inference_policy(precision)
        with self._lock, self._scope():
            Exporter(self._copy.model).save(path, policy, self._example, options)

    def _profile(self, x: Any) -> dict[str, float] | None:
        """Seconds by layer, from a back end that keeps its own. Not public."""
        with self._lock, self._scope():
            x, signature = self._accept(x)
            return self._guard_for(x, signature).selection.backend.seconds_by_layer(x)

    def _trace(self, x: Any, visit: Visit) -> None:
        """Shows `visit` each layer's output as the back end makes it. Not public."""
        with self._lock, self._scope():
            x, signature = self._accept(x)
            self._guard_for(x, signature).selection.backend.trace(x, visit)

    def _run(self, x: Any, signature: Hashable) -> Any:
        """A healthy call of the native back end takes no lock."""
        if not self._copy.touched() and (guard := self._guards.get(signature)):
            if threads := self._options.threads:
                with library.using_threads(threads):
                    outputs = guard.if_healthy(x, self._scope)
            else:
                outputs = guard.if_healthy(x, self._scope)
            if outputs is not None:
                return outputs
        with self._lock, self._scope():
            guard = self._guard_for(x, signature)
            eager = guard is self._guards.get(None)
            try:
                outputs = guard(x)
            except INPUT_ERRORS as error:
                if self.definition is None:
                    if eager:
                        raise refusal(x, error) from error
                    run_or_refuse(self._copy.model, x)  # Only that tells whether `x` is at fault.
                raise
            if eager:
                self._copy.hand_over_results()
            return outputs

    def _guard_for(self, x: Any, signature: Hashable) -> AccuracyGuard:
        """The one in use, or a new one if the model or the signature has changed."""
        copy = self._copy
        if self._guards and copy.touched():
            self._follow()
        if signature not in self._guards and len(self._guards) >= MAX_SIGNATURES:
            signature, reason = None, "it is called in too many different ways"
        else:
            reason = "one of its arguments is an object, which may change unseen"
        if signature not in self._guards and not (copy.obstacle and None in self._guards):
            with setting_up(), tf32(False) if self.device.type == "cuda" else nullcontext():
                if signature is not None:
                    copy.try_out(x)
                    if self._follow():
                        copy.try_out(x)
                if copy.obstacle or signature is None:
                    kept = {} if copy.obstacle else self._guards
                    self._guards = {**kept, None: self._eager(copy.obstacle or reason)}
                else:
                    selection = self._options.select(copy.model, x, self._promotions())
                    self._guards = {**self._guards, signature: AccuracyGuard(selection)}
        guard = self._guard = self._guards.get(signature) or self._guards[None]
        return guard

    def _follow(self) -> bool:
        """Drops the guards if the original model has changed."""
        copy, self._promoted = self._copy, self._promotions()
        # Meanwhile no other thread may take the model for unchanged, and find a stale guard.
        guards, self._guards, eager = self._guards, {}, bool(copy.obstacle)
        if not (change := copy.follow(eager)):
            self._guards = guards
        elif guards and not eager and not copy.obstacle:
            self._tell(f"the model has changed in {change}, and is compiled again.")
        return bool(change)

    def _eager(self, obstacle: str) -> AccuracyGuard:
        model = self._copy.model
        if not (asked := self._options.first_plan(model)).plain or asked.tf32:
            self._tell(
                f"{type(model).__name__} cannot be exported: {obstacle}. Its own code runs "
                "instead, in FP32, which is slower."
            )
        return AccuracyGuard(self._options.eager(model, obstacle))

    def _promotions(self) -> dict[str, str]:
        """The layers that inputs have moved to FP32, with the reasons."""
        found = (guard.selection.promoted for guard in self._guards.values())
        return self._promoted | {name: why for each in found for name, why in each.items()}

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def _accept(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Hashable]:
        """The input in FP32 on the device, and its signature."""
        if type(model := self._copy.model) is Network:
            if len(given := [*args, *kwargs.values()]) != 1:
                raise HalfstepError(
                    f"found {len(given)} arguments. Pass one tensor, or a dict of several."
                )
            inputs = {k: self._converted(x) for k, x in model.checked_inputs(given[0]).items()}
            return inputs if len(inputs) > 1 else inputs.popitem()[1], _ONE_TENSOR
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            return self._converted(args[0]), _ONE_TENSOR
        if not (x := Arguments.of(args, kwargs)).tensors:
            found = ", ".join(type(each).__name__ for each in (*args, *kwargs.values()))
            raise HalfstepError(
                f"expected a tensor as input, found {found or 'none'}. Convert it, and scale "
                "8-bit pixels as they were in training."
            )
        converted = map_tensors(self._converted, x)
        return x if all(map(is_, x.tensors, converted.tensors)) else converted, x.signature

    def _converted(self, x: Tensor) -> Tensor:
        x = x.detach() if x.requires_grad else x
        return upload(x.float() if x.is_floating_point() else x, self.device)
