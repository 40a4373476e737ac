"""The passes that merge the steps of a schedule. Each back end says what it can fuse.

A pass merges a step only into one that does all that was done with its result.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from halfstep.ir.arithmetic import PRelu, Reduce
from halfstep.ir.graph import Graph, Op, Shape
from halfstep.ir.ops import (
    LINEAR,
    Activation,
    Add,
    Conv,
    Eltwise,
    GlobalPool,
    Pool,
    activation_of,
)
from halfstep.ir.reshaping import Expand, Pad, Reshape
from halfstep.ir.schedule import Schedule, ScheduleStep

MayFuse = Callable[[ScheduleStep, ScheduleStep], bool]
"""Takes a step, and what it would become or the step that would follow it unstored."""

_MEANS = (GlobalPool("mean"), Reduce("mean", (2, 3)))
_HALVING = [Pool("max", (2, 2), (2, 2), padding) for padding in ((0, 0, 0, 0), (0, 1, 0, 1))]


def fuse_padding(order: Schedule, may_fuse: MayFuse) -> Schedule:
    """A convolution reads zeros around its input, with no fewer after an axis than before it."""

    def merged(pad: ScheduleStep, host: ScheduleStep) -> ScheduleStep | None:
        op = pad.node.op
        if not isinstance(op, Pad) or op != Pad(op.sides) or not isinstance(host.node.op, Conv):
            return None
        *outer, rows, columns = (0, 0), *op.sides
        if any(map(any, outer)) or not all(0 <= first <= last for first, last in (rows, columns)):
            return None
        node = replace(host.node, inputs=pad.node.inputs)
        both = replace(host, node=node, padding=(rows, columns))
        return both if may_fuse(host, both) else None

    return _fuse(order, merged)


def fuse_slopes(order: Schedule, may_fuse: MayFuse) -> Schedule:
    """A convolution without an activation applies the PReLU that follows it."""

    def merged(host: ScheduleStep, step: ScheduleStep) -> ScheduleStep | None:
        op = host.node.op
        if not isinstance(step.node.op, PRelu) or not isinstance(op, Conv):
            return None
        both = replace(host, output=step.output, slopes=step.node.name)
        return (
            both if op.activation == LINEAR and not host.slopes and may_fuse(host, both) else None
        )

    return _fuse(order, merged)


def fuse_epilogues(
    graph: Graph, order: Schedule, may_fuse: MayFuse = lambda host, _: type(host.node.op) is Conv
) -> Schedule:
    """A step adds a residual of its own shape and applies an activation before it stores."""
    shapes = graph.shapes()

    def merged(host: ScheduleStep, step: ScheduleStep) -> ScheduleStep | None:
        op, inputs = step.node.op, step.node.inputs
        if host.after != LINEAR:
            return None
        if isinstance(op, Activation) and (host.residual or not host.slopes):
            both = replace(host, output=step.output, after=op)
        elif _is_sum(op) and host.residual is None:
            if len({*inputs}) != 2 or len(inputs) != 2 or shapes[inputs[0]] != shapes[inputs[1]]:
                return None
            (residual,) = set(inputs) - {host.output}
            both = replace(host, output=step.output, residual=residual, after=activation_of(op))
        else:
            return None
        return both if may_fuse(host, both) else None

    return _fuse(order, merged)


def _is_sum(op: Op) -> bool:
    if isinstance(op, Eltwise):
        return op.operation == "sum" and op.axis is None and set(op.factors) <= {1}
    return isinstance(op, Add) and not op.strided


def fuse_bottlenecks(order: Schedule, may_fuse: MayFuse) -> Schedule:
    """Convolutions in a row run as one step, which stores only the last result."""

    def merged(first: ScheduleStep, second: ScheduleStep) -> ScheduleStep | None:
        if first.residual or second.node.inputs != (first.output,) or not may_fuse(first, second):
            return None
        node = replace(second.node, inputs=first.node.inputs)
        return replace(second, node=node, before=(*first.before, replace(first, before=())))

    return _fuse(order, merged)


def fuse_gates(graph: Graph, order: Schedule, may_fuse: MayFuse) -> Schedule:
    """Squeeze-and-excite runs as one step with the convolutions on both sides of it."""
    shapes, readers = graph.shapes(), _readers(order)
    steps = {step.output: step for step in order.steps}
    for last in order.steps:
        product = steps.get(last.node.inputs[0])
        if not product or readers[product.output] > 1 or last.before or not _is_product(product):
            continue
        for wide, gate in (product.node.inputs, product.node.inputs[::-1]):
            branch, first = _branch(steps, readers, gate, wide), steps.get(wide)
            if not first or readers[wide] != 2 or first.residual or first.gated:
                continue
            if not (layers := _gate_layers(branch, product, shapes[wide][0], shapes)):
                continue
            before = (*first.before, replace(first, before=()), *layers)
            node = replace(last.node, inputs=first.node.inputs)
            if may_fuse(last, both := replace(last, node=node, before=before, gated=True)):
                for each in (first, *branch, product):
                    del steps[each.output]
                steps[last.output] = both
                break
    return replace(order, steps=tuple(steps.values()))


def _gate_layers(
    branch: list[ScheduleStep], product: ScheduleStep, channels: int, shapes: Mapping[str, Shape]
) -> list[ScheduleStep]:
    """The two layers of `branch`, if it turns channel means into a factor for each channel."""
    layers = [step for step in branch[1:] if not isinstance(step.node.op, Reshape | Expand)]
    if len(layers) != 2 or branch[0].node.op not in _MEANS or any(x.before for x in layers):
        return []
    factors = branch[-2] if isinstance(branch[-1].node.op, Expand) else branch[-1]
    axis = getattr(product.node.op, "axis", None)
    by_channel: dict[int | None, list[Shape]] = {None: [(channels, 1, 1)]}
    by_channel[0] = [(channels, 1, 1), (channels,)]
    lined_up = shapes[factors.output] in by_channel.get(axis, [])
    return layers if lined_up and prod(shapes[layers[1].output]) == channels else []


def _is_product(step: ScheduleStep) -> bool:
    op = step.node.op
    plain = activation_of(op) == step.after == LINEAR and len(step.reads) == 2
    return plain and isinstance(op, Eltwise) and op.operation == "product"


def _branch(
    steps: Mapping[str, ScheduleStep], readers: Counter[str], end: str, source: str
) -> list[ScheduleStep]:
    """The steps from `source` to `end`, if nothing else joins or reads them on the way."""
    branch: list[ScheduleStep] = []
    while end != source:
        if end not in steps or readers[end] > 1 or len(steps[end].reads) > 1:
            return []
        branch.insert(0, steps[end])
        (end,) = steps[end].reads
    return branch


def fuse_pooling(order: Schedule, may_fuse: MayFuse) -> Schedule:
    """A convolution stores only the maximum of each 2x2 block."""

    def merged(host: ScheduleStep, pool: ScheduleStep) -> ScheduleStep | None:
        op = host.node.op
        if pool.node.op not in _HALVING or not isinstance(op, Conv) or host.residual or host.pooled:
            return None
        # The maximum is taken first, which is right only if the activation never falls.
        rises = not host.slopes and all(
            each.function in ("linear", "relu", "leaky") and each.slope >= 0
            for each in (op.activation, host.after)
        )
        both = replace(host, output=pool.output, pooled=True)
        return both if rises and may_fuse(host, both) else None

    return _fuse(order, merged)


def _readers(order: Schedule) -> Counter[str]:
    return Counter([*order.outputs, *(name for step in order.steps for name in step.reads)])


def _fuse(
    order: Schedule, merged: Callable[[ScheduleStep, ScheduleStep], ScheduleStep | None]
) -> Schedule:
    """A merged step takes the reader's place, where all that it reads is sure to exist."""
    readers = _readers(order)
    steps: dict[str, ScheduleStep] = {}
    for step in order.steps:
        for name in step.node.inputs:
            if name in steps and readers[name] == 1 and (both := merged(steps[name], step)):
                del steps[name]
                step = both
                break
        steps[step.output] = step
    return replace(order, steps=tuple(steps.values()))
