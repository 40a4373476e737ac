"""What a pass really stores and multiplies in, read from the operations that PyTorch runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.kernels import cpu
from halfstep.precision.layers import describe
from halfstep.precision.probe import Layers, OperationWatcher, address_of, floats_in, peak_of
from halfstep.precision.storage import HALVES, NAMES, Storage
from halfstep.torch_compat import TO_COPY, no_torch_dispatch

_CONVS_AND_MATMULS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "mv"}
_INT16_OPERATORS = {"conv2d", "conv2d_input_grad", "conv2d_weight_grad"}
_SAMPLE = 8192
_STRIDE = 2_654_435_761
"""A prime, so that its multiples visit no element twice and favour no channel or row."""


@dataclass
class Side:
    """One layer in one direction: its outputs, or the gradients that reach them."""

    type: str | None = None
    kernels: list[str] = field(default_factory=list)
    peak: float = 0.0
    nonzero: int = 0
    sample: list[Tensor] = field(default_factory=list)
    """Magnitudes from all over each tensor, on the host."""

    def take_in(self, x: Tensor) -> None:
        self.peak = max(peak_of(x), self.peak)
        places = torch.arange(min(x.numel(), _SAMPLE), device=x.device) * _STRIDE % x.numel()
        self.sample.append(x.take(places).abs().float().cpu())


class Observer(OperationWatcher):
    """Records each layer's formats, kernels and ranges of values, for the audit."""

    def __init__(
        self,
        model: nn.Module,
        layers: Layers,
        planned: Mapping[str, Storage | None],
        batch: int | None = None,
    ) -> None:
        """`planned` only says where 16-bit values may be travelling in FP32 tensors.

        `batch` is the size of the pass that the watched one is a part of. The int16 algorithm is a
        function of the shape, and is named for that size.
        """
        super().__init__(model, layers)
        self.sides: dict[tuple[str | None, str], Side] = defaultdict(Side)
        self._planned, self._batch = planned, batch
        self._cast_from: dict[int, torch.dtype] = {}
        self._arrived: dict[int, Side] = {}

    @contextmanager
    def watching(self, inside: str | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for name, (module, role) in self.layers.items():
                if role is not None:
                    stack.enter_context(module.register_forward_hook(partial(self._output, name)))
            stack.enter_context(super().watching(inside))
            yield

    def see(
        self, operation: Any, args: Any, result: Any, layer: str | None, direction: str
    ) -> None:
        name, operands = operation.__name__.partition(".")[0], floats_in(args)
        kernel = None
        if operation.namespace == "halfstep" and name in _INT16_OPERATORS:
            kernel = self._int16_kernel(layer, operands[0]) if name == "conv2d" else "int16"
        elif name in _CONVS_AND_MATMULS or "attention" in name:
            kernel = self._float_kernel([x for x in operands if x.dim() > 1])
        if kernel and kernel not in self.sides[layer, direction].kernels:
            self.sides[layer, direction].kernels.append(kernel)

        copies = operands and (operation is TO_COPY or name == "clone")  # A mask has no floats.
        for output in floats_in(result):
            source = self._held_in(operands[0]) if copies else None
            self._cast_from.pop(address_of(output), None)
            if source in HALVES and output.dtype == torch.float32:
                self._cast_from[address_of(output)] = source
            if source and output.dtype in HALVES and address_of(operands[0]) in self._arrived:
                self._arrived.pop(address_of(operands[0])).type = NAMES[output.dtype]

    def _held_in(self, x: Tensor) -> torch.dtype:
        return self._cast_from.get(address_of(x), x.dtype) if x.dtype == torch.float32 else x.dtype

    def _float_kernel(self, operands: list[Tensor]) -> str | None:
        if not operands:
            return None
        first, held = operands[0], {self._held_in(x) for x in operands[:3]}
        if first.dtype != torch.float32:
            return _name(first.dtype)
        if len(held) == 1 and first.dtype not in held:
            return f"{_name(held.pop())} emulated"
        allowed = first.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return "tf32" if allowed else "fp32"

    def _int16_kernel(self, layer: str | None, x: Tensor) -> str:
        module, role = self.layers[layer or ""]
        geometry = describe("", module, role or "code", None).geometry
        shape = (self._batch or len(x), *x.shape[1:])
        return cpu.kernel_name(geometry, shape) if geometry else "int16"

    def _output(self, name: str, _: nn.Module, __: object, result: Any) -> None:
        side, storage = self.sides[name, "forward"], self._planned.get(name)
        carried = storage is not None and storage.values in HALVES
        for output in floats_in(result):
            side.type = _name(self._held_in(output) if carried else output.dtype)
            with no_torch_dispatch():
                side.take_in(output.detach())
            if output.requires_grad and output.grad_fn is not None:
                output.register_hook(partial(self._gradient, name))

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        side, storage = self.sides[name, "backward"], self._planned.get(name)
        side.type = _name(gradient.dtype)
        carried = storage is not None and storage.gradients in HALVES
        if carried and gradient.dtype == torch.float32:
            self._arrived[address_of(gradient)] = side
        with no_torch_dispatch():
            stored = gradient.to(storage.gradients) if storage and carried else gradient
            side.take_in(stored)
            side.nonzero += int(stored.count_nonzero())


def _name(dtype: torch.dtype) -> str:
    return NAMES.get(dtype, "fp64")
