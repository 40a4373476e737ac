"""Calling the model in training, whether it is a loaded `Network` or any other module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.formats.model import Definition
from halfstep.network.network import Network
from halfstep.policy import Policy
from halfstep.precision.capabilities import capabilities_of
from halfstep.precision.layers import find_layers
from halfstep.precision.planner import make_plan
from halfstep.torch_compat import corrupts_heap

Forward = Callable[[Tensor, Sequence[str]], tuple[Tensor, ...]]
"""From images and the names of the values that the loss needs to those values, in FP32."""


def forward_of(model: nn.Module) -> Forward:
    return model.run if isinstance(model, Network) else lambda x, _: values_in(model(x))


def values_in(outputs: Any) -> tuple[Tensor, ...]:
    """In FP32, the tensors that a module returned alone, in a sequence or in a mapping."""
    values = [outputs] if isinstance(outputs, Tensor) else outputs
    values = values.values() if isinstance(values, Mapping) else values
    return tuple(x.float() for x in values if isinstance(x, Tensor))


def fastest_layout(model: nn.Module, policy: Policy, device: torch.device) -> torch.memory_format:
    """Channels-last, but for a GPU off its Tensor Cores: there cuDNN's fast kernels are planar."""
    if not isinstance(model, Network):  # Its own code may `view` a map, which needs this layout.
        return torch.contiguous_format
    capabilities = capabilities_of(device)
    if capabilities.gpu is None:
        convs = (each for each in model.modules() if isinstance(each, nn.Conv2d))
        fragile = any(corrupts_heap(each.weight, each.stride) for each in convs)
        return torch.contiguous_format if fragile else torch.channels_last
    plan = make_plan(find_layers(model), policy, capabilities, training=True)
    on_tensor_cores = capabilities.gpu.tensor_cores and any(
        layer.kernel in ("fp16", "bf16", "tf32") for layer in plan.layers
    )
    return torch.channels_last if on_tensor_cores else torch.contiguous_format


def to_device(images: Tensor, device: torch.device, layout: torch.memory_format) -> Tensor:
    images = images.to(device, non_blocking=True)
    # Batches are channels-last, and one such operand decides a convolution's layout.
    # With one channel `contiguous` would keep those strides.
    return images if layout == torch.channels_last else images.flatten().view(images.shape)


@dataclass(frozen=True)
class EvalMode:
    """Runs a model that is in training as an engine, and leaves each layer's mode as it was."""

    model: nn.Module
    definition: Definition
    device: torch.device
    layout: torch.memory_format

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        modes = {module: module.training for module in self.model.modules()}
        try:
            forward = forward_of(self.model.eval())
            graph = self.definition.graph
            values = forward(to_device(x, self.device, self.layout), graph.outputs)
            logits = not isinstance(self.model, Network) and graph.outputs == ("logits",)
            return (values[0].flatten(1).softmax(1),) if logits else values
        finally:
            for module, mode in modes.items():
                module.training = mode
