"""What NumPy and PyTorch spell differently, so that box arithmetic is written once for both.

Losses and a GPU's boxes are computed on tensors, and a session's boxes on arrays.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Values: TypeAlias = Any
"""An array or a tensor."""
Boxes = TypeVar("Boxes", "torch.Tensor", NDArray[Any])
Device: TypeAlias = "torch.device | None"
"""None for NumPy."""


def library(x: Values) -> Any:
    return np if isinstance(x, np.ndarray | np.generic) else sys.modules["torch"]


def device_of(x: Values) -> Device:
    return None if isinstance(x, np.ndarray) else x.device


def send(array: NDArray[Any], device: Device) -> Values:
    """`array` on `device`. Only from pinned memory does a copy to a GPU leave the host running."""
    if device is None:
        return array
    torch = sys.modules["torch"]
    # A tensor made in inference mode could not be kept for a later training step.
    with torch.inference_mode(False):
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        tensor = tensor.pin_memory() if device.type == "cuda" else tensor
        return tensor.to(device, non_blocking=True)


def fp32(x: Values) -> Values:
    return x.astype(np.float32, copy=False) if isinstance(x, np.ndarray) else x.float()


def contiguous(x: Values) -> Values:
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x.contiguous()


def take(x: Values, indices: Values, axis: int) -> Values:
    return x.take(indices, axis) if isinstance(x, np.ndarray) else x.index_select(axis, indices)


def sigmoid(x: Values) -> Values:
    if not isinstance(x, np.ndarray):
        return x.sigmoid()
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def softmax(x: Values) -> Values:
    """Over the last axis."""
    if not isinstance(x, np.ndarray):
        return x.softmax(-1)
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def kth_largest(x: Values, k: int, axis: int) -> Values:
    """The axis stays, with a size of 1."""
    if isinstance(x, np.ndarray):
        return np.partition(x, -k, axis).take([-k], axis)
    return x.topk(k, axis, sorted=False).values.amin(axis, keepdim=True)
