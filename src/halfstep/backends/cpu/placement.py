"""Makes concatenation free: a part is computed where the whole needs it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from halfstep.ir import ops, reshaping
from halfstep.ir.graph import Op, Shape
from halfstep.ir.schedule import ScheduleStep
from halfstep.kernels.native.assembler import Assembler
from halfstep.kernels.native.views import Order, View, inverse


def cut(op: Op, shape: Shape) -> tuple[int, range] | None:
    """The axis and the part of it, for an operation that takes a part of its first input."""
    match op:
        case reshaping.Narrow(axis):
            return axis, range(shape[axis])[op.start : op.stop : op.step]
        case reshaping.Slice(axis):
            return axis, op.span(shape[axis])
        case ops.Concat(parts, part) if parts > 1:
            return 1, range(part * shape[1] // parts, (part + 1) * shape[1] // parts)
    return None


class Placement:
    def __init__(
        self,
        assembler: Assembler,
        steps: Sequence[ScheduleStep],
        shapes: Mapping[str, Shape],
        types: Mapping[str, np.dtype[Any]],
        results: Mapping[str, View],
    ) -> None:
        """`shapes` have the batch axis. `results` is where the outputs have to end up."""
        self._results = results
        self._assembler, self._shapes, self._types = assembler, shapes, types
        self._makers = {step.output: step.node for step in steps}
        self._readers: dict[str, list[ScheduleStep]] = defaultdict(list)
        for step in steps:
            for name in step.node.inputs:
                self._readers[name].append(step)
        self._wholes: dict[str, View] = {}

    def place(self, name: str, order: Order, fits: Callable[[View], object] | None = None) -> View:
        """Memory for a value, in that order if it is free to choose, and in any case to fit."""
        if name in self._wholes:
            return self._wholes[name]
        view = self._inside(name, order)
        if view is None or (fits and not fits(view)):
            view = self._assembler.new(self._shapes[name], self._types[name], order)
        return view

    def _inside(self, name: str, order: Order) -> View | None:
        """Its part of a concatenation that reads it, perhaps reshaped, permuted or in pieces."""
        shape = self._shapes[name]
        if not self._readers[name]:
            result = self._results.get(name)
            return result if result and result.dtype == self._types[name] else None
        own = View.dense(0, self._types[name], shape, order)
        for step in self._readers[name]:
            op, found = step.node.op, None
            if self._types[step.output] != own.dtype:
                continue
            if _joins(op):
                found = self._part(step, step.node.inputs.index(name), shape, order)
            elif isinstance(op, reshaping.Reshape) and (
                seen := own.reshape(self._shapes[step.output])
            ):
                outer = self._inside(step.output, seen.order)
                found = outer and outer.reshape(shape)
            elif isinstance(op, reshaping.Permute):
                axes = op.axes(len(shape) - 1)
                outer = self._inside(step.output, own.permute(axes).order)
                found = outer and outer.permute(inverse(axes))
            elif cut(op, shape):
                found = self._in_pieces(name, step.output, order)
            if found:
                return found
        return None

    def _in_pieces(self, name: str, piece: str, order: Order) -> View | None:
        """If a concatenation has all the pieces of a value side by side, from `piece` on."""
        shape = self._shapes[name]
        for step in self._readers[piece]:
            if isinstance(op := step.node.op, ops.Concat) and _joins(op):
                first, end = step.node.inputs.index(piece), 0
                for maker in map(self._makers.get, step.node.inputs[first:]):
                    part = maker and maker.inputs == (name,) and cut(maker.op, shape)
                    if not part or part != (op.axis, range(end, part[1].stop)):
                        break
                    if (end := part[1].stop) == shape[op.axis]:
                        return self._part(step, first, shape, order)
        return None

    def _part(self, step: ScheduleStep, first: int, shape: Shape, order: Order) -> View | None:
        op = step.node.op
        if (
            not isinstance(op, ops.Concat)
            or self._types[step.output] != self._types[step.node.inputs[first]]
        ):
            return None
        whole = self._wholes[step.output] = self.place(step.output, order)
        start = sum(self._shapes[name][op.axis] for name in step.node.inputs[:first])
        return whole.narrow(op.axis, range(start, start + shape[op.axis]))


def _joins(op: Op) -> bool:
    return isinstance(op, ops.Concat) and op.parts == 1
