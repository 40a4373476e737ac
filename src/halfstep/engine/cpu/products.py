"""Convolutions and linear layers with their weights packed once."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.graph.graph import Node, Op, Shape
from halfstep.graph.ops import Conv, Linear
from halfstep.kernels.cpu import abi, library
from halfstep.kernels.cpu.tuning import Tuner
from halfstep.kernels.geometry import Geometry


@dataclass(frozen=True)
class Product:
    call: abi.Conv
    """Complete but for its images."""
    keeps: tuple[Tensor | None, ...]
    """The memory that `call` points to."""


def geometry_of(op: Op, shape: Shape) -> Geometry | None:
    """None unless the library computes the whole of `op`."""
    if not isinstance(op, Conv | Linear) or op.norm or len(shape) != 3:
        return None
    if abi.activation(op.activation.function) is None:
        return None
    if isinstance(op, Linear):  # One window that covers the map.
        return Geometry(shape[0], op.features, (shape[1], shape[2]))
    return Geometry(shape[0], op.filters, op.kernel, op.stride, op.padding, op.dilation, op.groups)


def pack(
    node: Node, g: Geometry, shape: Shape, tensors: Mapping[str, Tensor], tuner: Tuner
) -> Product:
    """`shape` is the input that the algorithm is chosen for. The result runs at any size."""
    op = node.op
    assert isinstance(op, Conv | Linear)
    prefix = f"{node.name}.{'conv' if isinstance(op, Conv) else 'linear'}"
    weight = tensors[f"{prefix}.weight"].reshape(g.filters, -1, *g.kernel)
    call, packed = library.pack(weight, g, (1, *shape), tuner.algorithm(g, (1, *shape)))
    bias = tensors[f"{prefix}.bias"].to(torch.float32, copy=True) if op.bias else None
    call.bias = None if bias is None else bias.data_ptr()
    call.activation = abi.activation(op.activation.function, op.activation.slope)
    return Product(call, (packed, bias))
