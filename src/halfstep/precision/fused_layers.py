"""Hands batch norm, and the activation and pooling after it, to the fused CPU kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.kernels.cpu import fused_bn_act
from halfstep.kernels.cpu.pool import Pooling
from halfstep.precision.conv_matmul import per_axis
from halfstep.precision.plan import TRACED, Plan
from halfstep.precision.probe import Layers

Fuse = Callable[..., Tensor | None]
"""Takes the arguments of a PyTorch function. None: that function has to run."""


def _activation(function: str, always_in_place: bool = False) -> Fuse:
    def fuse(input: Tensor, inplace: bool = always_in_place) -> Tensor | None:
        return fused_bn_act.activation(input, function, 0.0, inplace)

    return fuse


def _leaky(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor | None:
    return fused_bn_act.activation(input, "leaky", negative_slope, inplace)


def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    sizes: Any = [per_axis(each, 2) for each in (kernel_size, stride or kernel_size, padding)]
    if ceil_mode or return_indices or per_axis(dilation, 2) != (1, 1) or {*map(len, sizes)} != {2}:
        return None
    kernel, step, (rows, columns) = sizes
    if 2 * rows > kernel[0] or 2 * columns > kernel[1]:
        return None  # PyTorch refuses it.
    return fused_bn_act.max_pool(input, Pooling(kernel, step, (rows, rows, columns, columns)))


_RELU, _RELU6, _SWISH, _MISH = map(_activation, ("relu", "relu6", "swish", "mish"))

FUNCTIONS: dict[Any, Fuse] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _RELU),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _activation("relu", always_in_place=True)),
    F.relu6: _RELU6,
    F.silu: _SWISH,
    F.mish: _MISH,
    F.leaky_relu: _leaky,
    F.max_pool2d: _max_pool,
}


def _module(m: Any, x: Tensor) -> Tensor | None:
    match m:
        case nn.BatchNorm2d():
            return fused_bn_act.batch_norm(x, m)
        case nn.LeakyReLU():
            return _leaky(x, m.negative_slope, m.inplace)
        case nn.MaxPool2d():
            window = (m.kernel_size, m.stride, m.padding, m.dilation)
            return _max_pool(x, *window, m.ceil_mode, m.return_indices)
    return _PLAIN_ACTIVATIONS[type(m)](x, m.inplace)


_PLAIN_ACTIVATIONS = {nn.ReLU: _RELU, nn.ReLU6: _RELU6, nn.SiLU: _SWISH, nn.Mish: _MISH}
MODULES = (nn.BatchNorm2d, nn.LeakyReLU, nn.MaxPool2d, *_PLAIN_ACTIVATIONS)
"""Not their subclasses, which may compute something else."""


def module_forward(module: nn.Module, own: Callable[[Tensor], Any], input: Tensor) -> Any:
    fused = None if torch.compiler.is_compiling() else _module(module, input)
    return own(input) if fused is None else fused


def noted(plan: Plan, layers: Layers) -> Plan:
    """The plan, saying what the last forward pass fused."""
    changed = []
    for layer in plan.layers:
        module, role = layers[layer.name]
        norms = module.modules() if role == "node" else [module]
        found = [
            fused_bn_act.last_fused.pop(each) for each in norms if each in fused_bn_act.last_fused
        ]
        if layer.fused != TRACED and (fused := str(found[0]) if found else "") != layer.fused:
            changed.append(replace(layer, fused=fused))
    return plan.with_layers(changed) if changed else plan
