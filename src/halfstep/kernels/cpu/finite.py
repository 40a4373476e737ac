"""Looking for NaN and infinity in many tensors with one native call."""

import ctypes
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.kernels.native import abi, library


def surely_finite(tensors: Sequence[Tensor]) -> bool:
    """False too where the kernel cannot tell: on a GPU, in 16 bits, or with gaps in memory."""
    if not (tensors and library.status().isa and all(map(_is_dense_fp32, tensors))):
        return False
    lists = array("Q", map(Tensor.data_ptr, tensors)), array("q", map(Tensor.numel, tensors))
    found = ctypes.c_int32()
    call = abi.Finite(*(each.buffer_info()[0] for each in lists), ctypes.addressof(found))
    call.count = len(tensors)
    library.run(abi.Operation.FINITE, call)
    return not found.value


def _is_dense_fp32(x: Tensor) -> bool:
    if type(x) is not Tensor or x.dtype != torch.float32 or not x.is_cpu:
        return False
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
