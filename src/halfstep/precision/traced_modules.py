"""Under `auto` on a CPU, a module that can be traced trains as native programs.

One that cannot be runs its own code, and each of its children is tried in turn.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.fast_path import relative_error
from halfstep.policy import FP32, PRESETS
from halfstep.precision.context import Context, current, is_checkpoint
from halfstep.precision.examination import FAR_APART, Examiner, Findings
from halfstep.precision.hooks import is_ours, is_watched
from halfstep.precision.layout import in_plain_layout
from halfstep.precision.plan import TRACED
from halfstep.precision.runtime import PatchedModule, Runtime
from halfstep.precision.text import mention
from halfstep.torch_compat import (
    buffers_of,
    dispatch_depth,
    function_modes,
    in_backward,
    no_torch_function,
    saved_tensor_hooks,
    tree_flatten,
)
from halfstep.tracing.layers import Conv
from halfstep.tracing.purity import SCALARS, Untraceable
from halfstep.tracing.recognition import recognise
from halfstep.tracing.schedule import Schedule, Watching
from halfstep.tracing.trace import Trace
from halfstep.tracing.tracer import Tracer

NOT_RUN: Any = object()

_MOST_TRACES, _PASSES_PER_TRACE = 24, 64
"""Kept for one module. A trace takes as long as a few steps, so later ones must be earned."""
_FREE_TRACES = 6
_TOLERANCE = 0.25
"""A deep untrained network amplifies rounding. A faulty kernel is off by the values themselves."""
_MOST_MISSES = 3
"""Results that differ from FP32's, as when rounding changes a choice. Each costs three passes."""
_HOOKED = "a layer in it has a hook"
_AUTO = PRESETS["auto"]
_FORM = attrgetter("shape", "dtype", "requires_grad", "is_cpu")


class _Traced:
    """A trace, and its schedule for the present findings."""

    def __init__(self, trace: Trace, runtime: Runtime) -> None:
        self.trace, self._held = trace, [*trace.held.values()]
        self._forms = _forms(self._held)
        asked = {
            call: runtime.plan[call.layer] for call in trace.calls if call.layer in runtime.kernels
        }
        if any(layer.asked not in (_AUTO, FP32) for layer in asked.values()):
            raise Untraceable("a rule sets a layer's precision")
        left = {call for call, layer in asked.items() if layer.promoted or layer.asked == FP32}
        self.ops = {
            call: op for call in trace.calls if call not in left and (op := recognise(call))
        }
        self.examiner, self.checked = Examiner(trace, self.ops), False
        self.misses = 0
        self._memory = runtime.memory
        self.in_fp32 = Schedule(trace, {}, (), self._memory)
        self.schedule = Schedule(trace, self.ops, (), self._memory)
        self._findings: Any = ({}, [])
        self.gains = bool(self.schedule.segments)

    def is_current(self) -> bool:
        return self.trace.guards.hold() and _forms(self._held) == self._forms

    def follow(self, findings: Findings) -> None:
        if (findings.lossy, findings.wide) != self._findings:
            self._findings = dict(findings.lossy), list(findings.wide)
            ops = {
                call: op
                for call, op in self.ops.items()
                if not (isinstance(op, Conv) and op.layer in findings.lossy)
            }
            wide = {value for value, name in self.examiner.names.items() if name in findings.wide}
            self.schedule = Schedule(self.trace, ops, wide, self._memory)


class Traces:
    """Those of one module, under one plan."""

    def __init__(self) -> None:
        self.found: list[tuple[object, _Traced]] = []
        self.refused: set[str] = set()
        """The kinds of call for which it has to run its own code."""
        self.credit: float = _FREE_TRACES
        self.noted: Schedule | None = None
        """That of the latest pass."""

    def find(self, key: object) -> _Traced | None:
        self.credit = min(self.credit + 1 / _PASSES_PER_TRACE, _FREE_TRACES)
        return next((x for known, x in self.found if known == key and x.is_current()), None)

    def may_add(self) -> bool:
        """The trainer always may: it changes the size of its images only now and then."""
        return self.credit >= 1 or bool(current.step and current.step.bare)

    def add(self, key: object, traced: _Traced) -> _Traced:
        self.credit -= 1
        self.found = [(key, traced), *self.found[: _MOST_TRACES - 1]]
        return traced


def run_traced(
    layer: PatchedModule,
    args: Any,
    kwargs: Any,
    context: Context | None,
    unchanged: Callable[[], bool] = lambda: True,
) -> Any:
    """The module's result, or `NOT_RUN`. `context` is that of the pass around it, if any."""
    runtime, module = layer.runtime, layer.module
    traces: Traces = runtime.traces.get(module) or runtime.traces.setdefault(module, Traces())
    kind = _kind_of_call(module, args, kwargs)
    if kind in traces.refused or _is_observed():
        return NOT_RUN
    if is_watched(runtime.hooks_inside(module)):
        if traces.noted or not runtime.plan.untraced:
            _note_untraced(layer, traces, _HOOKED)
        return NOT_RUN
    leaves, structure = tree_flatten((args, kwargs))
    with no_torch_function():
        if not all(map(_is_plain, leaves)):
            return NOT_RUN
        inputs = [x for x in leaves if type(x) is Tensor]
        aliases = [*map([*map(id, inputs)].index, map(id, inputs))]
        scalars = [(type(x), x) for x in leaves if type(x) is not Tensor]
        key = structure, scalars, _forms(inputs), aliases
        traced, generator = traces.find(key), None
        try:
            if traced is None and traces.may_add() and unchanged():
                traced = traces.add(key, _trace(layer, structure, leaves, context))
            if traced is None or not traced.gains:
                return NOT_RUN
            generator = torch.get_rng_state() if traced.trace.draws else None
            with torch.autocast("cpu", enabled=False):
                result = _run(layer, traces, traced, inputs, context)
            if result is not NOT_RUN:
                return result
        except (Untraceable, Exception) as error:
            if isinstance(error, Exception) and traced and traced.checked:
                raise
            # Nothing has changed yet, so the module's own code can run in its place.
            reason = error if isinstance(error, Untraceable) else f"its program raised {error!r}"
            traces.refused.add(kind)
            _note_untraced(layer, traces, str(reason))
        if generator is not None:
            torch.set_rng_state(generator)
        return NOT_RUN


def note_wrapper(layer: PatchedModule, args: Any, kwargs: Any, context: Context) -> None:
    """After a pass of the module's own code."""
    only_itself = context.calls == 1 and context.choices == {layer.name: ""}
    findings, kind = (
        layer.runtime.findings.get(layer.name),
        _kind_of_call(layer.module, args, kwargs),
    )
    if (
        findings
        and only_itself
        and not buffers_of(layer.module)
        and args
        and not isinstance(args[0], Tensor)
    ):
        findings.wrapper = kind


def is_wrapper(layer: PatchedModule, args: Any, kwargs: Any) -> bool:
    """Then its code needs no watching: the inner call looks after itself."""
    findings = layer.runtime.findings.get(layer.name)
    if not (findings and findings.wrapper) or torch.is_autocast_enabled("cpu"):
        return False
    return findings.wrapper == _kind_of_call(layer.module, args, kwargs)


def _kind_of_call(module: nn.Module, args: Any, kwargs: Any) -> str:
    return f"{module.training} {[type(each).__name__ for each in args]} {[*kwargs]}"


def while_tracing(tracer: Tracer, layer: PatchedModule, args: Any, kwargs: Any) -> Any:
    """What a patched `forward` does in the pass that is recorded."""
    with tracer.watch.following(False):
        tracer.watch.reach(layer.module)
        tracer.watch.reach(layer.own)
    tracer.layers.append(layer.name)
    try:
        return layer.variants["plain"](*args, **kwargs)
    finally:
        tracer.layers.pop()


def in_programs(traces: Iterable[Traces]) -> dict[str, tuple[str, list[tuple[str, str]]]]:
    """For each layer that last ran natively: its result's type, and its kernels in both passes."""
    found: dict[str, tuple[str, list[tuple[str, str]]]] = {}
    for segment in (x for each in traces if each.noted for x in each.noted.segments):
        for call, op in segment.calls.items():
            kernels = found.get(call.layer, ("", []))[1] + (
                [op.kernels] if isinstance(op, Conv) else []
            )
            found[call.layer] = "fp16" if op.out in segment.rounded else "fp32", kernels
    return found


def _forms(tensors: list[Tensor]) -> object:
    return [*map(_FORM, tensors)], [*map(Tensor.stride, tensors)]


def _is_plain(x: Any) -> bool:
    if type(x) is not Tensor:
        return isinstance(x, SCALARS)
    return x.is_cpu and x.layout == torch.strided and not x.is_nested


def _is_observed() -> bool:
    """Whether a mode or a checkpoint could tell that the layers were not called."""
    if dispatch_depth() or in_backward() or is_checkpoint(saved_tensor_hooks()[0]):
        return True
    return not all(is_ours(type(mode)) for mode in function_modes())


def _trace(
    layer: PatchedModule, structure: Any, leaves: list[Any], context: Context | None
) -> _Traced:
    tracer, runtime = Tracer(), layer.runtime

    def run(*args: Any, **kwargs: Any) -> Any:
        current.tracer = tracer
        return while_tracing(tracer, layer, args, kwargs)

    if context is not None:  # So that noise is drawn as the plain model draws it.
        plain = {id(x): in_plain_layout(x, context, False) for x in leaves if type(x) is Tensor}
        leaves = [plain.get(id(x), x) for x in leaves]
    known = {layer.module, *runtime.inside(layer.module)}
    trace = tracer.trace(layer.module, known, run, structure.unflatten(leaves))
    return _Traced(trace, runtime)


def _run(
    layer: PatchedModule,
    traces: Traces,
    traced: _Traced,
    inputs: list[Tensor],
    context: Context | None,
) -> Any:
    runtime, trace = layer.runtime, traced.trace
    findings = runtime.findings.setdefault(layer.name, Findings())
    guards = context is None or not context.choices
    glance = traced.examiner.glance(inputs, guards)
    moved = findings.passes and guards and glance[1] != findings.first
    examines, expected = findings.count_pass(*glance), None
    if moved:  # The model's first layer stands guard for the other modules too.
        for other in runtime.findings.values():
            other.passes *= other is findings
    if examines or not traced.checked:
        found = Findings()
        with torch.no_grad(), torch.random.fork_rng([]):
            visit = partial(traced.examiner.visit, found) if examines else None
            expected = traced.in_fp32.run(inputs, visit=visit)[0]
        if examines:
            kept = {k: why for k, why in findings.lossy.items() if why == FAR_APART and not moved}
            findings.lossy, findings.wide = found.lossy | kept, found.wide
    traced.follow(findings)
    schedule = traced.schedule
    watching = Watching(findings.spoils, examines) if examines or guards else None
    tensors, updates = schedule.run(inputs, watching, keeps_layout=context is not None)
    if updates.finite and expected and not traced.checked:
        outputs = [each for each in trace.outputs if each.dtype == torch.float32]
        traced.checked = updates.finite = all(_agree(tensors[x], expected[x]) for x in outputs)
        traced.misses += not traced.checked
        if traced.misses >= _MOST_MISSES:
            raise Untraceable("16 bits change its results too much")
    if not updates.finite:  # Layer by layer, the pass finds the cause and repairs it.
        findings.passes = 0
        return NOT_RUN
    if traces.noted is not schedule:
        traces.noted = schedule
        _note(runtime, traced, findings)
        if runtime.plan.untraced == _untraced(layer, _HOOKED):
            runtime.plan = replace(runtime.plan, untraced="")
    if context is not None:
        context.choices[layer.name] = ""
    return schedule.finish(tensors, updates)


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = (each.detach().nan_to_num(0, 0, 0) for each in (found, expected))
    return relative_error(found, expected) <= _TOLERANCE


def _note(runtime: Runtime, traced: _Traced, findings: Findings) -> None:
    """Has the plan say what runs natively, and why the rest does not."""
    native = {call: op for each in traced.schedule.segments for call, op in each.calls.items()}
    reasons = {}
    for call in traced.trace.calls:
        if call.layer in runtime.choices.layers and call.function.__name__ in ("conv2d", "linear"):
            in_fp32 = not isinstance(op := native.get(call), Conv) or op.in_fp32
            slower = "it is too small to repay 16 bits" * in_fp32
            reasons[call.layer] = findings.lossy.get(call.layer, slower)
    plan = runtime.choices.noted(runtime.plan, reasons)
    layers, inside = {call.layer for call in traced.trace.calls}, {call.layer for call in native}
    runtime.plan = plan.with_layers(
        replace(plan[name], fused=TRACED * (name in inside))
        for name in layers
        if name in runtime.kernels
    )


def _note_untraced(layer: PatchedModule, traces: Traces, reason: str) -> None:
    plan = layer.runtime.plan
    if traces.noted:
        names = {call.layer for call in traces.noted.trace.calls} & layer.runtime.kernels.keys()
        plan, traces.noted = plan.with_layers(replace(plan[x], fused="") for x in names), None
    layer.runtime.plan = replace(plan, untraced=plan.untraced or _untraced(layer, reason))


def _untraced(layer: PatchedModule, reason: str) -> str:
    return f"{mention(layer.name)} is not traced, since {reason}"
