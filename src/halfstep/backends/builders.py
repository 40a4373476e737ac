"""The fast back ends for a graph on each kind of device, and the plans that they take."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from halfstep.backends.base import Backend, Builder
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.packing import planned_types
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.capture import GraphRecorder
from halfstep.backends.cuda.executor import Executor
from halfstep.backends.cuda.program import make_program
from halfstep.backends.plain import TRANSPOSED, planned
from halfstep.backends.reference import PlannedReference
from halfstep.kernels import cpu, triton
from halfstep.kernels.geometry import Geometry
from halfstep.network.network import Network
from halfstep.policy import PRESETS
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.gpu import Gpu
from halfstep.precision.plan import LayerInfo, LayerPlan, Plan
from halfstep.precision.planner import resolve

_PACKED = ("Conv", "Conv2d", "Dense", "Linear")


def builders_for(reference: PlannedReference) -> list[Builder]:
    """What to try before plain PyTorch for a folded network, fastest first."""
    if not reference.separable or len(reference.graph.inputs if reference.graph else ()) > 1:
        return []
    builders = graph_builders(reference.capabilities, reference.device)
    return [partial(build, cast(Network, reference.model)) for build in builders]


def graph_builders(
    capabilities: Capabilities, device: torch.device, packed: MutableMapping[Any, Any] | None = None
) -> list[Callable[[Network, Plan], Backend | None]]:
    """The same, for any folded network. Those of one model share weights through `packed`."""
    if (gpu := capabilities.gpu) is None:
        return [partial(_native, capabilities, packed)]
    choices = [True, False] if gpu.triton and triton.installed() else [False]
    return [partial(_cuda, gpu, device, with_triton) for with_triton in choices]


def with_packed_weights(
    plan: Plan, layers: Sequence[LayerInfo], capabilities: Capabilities
) -> Plan:
    """`auto` for the native back end. It packs weights once, and int16 then wins at any size."""
    changed = []
    for layer in layers:
        asked = plan[layer.name].asked
        if layer.kind in TRANSPOSED and asked in (PRESETS["auto"], PRESETS["int16"]):
            if capabilities.gpu is None and not cpu.unsupported(Geometry(1, 1)):
                changed.append(LayerPlan(layer.name, layer.kind, asked, PRESETS["int16"], "int16"))
        elif layer.kind in _PACKED and asked == PRESETS["auto"]:
            integer = resolve(layer, PRESETS["int16"], capabilities, training=False)
            if integer.kernel == "int16":
                changed.append(replace(integer, asked=PRESETS["auto"]))
    return plan.with_layers(changed)


def _cuda(
    gpu: Gpu, device: torch.device, triton: bool, folded: Network, plan: Plan
) -> Backend | None:
    if len(folded.graph.inputs) > 1:
        return None
    program = make_program(folded.graph, plan, gpu, triton)
    return CudaBackend(Executor(program, folded), GraphRecorder(device))


def _native(
    capabilities: Capabilities, packed: MutableMapping[Any, Any] | None, folded: Network, plan: Plan
) -> Backend | None:
    types, integer = planned_types(folded.graph, plan)
    if not integer:
        return None
    modules = dict(planned(folded, plan, capabilities).named_children())
    return CpuBackend(folded.graph, folded.state_dict(), types, integer, modules, packed)
