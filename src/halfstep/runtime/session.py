"""`Session`: a model file, run on NumPy arrays through ONNX Runtime's interface."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from halfstep.backends.locks import ForkSafeLock
from halfstep.errors import HalfstepError, some_of, warn
from halfstep.files import StrPath
from halfstep.formats.onnx.reading import runtime
from halfstep.formats.onnx.reading.file import Declared
from halfstep.formats.onnx.reading.program import Program, read_program
from halfstep.formats.onnx.reading.specialise import check_sizes
from halfstep.ir.graph import Shape
from halfstep.kernels.native import library
from halfstep.kernels.native.pages import give_back
from halfstep.policy import PRESETS, Policy, inference_policy
from halfstep.precision.plan import Plan
from halfstep.runtime.compiled import Compiled
from halfstep.runtime.images import ImageRunner
from halfstep.runtime.models import Names, Opened, open_model
from halfstep.runtime.plans import is_narrow, whole_plan
from halfstep.runtime.reference import Inputs
from halfstep.runtime.threads import available_cores
from halfstep.tasks.predicting import Predicting

Shapes = tuple[Shape, ...]

_AT_ONCE = 4
"""Shapes that are prepared when first seen. A later one has to have cost as much as preparing."""
_KEPT, _REMEMBERED = 4, 1024
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes one."""

    name: str
    type: str
    shape: list[int | str | None]


class Session(Predicting):
    """Runs a model on the CPU, in 16 bits wherever that is faster and keeps FP32's results.

    Args:
        model: An `.onnx` file or its bytes, a Halfstep `.safetensors`, a Darknet `.cfg` or a Caffe
            `.prototxt`.
        weights: For the last two.
        precision: `auto`, `int16`, `fp32`, a policy or a policy file.
        threads: The most that a call uses. By default the cores that the process may use.
        names: The class names for `predict`, or a file with one on each line.
    """

    def __init__(
        self,
        model: StrPath | bytes | Opened,
        weights: StrPath | None = None,
        *,
        precision: StrPath | Policy | None = "auto",
        threads: int | None = None,
        names: Names = None,
    ) -> None:
        if threads is not None and (type(threads) is not int or threads < 1):
            raise HalfstepError(f"threads is {threads!r}. Give a whole number from 1 up, or None.")
        self._policy, self.threads = (
            inference_policy(precision or "auto"),
            threads or available_cores(),
        )
        self._model = model if isinstance(model, Opened) else open_model(model, weights, names)
        self._file = file = self._model.file
        self._whole, self._lock = file.whole(self.threads), ForkSafeLock()
        self._inputs = [each.name for each in file.inputs]
        self._outputs = {each.name: at for at, each in enumerate(file.outputs)}
        self._obstacle = self._why_not_native()
        self._routes: dict[object, Compiled | None] = {}
        """By the inputs' shapes and types. None: the whole file in ONNX Runtime."""
        self._compiled: dict[Shapes, Compiled | None] = {}
        """The most recently needed last."""
        self._waited: dict[object, float] = {}
        """The seconds that ONNX Runtime has spent on each form that has no route yet."""
        self._prepared, self._cost = 0, 0.0
        self._latest: Compiled | None = None
        self._why = self._obstacle or "until the input's shape is known"
        shapes = tuple(each.at_batch_1 or () for each in file.inputs)
        if not self._obstacle and shapes and all(shape and all(shape) for shape in shapes):
            self._latest = self._for(shapes)
        if self._latest is None:
            check_sizes(file)
        if self._latest is None or self._latest.program.foreign:
            _ = self._whole.session  # Refuses a file that it cannot run.
        self._free_memory(always=True)

    @property
    def plan(self) -> Plan:
        """What each layer ran in for the latest input."""
        if self._latest is not None:
            return self._latest.plan
        return whole_plan(self._file.layers, self._policy, self._why)

    def __repr__(self) -> str:
        return f"<Session of {self._file.place}: {self.plan.summary()}>"

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self._file.inputs, "get_inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._described(self._file.outputs, "get_outputs")

    def get_modelmeta(self) -> Any:
        meta = self._whole.session.get_modelmeta()
        self._free_memory()
        return meta

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or with None all of them. `run_options` is ignored."""
        if unknown := [name for name in output_names or () if name not in self._outputs]:
            raise HalfstepError(
                f"{self._file.place}: it has no output {unknown[0]!r}. Ask for any of "
                f"{some_of([*self._outputs])}."
            )
        try:
            x = tuple([input_feed[name] for name in self._inputs])
            form = len(input_feed), *[(each.shape, each.dtype) for each in x]
        except (KeyError, AttributeError):  # ONNX Runtime takes lists, and names what is missing.
            return self._whole(input_feed, output_names)
        if (compiled := self._routes.get(form)) is None:
            with self._lock:
                compiled = self._route(form, x, input_feed)
        self._latest = compiled
        if compiled is not None and compiled.is_native:
            outputs = compiled(x)
            if self._whole.is_open or compiled.holds_a_check:
                self._free_memory()
            return [outputs[self._outputs[x]] for x in output_names] if output_names else outputs
        _, start = self._whole.session, time.perf_counter()
        outputs = self._whole(input_feed, output_names)
        if (waited := self._waited.get(form)) is not None:
            self._waited[form] = waited + time.perf_counter() - start
        return outputs

    def _runner(self) -> ImageRunner:
        return ImageRunner(self.run, self._model)

    def _why_not_native(self) -> str:
        policy, status = self._policy, library.status()
        if policy.uses_int8:
            raise HalfstepError(
                "a session cannot calibrate INT8. Write the file with `halfstep convert -p int8`, "
                "and open that."
            )
        if not is_narrow(PRESETS[policy.base]) and not policy.rules:
            if policy.base != "fp32":
                warn(f"a session multiplies in int16 or FP32, so {policy.base} runs in FP32.")
            return "FP32 was asked for"
        if status.isa is None:
            warn(f"{status.reason}. The model runs in ONNX Runtime, in FP32.")
            return status.reason
        # Any other rounding would move values across the steps of the file's own.
        quantised = any(node.kind in _QUANTISERS for node in self._file.layers)
        return "the file is quantised" if quantised else ""

    def _route(self, form: object, x: Inputs, feed: Mapping[str, Any]) -> Compiled | None:
        if self._obstacle or form in self._routes:
            return self._routes.get(form)
        pairs = zip(self._file.inputs, x, strict=True)
        if len(feed) > len(x) or not x or not all(a.takes(b) and b.size for a, b in pairs):
            self._why = "the inputs are not plain tensors"
            return None
        if len(self._waited) + len(self._routes) > _REMEMBERED:
            self._waited, self._routes = {}, {}
        shapes = tuple(each.shape for each in x)
        ready = shapes in self._compiled or self._prepared < _AT_ONCE
        if not ready and self._waited.setdefault(form, 0.0) < self._cost:
            self._why = "inputs of this shape are too rare to prepare for"
            return None
        self._waited.pop(form, None)
        start, single = time.perf_counter(), tuple((1, *shape[1:]) for shape in shapes)
        free = all(each.is_free(0) for each in self._file.inputs)
        batched = free and single != shapes and len({shape[:1] for shape in shapes} - {()}) == 1
        compiled = self._for(single) if batched and all(shapes) else None
        if compiled is None or not compiled.maps_over(x):
            compiled = self._for(shapes)
        self._routes[form], self._prepared = compiled, self._prepared + 1
        self._cost = max(self._cost, time.perf_counter() - start)
        return compiled

    def _for(self, shapes: Shapes) -> Compiled | None:
        if shapes in self._compiled:
            return self._compiled.setdefault(shapes, self._compiled.pop(shapes))
        start, compiled = time.perf_counter(), None
        if program := self._read(dict(zip(self._inputs, shapes, strict=True))):
            separable = {shape[:1] for shape in shapes} == {(1,)}
            compiled = Compiled(
                self._file, self._whole, program, self._policy, self.threads, separable
            )
        self._compiled[shapes], self._why = compiled, "no layer can take int16"
        if len(self._compiled) > _KEPT:
            oldest = self._compiled.pop(next(iter(self._compiled)))
            self._routes = {key: x for key, x in self._routes.items() if x is not oldest}
        self._cost = max(self._cost, time.perf_counter() - start)
        return compiled

    def _read(self, shapes: Mapping[str, Shape]) -> Program | None:
        """The first axis need not be a batch, as in an image of height, width and channels."""
        first, found = next(iter(shapes.values())), []
        for batch in dict.fromkeys((first[0] if len(first) > 1 else 1, 1)):
            with suppress(runtime.Refused):  # The whole file then fails too, or runs.
                if program := read_program(self._file, shapes, batch, self.threads):
                    found.append(program)
                    if not program.foreign:
                        return program
        return min(found, key=lambda each: len(each.foreign), default=None)

    def _free_memory(self, always: bool = False) -> None:
        """A large model keeps only its packed weights, while the kernels run all its inputs."""
        if not self._file.store.is_large:
            return
        compiled = [*self._compiled.values()]
        if native := compiled and not self._waited and all(x and x.is_native for x in compiled):
            self._whole.close()
        if native or always or any(x and x.holds_a_check for x in compiled):
            for each in filter(None, compiled):
                each.release()
            self._file.store.release()
            give_back()

    def _described(self, values: Sequence[Declared], method: str) -> list[NodeArg]:
        types = {dtype: name for name, dtype in runtime.DTYPES.items()}
        if all(each.dtype is not None and each.shape is not None for each in values):
            return [NodeArg(x.name, types[x.dtype], list(x.shape or ())) for x in values]  # type: ignore[index]
        return [NodeArg(x.name, x.type, x.shape) for x in getattr(self._whole.session, method)()]
