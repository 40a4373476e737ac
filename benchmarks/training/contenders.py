"""Each way to take a training step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import halfstep
from benchmarks.training.models import Task

HALFSTEP = ("loop", "step")
"""`prepare(model)` in a plain loop, and `prepare(model, optimizer).step`."""
RIVALS = ("autocast", "compile")


@dataclass(frozen=True)
class Training:
    model: nn.Module
    step: Callable[[], float]
    """A whole step with the optimiser. It returns the loss."""


def training(contender: str, job: Task, model: nn.Module) -> Training:
    """`model` is a copy of the task's. `contender` may also be "fp32"."""
    # So low a rate that every step does the same work.
    optimizer = torch.optim.SGD(model.parameters(), 1e-8, 0.9, weight_decay=5e-4, fused=True)
    if contender == "step":
        stepper = halfstep.prepare(model, optimizer, "auto")
        return Training(model, lambda: stepper.step(lambda: job.loss(model, job.images)).loss)
    if contender == "loop":
        halfstep.prepare(model)
    call = torch.compile(model, dynamic=False) if contender == "compile" else model

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=contender == "autocast"):
            loss = job.loss(call, job.images)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Training(model, step)
