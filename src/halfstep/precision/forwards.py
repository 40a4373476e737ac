"""What stands in for the `forward` of each kind of layer.

Each function is bound to its module with `functools.partial`, which survives deepcopy, pickle and
full-graph compilation, and leaves the module's class and `state_dict` alone.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.kernels.geometry import Geometry
from halfstep.precision import products
from halfstep.precision.functional import Functional
from halfstep.precision.products import Numerics, Window
from halfstep.precision.storage import FLOATS, HALVES, WIDE, Storage, each_once, each_tensor
from halfstep.precision.tf32 import tf32

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Boundary:
    """What happens where a call enters and leaves a layer."""

    device: str
    tf32: bool
    widens: bool
    """The code around the layer runs in FP32, and is handed FP32."""
    contiguous: bool
    """The plan makes maps channels-last, so the caller is given back the layout it passed."""


class _Calls(threading.local):
    inside = False


_calls = _Calls()


def enter(boundary: Boundary, root: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer. The outermost one also shields the model from its caller, and the reverse.

    That is usually the model itself, but a method such as `model.encode` calls layers directly.
    """
    if torch.compiler.is_compiling():
        if root:
            return _outermost(boundary, forward, args, kwargs)
    # Activation checkpointing calls inner layers again during backward, and needs equal results.
    elif root or (not _calls.inside and torch._C._current_graph_task_id() == -1):
        was_inside, _calls.inside = _calls.inside, True
        try:
            with tf32(boundary.tf32) if boundary.device == "cuda" else nullcontext():
                return _outermost(boundary, forward, args, kwargs)
        finally:
            _calls.inside = was_inside
    result = forward(*args, **kwargs)
    return each_tensor(WIDE, result) if boundary.widens else result


def _outermost(boundary: Boundary, forward: Forward, args: Any, kwargs: Any) -> Any:
    if torch.is_autocast_enabled(boundary.device):
        with torch.autocast(boundary.device, enabled=False):
            result = forward(*args, **kwargs)
    else:
        result = forward(*args, **kwargs)
    result = each_tensor(WIDE, result)
    if boundary.contiguous and not any(map(_is_channels_last, args)):
        return each_tensor(_contiguous_map, result)
    return result


def _is_channels_last(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()


def _contiguous_map(x: Tensor) -> Tensor:
    return x.contiguous() if x.dim() == 4 else x


def plain(module: nn.Module, own: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """The module's forward as it was before any plan."""
    return own(*args, **kwargs) if own else type(module).forward(module, *args, **kwargs)


def widened(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A whole model in FP32, whatever the format of its inputs."""
    return forward(*each_tensor(WIDE, args), **{k: each_tensor(WIDE, v) for k, v in kwargs.items()})


def linear(
    module: nn.Linear, numerics: Numerics, geometry: Geometry | None, input: Tensor
) -> Tensor:
    with torch._C.DisableTorchFunction():
        return products.linear(input, module.weight, module.bias, numerics, geometry)


def convolution(
    module: Any,
    numerics: Numerics,
    geometry: Geometry | None,
    window: Window,
    pads_first: bool,
    input: Tensor,
    output_size: list[int] | None = None,
) -> Tensor:
    with torch._C.DisableTorchFunction():
        if pads_first:
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            input = F.pad(input, module._reversed_padding_repeated_twice, mode)
        if output_size is not None:
            extra = module._output_padding(
                *(input, output_size, module.stride, module.padding, module.kernel_size),
                *(len(module.kernel_size), module.dilation),
            )
            window = Window(
                window.stride, window.padding, window.dilation, True, tuple(extra), window.groups
            )
        return products.convolve(input, module.weight, module.bias, numerics, window, geometry)


def direct(forward: Forward, storage: Storage | None, /, *args: Any, **kwargs: Any) -> Any:
    """A layer whose code takes any one format. Without `storage`, its first input decides."""
    with torch._C.DisableTorchFunction():
        if storage is not None:
            return each_tensor(storage, forward(*each_tensor(storage, args), **kwargs))
        if len(args) > 1 and isinstance(args[0], Tensor) and args[0].dtype in FLOATS:
            args = each_tensor(Storage(args[0].dtype, args[0].dtype), args)
        return forward(*args, **kwargs)


def in_place(forward: Forward, storage: Storage | None, input: Tensor) -> Tensor:
    """The caller may ignore the result, so it is the caller's tensor that must change."""
    with torch._C.DisableTorchFunction():
        result = forward(input)
        return result if storage is None else storage(result)


def stock(
    forward: Forward,
    storage: Storage | None,
    numerics: Numerics | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A layer that is stored as a whole, and whose operations are treated one by one."""
    if storage is None and args and isinstance(args[0], Tensor) and args[0].dtype in HALVES:
        storage = Storage(args[0].dtype, args[0].dtype)
    if storage is not None:
        store = each_once(storage)
        args, kwargs = each_tensor(store, args), each_tensor(store, kwargs)
    with Functional(numerics):
        result = forward(*args, **kwargs)
    return result if storage is None else each_tensor(storage, result)


def code(forward: Forward, numerics: Numerics | None, /, *args: Any, **kwargs: Any) -> Any:
    """A module's own code. Its inputs are not narrowed: they may be coordinates or time steps."""
    with Functional(numerics):
        return forward(*args, **kwargs)
