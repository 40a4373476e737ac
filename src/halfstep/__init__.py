"""Mixed-precision training and inference for convolutional networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from halfstep.errors import HalfstepError, HalfstepWarning, needing_pytorch

if TYPE_CHECKING:
    from halfstep import distributed
    from halfstep.api import convert, evaluate, train, tune
    from halfstep.engine.compiler import compile
    from halfstep.network.loading import load
    from halfstep.policy import Policy, Rule
    from halfstep.precision.audit import audit
    from halfstep.precision.prepare import prepare, unprepare
    from halfstep.precision.repair import DivergenceError

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "HalfstepError",
    "HalfstepWarning",
    "Policy",
    "Rule",
    "audit",
    "compile",
    "convert",
    "distributed",
    "evaluate",
    "load",
    "prepare",
    "train",
    "tune",
    "unprepare",
]

# Imported on first use, so that `halfstep --help` does not wait for PyTorch.
_HOMES = {
    **dict.fromkeys(("convert", "evaluate", "train", "tune"), "halfstep.api"),
    "DivergenceError": "halfstep.precision.repair",
    "Policy": "halfstep.policy",
    "Rule": "halfstep.policy",
    "audit": "halfstep.precision.audit",
    "compile": "halfstep.engine.compiler",
    "load": "halfstep.network.loading",
    "prepare": "halfstep.precision.prepare",
    "unprepare": "halfstep.precision.prepare",
}


def __getattr__(name: str) -> Any:
    with needing_pytorch(f"halfstep.{name}"):
        if name in ("distributed", "runtime"):
            return import_module(f"halfstep.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
