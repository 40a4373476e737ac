"""Proof that a module's Python may be skipped: it changes nothing, and what it read is unchanged.

The code is watched as it runs, and stopped before it could have an effect.
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from operator import call, is_
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.torch_compat import MODULE_CALL, OpOverloads, buffers_of, children_of, parameters_of

SCALARS = (
    *(type(None), bool, int, float, str, bytes, slice, range, type(...), Enum, PurePath),
    *(np.generic, torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout),
)
_CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_LONGEST = 4096
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_BACK_DOORS = {"__dict__", "__setattr__", "__delattr__"}
"""Through these, code reaches attributes that it does not name."""
_PURE_BUILTINS = frozenset(
    """abs all any callable divmod getattr hasattr isinstance issubclass iter len max min next pow
    round sorted sum""".split()  # noqa: SIM905
)
_PURE_PACKAGES = frozenset(
    """math operator _operator functools _functools itertools typing abc _abc enum
    collections""".split()  # noqa: SIM905
)
_PURE_TORCH = (
    *("torch.nn.functional", "torch.functional", "torch.overrides", "torch._tensor", "torch._VF"),
    *("torch._jit_internal", "torch.nn.modules.utils", "torch._ops"),
)
_QUESTIONS = frozenset(
    """_assert is_scripting is_tracing is_fx_tracing is_fx_symbolic_tracing is_compiling
    is_dynamo_compiling is_exporting is_tensor get_fastpath_enabled""".split()  # noqa: SIM905
)
"""PyTorch's functions whose answer is the same in every eager pass."""


class Untraceable(BaseException):
    """Says why. It is no `Exception`, which the module's own code might catch."""


class Guards:
    """Every attribute, global and item that the code can have read, with its value then."""

    def __init__(self) -> None:
        self._readers: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []

    def add(self, reader: Callable[[Any], Any], key: Any) -> Any:
        self._readers.append(reader)
        self._keys.append(key)
        self._values.append(value := reader(key))
        return value

    def hold(self) -> bool:
        """It runs in every pass, so it loops in C."""
        try:
            now = list(map(call, self._readers, self._keys))
        except (LookupError, ValueError):
            return False
        return all(map(is_, now, self._values)) or all(map(_same, now, self._values))


class Watch:
    """Follows the running code, and guards what the names in it can reach from the module."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.tensors: dict[int, Tensor] = {}
        """Those that are guarded, by identity."""
        self.modules: list[nn.Module] = []
        self.refusal: Untraceable | None = None
        self._names = {"forward", "__call__", "training"}
        self._seen: dict[int, object] = {}
        self._tables: list[Any] = []
        """The attributes of each object and class that has been reached."""
        self._guarded: set[tuple[int, str]] = set()
        self._copies: list[tuple[Any, Any]] = []

    @contextmanager
    def following(self, on: bool = True) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._see if on else None)
        try:
            yield
        finally:
            sys.setprofile(before)

    def undo(self) -> None:
        """Sets back the lists and dictionaries, whose changes cannot be seen coming."""
        for container, copy in self._copies:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(copy)

    def reach(self, value: Any) -> None:
        if type(value) is str:  # It may be given to `getattr`.
            self._learn({value})
        if isinstance(value, (*SCALARS, OpOverloads)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, (Tensor, *_CONTAINERS)) and getattr(value, "__dict__", None):
            self._reach_table(vars(value))
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, BuiltinFunctionType):
            self.reach(value.__self__ if isinstance(value.__self__, _CONTAINERS) else None)
        elif isinstance(value, nn.Module):
            self._reach_module(value)
        elif isinstance(value, _CONTAINERS):
            self._reach_items(value)
        elif isinstance(value, FunctionType):
            self._reach_function(value)
        elif isinstance(value, MethodType):
            self.reach(value.__self__), self.reach(value.__func__)  # type: ignore[func-returns-value]
        elif isinstance(value, property | staticmethod | classmethod):
            self.reach(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, partial):
            self.reach(() if _is_ours(type(value)) else (value.func, value.args, value.keywords))
        elif isinstance(value, type):
            for base in value.__mro__:
                if _package(base.__module__) not in ("halfstep", "torch", *sys.stdlib_module_names):
                    self._reach_table(vars(base))
        elif isinstance(value, ModuleType):
            if _package(value.__name__) == "numpy":
                raise Untraceable("its code uses NumPy")
            if _package(value.__name__) not in ("torch", *sys.stdlib_module_names):
                self._reach_table(vars(value))
        elif _package(type(value).__module__) != "typing":
            self._reach_object(value)

    def _reach_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise Untraceable("a part of it is TorchScript")
        self.modules.append(module)
        for table in (parameters_of(module), buffers_of(module), children_of(module)):
            self._reach_items(table)
        if _is_ours(type(module)):  # Its code is trusted, so the names in it are not followed.
            for name in vars(module).keys() - vars(_BLANK).keys() - {"seen"} | {"training"}:
                self.guards.add(vars(module).get, name)
        else:
            self._reach_table(vars(module))
            self.reach(type(module))

    def _reach_object(self, value: Any) -> None:
        kind = type(value)
        opaque = not hasattr(value, "__dict__") or hasattr(kind, "__next__")
        if opaque or _package(kind.__module__) in ("torch", "_thread"):
            raise Untraceable(f"its code uses a {kind.__name__}")
        self._reach_table(vars(value))
        self.reach(kind)

    def _reach_items(self, container: Any) -> None:
        if len(container) > _LONGEST:
            raise Untraceable(f"its code uses a {type(container).__name__} that is too long")
        items = list(container.values() if isinstance(container, dict) else container)
        if isinstance(container, set):
            self.guards.add(frozenset(container).__eq__, container)
        elif not isinstance(container, tuple | frozenset):
            self.guards.add(len, container)
            for key in container if isinstance(container, dict) else range(len(items)):
                self.guards.add(
                    container.get if isinstance(container, dict) else container.__getitem__, key
                )
        if not isinstance(container, tuple | frozenset):
            self._copies.append((container, container.copy()))
        for item in items:
            self.reach(item)

    def _reach_function(self, function: FunctionType) -> None:
        if _package(function.__module__) not in ("halfstep", "torch", *sys.stdlib_module_names):
            for cell in function.__closure__ or ():
                self.reach(self.guards.add(_contents, cell))
            self.reach((function.__defaults__, function.__kwdefaults__))
            self._reach_table(vars(function))

    def _reach_table(self, table: Any) -> None:
        self._tables.append(table)
        self.guards.add(len, table)
        self._guard(table, self._names)

    def _guard(self, table: Any, names: set[str]) -> None:
        for name in sorted(names & table.keys()):
            if (id(table), name) not in self._guarded:
                self._guarded.add((id(table), name))
                self.reach(self.guards.add(table.get, name))

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            self._follow(frame, event, argument)
        except Untraceable as refusal:
            self.refusal = refusal
            raise

    def _follow(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and _is_followed(frame) and not _is_pure(argument):
            raise Untraceable(f"its code calls {argument.__name__}")
        if event != "call":
            return
        if _home(frame) == torch.autograd.Function.__module__:
            raise Untraceable("its code has a backward pass of its own")
        if _is_followed(frame):
            self._enter(frame)
        elif not _is_trusted(frame) and _package(_home(frame)) not in _PURE_PACKAGES:
            caller = frame.f_back
            while caller and not (_is_followed(caller) or _is_trusted(caller)):
                caller = caller.f_back
            if caller and _is_followed(caller):
                raise Untraceable(f"its code calls {_home(frame)}.{frame.f_code.co_name}")

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if _writes(code):
            raise Untraceable(f"{code.co_qualname} imports, or changes an attribute or a variable")
        names = set(code.co_names)
        if _package(_home(frame)) != "torch":
            self._guard(frame.f_globals, names)
        if "getattr" in names:
            names |= {each for each in code.co_consts if isinstance(each, str)}
            names |= (
                getattr(frame.f_locals.get("self"), "__dict__", {}).keys() - vars(_BLANK).keys()
            )
        self._learn(names)

    def _learn(self, names: set[str]) -> None:
        if new := names - self._names:
            self._names |= new
            for table in list(self._tables):
                self._guard(table, new)


_BLANK = nn.Module()


def _same(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, SCALARS) and bool(a == b))


def _contents(cell: Any) -> Any:
    return cell.cell_contents


def _package(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


def _is_ours(kind: type) -> bool:
    return _package(kind.__module__) == "halfstep"


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or "generated"


def _is_trusted(frame: FrameType) -> bool:
    home, name = _home(frame), frame.f_code.co_name
    if _package(home) != "torch":
        return _package(home) == "halfstep"
    calls_module = home == nn.Module.__module__ and name in MODULE_CALL
    return calls_module or home.startswith(_PURE_TORCH) or name in _QUESTIONS


def _is_followed(frame: FrameType) -> bool:
    """Whether it is a layer's code, and not that of a library which serves layers."""
    home = _home(frame)
    if (package := _package(home)) == "torch":
        layer = home.startswith("torch.nn.modules.") or frame.f_code.co_name == "forward"
        return layer and not _is_trusted(frame)
    return package not in ("halfstep", "numpy") and package not in sys.stdlib_module_names


def _is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        if owner.__name__ == "builtins":
            return function.__name__ in _PURE_BUILTINS
        return _package(owner.__name__) in ("torch", *_PURE_PACKAGES)
    if owner is None or isinstance(owner, type):
        return _package(function.__module__) == "torch" or owner in _CONTAINERS
    return isinstance(owner, (*SCALARS, *_CONTAINERS, Tensor))


@cache
def _writes(code: CodeType) -> bool:
    """An import counts too, since no guard would cover what is read from it."""
    return any(
        each.opname in _WRITES
        or (each.opname.endswith(("_ATTR", "_METHOD")) and each.argval in _BACK_DOORS)
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        or (each.opname == "IMPORT_NAME" and _package(each.argval) not in ("torch", "math"))
        for each in dis.get_instructions(code)
    )
