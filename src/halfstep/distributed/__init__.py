"""Training across processes and machines, on `torch.distributed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfstep.distributed.compression import compress

__all__ = ["compress"]


def __getattr__(name: str) -> Any:
    """On first use, so that the process that starts the ranks does not load PyTorch."""
    if name != "compress":
        raise AttributeError(f"module 'halfstep.distributed' has no attribute {name!r}")
    return import_module("halfstep.distributed.compression").compress
