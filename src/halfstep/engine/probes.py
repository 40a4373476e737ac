"""What is learned about a model before a back end is chosen, and the input to check it on."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.errors import HalfstepError
from halfstep.graph.graph import Graph, Shape, ShapeError

INPUT_ERRORS = (RuntimeError, ValueError, IndexError)
"""What PyTorch's layers raise for an input of the wrong type or shape."""
_SIDES = (64, 96, 128, 192)


@dataclass(frozen=True)
class Survey:
    shapes: dict[str, Shape]
    """Of each layer's first input, batch included."""
    probe: Any
    """A small input."""
    channels_last: bool = True
    """Whether the model's code can take maps in that layout."""


def survey_graph(graph: Graph, device: torch.device) -> Survey:
    shapes = graph.shapes()
    inputs = {node.name: (1, *shapes[node.inputs[0]]) for node in graph.nodes if node.inputs}
    generator = torch.Generator().manual_seed(0)
    probe = {
        name: torch.rand((1, *shape), generator=generator).to(device)
        for name, shape in _smallest_inputs(graph).items()
    }
    return Survey(inputs, probe if len(probe) > 1 else probe.popitem()[1])


def _smallest_inputs(graph: Graph) -> dict[str, Shape]:
    (name, shape), *others = graph.inputs.items()
    if len(shape) == 3 and not others:
        for side in (side for side in _SIDES if side < min(shape[1:])):
            with suppress(ShapeError):
                small = Graph({name: (shape[0], side, side)}, graph.nodes, ())
                if small.tensors() == graph.tensors():
                    return dict(small.inputs)
    return dict(graph.inputs)


def survey_module(model: nn.Module, x: Tensor) -> Survey:
    """From a run on the user's first input."""
    shapes: dict[str, Shape] = {}

    def note(name: str, _: nn.Module, inputs: tuple[object, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            shapes.setdefault(name, tuple(inputs[0].shape))

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        run_or_refuse(model, x)
    probe = x[:1].clone() if x.dim() > 1 and _runs(model, x[:1]) else x.clone()
    # `view` refuses a channels-last map, and many models flatten with it.
    last = x.dim() == 4 and _runs(model, x[:2].contiguous(memory_format=torch.channels_last))
    return Survey(shapes, probe, last)


def run_or_refuse(model: nn.Module, x: Tensor) -> None:
    try:
        model(x.clone())
    except torch.OutOfMemoryError:
        raise
    except INPUT_ERRORS as error:
        raise HalfstepError(
            f"the model cannot take an input of {'x'.join(map(str, x.shape))} in {x.dtype} "
            f"({error}). Check its type and shape: the batch comes first, then the channels."
        ) from None


def _runs(model: nn.Module, x: Tensor) -> bool:
    with suppress(HalfstepError):
        run_or_refuse(model, x)
        return True
    return False
