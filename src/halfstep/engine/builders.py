"""The fast back ends for a graph on each kind of device, and the plans that they take."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

from halfstep.engine.backend import Backend, Builder
from halfstep.engine.cpu.backend import CpuBackend
from halfstep.engine.cuda.backend import CudaBackend
from halfstep.engine.cuda.capture import GraphRecorder
from halfstep.engine.cuda.executor import Executor
from halfstep.engine.cuda.program import make_program
from halfstep.engine.plain import planned
from halfstep.kernels import triton
from halfstep.network.network import Network
from halfstep.policy import PRESETS
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.cards import Card
from halfstep.precision.plan import INPUT, LayerInfo, Plan, resolve
from halfstep.precision.storage import DTYPES


def builders_for(
    folded: Network, capabilities: Capabilities, device: torch.device
) -> list[Builder]:
    """What to try before plain PyTorch, fastest first."""
    if len(folded.graph.inputs) > 1:
        return []
    if (card := capabilities.card) is None:
        return [partial(_native, folded, capabilities)]
    choices = [True, False] if card.triton and triton.installed() else [False]
    return [partial(_cuda, folded, card, device, with_triton) for with_triton in choices]


def with_packed_weights(
    plan: Plan, layers: Sequence[LayerInfo], capabilities: Capabilities
) -> Plan:
    """`auto` for the native back end. It packs weights once, and int16 then wins at any size."""
    changed = []
    for layer in layers:
        if layer.kind in ("Conv", "Linear") and plan[layer.name].asked == PRESETS["auto"]:
            integer = resolve(layer, PRESETS["int16"], capabilities, training=False)
            if integer.kernel == "int16":
                changed.append(replace(integer, asked=PRESETS["auto"]))
    return plan.with_layers(changed)


def _cuda(folded: Network, card: Card, device: torch.device, triton: bool, plan: Plan) -> Backend:
    program = make_program(folded.graph, plan, card, triton)
    return CudaBackend(Executor(program, folded), GraphRecorder(device))


def _native(folded: Network, capabilities: Capabilities, plan: Plan) -> Backend | None:
    integer = {layer.name for layer in plan.layers if layer.kernel == "int16"}
    if not integer:
        return None
    graph = folded.graph
    types = dict.fromkeys(graph.inputs, torch.float32)
    for node in graph.nodes:
        storage = plan[node.name].resolved.forward_type
        arriving = [types[name] for name in node.inputs] or [torch.float32]
        types[node.name] = (
            reduce(torch.promote_types, arriving) if storage == INPUT else DTYPES[storage]
        )
    modules = dict(planned(folded, plan, capabilities).named_children())
    return CpuBackend(graph, folded.state_dict(), types, integer, modules)
