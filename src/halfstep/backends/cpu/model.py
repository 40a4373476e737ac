"""A graph on the native library, at any batch and input size. It needs no PyTorch."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from halfstep.backends.cpu import fusable
from halfstep.backends.cpu.lowering import VIEWS
from halfstep.backends.cpu.packing import PackedConv, native_geometries, pack_weights
from halfstep.backends.cpu.program import Array, CpuProgram, PackedModel, Visit
from halfstep.ir import arithmetic, fusion, ops
from halfstep.ir.graph import Graph, Node, Op
from halfstep.ir.opaque import Opaque
from halfstep.ir.schedule import Schedule, schedule
from halfstep.kernels.native import library
from halfstep.kernels.native.algorithms import NAMES
from halfstep.kernels.native.views import FP32

_IDLE_FORMS = 4
# A larger arena is kept only for a shape that keeps coming: three times in the last eight passes.
_SMALL_ARENA, _RECENT, _OFTEN = 32 << 20, 8, 3
# A batch goes through in pieces of about this many input values, which bounds the arena. Past
# that, more images a pass no longer save time on fetching weights.
_PIECE = 2_000_000


class NativeModel:
    """Calls from several threads run side by side, each in an arena of its own."""

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Array],
        types: Mapping[str, DTypeLike],
        integer: Collection[str],
        fallback: Callable[[Node], Callable[..., Array]],
        packed_before: MutableMapping[Any, PackedConv] | None = None,
    ) -> None:
        """`types` gives each node's storage, and `integer` the layers that may use int16.

        `fallback` gives the function for a node that has no kernel. Through `packed_before`,
        which may be weak, the graphs of one model share their packed weights.
        """
        order, geometries = schedule(graph), native_geometries(graph, integer)
        stored = _storage(graph, order, types, geometries)
        owned = graph.by_node(tensors)
        order = fusion.fuse_padding(order, partial(fusable.can_pad, geometries))
        order = fusion.fuse_slopes(order, lambda host, _: host.node.name in geometries)
        finishes = partial(fusable.can_finish, graph.shapes(), geometries)
        order = fusion.fuse_epilogues(graph, order, finishes)
        order = fusion.fuse_bottlenecks(order, partial(fusable.can_chain, geometries))
        order = fusion.fuse_gates(graph, order, partial(fusable.can_gate, geometries))
        joined = fusable.bottleneck_algorithms(geometries, order)
        packed = pack_weights(graph, joined, geometries, owned, packed_before)
        order = fusion.fuse_pooling(order, partial(fusable.can_pool, packed))
        unpacked = {name: own for name, own in owned.items() if name not in packed}
        nodes = {node.name: node for node in graph.nodes}
        once = cache(lambda name: fallback(nodes[name]))
        self._packed = PackedModel(
            graph, order, stored, packed, unpacked, once, library.status().isa
        )
        self.algorithms = {
            name: NAMES[conv.call.algorithm] + ", in a bottleneck" * (name in joined)
            for name, conv in packed.items()
        }
        self._whole = any(isinstance(node.op, Opaque) for node in graph.nodes)
        self._idle: dict[object, list[CpuProgram]] = {}
        """By the form of the inputs, the most recently used last."""
        self._recent: deque[object] = deque(maxlen=_RECENT)
        self._settled: object = None
        """The form of all the recent inputs, if they had one."""
        self._tidying = threading.Lock()
        probe = [np.empty((1, *shape), FP32) for shape in graph.inputs.values()]
        program = CpuProgram(self._packed, probe)
        if program.arena.nbytes <= _SMALL_ARENA:  # The first call is likely to be of this form.
            self._idle[_form(probe)] = [program]
        self.foreign = program.foreign
        """The steps that `fallback` runs."""
        self.stays_finite = not self.foreign and not any(_has_poles(s.node.op) for s in order.steps)
        """Whether it can only make infinity or NaN by raising the overflow flag."""

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        """The outputs, in FP32. The inputs are FP32 too, with any strides."""
        batch = len(inputs[0])
        if batch == 1 or self._whole:
            return self._run(inputs)
        images = max(1, _PIECE * batch // sum(x.size for x in inputs))
        pieces = [
            self._run([x[at : at + images] for x in inputs]) for at in range(0, batch, images)
        ]
        return tuple(map(np.concatenate, zip(*pieces, strict=True))) if pieces[1:] else pieces[0]

    def trace(self, inputs: Sequence[Array], visit: Visit) -> None:
        """Shows `visit` each value that is stored, in memory that a later step may overwrite."""
        self._run(inputs, visit)

    def _run(self, inputs: Sequence[Array], visit: Visit | None = None) -> tuple[Array, ...]:
        form = _form(inputs)
        try:  # A program in use is in no list, so a fork in mid-call finds none half written.
            program = self._idle[form].pop()
        except (KeyError, IndexError):
            if any(x.dtype != FP32 or any(s < 0 or s % 4 for s in x.strides) for x in inputs):
                return self._run([np.array(x, FP32, order="C") for x in inputs], visit)
            program = CpuProgram(self._packed, inputs)
        results = program(inputs, visit)
        self._idle.setdefault(form, []).append(program)
        if form != self._settled and self._tidying.acquire(blocking=False):
            try:
                self._drop_rare_programs(form)
            finally:
                self._tidying.release()
        return results

    def _drop_rare_programs(self, latest: object) -> None:
        self._recent.append(latest)
        self._settled = latest if self._recent.count(latest) == _RECENT else None
        self._idle[latest] = self._idle.pop(latest, [])
        for age, (form, programs) in enumerate(reversed(self._idle.copy().items())):
            large = any(program.arena.nbytes > _SMALL_ARENA for program in programs[:1])
            if age >= _IDLE_FORMS or (large and self._recent.count(form) < _OFTEN):
                del self._idle[form]


def _form(inputs: Sequence[Array]) -> object:
    return tuple([(x.shape, x.strides, x.dtype) for x in inputs])


def _storage(
    graph: Graph, order: Schedule, asked: Mapping[str, DTypeLike], packed: Collection[str]
) -> dict[str, np.dtype[Any]]:
    wide = graph.postprocessing(packed).union(order.outputs)
    types: dict[str, np.dtype[Any]] = dict.fromkeys(graph.inputs, FP32)
    for step in order.steps:
        name, op = step.output, step.node.op
        if type(op) in VIEWS:
            types[name] = np.result_type(*(types[each] for each in step.node.inputs))
        elif name in wide or isinstance(op, arithmetic.Constant):
            types[name] = FP32
        else:
            types[name] = np.dtype(asked[name])
    return types


def _has_poles(op: Op) -> bool:
    """Whether it can make infinity or NaN of finite values without overflowing."""
    match op:
        case ops.Eltwise(operation):
            return operation in ("quotient", "power")
        case arithmetic.Power(power):
            return power not in (1, 2, 3)
        case arithmetic.LayerNorm(eps=eps) | arithmetic.GroupNorm(eps=eps):
            return eps <= 0
    return isinstance(op, arithmetic.Unary) and op.function in ("log", "reciprocal", "sqrt")
