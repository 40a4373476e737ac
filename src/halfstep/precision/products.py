"""Convolutions and linear maps under a layer's four settings."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import cpu
from halfstep.kernels.geometry import Geometry
from halfstep.policy import Settings
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.plan import kernel_for
from halfstep.precision.storage import DTYPES, Storage
from halfstep.precision.tf32 import tf32


@dataclass(frozen=True)
class Kernel:
    """How one direction of a product is computed."""

    operands: torch.dtype
    """What the operands are rounded to."""
    arithmetic: torch.dtype
    """What PyTorch's kernel is handed. FP32 for 16-bit operands is emulation."""
    int16: bool = False
    tf32: bool | None = None
    """None: the flags around the model are already right."""

    @classmethod
    def of(cls, storage: str, math: str, capabilities: Capabilities, ambient: bool) -> "Kernel":
        name, _, emulated = kernel_for(storage, math, capabilities).partition(" ")
        if name == "int16":
            return cls(DTYPES[storage], torch.float32, int16=True)
        if name == "tf32":
            return cls(torch.float32, torch.float32, tf32=None if ambient else True)
        return cls(DTYPES[name], torch.float32 if emulated else DTYPES[name])

    def feed(self, x: Tensor) -> Tensor:
        return x.to(self.operands).to(self.arithmetic)

    def flags(self) -> AbstractContextManager[None]:
        if self.tf32 is None or torch.compiler.is_compiling():
            return nullcontext()
        return tf32(self.tf32)


@dataclass(frozen=True)
class Numerics:
    """A layer's settings in the form that the products use."""

    storage: Storage
    forward: Kernel
    backward: Kernel
    stock: bool
    """Whether casting the operands and calling PyTorch's own operation does it all."""
    channels_last: bool

    @classmethod
    def of(cls, settings: Settings, capabilities: Capabilities, tf32: bool) -> "Numerics | None":
        if (storage := Storage.of(settings)) is None:
            return None
        forward = Kernel.of(settings.forward_type, settings.forward_math, capabilities, tf32)
        backward = Kernel.of(settings.backward_type, settings.backward_math, capabilities, tf32)
        stock = storage.values == storage.gradients and (
            forward == backward == Kernel(storage.values, storage.values)
        )
        tensor_cores = capabilities.card is not None and capabilities.card.tensor_cores
        return cls(
            storage, forward, backward, stock, tensor_cores and forward.arithmetic.itemsize == 2
        )


@dataclass(frozen=True)
class Window:
    """The arguments of `aten.convolution`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def arguments(self) -> tuple[Any, ...]:
        return (
            *(self.stride, self.padding, self.dilation),
            *(self.transposed, self.output_padding, self.groups),
        )


_POINTWISE = Window((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    window: Window,
    geometry: Geometry | None,
) -> Tensor:
    if x.dim() < weight.dim():
        return convolve(x[None], weight, bias, numerics, window, geometry)[0]
    if numerics.channels_last and x.dim() == 4:
        # cuDNN otherwise transposes to and from this layout around every Tensor Core kernel.
        x = x.contiguous(memory_format=torch.channels_last)
    if not numerics.stock:
        return _product(x, weight, bias, numerics, window, geometry)
    store = numerics.storage
    bias = None if bias is None else store(bias)
    return torch.convolution(store(x), store(weight), bias, *window.arguments())


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, numerics: Numerics, geometry: Geometry | None
) -> Tensor:
    if numerics.stock:
        store = numerics.storage
        return F.linear(store(x), store(weight), None if bias is None else store(bias))
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if numerics.forward.int16 or numerics.backward.int16:
        rows, kernel = rows[:, :, None, None], weight[:, :, None, None]
        y = _product(rows, kernel, bias, numerics, _POINTWISE, geometry)
    else:
        y = _product(rows, weight, bias, numerics, None, None)
    return y if x.dim() == y.dim() == 2 else y.reshape(*x.shape[:-1], weight.shape[0])


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    window: Window | None,
    geometry: Geometry | None,
) -> Tensor:
    if not torch.is_grad_enabled():
        return _forward(x, weight, bias, numerics, window, geometry)
    # Cast out here, the saved copy stays in the graph, which second derivatives need.
    narrowed = None if x.dtype == numerics.storage.values else x.to(numerics.storage.values)
    return _Product.apply(x, narrowed, weight, bias, numerics, window, geometry)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    window: Window | None,
    geometry: Any,
) -> Tensor:
    kernel, storage = numerics.forward, numerics.storage
    x = x.to(storage.values)
    if kernel.int16:
        dtype = _for_int16(storage.values)
        bias = None if bias is None else bias.float()
        y = cpu.conv2d(x.to(_for_int16(x.dtype)), weight.float(), bias, geometry, dtype)
    else:
        x, weight = kernel.feed(x), kernel.feed(weight)
        bias = None if bias is None else kernel.feed(bias)
        with kernel.flags():
            if window is None:
                y = F.linear(x, weight, bias)
            else:
                y = torch.convolution(x, weight, bias, *window.arguments())
    return y.to(storage.values).to(storage.carrier)


class _Product(torch.autograd.Function):
    """One product forward and two backward. It saves the input in the layer's forward type."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        narrowed: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        numerics: Numerics,
        window: Window | None,
        geometry: Geometry | None,
    ) -> Tensor:
        x = x if narrowed is None else narrowed
        # After a fused batch norm, x can be remade from tensors that are saved anyway.
        kept, ctx.remake = ((x,), None) if torch.compiler.is_compiling() else cpu.keep(x)
        ctx.save_for_backward(weight, *kept)
        ctx.numerics, ctx.window, ctx.geometry = numerics, window, geometry
        y = _forward(x, weight, bias, numerics, window, geometry)
        # Compiled by PyTorch 2.11, a result that is also an intermediate value gets no gradient.
        return y.clone() if torch.compiler.is_compiling() else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *kept = ctx.saved_tensors
        x = kept[0] if ctx.remake is None else ctx.remake(*kept)
        kernel, gradients = ctx.numerics.backward, ctx.numerics.storage.gradients
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2], ctx.needs_input_grad[3]]
        grad = grad.to(gradients)
        # Grad mode is on only for a second derivative, which the int16 kernels do not have.
        if kernel.int16 and not torch.is_grad_enabled():
            results = _int16_gradients(grad, x, weight, ctx.geometry, wanted)
        else:
            results = _float_gradients(grad, x, weight, kernel, ctx.window, wanted)
            # A 16-bit kernel also writes the weights' gradient in 16 bits, and may overflow there.
            results = [None if each is None else each.to(gradients) for each in results]
        return results[0], None, results[1], results[2], None, None, None


def _float_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    kernel: Kernel,
    window: Window | None,
    wanted: list[bool],
) -> list[Tensor | None]:
    grad, x, weight = kernel.feed(grad), kernel.feed(x), kernel.feed(weight)
    with kernel.flags():
        if window is None:
            return [
                grad @ weight if wanted[0] else None,
                grad.T @ x if wanted[1] else None,
                grad.sum(0) if wanted[2] else None,
            ]
        results = torch.ops.aten.convolution_backward(
            grad, x, weight, [grad.shape[1]], *window.arguments(), wanted
        )
    return [result if keep else None for result, keep in zip(results, wanted, strict=True)]


def _int16_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: list[bool]
) -> list[Tensor | None]:
    stored, size = grad.dtype, (x.shape[2], x.shape[3])
    grad = grad.to(_for_int16(stored)).contiguous(memory_format=torch.channels_last)
    return [
        cpu.conv2d_input_grad(grad, weight.float(), geometry, size, grad.dtype).to(stored)
        if wanted[0]
        else None,
        cpu.conv2d_weight_grad(x.to(_for_int16(x.dtype)), grad, geometry) if wanted[1] else None,
        cpu.bias_grad(grad) if wanted[2] else None,
    ]


def _for_int16(dtype: torch.dtype) -> torch.dtype:
    """The kernels read and write FP16 and FP32."""
    return torch.float32 if dtype == torch.bfloat16 else dtype
