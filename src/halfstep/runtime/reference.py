"""The whole file in ONNX Runtime, as the FP32 reference that a session is checked against."""

import time
from collections.abc import Collection, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from halfstep.backends.base import Expectation, Reference, Visit
from halfstep.backends.checked_inputs import Statistics, joined
from halfstep.formats.arrays import FP32, Array
from halfstep.formats.onnx.reading import runtime
from halfstep.formats.onnx.reading.file import OnnxFile, needed_for
from halfstep.formats.onnx.reading.program import Program
from halfstep.ir.ops import activation_of
from halfstep.kernels.native import monitor

Inputs = tuple[Array, ...]
"""In the order of the file's."""

_FEW = 8
_LEAST_PROBABILITY = 0.01
_SELECTING = {"TopK", "NonMaxSuppression", "NonZero", "Compress", "Unique", "If", "Loop"}


class OnnxReference(Reference):
    name = "ONNX Runtime"

    def __init__(self, file: OnnxFile, whole: runtime.Run, program: Program, threads: int) -> None:
        self._file, self._whole, self._values = file, whole, program.values
        self.graph, self._shapes = program.graph, program.graph.shapes()
        self.layers = [node.name for node in program.graph.nodes]
        self._names, self._batch = [each.name for each in file.inputs], program.batch
        self._selects = any(node.kind in _SELECTING for node in program.foreign)
        nodes = program.graph.nodes
        self._sigmoids = {x.name for x in nodes if activation_of(x.op).function == "logistic"}
        self._gives = program.gives
        # A gate or a lone logit would hide an error.
        wide = {name for name in self.graph.macs() if prod(self._shapes[name]) >= _FEW}
        self.last_layers = sorted(self.graph.last_of(wide - self._sigmoids))
        shown = (self._values.get(name) for name in (*self.last_layers, *program.graph.outputs))
        self.checker = self._run_for([*whole.outputs, *filter(None, shown)], threads)
        """The whole file with those layers as further outputs, so that a check takes one pass."""
        self._checked: tuple[Inputs | None, dict[str, Any]] = None, {}
        self.seconds = 0.0
        """What the latest check's pass took for each sample."""

    def __call__(self, x: Inputs) -> list[Any]:
        return self._whole(dict(zip(self._names, x, strict=True)))

    def forget(self) -> None:
        """Lets go of the latest check's input, which its owner may change."""
        self._checked = None, {}

    def expect(self, x: Inputs) -> Expectation:
        _, start = self.checker.session, time.perf_counter()
        results = self.checker(dict(zip(self._names, x, strict=True)))
        self.seconds = (time.perf_counter() - start) / len(samples := self.samples(x))
        values = dict(zip(self.checker.outputs, results, strict=True))
        self._checked = (None if samples[1:] else x), values
        outputs = [values[name] for name in self._whole.outputs]
        for name, found in zip(self._whole.outputs, outputs, strict=True):
            if name in self._gives and found.shape[1:] != (self._gives[name].shape or ())[1:]:
                raise ValueError(f"output {name} has the shape {found.shape} in ONNX Runtime")
        return Expectation(outputs, self._selects)

    def samples(self, x: Inputs) -> list[Inputs]:
        """What the graph is run on, one after another."""
        return (
            [self.rows(x, slice(at, at + 1)) for at in range(len(x[0]))] if self.separable else [x]
        )

    def visit(self, x: Inputs, layers: Collection[str], visit: Visit) -> None:
        if not (known := [name for name in self.layers if name in layers and name in self._values]):
            return
        wanted, (checked, values) = [self._values[name] for name in known], self._checked
        if checked is x and values.keys() >= set(wanted):
            results = [[values[name] for name in wanted]]
        else:
            run = self._run_for(wanted, 0)
            results = [run(dict(zip(self._names, each, strict=True))) for each in self.samples(x)]
        for name in known:
            pieces = [each.pop(0).reshape(self._batch, *self._shapes[name]) for each in results]
            visit(name, self.comparable(name, np.concatenate(pieces) if pieces[1:] else pieces[0]))

    def _run_for(self, values: Sequence[str], threads: int) -> runtime.Run:
        file, outputs = self._file, [*map(runtime.described, dict.fromkeys(values))]
        inputs = [each for each in file.proto.graph.input if each.name in self._names]
        part = runtime.Part(needed_for(file.nodes, values), inputs, outputs, file.constants)
        return runtime.Run(file.proto, file.place, part, threads)

    def comparable(self, layer: str, value: Array) -> Array:
        """ONNX Runtime's sigmoid has an absolute error, which is all there is to a tiny result."""
        return np.maximum(value, _LEAST_PROBABILITY) if layer in self._sigmoids else value

    def beyond(self, x: Inputs, layers: Sequence[str], limit: float) -> list[str]:
        assert self.graph is not None
        large: set[str] = set()

        def note(name: str, value: Array) -> None:
            if np.abs(value).max() > limit:
                large.add(name)

        self.visit(x, self.layers, note)
        nodes = (node for node in self.graph.nodes if node.name in layers)
        return [node.name for node in nodes if not large.isdisjoint((node.name, *node.inputs))]

    def tensors(self, values: Any) -> Sequence[Array]:
        return [each for each in values if isinstance(each, np.ndarray)]

    def rows(self, values: Any, rows: slice | list[int]) -> Any:
        return tuple(each[rows] for each in values)

    def finite(self, values: Any) -> bool:
        return all(np.isfinite(x).all() for x in self.tensors(values) if x.dtype.kind == "f")

    def statistics(self, x: Inputs, outputs: Any = ()) -> Statistics | None:
        """Bytes are pixels. Wider integers are indices and sizes, which have no scale."""
        levels = (each for each in x if each.dtype.kind == "f" or each.dtype == np.uint8)
        found = [monitor.statistics(_channels_first(each)) for each in levels]
        return joined(found) if self.finite(outputs) else None

    def locate(self, x: Inputs) -> tuple[Hashable, int]:
        if len(x) > 1 or (only := x[0]).dtype != FP32:
            return None, 0
        return (only.shape, only.strides), only.ctypes.data

    def array(self, x: Inputs) -> Array:
        return _channels_first(x[0])


def _channels_first(x: Array) -> Array:
    """TensorFlow's images have their few channels last."""
    return (
        x.transpose(0, 3, 1, 2)
        if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]
        else np.atleast_1d(x)
    )
