"""What the layers and operations of one forward pass need to know about it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from halfstep.torch_compat import autocast_depth

Variant = Literal["planned", "open", "fp32", "plain"]
"""
planned  as the plan says
open     with FP32 tensors between the layers, for a pass that the user's code can read
fp32     every layer in FP32, whatever the type of the weights
plain    the model as it was before `prepare`
"""


@dataclass
class StepState:
    """The stepper's pass that a call is part of. The stepper repairs it, so the call does not."""

    scale: float | None = None
    """For the gradients that enter a model in the step's own backward pass. None: any that fits."""
    dynamic: bool = False
    bare: bool = False
    """Only Halfstep's code runs in it and scales the loss itself, so calls need no boundary."""
    in_backward: bool = False


@dataclass
class Context:
    """The state of the forward pass that this thread is in."""

    runtime: object
    variant: Variant
    depth: int | None
    """Of the autocast regions around the pass. A deeper one is the model's own."""
    contiguous: bool = False
    """The caller's maps are not channels-last, so neither are those that it is shown."""
    numerics: Any = None
    """Those of the layer whose code is running."""
    exposed: str = ""
    """How the model's code has reached for a gradient, if it has."""
    choices: dict[str, str] = field(default_factory=dict)
    """Of each `auto` layer that ran: why it took FP32, or nothing."""
    extremes: list[Tensor] | None = None
    """Collects the least and the largest result of each convolution and linear layer, if a list."""
    copies: list[Tensor] = field(default_factory=list)
    """Those that had to stand in for a view of a channels-last map."""
    skipped_gradients: bool = False
    """A layer ran with autograd off, as it does in a reentrant checkpoint."""
    recomputing: bool = False
    checkpoints: bool = False
    pack: object = None
    """The hook that last took saved tensors, which shows where a checkpoint starts and ends."""
    depth_offset: int = 0
    calls: int = 0
    """Of layers, but for those in a traced module."""

    def in_own_autocast(self) -> bool:
        return self.depth is not None and autocast_depth() > self.depth


class _Current(threading.local):
    context: Context | None = None
    step: StepState | None = None
    tracer: Any = None
    """In the thread that records a trace."""


class _Traced:
    """The autocast depth of a pass under `torch.compile`, which cannot trace `current`."""

    depth = 0


current, traced = _Current(), _Traced()


@contextmanager
def stepping(step: StepState) -> Iterator[None]:
    before, current.step = current.step, step
    try:
        yield
    finally:
        current.step = before


def in_own_autocast() -> bool:
    """Whether the model's code has chosen a precision for itself here."""
    if torch.compiler.is_compiling():
        return autocast_depth() > traced.depth
    return current.context is not None and current.context.in_own_autocast()


def is_checkpoint(pack: object) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"
