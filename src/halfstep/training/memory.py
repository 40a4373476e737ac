"""Knowing an allocation that failed. Only the CUDA allocator and Python have a type for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfstep.errors import HalfstepError

_PHRASES = (
    "can't allocate memory",  # PyTorch's CPU allocator
    "not enough memory",  # The same on Windows
    "bad_alloc",
    "insufficient memory",  # OpenCV
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = "" if isinstance(error, HalfstepError) else str(error).lower()
    return any(phrase in text for phrase in _PHRASES)


@contextmanager
def reporting_memory(model: object) -> Iterator[None]:
    """For what comes before and between the steps, which have their own message."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise HalfstepError(
            f"{model}: the memory ran out while loading, scoring or saving it. Free some, or use "
            "a smaller model, input or cache of images."
        ) from None
