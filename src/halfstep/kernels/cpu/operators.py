"""Native calls as PyTorch operators, so that audits, repairs and `torch.compile` can see them."""

from collections.abc import Callable
from typing import Any

import torch

_operators = torch.library.Library("halfstep", "FRAGMENT")


def define(
    schema: str, kernel: Callable[..., object], fake: Callable[..., object] | None = None
) -> Any:
    """Returns the operator. `fake` gives empty results, for one that `torch.compile` will meet."""
    name = _operators.define(schema)
    _operators.impl(name, kernel, "CPU")
    if fake:
        _operators.impl(name, fake, "Meta")
    return getattr(torch.ops.halfstep, name).default
