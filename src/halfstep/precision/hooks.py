"""Telling the user's hooks from those that Halfstep's own diagnostics put on a module."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from halfstep.torch_compat import GLOBAL_HOOKS, hooks_of

_OPTIONAL = ("halfstep.precision.self_check", "halfstep.precision.step_scope")
"""A traced module checks its own result, and calls no module outside itself."""


def has_users_hook(module: nn.Module) -> bool:
    return any(tables := hooks_of(module)) and _any_users(tables)


def first_hooked(modules: Iterable[nn.Module]) -> nn.Module | None:
    """The first whose inputs, outputs or gradients a hook of the user's can see."""
    everywhere = _any_users(GLOBAL_HOOKS)
    return next((each for each in modules if everywhere or has_users_hook(each)), None)


def is_watched(tables: Sequence[Mapping[int, Any]]) -> bool:
    """Whether a hook in these tables, or on all modules, has to see the layers run."""
    return any(
        getattr(getattr(hook, "func", hook), "__module__", None) not in _OPTIONAL
        for table in filter(None, (*GLOBAL_HOOKS, *tables))
        for hook in table.values()
    )


def is_ours(code: Any) -> bool:
    """Whether a function or class is Halfstep's."""
    code = code.func if isinstance(code, partial) else code
    return (getattr(code, "__module__", None) or "").startswith("halfstep.")


def _any_users(tables: Iterable[Mapping[int, Any]]) -> bool:
    return any(not is_ours(hook) for table in tables for hook in table.values())
