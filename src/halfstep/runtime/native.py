"""A program with its graph on the native kernels."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from halfstep.backends.base import Backend, Visit
from halfstep.backends.cpu.model import NativeModel
from halfstep.backends.cpu.packing import planned_types
from halfstep.formats.arrays import FP32, Array
from halfstep.formats.onnx.reading.program import Program
from halfstep.ir.graph import Graph, Node
from halfstep.ir.opaque import Opaque
from halfstep.kernels.native.monitor import counted, excused
from halfstep.precision.plan import Plan
from halfstep.runtime.models import as_onnx
from halfstep.runtime.plans import IN_ONNX_RUNTIME
from halfstep.runtime.reference import Inputs, OnnxReference


class NativeBackend(Backend):
    name, pure = "native", True

    def __init__(
        self, program: Program, plan: Plan, reference: OnnxReference, threads: int
    ) -> None:
        graph, self._reference = program.graph, reference
        types, integer = planned_types(graph, plan)
        in_onnx_runtime = partial(_in_onnx_runtime, graph, program.tensors, threads)
        self._model = NativeModel(graph, program.tensors, types, integer, in_onnx_runtime)
        self._program = replace(program, tensors={})
        lacking = {*filter(None, self._model.foreign)} - {*program.islands}
        self.algorithms = {**self._model.algorithms, **dict.fromkeys(lacking, IN_ONNX_RUNTIME)}
        # NumPy's casts and ONNX Runtime may raise or clear the overflow flag.
        casts = any(x.dtype != FP32 for x in (*program.takes.values(), *program.gives.values()))
        self._bare = not (program.head or program.tail or casts)
        self.stays_finite = self._bare and self._model.stays_finite

    def __call__(self, x: Inputs) -> list[Any]:
        samples = len(x[0]) if self._reference.separable else 1
        if self._bare:
            return self._program(self._model, x, samples)
        return excused(self._program, partial(counted, self._model), x, samples)

    def concurrent(self, x: Inputs) -> Backend:
        return self

    def trace(self, x: Inputs, visit: Visit) -> None:
        program, samples = self._program, self._reference.samples(x)
        found = defaultdict(list)

        def show(name: str, value: Array) -> None:
            value = self._reference.comparable(name, value)
            found[name].append(value.copy()) if samples[1:] else visit(name, value)

        for sample in samples:
            self._model.trace(program.graph_inputs(program.before_graph(sample)), show)
        for name, pieces in found.items():
            visit(name, np.concatenate(pieces))


def _in_onnx_runtime(
    graph: Graph, tensors: Mapping[str, Array], threads: int, node: Node
) -> Callable[..., Array]:
    """For a node that has no kernel, or has been moved to FP32."""
    if isinstance(node.op, Opaque):
        return node.op.function
    from halfstep.formats.model import Definition

    shapes = graph.shapes()
    alone = Graph({name: shapes[name] for name in node.inputs}, (node,), (node.name,))
    file = as_onnx(Definition(alone), {key: tensors[key] for key in alone.tensors()})
    run = file.whole(threads, alone=False)

    def function(*inputs: Array) -> Array:
        arrays = (np.ascontiguousarray(each, FP32) for each in inputs)
        return np.asarray(run(dict(zip(node.inputs, arrays, strict=True)))[0])

    return function
