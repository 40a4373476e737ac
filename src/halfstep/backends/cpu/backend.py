"""The native back end for PyTorch's tensors, with PyTorch for the layers that it lacks."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.backends.base import Backend
from halfstep.backends.cpu.model import NativeModel
from halfstep.backends.cpu.program import Array
from halfstep.formats.arrays import FP32, DType
from halfstep.ir.graph import Graph, Node
from halfstep.kernels.native import monitor


class CpuBackend(Backend):
    name = "native"

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        types: Mapping[str, DType],
        integer: Collection[str],
        modules: Mapping[str, nn.Module],
        packed_before: MutableMapping[Any, Any] | None = None,
    ) -> None:
        """As `NativeModel`. `modules` has the PyTorch form of each node."""
        arrays = {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}
        remaining = dict(modules)
        fallback = partial(_on_pytorch, remaining, types)
        self._model = NativeModel(graph, arrays, types, integer, fallback, packed_before)
        for name in self._model.algorithms:
            remaining.pop(name, None)
        self.algorithms, self.foreign = self._model.algorithms, self._model.foreign
        self.stays_finite, self.pure = self._model.stays_finite, not self.foreign

    def __call__(self, x: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Several inputs come in the graph's order."""
        return tuple(map(torch.from_numpy, self._model(*_arrays(x))))

    def concurrent(self, x: object) -> Backend:
        return self

    def trace(self, x: Tensor | tuple[Tensor, ...], visit: Callable[[str, Tensor], object]) -> None:
        self._model.trace(_arrays(x), lambda name, value: visit(name, torch.from_numpy(value)))


def _arrays(x: Tensor | tuple[Tensor, ...]) -> list[Array]:
    if isinstance(x, tuple):
        return [each.numpy(force=True) for each in x]
    return [x.numpy(force=True)]


def _on_pytorch(
    modules: Mapping[str, nn.Module], types: Mapping[str, DType], node: Node
) -> Callable[..., Array]:
    module = modules[node.name]

    def run(*inputs: Array) -> Array:
        result: Array = module(*map(torch.from_numpy, inputs)).numpy(force=True)
        return result

    return partial(monitor.excused, run) if types[node.name] == FP32 else run
