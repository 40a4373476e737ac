"""`halfstep.compile`: a model, a precision and a device become an engine."""

from typing import Any

import torch
from torch import nn

from halfstep.engine.builders import builders_for, with_packed_weights
from halfstep.engine.engine import Engine
from halfstep.engine.exported import exported_builders
from halfstep.engine.probes import survey_graph, survey_module
from halfstep.engine.selection import Selection
from halfstep.engine.snapshot import snapshot
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.network.network import Network
from halfstep.policy import Policy, as_policy
from halfstep.precision.capabilities import capabilities_of
from halfstep.precision.layers import find_layers
from halfstep.precision.plan import make_plan, unmatched_rules
from halfstep.precision.runtime import unwrap
from halfstep.precision.slow_cards import tell_of_fp32_arithmetic


def compile(
    net: nn.Module,
    precision: StrPath | Policy | None = None,
    *,
    threads: int | None = None,
    device: str | torch.device | None = None,
) -> Engine:
    """An engine for `net` as it is now, in eval mode. `net` itself is not changed.

    `net` comes from `halfstep.load`, or is any module that takes one tensor. `precision` is a
    preset, a policy or a policy file, and defaults to a prototxt's own settings, else `auto`.
    `threads` applies during the engine's calls only. `device` defaults to where the weights are.
    """
    if not isinstance(net, nn.Module):
        raise HalfstepError(
            f"expected an nn.Module, found {type(net).__name__}. Open files with halfstep.load."
        )
    if threads is not None and (type(threads) is not int or threads < 1):
        raise HalfstepError(f"threads is {threads!r}. Give a whole number from 1 up, or None.")
    net = unwrap(net)
    definition = net.definition if type(net) is Network else None
    policy = definition.precision(precision) if definition else as_policy(precision or "auto")
    target = _device(net, device)
    for rule in unmatched_rules(find_layers(net), policy):
        warn(f"the rule for {rule} matches no layer.")
    with torch.inference_mode(False):
        capabilities, reference = capabilities_of(target), snapshot(net, target)

    def select(x: Any) -> Selection:
        if type(reference) is Network:
            survey = survey_graph(reference.graph, target)
            builders = builders_for(reference, capabilities, target)
        else:
            survey = survey_module(reference, x)
            builders = exported_builders(reference, survey, policy, capabilities)
        layers = find_layers(reference, survey.shapes)
        plan = make_plan(layers, policy, capabilities, training=False)
        if builders:
            plan = with_packed_weights(plan, layers, capabilities)
        return Selection(reference, plan, capabilities, builders, survey)

    without_shapes = make_plan(find_layers(reference), policy, capabilities, training=False)
    tell_of_fp32_arithmetic(without_shapes, capabilities)
    return Engine(reference, definition, without_shapes, select, target, threads)


def _device(net: nn.Module, asked: str | torch.device | None) -> torch.device:
    if asked is None:
        asked = next((each.device for each in (*net.parameters(), *net.buffers())), "cpu")
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise HalfstepError(f"device is {asked!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise HalfstepError(f"device is {asked!r}, but PyTorch sees {count} GPUs. Use another.")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
