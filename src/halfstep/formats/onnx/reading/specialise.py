"""A file's nodes for concrete input shapes: folded, translated, or left to ONNX Runtime."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from halfstep import limits
from halfstep.formats.arrays import FP16, FP32, Array, DType
from halfstep.formats.builder import GraphBuilder, Operand, Unsupported, Value, require
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.reading import arithmetic, maps, rearranging, runtime, tensors
from halfstep.formats.onnx.reading.call import Call, Row
from halfstep.formats.onnx.reading.file import OnnxFile, OnnxNode, needed_for
from halfstep.ir.graph import Shape, ShapeError

ROWS = {**rearranging.ROWS, **maps.ROWS, **arithmetic.ROWS}
_DRAWS = ("Normal", "NormalLike", "Uniform", "UniformLike")
RANDOM = ("Bernoulli", "Multinomial", *(f"Random{each}" for each in _DRAWS))
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
"""What a row raises for attributes that make no sense. ONNX Runtime then names the fault."""
_FOLDED = 1 << 28
"""The values that folding may add to those that the file stores."""


@dataclass(frozen=True)
class Type:
    """None stands for what depends on the input's values, or is no tensor of NumPy's types."""

    dtype: DType | None = None
    shape: Shape | None = None

    @property
    def is_float(self) -> bool:
        """Whether the graph can hold such a value."""
        return self.dtype is not None and self.dtype in (FP32, FP16) and self.shape is not None


def translated(b: GraphBuilder, row: Row, call: Call) -> list[Operand] | None:
    """None if ONNX Runtime has to run the node."""
    b.name = call.node.label
    try:
        with np.errstate(all="ignore"):
            found = row(b, call)
        results = list(found) if isinstance(found, Sequence) else [found]
        require(not call.unread)
        return results
    except maps.Inconsistent:
        raise
    except (Unsupported, ShapeError, *_MALFORMED):
        return None


class Specialised:
    """The graph builder gives the shapes of what it can translate, and ONNX Runtime the others'."""

    def __init__(self, file: OnnxFile, shapes: Mapping[str, Shape], batch: int) -> None:
        self.file, self.builder = file, GraphBuilder(batch)
        self.constants: ChainMap[str, Any] = ChainMap({}, file.constants)  # type: ignore[arg-type]
        self.types = {each.name: Type(each.dtype, shapes.get(each.name)) for each in file.inputs}
        """Of the values that are not constant."""
        self.values: dict[str, Operand] = {}
        """In `builder`, whose inputs are the floats that no translated node gives."""
        self.native: set[OnnxNode] = set()
        self._folded: dict[object, list[Array]] = {}
        self._loads = False
        self._stored = sum(each.size for each in file.store.arrays.values())
        self._room = _FOLDED + self._stored
        for name, shape in shapes.items():
            limits.TENSOR.check(prod(shape) / batch, file.place, f"input {name!r}")
            self._hold(name)
        outputs = [each.name for each in file.outputs]
        waiting, kept = needed_for(file.nodes, outputs)[::-1], []
        self._used = {*outputs, *(name for node in waiting for name in node.reads)}
        while waiting:
            node = waiting.pop()
            if branch := self._taken_branch(node):
                waiting += branch[::-1]
            elif not self._fold(node):
                kept.append(node)
                if not self._translate(node):
                    self._infer(node)
        self.nodes = needed_for(kept, outputs)

    def call(self, node: OnnxNode, values: Mapping[str, Operand]) -> Call | None:
        """None if an input is neither an array nor among `values`."""
        operands = [values.get(x, self.constants.get(x)) if x else None for x in node.inputs]
        given = (each for each, name in zip(operands, node.inputs, strict=True) if name)
        if all(isinstance(each, Value | np.ndarray) for each in given):
            return Call(node, operands, self.file.opset)
        return None

    def described(self, name: str) -> Any:
        return runtime.described(name, self.types[name].dtype, self.types[name].shape)

    def _hold(self, name: str) -> None:
        if (found := self.types[name]).is_float and found.shape is not None:
            with suppress(Unsupported):
                self.values[name] = self.builder.input(name, found.shape)

    def _translate(self, node: OnnxNode) -> bool:
        sources = [name for name in node.inputs if name in self.values]
        if node.kind not in ROWS or not sources or not (call := self.call(node, self.values)):
            return False
        first = call.operands[0]
        dtype = first.dtype if isinstance(first, np.ndarray) else self.types[sources[0]].dtype
        try:
            results = (
                translated(self.builder, ROWS[node.kind], call) if dtype in (FP32, FP16) else None
            )
        except maps.Inconsistent as error:
            raise runtime.Refused(
                f"{self.file.place}: node {node.name}: {error}. Check the input's shape, or export "
                "the model again."
            ) from None
        if not results or not self._used.isdisjoint(node.outputs[len(results) :]):
            return False
        if not all(isinstance(each, Value) for each in results):
            return False
        dtype = tensors.DTYPES[call.get("to")] if node.kind == "Cast" else dtype
        for name, value in zip(node.outputs, results, strict=False):
            self.values[name], self.types[name] = value, Type(dtype, value.shape)
        self.native.add(node)
        return True

    def _infer(self, node: OnnxNode) -> None:
        given = [self.types[name] for name in node.reads if name in self.types]
        known = all(each.dtype is not None and each.shape is not None for each in given)
        names = [*filter(None, node.outputs)]
        found = self._output_types(node, self._alone(node)) if known else [Type()] * len(names)
        for name, each in zip(names, found, strict=True):
            # It shows a scalar and an unknown rank alike, and takes a subgraph's shapes on trust.
            self.types[name] = each if each.shape and not node.subgraphs else Type(each.dtype)
            self._hold(name)

    def _alone(self, node: OnnxNode) -> runtime.Run:
        inputs = [self.described(name) for name in node.reads if name in self.types]
        outputs = [runtime.described(name) for name in node.outputs if name]
        part = runtime.Part([node], inputs, outputs, self.constants)
        return runtime.Run(self.file.proto, self.file.place, part, 0)

    def _output_types(self, node: OnnxNode, run: runtime.Run) -> list[Type]:
        try:
            outputs = run.session.get_outputs()
        except runtime.Refused:
            # Inference is stricter than the kernels, and in the whole file it may know less.
            self._loads = self._loads or bool(self.file.whole(0).session)
            return [Type()] * len(run.outputs)
        found = []
        for each in outputs:
            fixed = all(isinstance(size, int) for size in each.shape)
            if fixed:
                values = prod(each.shape) / self.builder.batch
                limits.TENSOR.check(values, self.file.place, f"the output of node {node.name}")
            found.append(Type(runtime.DTYPES.get(each.type), tuple(each.shape) if fixed else None))
        return found

    def _fold(self, node: OnnxNode) -> bool:
        results = self._from_shape(node)
        if results is None and all(name in self.constants for name in node.reads):
            call, row = (
                self.call(node, {}),
                rearranging.VIEWS.get(node.kind) or _QUICK.get(node.kind),
            )
            # A row would widen FP16.
            if call and row and all(self.constants[name].dtype != FP16 for name in node.reads):
                results = translated(self.builder, row, call)
            results = results or self._evaluated(node)
        for name, value in zip(filter(None, node.outputs), results or (), strict=False):
            self.constants[name] = np.asarray(value)
        return bool(results) and all(name in self.constants for name in node.outputs if name)

    def _from_shape(self, node: OnnxNode) -> Sequence[Operand] | None:
        if node.kind not in ("Shape", "Size") or len(node.inputs) != 1:
            return None
        shape = self.types.get(node.inputs[0], Type()).shape
        start, end = node.attributes.get("start"), node.attributes.get("end")
        if shape is None or not all(isinstance(each, int | None) for each in (start, end)):
            return None
        return [np.array(prod(shape) if node.kind == "Size" else shape[start:end], np.int64)]

    def _evaluated(self, node: OnnxNode) -> Sequence[Operand] | None:
        if node.subgraphs or node.kind in RANDOM or node.kind == "Dropout":
            return None
        # Repeated blocks work out the same shapes.
        operands, key = [self.constants[name] for name in node.inputs if name], None
        if all(isinstance(each, np.ndarray) and each.size <= 64 for each in operands):
            attributes = tuple(each.SerializeToString() for each in node.proto.attribute)
            present = tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
            key = (
                node.kind,
                attributes,
                present,
                *((x.dtype, x.shape, x.tobytes()) for x in operands),
            )
            if key in self._folded:
                return self._folded[key]
        run = self._alone(node)
        types = self._output_types(node, run)
        size = sum(prod(each.shape or ()) for each in types)
        self._stored += max(size - sum(getattr(each, "size", 0) for each in operands), 0)
        limits.PARAMETERS.check(self._stored, self.file.place, "the network")
        bounded = node.kind == "NonZero" or all(each.shape is not None for each in types)
        if not bounded or size > self._room or any(each.dtype is None for each in types):
            return None
        self._room -= size
        results = run({})
        if key:
            self._folded[key] = results
        return results

    def _taken_branch(self, node: OnnxNode) -> list[OnnxNode]:
        """The nodes that stand for an `If` on a constant, as exporters write for `squeeze`."""
        condition = (
            self.constants.get(node.inputs[0]) if node.kind == "If" and node.inputs else None
        )
        if not isinstance(condition, np.ndarray) or condition.size != 1:
            return []
        graph: Any = node.attributes.get("then_branch" if condition.item() else "else_branch")
        if not any(graph is each or graph == each for each in node.subgraphs):
            return []
        new, nodes = libraries.schema().NodeProto, [*map(OnnxNode, graph.node)]
        made = [name for each in nodes for name in each.outputs if name]
        known: set[str] = {*node.reads}
        for each in nodes:
            if not known.issuperset(each.reads):
                return []
            known.update(each.outputs)
        results = [each.name for each in graph.output]
        clash = any(x in self.types or x in self.constants or x in self._used for x in made)
        if clash or len(results) != len(node.outputs) or not known.issuperset(results):
            return []
        self._used.update(known)
        pairs = zip(results, node.outputs, strict=True)
        return nodes + [OnnxNode(new(op_type="Identity", input=[x], output=[y])) for x, y in pairs]


def check_sizes(file: OnnxFile) -> None:
    """Refuses what is past the limits before ONNX Runtime allocates it, as far as shapes tell."""
    shapes = {x.name: shape for x in file.inputs if (shape := x.at_batch_1) is not None}
    fixed = not any(each.is_free(0) for each in file.inputs)
    # A free batch need not work at 1.
    with nullcontext() if fixed else suppress(runtime.Refused):
        Specialised(file, shapes, 1)


def _on_shapes(function: Callable[..., Array]) -> Row:
    def row(_: GraphBuilder, call: Call) -> Operand:
        require(all(x.size <= 64 and x.dtype == np.int64 for x in call.all))  # type: ignore[union-attr]
        return function(call, *call.all)

    return row


_QUICK: dict[str, Row] = {
    "Gather": _on_shapes(lambda call, x, indices: np.take(x, indices, call.axis(0))),
    "Concat": _on_shapes(lambda call, *parts: np.concatenate(parts, call.axis())),
}
"""The commonest steps in a computed shape, which are not worth a session each."""
