"""Weights as NumPy arrays: the types that files store them in, and the checks on their values."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.errors import HalfstepError
from halfstep.fast_path import norm
from halfstep.files import StrPath

Array = NDArray[Any]
DType = np.dtype[Any]

FP32, FP16 = np.dtype(np.float32), np.dtype(np.float16)
_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def bf16() -> DType:
    """Its package takes longer to import than a small model to load, so only its users wait."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def named_type(name: str) -> DType:
    """FP32 for any name but `fp16` and `bf16`."""
    return bf16() if name == "bf16" else FP16 if name == "fp16" else FP32


def type_name(dtype: DType) -> str:
    return _NAMES.get(dtype.name, dtype.name)


def narrowed(array: Array, dtype: DType) -> Array:
    """The array in `dtype`, or in FP32 if its values are outside that type's range."""
    wide = array.astype(FP32, copy=False)
    if dtype == FP32:
        return wide
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    # Rounding costs at most eps / 2 of the norm. Anything more is overflow or underflow.
    error = norm(narrow.astype(FP32) - wide)
    return narrow if error <= (2**-10 if dtype == FP16 else 2**-7) * norm(wide) else wide


def check_finite(tensors: Mapping[str, Array], path: StrPath) -> None:
    """Refuses the weights of a run that diverged, on the way into a file or out of one."""
    for key, array in tensors.items():
        if not _is_finite(array):
            raise HalfstepError(
                f"{path}: tensor {key} holds NaN or infinity, so the run that made it had "
                "diverged. Go back to an earlier checkpoint."
            )


def _is_finite(array: Array) -> bool:
    """By the extremes, which needs no mask the size of the array."""
    if array.dtype == FP32 or type_name(array.dtype) not in ("fp16", "bf16"):
        return isfinite(array.min()) and isfinite(array.max())
    # NumPy compares 16-bit floats one by one. As integers, NaN and infinity are the largest.
    infinity = int(np.array(np.inf, array.dtype).view(np.uint16))
    positive, negative = array.view(np.int16).max(), array.view(np.uint16).max()
    return bool(positive < infinity and negative < 0x8000 + infinity)
