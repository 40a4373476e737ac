"""A folded graph on the native library, at any input size and from any number of threads."""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from halfstep.engine.cpu.fusion import fused_schedule
from halfstep.engine.cpu.products import pack_products
from halfstep.engine.cpu.program import Blueprint, Program, Visit
from halfstep.graph.graph import Graph
from halfstep.graph.opaque import Opaque
from halfstep.graph.schedule import schedule
from halfstep.kernels.cpu import library

_IDLE_PROGRAMS = 4
# A batch goes through in pieces of about this many input values, which bounds the arena. Past
# that, more images a pass no longer save time on fetching weights.
_PIECE = 2_000_000


class CpuBackend:
    name = "native"

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        types: Mapping[str, torch.dtype],
        integer: Collection[str],
        modules: Mapping[str, nn.Module],
    ) -> None:
        """`types` gives each node's storage, and `integer` the products that may use int16."""
        products = pack_products(graph, tensors, integer)
        exact = [*graph.inputs, *schedule(graph, lambda *_: False).outputs]
        stored = dict(types) | dict.fromkeys(exact, torch.float32)

        order = fused_schedule(graph, products, stored)
        values = [*graph.inputs, *(step.output for step in order.steps)]
        self._blueprint = Blueprint(
            graph,
            order,
            {name: stored[name] for name in values},
            products,
            {name: module for name, module in modules.items() if name not in products},
            library.status().isa,
        )
        self._whole = any(isinstance(node.op, Opaque) for node in graph.nodes)
        self._idle: deque[tuple[object, Program]] = deque(maxlen=_IDLE_PROGRAMS)
        self._lock = threading.Lock()

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        results = []
        for piece in (x,) if self._whole else x.split(max(1, _PIECE // x[0].numel())):
            with self._program_for(piece) as (program, dense):
                results.append(program(dense))
        return (
            results[0] if len(results) == 1 else tuple(map(torch.cat, zip(*results, strict=True)))
        )

    def trace(self, x: Tensor, visit: Visit) -> None:
        with self._program_for(x) as (program, dense):
            program.trace(dense, visit)

    @contextmanager
    def _program_for(self, x: Tensor) -> Iterator[tuple[Program, Tensor]]:
        planar = x.dim() != 4 or not x.is_contiguous(memory_format=torch.channels_last)
        key = (x.shape, planar)
        with self._lock:
            entry = next((entry for entry in self._idle if entry[0] == key), None)
            if entry:
                self._idle.remove(entry)
        entry = entry or (key, Program(self._blueprint, x.shape, planar))
        x = x.float()
        yield entry[1], x.contiguous() if planar else x
        with self._lock:
            self._idle.append(entry)
