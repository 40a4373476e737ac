"""Some or all of a file's nodes in ONNX Runtime."""

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from halfstep.errors import HalfstepError, shortened
from halfstep.formats.arrays import DType
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.reading.tensors import CODES, EXTERNAL, to_proto

_INLINE = 1024
"""Values up to which a constant goes into the message, where shape inference can read it."""
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ (.*?\) (const )?)?")
_NAMES = {"float32": "float", "float64": "double"}
DTYPES = {f"tensor({_NAMES.get(each.name, each.name)})": each for each in CODES}
"""By ONNX Runtime's name for the type."""


class Refused(HalfstepError):
    """The nodes are inconsistent, or do not fit the inputs."""


@dataclass(frozen=True)
class Part:
    nodes: Sequence[Any]
    """`OnnxNode`s, in running order."""
    inputs: Sequence[Any]
    """As `described` gives them, and so are the outputs."""
    outputs: Sequence[Any]
    constants: Mapping[str, Any]
    """It takes those that it needs."""
    is_whole: bool = False
    """Whether the file's metadata and stated shapes go with it."""


def described(
    name: str, dtype: DType | None = None, shape: Sequence[int | str | None] | None = None
) -> Any:
    """An input or output of a part. What is left out, ONNX Runtime infers."""
    info = libraries.schema().ValueInfoProto(name=name)
    if dtype is not None:
        info.type.tensor_type.elem_type = CODES[dtype]
    if shape is not None:
        info.type.tensor_type.shape.SetInParent()
        for size in shape:
            info.type.tensor_type.shape.dim.add(
                **{"dim_param" if isinstance(size, str) else "dim_value": size}
            )
    return info


class Run:
    """Opens its session when it is first needed, and again in the child of a fork."""

    def __init__(
        self, model: Any, place: str, part: Part, threads: int | None, *, alone: bool = False
    ) -> None:
        """`model` gives the opsets and functions. 0 `threads`: one, and no optimisation either.

        `alone`: no other threads compute, so its own may spin between calls.
        """
        self._model, self._place, self._part = model, place, part
        self._threads, self._alone = threads, alone
        self.inputs = [each.name for each in part.inputs]
        self.outputs = [each.name for each in part.outputs]
        self._session: Any = None
        self._lock = threading.Lock()
        _RUNS.add(self)

    def __call__(self, feeds: Mapping[str, Any], names: Sequence[str] | None = None) -> list[Any]:
        session = self.session
        with self._reporting("run"):
            return list(session.run(names, feeds))

    @property
    def session(self) -> Any:
        with self._lock:
            if self._session is None:
                with self._reporting("load"):
                    self._session = self._opened()
            return self._session

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def close(self) -> None:
        """Frees its memory and threads until the next call."""
        self._session = None

    def _opened(self) -> Any:
        library, schema, part = libraries.onnxruntime(), libraries.schema(), self._part
        model = schema.ModelProto()
        if part.is_whole:
            model.CopyFrom(self._model)
            model.ClearField("training_info")
            for field in ("node", "input", "output", "initializer", "sparse_initializer"):
                model.graph.ClearField(field)
        else:
            model.opset_import.extend(self._model.opset_import)
            model.functions.extend(self._model.functions)
        # A later IR version only adds fields, and an earlier one lists initializers as inputs.
        model.ir_version = min(max(self._model.ir_version, 4), 10)
        graph, large = model.graph, {}
        graph.node.extend(node.proto for node in part.nodes)
        graph.input.extend(part.inputs)
        graph.output.extend(part.outputs)
        used = [*(name for node in part.nodes for name in node.reads), *self.inputs, *self.outputs]
        made = {name for node in part.nodes for name in node.proto.output}
        for name in dict.fromkeys(x for x in used if x in part.constants and x not in made):
            value = part.constants[name]
            if isinstance(value, schema.SparseTensorProto):
                graph.sparse_initializer.append(value)
            elif isinstance(value, schema.TensorProto):
                graph.initializer.append(value)
            elif value.size <= _INLINE or value.dtype == np.int64:
                graph.initializer.append(to_proto(name, value))
            else:
                stub = graph.initializer.add(name=name, dims=value.shape, data_location=EXTERNAL)
                stub.data_type = CODES[value.dtype]
                stub.external_data.add(key="location", value="memory")
                large[name] = library.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(value))

        threads = 0 if self._threads is None else max(self._threads, 1)
        options = libraries.session_options(threads, self._threads != 0, self._alone)
        if large:
            options.add_external_initializers(list(large), list(large.values()))
        session = library.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        session.borrowed = large  # It may point into them for as long as it lives.
        return session

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except HalfstepError:
            raise
        except Exception as error:  # The runtime's own share no base class.
            said = shortened(" ".join(_NOISE.sub("", str(error)).split()).rstrip("."), 400)
            way_out = (
                "Export the model again" if verb == "load" else "Check the inputs and the file"
            )
            raise Refused(
                f"{self._place}: ONNX Runtime cannot {verb} it: {said}. {way_out}."
            ) from None

    def _forget_threads(self) -> None:
        """The session would wait for threads that a child does not have, even to be freed."""
        if self._session is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._lock = None, threading.Lock()


@cache
def has_opset(version: int) -> bool:
    schema = libraries.schema()
    model = schema.ModelProto(opset_import=[schema.OperatorSetIdProto(version=version)])
    x = described("x", np.dtype(np.float32))
    try:
        return bool(Run(model, "", Part((), [x], [x], {}), 0).session)
    except HalfstepError:
        return False


def _after_fork() -> None:
    for run in _RUNS:
        run._forget_threads()


_RUNS: "weakref.WeakSet[Run]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
