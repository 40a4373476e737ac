"""A packed convolution or linear layer, with all that is fused into it, as a native call."""

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from halfstep.backends.cpu.packing import PackedConv, Tensors
from halfstep.backends.cpu.site import Site
from halfstep.ir import arithmetic, ops
from halfstep.ir.schedule import ScheduleStep
from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Algorithm, Operation
from halfstep.kernels.native.assembler import image, pitch
from halfstep.kernels.native.views import CHANNELS_LAST, FP32, Order, View


def convolve(
    at: Site,
    packed: Mapping[str, PackedConv],
    tensors: Mapping[str, Tensors],
    types: Mapping[str, np.dtype[Any]],
) -> View:
    """`tensors` are by node, and `types` give the storage of each value."""
    step = at.step
    steps = (*step.before, step)
    stages = [_stage(at, each, packed[each.node.name], tensors) for each in steps]
    first, last = stages[0], stages[-1]
    x, order = _operand(at, first)
    if _reads_planes(x, order, first) and not step.before:
        first.planar = True
        first.input = image(View.dense(x.address, x.dtype, x.shape, order), order)
    else:
        first.input = image(at.code.as_rows(x, order), order)
    for each, (call, following) in zip(steps, pairwise(stages), strict=False):
        if step.gated and each is steps[-3]:  # It reads the means.
            last.input = call.input
            call.input.height = call.input.width = 1
        call.output = _unstored_result(call, types[each.output])
        if not (step.gated and following is last):
            following.input = call.output
    out = at.result_in_rows(order)
    last.output = image(out, order)
    if step.residual is not None:
        last.residual = image(at.code.as_rows(at.values[step.residual], order, out.dtype), order)
        last.after = abi.activation(step.after.function, step.after.slope)
    if not step.before:
        at.code.emit(Operation.CONVOLVE, last)
        return out
    names = ["expand"] * (first.algorithm != Algorithm.DEPTHWISE) + ["depthwise"]
    names += [*("squeeze", "excite") * step.gated, "project"]
    at.code.emit(Operation.BOTTLENECK, abi.Bottleneck(**dict(zip(names, stages, strict=False))))
    return out


def _stage(
    at: Site, step: ScheduleStep, packed: PackedConv, tensors: Mapping[str, Tensors]
) -> abi.Conv:
    """Complete but for its images and what follows a residual."""
    call = abi.Conv.from_buffer_copy(packed.call)
    call.pooled = step.pooled
    for axis, (before, after) in enumerate(step.padding):
        call.window.padding[axis] += before
        call.window.extra[axis] = after - before
    if step.slopes:
        slopes = np.broadcast_to(tensors[step.slopes]["slope"], call.output.channels)
        call.activation, call.slopes = abi.activation("leaky"), at.code.constant(slopes).address
    elif step.residual is None and step.after != ops.LINEAR:
        call.activation = abi.activation(step.after.function, step.after.slope)
    return call


def _operand(at: Site, call: abi.Conv) -> tuple[View, Order]:
    """The input as the kernel takes it, and an order of its axes that ends in the channels."""
    op, x = at.step.node.op, at.x
    if isinstance(op, arithmetic.Dense):
        x, channels = at.code.reshaped(x, (*x.shape[: op.axis], prod(x.shape[op.axis :]))), op.axis
    elif isinstance(op, ops.Linear) and len(x.shape) != 4:
        return at.code.reshaped(x, (x.shape[0], prod(x.shape[1:]), 1, 1)), CHANNELS_LAST
    elif call.window.is_pointwise and call.groups == 1 and not at.step.before:
        channels = 1
    else:
        return x, CHANNELS_LAST
    # Each pixel is on its own, so they may come in the order in which they lie.
    lying = (0, *(axis for axis in x.order if axis not in (0, channels)), channels)
    return x, lying if pitch(x, lying) else (*sorted(lying[:-1]), channels)


def _reads_planes(x: View, order: Order, call: abi.Conv) -> bool:
    """Whether the kernel can take a dense NCHW image, as inputs come, without a copy."""
    if call.algorithm != Algorithm.NARROW or order != CHANNELS_LAST or pitch(x, order):
        return False
    return x.dtype == FP32 and not call.transposed and pitch(x, (0, 1, 2, 3)) == x.shape[3]


def _unstored_result(call: abi.Conv, dtype: np.dtype[Any]) -> abi.Image:
    x, w, filters = call.input, call.window, call.output.channels
    size = [
        (side + 2 * w.padding[axis] + w.extra[axis] - w.kernel[axis]) // w.stride[axis] + 1
        for axis, side in enumerate((x.height, x.width))
    ]
    return abi.Image(None, abi.TYPES[dtype], x.batch, *size, filters, filters)
