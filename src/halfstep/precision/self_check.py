"""Comparing the device's 16-bit kernels with FP32, on the user's own model and data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.fast_path import Mismatch, check_close
from halfstep.precision.context import current
from halfstep.precision.conv_matmul import IN_FP32, convolve
from halfstep.precision.layers import convs_and_linears_in, padded
from halfstep.precision.plan import LayerPlan
from halfstep.precision.runtime import Runtime
from halfstep.precision.storage import DTYPES
from halfstep.torch_compat import no_torch_function, parameters_of

# Several times BF16's rounding error. A faulty kernel is off by the size of the values themselves.
_TOLERANCE = 0.05


@contextmanager
def checking(runtime: Runtime, enabled: bool = True) -> Iterator[dict[str, str]]:
    """Yields what is wrong with each layer, filled in as the model runs inside the block."""
    wrong: dict[str, str] = {}
    checked: set[nn.Module] = set()

    def check(name: str, module: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        layer = runtime.kernels[name]
        if (
            current.tracer
            or module in checked
            or layer.kernel not in ("fp16", "bf16", "int16")
            or len(args) != 1
        ):
            return
        checked.add(module)
        try:
            with torch.no_grad(), no_torch_function():
                _check(module, args[0], output, layer)
        except Mismatch as fault:
            wrong[name] = f"{fault} where FP32 is sound"

    with ExitStack() as hooks:
        for name, (layer, role) in runtime.layers.items() if enabled else ():
            for module in convs_and_linears_in(layer) if role in ("conv_or_linear", "node") else []:
                # Reading a parametrised weight again may advance it, as spectral norm does.
                if "weight" in parameters_of(module):
                    # First, since a user's hook may edit the output.
                    hook = module.register_forward_hook(partial(check, name), prepend=True)
                    hooks.enter_context(hook)
        yield wrong


def _check(module: Any, x: Tensor, output: Tensor, layer: LayerPlan) -> None:
    dtype = DTYPES.get(layer.kernel, DTYPES[layer.resolved.forward_type])
    # One sample keeps the FP32 copy small.
    if x.dim() >= module.weight.dim():
        x, output = x[:1], output[:1]
    x, weight = x.to(dtype).float(), module.weight.to(dtype).float()
    bias = None if module.bias is None else module.bias.float()
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(module, nn.Linear):
            expected = nn.functional.linear(x, weight, bias)
        else:
            x, window = padded(module, x, weight)
            expected = convolve(x, weight, bias, IN_FP32, window)
    # Bad data, overflow and underflow are not the device's fault.
    limits = torch.finfo(dtype)
    if expected.numel() and limits.tiny < expected.abs().max() < limits.max / 2:
        subject = f"this device's {layer.kernel} kernel is"
        check_close(subject, [output], [expected], _TOLERANCE, floor=0)
