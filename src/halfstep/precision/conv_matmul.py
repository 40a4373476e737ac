"""Convolutions and linear maps under a layer's four settings."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import cpu
from halfstep.kernels.cpu import saved
from halfstep.kernels.cpu.saved import Saved
from halfstep.kernels.geometry import Geometry
from halfstep.policy import FP32, Settings
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.layout import is_channels_last
from halfstep.precision.planner import kernel_for
from halfstep.precision.storage import DTYPES, Storage, scale_for
from halfstep.precision.tf32 import tf32
from halfstep.torch_compat import corrupts_heap, subsampled


@dataclass(frozen=True)
class Kernel:
    """How one direction of a convolution or matmul is computed."""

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
    """A layer's settings in the form that convolutions and matmuls use."""

    storage: Storage
    forward: Kernel
    backward: Kernel
    stock: bool
    """Whether casting the operands and calling PyTorch's own operation does it all."""
    channels_last: bool

    @property
    def scales_gradient(self) -> bool:
        """Whether a gradient of FP32's range has to pass through an FP16 kernel."""
        return self.backward.operands == torch.float16 != self.storage.gradients

    @classmethod
    def of(cls, settings: Settings, capabilities: Capabilities, tf32: bool) -> "Numerics | None":
        if (storage := Storage.of(settings)) is None:
            return None
        forward = Kernel.of(settings.forward_type, settings.forward_math, capabilities, tf32)
        backward = Kernel.of(settings.backward_type, settings.backward_math, capabilities, tf32)
        stock = storage.values == storage.gradients and (
            forward == backward == Kernel(storage.values, storage.values)
        )
        tensor_cores = capabilities.gpu is not None and capabilities.gpu.tensor_cores
        return cls(
            storage, forward, backward, stock, tensor_cores and forward.arithmetic.itemsize == 2
        )


IN_FP32: Any = Numerics.of(FP32, Capabilities(), False)


class Window(NamedTuple):
    """The arguments of `aten.convolution`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, axes: int, stride: Any, padding: Any, dilation: Any, groups: int) -> "Window":
        sizes = [per_axis(each, axes) for each in (stride, padding, dilation)]
        return cls(sizes[0], sizes[1], sizes[2], False, (0,) * axes, groups)

    def geometry(self, weight: Any) -> Geometry | None:
        """For weights of this shape. None unless it is a plain 2-D convolution."""
        if self.transposed or len(weight) != 4:
            return None
        window: Any = ((weight[2], weight[3]), self.stride, self.padding, self.dilation)
        return Geometry(weight[1] * self.groups, weight[0], *window, self.groups)  # type: ignore[call-arg]


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * axes if len(values) == 1 else values


class Choice(Protocol):
    """Decides, call by call, whether a layer takes its 16-bit kernel."""

    def takes(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> bool: ...

    def takes_gradient(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> bool: ...


_POINTWISE = Window.of(2, 1, 0, 1, 1)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    window: Window,
    choice: Choice | None = None,
) -> Tensor:
    if x.dim() < weight.dim():
        return convolve(x[None], weight, bias, numerics, window, choice)[0]
    if choice is not None and not choice.takes(x, weight, bias, window):
        numerics = IN_FP32
    if torch.is_grad_enabled() and not window.transposed and corrupts_heap(weight, window.stride):
        x = subsampled(x, window.stride, window.padding)
        window = window._replace(stride=(1, 1), padding=(0, 0))
    if numerics.channels_last and x.dim() == 4:
        # cuDNN otherwise transposes to and from this layout around every Tensor Core kernel.
        x = x.contiguous(memory_format=torch.channels_last)
    if not numerics.stock:
        return _conv_or_matmul(x, weight, bias, numerics, window, choice, x)
    store = numerics.storage
    return torch.convolution(
        store(x), store(weight), bias if bias is None else store(bias), *window
    )


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, numerics: Numerics, choice: Choice | None = None
) -> Tensor:
    if x.is_nested or x.layout != torch.strided:
        numerics = numerics if numerics.stock else IN_FP32
    elif choice is not None or not numerics.stock:
        rows = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
        pixels, kernel = rows[:, :, None, None], weight[:, :, None, None]
        if choice is not None and not choice.takes(pixels, kernel, bias, _POINTWISE):
            numerics = IN_FP32
    if numerics.stock:
        store = numerics.storage
        return F.linear(store(x), store(weight), None if bias is None else store(bias))
    if numerics.forward.int16 or numerics.backward.int16:
        y = _conv_or_matmul(pixels, kernel, bias, numerics, _POINTWISE, choice, x)
    else:
        y = _conv_or_matmul(rows, weight, bias, numerics, None, None, x)
    return y if x.dim() == y.dim() == 2 else y.reshape(*x.shape[:-1], weight.shape[0])


def _conv_or_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    numerics: Numerics,
    window: Window | None,
    choice: Choice | None,
    whole: Tensor,
) -> Tensor:
    """`whole` is the layer's input, of which `x` may be a reshaping."""
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if not (trains and torch.is_grad_enabled()):
        return _forward(x, weight, bias, numerics, window)
    if torch.compiler.is_compiling():
        return _Compiled.apply(x, weight, bias, numerics, window)
    anchor, kernel = saved.anchor_for(x), numerics.backward
    with torch.no_grad():
        values = x.to(numerics.storage.values)
        if not weight.requires_grad:
            kept = Saved(())
        elif kernel.int16:
            kept = saved.keep(whole if values is x else values)
        else:
            kept = Saved((values.to(kernel.operands) if values.itemsize == 4 else values,))
    return _ConvOrMatmul.apply(x, weight, bias, numerics, window, choice, (values, anchor), kept)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, numerics: Numerics, window: Any
) -> Tensor:
    kernel, storage = numerics.forward, numerics.storage
    x = x.to(storage.values)
    if kernel.int16:
        dtype, geometry = _for_int16(storage.values), window.geometry(weight.shape)
        bias = None if bias is None else bias.float()
        y = cpu.conv2d(x.to(_for_int16(x.dtype)), weight.float(), bias, geometry, dtype)
    else:
        x, weight = kernel.feed(x), kernel.feed(weight)
        bias = None if bias is None else kernel.feed(bias)
        with kernel.flags():
            if window is None:
                y = F.linear(x, weight, bias)
            else:
                y = torch.convolution(x, weight, bias, *window)
    return y.to(storage.values).to(storage.carrier)


class _ConvOrMatmul(torch.autograd.Function):
    """The forward pass, and the gradients of input and weight. It saves the input in 16 bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.numerics, ctx.window, ctx.choice, (values, ctx.anchor), kept = rest
        ctx.save_for_backward(weight, *kept.tensors)
        ctx.remake, ctx.scale, ctx.planar = kept.remake, kept.scale, not is_channels_last(x)
        ctx.channels_last_weight = is_channels_last(weight)
        return _forward(values, weight, bias, ctx.numerics, ctx.window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), anchor = ctx.saved_tensors, ctx.anchor
        numerics, window, wanted = ctx.numerics, ctx.window, list(ctx.needs_input_grad[:3])
        with torch.no_grad():
            x = ctx.remake(*kept).reshape(anchor.shape) if kept else anchor
        in_fp32 = saved.is_traced(grad)
        if numerics.backward.int16 and ctx.choice and not in_fp32:
            filters = weight if wanted[0] and window.groups == 1 else None
            in_fp32 = not ctx.choice.takes_gradient(grad, x if wanted[1] else None, filters)
        if in_fp32:
            # The 16-bit kernels have no derivatives of their own.
            x = x.detach().float() / ctx.scale + anchor
            results = _float_gradients(grad, x, weight, IN_FP32.backward, window, wanted)
        else:
            results = _gradients(grad, x, weight, numerics, window, wanted)
            if results[1] is not None and ctx.scale != 1:
                results[1].mul_(1 / ctx.scale)
        # The caller may `view` a gradient as it could the tensor.
        if results[0] is not None and ctx.planar:
            results[0] = results[0].contiguous()
        if results[1] is not None and weight.is_contiguous():
            results[1] = results[1].contiguous().view(-1).view(weight.shape)
        return *results, *(None,) * 5


class _Compiled(torch.autograd.Function):
    """The same for `torch.compile`, which chooses for itself what to save."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, numerics: Numerics, window: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.numerics, ctx.window = numerics, window
        # Compiled by PyTorch 2.11, a result that is also an intermediate value gets no gradient.
        return _forward(x, weight, bias, numerics, window).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        x = x.to(ctx.numerics.storage.values)
        return *_gradients(grad, x, weight, ctx.numerics, ctx.window, wanted), None, None


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, numerics: Numerics, window: Any, wanted: list[bool]
) -> list[Tensor | None]:
    kernel, stored = numerics.backward, numerics.storage.gradients
    grad = grad.to(stored)
    if kernel.int16:
        return _int16_gradients(grad, x, weight, window.geometry(weight.shape), wanted)
    if not numerics.scales_gradient:
        # A 16-bit kernel also writes the weights' gradient in 16 bits, and may overflow there.
        results = _float_gradients(grad, x, weight, kernel, window, wanted)
        return [None if each is None else each.to(stored) for each in results]
    # By Cauchy-Schwarz a weight's gradient then overflows only if its input's norm passes 2^12.
    scale = scale_for([grad], 16.0)
    results = _float_gradients(grad * scale, x, weight, kernel, window, wanted)
    return [None if each is None else (each.float() / scale).to(stored) for each in results]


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
            grad, x, weight, [grad.shape[1]], *window, wanted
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
