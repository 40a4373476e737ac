"""A plain PyTorch module on the back ends that take graphs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from halfstep.backends.arguments import (
    batch_of,
    first_sample,
    may_be_image,
    shapes_of,
    tensors_of,
    unpacked,
)
from halfstep.backends.base import Backend, Builder, Visit
from halfstep.backends.builders import graph_builders, with_packed_weights
from halfstep.backends.concurrency import setting_up
from halfstep.backends.cpu.packing import geometry_of
from halfstep.backends.plain import planned
from halfstep.backends.reference import PlannedReference, run_or_refuse
from halfstep.errors import warn
from halfstep.formats.model import Definition
from halfstep.formats.pytorch.program import ExportError
from halfstep.formats.pytorch.reader import Reading, read
from halfstep.formats.pytorch.whole_graph import foreign_call
from halfstep.ir.folding import fold_batchnorm
from halfstep.ir.graph import Graph
from halfstep.ir.ops import Conv
from halfstep.kernels.native import library, monitor
from halfstep.network.network import Network
from halfstep.network.tensors import to_tensors
from halfstep.policy import FP32, PRESETS, Settings
from halfstep.precision.plan import LayerInfo, Plan
from halfstep.precision.planner import resolve
from halfstep.precision.tf32 import tf32
from halfstep.torch_compat import tree_unflatten

MAX_SHAPES = 32
"""An export takes as long as dozens of calls, so inputs that are all different must not get one."""
MAX_BODIES = 4
"""Each has its own working memory. Most convnets have one, whatever the input's size."""
# PyTorch's part of a graph runs once for each sample. Past this many, that has to be worth it.
_LOOPED_SAMPLES, _MACS_WORTH_A_LOOP = 32, 50_000_000


def exported_builders(
    reference: PlannedReference, layers: Sequence[LayerInfo], plan: Plan
) -> list[Builder]:
    """What to try before plain PyTorch. Nothing unless the model would gain."""
    x, capabilities = reference.probe(), reference.capabilities
    if capabilities.gpu is None:
        wanted = any(layer.asked.forward_math in ("auto", "int16") for layer in plan.layers)
        gains = wanted and reference.multiplies and library.status().isa is not None
    else:
        convolves = any(layer.geometry and layer.kind != "Linear" for layer in layers)
        gains = convolves and [each.dim() for each in tensors_of(x)] == [4]
    readings = ExportCache(reference, [layer.name for layer in layers])
    if not gains or (reading := readings.of(x)) is None:
        return []
    if capabilities.gpu and not any(isinstance(node.op, Conv) for node in reading.graph.nodes):
        return []
    builders = graph_builders(capabilities, reference.device, WeakValueDictionary())
    return [partial(ExportedBackend, readings, each) for each in builders]


def _form(x: Any) -> Hashable:
    return tuple([(each.shape, each.dtype) for each in tensors_of(x)])


class ExportCache:
    """One for each size of sample, since a model's code may do anything with its input's sizes."""

    def __init__(self, reference: PlannedReference, layers: list[str]) -> None:
        self.reference, self._layers = reference, layers
        self._known: dict[Hashable, Reading | None] = {}
        self._exports = 0

    def of(self, x: Any) -> Reading | None:
        """None, and a warning the first time, if the module's own code has to run `x`."""
        if (form := _form(x)) in self._known:
            return self._known[form]
        one, on_cpu = first_sample(x), self.reference.capabilities.gpu is None
        if one is not x and on_cpu and (self._exports < MAX_SHAPES or _form(one) in self._known):
            mapped = self._known.get(_form(one), ...)
            if mapped is None or (self.reference.maps_over(x) and self._serves(self.of(one), x)):
                return self._known.setdefault(form, self.of(one))
        self._exports += 1
        if self._exports <= MAX_SHAPES:
            self._known[form] = self._read(x)
        elif self._exports == MAX_SHAPES + 1:
            warn(
                f"the engine has met over {MAX_SHAPES} input shapes, and runs any further one "
                "layer by layer, which is slower. Pad or resize the inputs to a few sizes."
            )
        return self._known.get(form)

    def _serves(self, reading: Reading | None, x: Any) -> bool:
        if reading is None or batch_of(x) <= _LOOPED_SAMPLES:
            return True
        return not foreign_call(reading) or sum(reading.graph.macs().values()) > _MACS_WORTH_A_LOOP

    def _read(self, x: Any) -> Reading | None:
        model, earlier = self.reference.model, filter(None, self._known.values())
        batch = batch_of(x)
        if any(may_be_image(each) or each.shape[:1] != (batch,) for each in tensors_of(x)):
            batch = 1  # There is no batch axis.
        try:
            with setting_up(), tf32(False):  # `torch.export` reads the older TF32 flags.
                return read(model, *unpacked(x), self._layers, batch=batch, earlier=earlier)
        except ExportError as error:
            run_or_refuse(model, x)
            warn(
                f"{type(model).__name__} cannot be exported for an input of {shapes_of(x)} "
                f"({error}). It runs layer by layer, which is slower."
            )
            return None


class _BoundModule(Backend):
    """A module for inputs of one shape: its graph on a back end, and what follows the graph."""

    def __init__(self, reading: Reading, body: Backend, x: Any, on_cpu: bool) -> None:
        self.reading, self.body, self.name, tail = reading, body, body.name, reading.tail
        self._finish: Callable[[Any], Any]
        self._finish = partial(monitor.excused, reading.finish) if on_cpu else reading.finish
        shapes = reading.graph.shapes()
        traced = [each.meta["val"] for each in tail.inputs]
        batched = all(x.dtype == torch.float32 and x.shape[:1] == (tail.batch,) for x in traced)
        if not tail.nodes and tail.outputs == tail.inputs and batched:
            # The general way costs a small network a twentieth of its time.
            pairs = zip(traced, reading.graph.outputs, strict=True)
            sizes = [None if x.shape[1:] == shapes[name] else x.shape[1:] for x, name in pairs]
            self._finish = partial(_arranged, reading.structure, sizes)
        self._as_given = isinstance(x, Tensor) and reading.inputs([x])[0] is x
        self.stays_finite = body.stays_finite and not tail.nodes
        self.pure = body.pure and not tail.nodes

    def __call__(self, x: Any) -> Any:
        return self._finish(self.body(x if self._as_given else self._inputs(x)))

    def trace(self, x: Any, visit: Visit) -> None:
        results, batch = self.reading.results, batch_of(x)

        def show(node: str, value: Tensor) -> None:
            layer, shape = results.get(node, ("", ()))
            if shape and (batch == self.reading.batch or shape[0] == 1):
                visit(layer, value.reshape(-1, *shape[1:]))

        self.body.trace(self._inputs(x), show)
        if isinstance(output := self(x), Tensor) and output.is_floating_point():
            visit("", output)  # Whatever follows the last of those layers is checked too.

    def _inputs(self, x: Any) -> Any:
        inputs = self.reading.inputs(*unpacked(x))
        if len(inputs) == 1:
            return inputs[0]
        batch = max(map(len, inputs))
        return tuple(each.expand(batch, *each.shape[1:]) for each in inputs)


def _arranged(structure: Any, sizes: Sequence[torch.Size | None], outputs: Sequence[Tensor]) -> Any:
    """`sizes` has the shape of a sample, for the outputs that the graph holds in another."""
    pairs = zip(outputs, sizes, strict=True)
    leaves = [x if size is None else x.reshape(len(x), *size) for x, size in pairs]
    return leaves[0] if structure.is_leaf() else tree_unflatten(leaves, structure)


class ExportedBackend(Backend):
    """Follows a plan for the module's layers."""

    def __init__(
        self, readings: ExportCache, build: Callable[[Network, Plan], Backend | None], plan: Plan
    ) -> None:
        """`build` makes the back end for each graph that the module turns out to have."""
        self._readings, self._build, self._plan = readings, build, plan
        reference = self._reference = readings.reference
        self._capabilities, self._device = reference.capabilities, reference.device
        self._bound: dict[Hashable, _BoundModule | None] = {}
        self._seen: set[Hashable] = set()
        self.bodies: dict[Hashable, Backend | None] = {}
        """The back end of each distinct graph, the newest last."""
        first = self._bind(reference.probe())
        self.name = (first or self._plain).name
        self.algorithms = {
            layer: algorithm
            for node, algorithm in (first.body.algorithms if first else {}).items()
            if first and (layer := first.reading.layers[node][0]) is not None and plan[layer].kernel
        }

    @cached_property
    def _plain(self) -> Backend:
        """Made on first need, since it copies the weights to lay them out."""
        return self._reference.plain(self._plan)

    @cached_property
    def _products(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """The layers under the plan, for those of their calls that stay with PyTorch."""
        twin = planned(self._reference.model, self._plan, self._capabilities)
        flagged = self._reference.flags_overflow
        return {
            x.name: partial(monitor.counted, layer) if flagged and x.resolved != FP32 else layer
            for x in self._plan.layers
            if x.kernel and (layer := twin.get_submodule(x.name)) is not None
        }

    def __call__(self, x: Any) -> Any:
        return (self._bind(x) or self._plain)(x)

    def concurrent(self, x: Any) -> Backend | None:
        bound = self._bound.get(_form(x))
        return bound if bound and bound.body.concurrent(x) else None

    def trace(self, x: Any, visit: Visit) -> None:
        (self._bind(x) or self._plain).trace(x, visit)

    def _bind(self, x: Any) -> _BoundModule | None:
        if (form := _form(x)) in self._bound:
            return self._bound[form]
        if (reading := self._readings.of(x)) is None:
            return None
        # Labels could hide from the check on noise that the samples of a batch affect each other.
        self._seen.add(form if reading.tail.nodes else id(reading))
        self.graphs = len(self._seen)
        if foreign_call(reading):
            reading = reading.using(self._products)
        if (key := reading.body) not in self.bodies:
            if len(self.bodies) >= MAX_BODIES:
                oldest = self.bodies.pop(next(iter(self.bodies)))
                self._bound = {
                    k: v for k, v in self._bound.items() if not v or v.body is not oldest
                }
            with setting_up():
                self.bodies[key] = self._body(reading)
        body, on_cpu = self.bodies[key], self._reference.flags_overflow
        bound = None if body is None else _BoundModule(reading, body, x, on_cpu)
        return self._bound.setdefault(form, bound)

    def _body(self, reading: Reading) -> Backend | None:
        """Graph, plan, folding, back end."""
        nodes, capabilities = _layers_of(reading.graph), self._capabilities
        wide = reading.graph.postprocessing()
        asked = {x: FP32 if x.name in wide else self._settings(x, reading) for x in nodes}
        layers = (resolve(x, asked[x], capabilities, training=False) for x in nodes)
        plan = with_packed_weights(replace(self._plan, layers=tuple(layers)), nodes, capabilities)
        # The native back end folds each convolution as it packs it, which spares a copy of all.
        packed = {layer.name for layer in plan.layers if layer.kernel == "int16"}
        graph, arrays = fold_batchnorm(reading.graph, reading.tensors, but=packed)
        tensors = {key: x.to(self._device) for key, x in to_tensors(arrays).items()}
        return self._build(Network(Definition(graph), tensors).eval().requires_grad_(False), plan)

    def _settings(self, node: LayerInfo, reading: Reading) -> Settings:
        """Those of the first layer in the node, stored in FP32 if a later one asks for that."""
        if node.kind == "Opaque":
            return FP32
        first, *fused = (self._settings_of(name) for name in reading.layers[node.name])
        if first != FP32 and any(each.forward_type == "fp32" for each in fused):
            if first == PRESETS["auto"]:
                first = PRESETS["int16"] if node.geometry and not self._capabilities.gpu else FP32
            return replace(first, forward_type="fp32")
        return first

    def _settings_of(self, name: str | None) -> Settings:
        if name is None:
            return PRESETS[self._plan.policy.base]
        layer = self._plan[name]
        return layer.resolved if layer.kernel or layer.resolved == FP32 else layer.asked


def _layers_of(graph: Graph) -> list[LayerInfo]:
    shapes = graph.shapes()
    return [
        LayerInfo(
            node.name,
            node.op.kind,
            "exact" if node.op.fp32_output else "node",
            geometry_of(node.op, shapes[node.inputs[0]]),
        )
        for node in graph.nodes
    ]
