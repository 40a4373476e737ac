"""A schedule bound to inputs of one form and to one arena. It serves one caller at a time."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_uint64
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.backends.cpu.convolutions import convolve
from halfstep.backends.cpu.lowering import NATIVE
from halfstep.backends.cpu.packing import PackedConv
from halfstep.backends.cpu.placement import Placement
from halfstep.backends.cpu.site import Site
from halfstep.ir.graph import Graph, Shape, ShapeError, describe
from halfstep.ir.schedule import Schedule
from halfstep.kernels.native import library
from halfstep.kernels.native.arena import allocate, buffer_and_offset, virtual_pointers
from halfstep.kernels.native.assembler import Assembler, Call
from halfstep.kernels.native.pages import empty_bytes
from halfstep.kernels.native.views import CHANNELS_LAST, View

Array = NDArray[Any]
Visit = Callable[[str, Array], object]


@dataclass(frozen=True)
class PackedModel:
    """What all of a network's programs share."""

    graph: Graph
    schedule: Schedule
    types: Mapping[str, np.dtype[Any]]
    """Of the inputs and of each step's output."""
    convolutions: Mapping[str, PackedConv]
    tensors: Mapping[str, Mapping[str, Array]]
    """By node, for those that are not packed."""
    fallback: Callable[[str], Callable[..., Array]]
    """The function for a node that has no kernel."""
    isa: str | None


@dataclass(frozen=True)
class _Stage:
    """One step: native calls, or a function from the views that it reads to its result."""

    name: str | None
    result: View
    calls: Sequence[Call] = ()
    function: Callable[..., Array] | None = None
    reads: Sequence[View] = ()


class CpuProgram:
    def __init__(self, packed: PackedModel, inputs: Sequence[Array]) -> None:
        """For FP32 inputs with the shapes and strides of these."""
        code, graph, self._isa = Assembler(), packed.graph, packed.isa
        samples = {name: x.shape[1:] for name, x in zip(graph.inputs, inputs, strict=True)}
        if samples != graph.inputs and replace(graph, inputs=samples).tensors() != graph.tensors():
            sizes = ", ".join(map(describe, samples.values()))
            raise ShapeError(f"the weights do not fit an input of {sizes}. Use the declared size.")
        if any(len(x) != len(inputs[0]) for x in inputs):
            raise ShapeError("the inputs have different batch sizes. Give each the same.")
        shapes = {name: (len(inputs[0]), *shape) for name, shape in graph.shapes(samples).items()}
        # The first buffers are not in the arena: the caller's inputs, then the fresh outputs.
        values = {
            name: View.of(x)._replace(address=code.new(x.shape).address)
            for name, x in zip(graph.inputs, inputs, strict=True)
        }
        results = {name: code.new(shapes[name]) for name in dict.fromkeys(packed.schedule.outputs)}
        self._shapes = [view.shape for view in results.values()]
        self._outputs = [[*results].index(name) for name in packed.schedule.outputs]
        self._stages = _lower(packed, code, values, shapes, results)
        for name, view in results.items():
            if view.expand(view.shape) != values[name].expand(view.shape):
                code.compute(view, values[name])
                self._stages.append(_Stage(None, view, code.take_calls()))
        self.foreign = [stage.name for stage in self._stages if stage.function]
        """The steps that are left to the fallback."""
        self._constants = code.constants
        self._allocate(code.sizes, outside=len(inputs) + len(results))
        self._runs: list[library.Steps | _Stage] = []
        for native, run in groupby(self._stages, key=lambda stage: stage.function is None):
            stages = list(run)
            self._runs += [self._steps(*stages)] if native else stages

    def __call__(self, inputs: Sequence[Array], visit: Visit | None = None) -> tuple[Array, ...]:
        """`visit` sees each step's result, in memory that a later step may overwrite."""
        results = [np.empty(shape, np.float32) for shape in self._shapes]
        for buffer, array in enumerate((*inputs, *results)):
            address = self._addresses[buffer] = array.__array_interface__["data"][0]
            for field, offset in self._outside[buffer]:
                field.value = address + offset
        if visit is None:
            for run in self._runs:
                self._run_foreign(run) if isinstance(run, _Stage) else run()
        else:
            for stage in self._stages:
                self._run_foreign(stage) if stage.function else self._steps(stage)()
                if stage.name is not None:
                    visit(stage.name, self._array(stage.result))
        return tuple([results[index] for index in self._outputs])

    def _allocate(self, sizes: Mapping[int, int], outside: int) -> None:
        fields = []
        lives: dict[int, range] = {}
        for time, stage in enumerate(self._stages):
            own = [found for _, call in stage.calls for found in virtual_pointers(call)]
            views = filter(
                None, (buffer_and_offset(x.address) for x in (*stage.reads, stage.result))
            )
            fields += own
            for buffer in (*(each[1] for each in own), *(each[0] for each in views)):
                if buffer >= outside:
                    lives[buffer] = range(
                        lives[buffer].start if buffer in lives else time, time + 1
                    )
        offsets = allocate(sizes, lives)
        self.arena = empty_bytes(max((at + sizes[x] for x, at in offsets.items()), default=0))
        self._addresses = {buffer: self.arena.ctypes.data + at for buffer, at in offsets.items()}
        self._outside: list[list[tuple[c_uint64, int]]] = [[] for _ in range(outside)]
        for field, buffer, offset in fields:
            if buffer < outside:
                self._outside[buffer].append((field, offset))
            else:
                field.value = self._addresses[buffer] + offset

    def _steps(self, *stages: _Stage) -> library.Steps:
        return library.Steps([call for stage in stages for call in stage.calls], self._isa)

    def _run_foreign(self, stage: _Stage) -> None:
        assert stage.function is not None
        result = stage.function(*map(self._array, stage.reads))
        with np.errstate(over="ignore"):  # The processor's flag tells of it.
            np.copyto(self._array(stage.result), result, casting="unsafe")

    def _array(self, view: View) -> Array:
        if found := buffer_and_offset(view.address):
            view = view._replace(address=self._addresses[found[0]] + found[1])
        return view.array()


def _lower(
    packed: PackedModel,
    code: Assembler,
    values: dict[str, View],
    shapes: Mapping[str, Shape],
    results: Mapping[str, View],
) -> list[_Stage]:
    placement, stages = Placement(code, packed.schedule.steps, shapes, packed.types, results), []
    for step in packed.schedule.steps:
        node, name = step.node, step.output
        at = Site(code, placement, step, values, shapes[name], packed.tensors.get(node.name, {}))
        if node.name in packed.convolutions:
            view: View | None = convolve(at, packed.convolutions, packed.tensors, packed.types)
        else:
            view = row(node.op, at) if (row := NATIVE.get(type(node.op))) else None
        if view is None:
            view = at.result(CHANNELS_LAST if len(at.shape) == 4 else tuple(range(len(at.shape))))
            stages.append(_Stage(name, view, (), packed.fallback(node.name), at.inputs))
        else:
            stages.append(_Stage(name, view, code.take_calls()))
        values[name] = view
    return stages
