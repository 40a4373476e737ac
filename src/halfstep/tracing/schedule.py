"""A trace cut into native programs, with the calls that stay with PyTorch between them.

Each program is one node of the autograd graph. One ends where the module returns a value that it
also goes on to use, so that the caller can ask for that value's gradient.
"""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.cpu.saved import is_traced
from halfstep.kernels.native import algorithms
from halfstep.torch_compat import foreach_add_, retains_graph, tree_unflatten
from halfstep.tracing.builder import Op
from halfstep.tracing.layers import Conv, LayerNorm, Norm
from halfstep.tracing.program import Memory, Program, Watcher, in_layout, readable
from halfstep.tracing.trace import Call, Tensors, Trace, Updates, Value, replaced

_LARGE = 1 << 15
"""From so many values or weights on, a norm or a linear layer alone repays a program."""
_PARTS, _BUCKET = 4, 1 << 18
"""Among ranks, one part's gradients travel while the next's are computed. A part has at least so
many weights."""
_MANY = 4
"""So many layers repay one, however small they are."""


@dataclass
class Watching:
    """Looks at the operands of the int16 gradients in a backward pass."""

    spoils: Callable[[str, Tensor, Tensor | None, Tensor | None], bool]
    """If it says so, that program's gradients are computed in FP32."""
    everything: bool
    """Or only the first layer."""


class Segment:
    """The calls of one program."""

    def __init__(
        self, calls: dict[Call, Op], trace: Trace, wide: Collection[Value], memory: Memory
    ) -> None:
        self.calls, self._trace = calls, trace
        made = [each for call in calls for each in call.outputs]
        read = [each for call in calls for each in call.inputs]
        inside = {*made}
        self.inputs = [each for each in dict.fromkeys(read) if each not in inside]
        left = trace.uses.copy()
        left.subtract(read)
        self.outputs = [each for each in made if left[each]]
        self.is_first = False
        self.is_channels_last = any(len(x.shape) == 4 and x.strides[1] == 1 for x in self.outputs)
        """Whether its results are in the plain model too."""
        # PyTorch keeps the operands of these too, so nothing may change them afterwards.
        layers = [op for op in calls.values() if isinstance(op, Conv | Norm | LayerNorm)]
        kept = {x for op in layers for x in op.inputs if x is not op.bias}
        self._cloned = {*trace.exposed, *trace.outputs}.intersection(self.inputs) - kept
        self._varying = [each for each in self.inputs if each not in trace.held]
        self._compile = partial(
            Program, [*calls.values()], outputs=self.outputs, wide=wide, memory=memory
        )
        self._programs: dict[object, Program] = {}
        self.rounded: Collection[Value] = ()
        """What the latest forward pass had in FP16."""

    def run(
        self,
        tensors: Tensors,
        updates: Updates,
        watching: Watching | None,
        layouts: dict[Value, tuple[int, ...]],
    ) -> None:
        given = {x: tensors[x].clone() if x in self._cloned else tensors[x] for x in self.inputs}
        given |= {x: readable(given[x]) for x in self._varying}
        key = *((given[x].stride(), given[x].requires_grad) for x in self._varying), *layouts
        if key not in self._programs:
            self._programs[key] = self._compile(given, layouts)
        self.rounded = self._programs[key].rounded
        state = _Pass(self, self._programs[key], tensors, updates, watching)
        results = _Node.apply(state, *given.values())
        if sum(state.program.differentiable) > 1:
            results = [_Exit.apply(x, state, i) for i, x in enumerate(results)]
        tensors.update(zip(self.outputs, results, strict=True))

    def gradients_in_fp32(self, inputs: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
        """From PyTorch's own operations, which can be differentiated again."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # The pass must end at its inputs, even if one was made from another.
            leaves = [
                x.view_as(x) if again else x.detach().requires_grad_(x.requires_grad)
                for x in inputs
            ]
            tensors = dict(zip(self.inputs, leaves, strict=True))
            for call in self.calls:
                call.run(tensors)
            pairs = [
                (tensors[x], g) for x, g in zip(self.outputs, grads, strict=True) if g is not None
            ]
            wanted = [x for x in leaves if x.requires_grad]
            outputs, seeds = zip(*pairs, strict=True)
            found = iter(
                torch.autograd.grad(outputs, wanted, seeds, create_graph=again, allow_unused=True)
            )
        return [next(found) if x.requires_grad else None for x in leaves]


@dataclass
class _Pass:
    segment: Segment
    program: Program
    tensors: Tensors
    updates: Updates
    watching: Watching | None
    exits: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    """The nodes of the outputs that can still get a backward pass."""


class _Exit(torch.autograd.Function):
    """A node that lives as long as one of several outputs is in use, to keep what that needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, state: _Pass, index: int) -> Tensor:
        state.exits[index], ctx.kept = ctx, None
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, None, None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _Pass, *inputs: Tensor) -> tuple[Tensor, ...]:
        program = state.program
        outputs, saved, finite = program.forward(inputs)
        state.updates.finite &= finite
        state.updates.actions.append(partial(program.track, saved, state.tensors))
        ctx.segment, ctx.program, ctx.watching = state.segment, program, state.watching
        ctx.exits = state.exits
        # For `in_plain_layout`.
        ctx.planar, ctx.channels_last_weight = True, state.segment.is_channels_last
        ctx.save_for_backward(saved, *inputs)
        ctx.mark_non_differentiable(
            *(x for x, on in zip(outputs, program.differentiable, strict=True) if not on)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        exits = dict(ctx.exits)
        kept = next((each.kept for each in exits.values() if each.kept), None) or ctx.saved_tensors
        saved, *inputs = kept
        program, watching = ctx.program, ctx.watching
        arriving = [each for each in grads if each is not None]
        # The other outputs may get a backward pass of their own.
        for index, node in () if retains_graph() else exits.items():
            node.kept = kept if grads[index] is None else None
            if node.kept is None:
                del ctx.exits[index]
        if not arriving:
            return (None,) * (1 + len(inputs))
        spoilt = [any(map(is_traced, arriving))]
        if not spoilt[0]:
            watcher: Watcher | None = None
            if watching and (watching.everything or ctx.segment.is_first):
                watcher = lambda *operands: spoilt.append(watching.spoils(*operands))  # noqa: E731
            watched = slice(None) if watching and watching.everything else slice(-1, None)
            found = program.backward(
                program.as_compiled(inputs), saved.contiguous(), grads, watcher, watched
            )
        return None, *(ctx.segment.gradients_in_fp32(inputs, grads) if any(spoilt) else found)


class Schedule:
    def __init__(
        self, trace: Trace, ops: dict[Call, Op], wide: Collection[Value], memory: Memory
    ) -> None:
        """Calls without one of `ops` stay with PyTorch. `wide` values are not stored in FP16."""
        self.trace = trace
        self.steps: list[Call | Segment] = []
        calls: dict[Call, Op] = {}
        made: set[Value] = set()
        among_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        most = max(_weights_of(ops.values()) / _PARTS, _BUCKET) if among_ranks else math.inf

        def close() -> None:
            gains = _gains([*calls.values()])
            self.steps += [Segment(dict(calls), trace, wide, memory)] if gains else calls
            calls.clear(), made.clear()  # type: ignore[func-returns-value]

        for call in trace.calls:
            read, op = made.intersection(call.inputs), ops.get(call)
            full = isinstance(op, Conv) and _weights_of(calls.values()) > most
            if full or (read and (op is None or not read.isdisjoint(trace.outputs))):
                close()
            if op and (op.starts or not made.isdisjoint(call.inputs)):
                calls[call] = op
                made.update(call.outputs)
            else:  # It needs nothing of the open program, and so can run before it.
                self.steps.append(call)
        close()
        self.segments = [each for each in self.steps if isinstance(each, Segment)]
        for first in self.segments[:1]:
            first.is_first = True

        self._layouts = {x: x.empty("meta").stride() for x in trace.outputs}
        fresh = {
            x for call in trace.calls if call.in_place or not call.inputs for x in call.outputs
        }
        self._owners = {
            call
            for call in trace.calls
            if call.in_place and call.args[0] in fresh and trace.uses[call.args[0]] == 1
        }
        last = {x: step for step in self.steps for x in step.inputs if x not in trace.needed_last}
        self._dead: dict[Call | Segment, list[Value]] = {step: [] for step in self.steps}
        for value, step in last.items():
            self._dead[step] += [] if value in trace.held else [value]

    def run(
        self,
        inputs: Sequence[Tensor],
        watching: Watching | None = None,
        visit: Callable[[Call, Tensors], None] | None = None,
        keeps_layout: bool = True,
    ) -> tuple[Tensors, Updates]:
        """Changes nothing until `finish`. `visit` sees each of PyTorch's calls when it is done.

        With `keeps_layout`, the maps that the module returns may stay channels-last.
        """
        tensors, updates = self.trace.start(inputs), Updates()
        for step in self.steps:
            layouts = {
                x: self._layouts[x]
                for x in step.outputs
                if x in self._layouts and not (keeps_layout and len(x.shape) == 4)
            }
            if isinstance(step, Segment):
                step.run(tensors, updates, watching, layouts)
            else:
                step.run(tensors, updates, not visit and step in self._owners)
                if visit:
                    visit(step, tensors)
                tensors |= {x: in_layout(tensors[x], strides) for x, strides in layouts.items()}
            for value in self._dead[step]:
                del tensors[value]
        return tensors, updates

    def finish(self, tensors: Tensors, updates: Updates) -> Any:
        """Updates the buffers, and returns what the module would."""
        trace = self.trace
        with torch.no_grad():
            for action in updates.actions:
                action()
            for buffer, value in trace.stores.items():
                trace.held[buffer].copy_(tensors[value])
            if trace.counters:
                foreach_add_(trace.counters, 1)
        return tree_unflatten(replaced(trace.results, Value, tensors.__getitem__), trace.structure)


def _weights_of(ops: Iterable[Op]) -> int:
    return sum(op.weight.size for op in ops if isinstance(op, Conv))


def _gains(ops: Sequence[Op]) -> bool:
    """By faster kernels, or by saving PyTorch's cost for each call."""
    return any(map(_is_faster, ops)) or sum(op.starts for op in ops) >= _MANY


def _is_faster(op: Op) -> bool:
    if isinstance(op, Conv) and (op.in_fp32 or op.is_linear):
        return op.weight.size >= _LARGE
    if isinstance(op, Conv):
        return not algorithms.slower_than_fp32(op.geometry, op.operand_shape, True)
    return op.starts and op.out.size >= _LARGE
