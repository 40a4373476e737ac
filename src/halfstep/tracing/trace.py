"""A module's forward pass as a list of PyTorch calls, which can be made again without its code."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.torch_compat import TreeSpec, safe_conv2d
from halfstep.tracing.purity import Guards


@dataclass(eq=False)
class Value:
    """A tensor as the plain model has it, between two changes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int

    @classmethod
    def of(cls, x: Tensor) -> "Value":
        return cls(tuple(x.shape), x.stride(), x.dtype, x.numel())

    def empty(self, device: str = "cpu") -> Tensor:
        """In its layout, without any gaps or repeats."""
        plain = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return torch.empty_like(plain, device=device)


Tensors = dict[Value, Tensor]


class Running(NamedTuple):
    """A batch norm's running statistics."""

    mean: Value
    variance: Value
    momentum: Value | float


class Updates:
    """What a pass does to running statistics, held back until the whole pass has succeeded."""

    def __init__(self) -> None:
        self.finite = True
        self.actions: list[Callable[[], object]] = []


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Both have a `Value` in place of each tensor."""
    outputs: list[Value]
    layer: str
    in_place: bool = False
    """It changes its first argument, which becomes its output."""
    running: Running | None = None
    minds_layout: bool = False
    """Its result depends on how its first argument lies in memory, as random numbers do."""

    @cached_property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(_values_in((self.args, tuple(self.kwargs.values())))))

    def run(self, tensors: Tensors, updates: Updates | None = None, owns: bool = False) -> None:
        """In PyTorch. `owns`: nothing else can see its first argument change."""
        args = replaced(self.args, Value, tensors.__getitem__)
        kwargs = {k: replaced(v, Value, tensors.__getitem__) for k, v in self.kwargs.items()}
        if self.minds_layout and args[0].stride() != self.args[0].strides:
            args = (self.args[0].empty().copy_(args[0]), *args[1:])
        elif self.in_place and not owns:
            args = (args[0].clone(), *args[1:])
        if self.running and updates:
            result = _tracked(self.running, tensors, updates, *args)
        else:
            function = safe_conv2d if self.function is torch.conv2d else self.function
            result = function(*args, **kwargs)
        results = args[:1] if self.in_place else (result,) if isinstance(result, Tensor) else result
        tensors.update(zip(self.outputs, results, strict=True))


@dataclass(eq=False)
class Trace:
    guards: Guards
    inputs: list[Value]
    held: Tensors
    """The parameters, buffers and constants that it reads."""
    calls: list[Call]
    results: list[Any]
    """The leaves of what the module returns."""
    structure: TreeSpec
    stores: dict[Value, Value] = field(default_factory=dict)
    """The last value of each buffer that the module changes."""
    counters: list[Tensor] = field(default_factory=list)
    """Each is raised by one."""
    exposed: set[Value] = field(default_factory=set)
    """The inputs, the held tensors that are no weights, and their views."""
    draws: bool = False
    """Whether it uses random numbers."""

    @cached_property
    def outputs(self) -> list[Value]:
        return list(dict.fromkeys(_values_in(self.results)))

    @cached_property
    def needed_last(self) -> set[Value]:
        """What is read after the last call."""
        tracked = (each for call in self.calls for each in _values_in(call.running or ()))
        return {*self.outputs, *self.stores.values(), *tracked}

    @cached_property
    def uses(self) -> Counter[Value]:
        return Counter([*(each for call in self.calls for each in call.inputs), *self.needed_last])

    def start(self, inputs: Sequence[Tensor]) -> Tensors:
        return self.held | dict(zip(self.inputs, inputs, strict=True))


def normalized(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Batch norm by the batch's own statistics."""
    return torch.batch_norm(x, weight, bias, None, None, True, 0.0, eps, False)


def _tracked(running: Running, tensors: Tensors, updates: Updates, *args: Any) -> Tensor:
    x, weight, bias, eps = args
    mean, variance = tensors[running.mean], tensors[running.variance]
    own = mean.new_zeros(len(mean)), mean.new_zeros(len(mean))
    y = torch.batch_norm(x, weight, bias, *own, True, 1.0, eps, False)
    share = replaced(running.momentum, Value, tensors.__getitem__)
    updates.finite &= float(own[1].sum()) < torch.inf
    updates.actions.append(
        lambda: (mean.data.lerp_(own[0], share), variance.data.lerp_(own[1], share))
    )
    return y


def replaced(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`item` with the function of each `kind` in it, also inside lists and tuples."""
    if isinstance(item, tuple | list) and not isinstance(item, torch.Size):
        items = [replaced(each, kind, function) for each in item]
        return items if isinstance(item, list) else tuple(items)  # A named one loses its names.
    return function(item) if isinstance(item, kind) else item


def _values_in(items: Any) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, tuple | list):
            yield from _values_in(item)
