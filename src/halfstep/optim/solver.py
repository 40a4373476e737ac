"""Update rules that keep the learning rate inside the momentum, as Caffe's solvers do.

PyTorch's SGD has h = μ·h + g and w -= r·h. Here h = μ·h + r·g and w -= h, so that after a cut in
the rate the earlier, larger steps fade out instead of shrinking at once.
"""

from collections.abc import Iterable
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.recipe import Larc, Method, Solver

HISTORIES: dict[Method, tuple[str, ...]] = {
    "sgd": ("momentum_buffer",),
    "nesterov": ("momentum_buffer",),
    "adagrad": ("sum",),
    "rmsprop": ("square_avg",),
    "adadelta": ("square_avg", "acc_delta"),
    "adam": ("exp_avg", "exp_avg_sq"),
}
"""Each method's state, under PyTorch's names: they tell `pure` which of it holds squares."""

Group = dict[str, Any]


class SolverOptimizer(Optimizer):
    """A group's `lr`, `momentum`, `weight_decay` and `update` may change between steps.

    `update` is the step's number, from 1. `rate_factor` multiplies `lr`, unless LARC replaces it.
    """

    def __init__(self, groups: Iterable[Group], solver: Solver) -> None:
        defaults = {"lr": 0.0, "momentum": solver.momentum, "weight_decay": solver.decay}
        super().__init__(groups, {**defaults, "rate_factor": 1.0, "update": 1})
        self.solver = solver

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        solver, state, decay = self.solver, self.state[weight], group["weight_decay"]
        for name in HISTORIES[solver.method]:
            if name not in state:
                state[name] = torch.zeros_like(weight)
        rate = group["lr"] * group["rate_factor"]
        if solver.larc:
            rate = _larc_rate(solver.larc, weight, gradient, state, group)
        if decay and solver.regularization == "decoupled":
            weight.mul_(1 - rate * decay)
        elif decay:
            pull = weight.sign() if solver.regularization == "l1" else weight
            gradient = gradient.add(pull, alpha=decay)
        history = [state[name] for name in HISTORIES[solver.method]]
        weight.sub_(_change(solver, gradient, history, rate, group))


def _change(solver: Solver, g: Tensor, history: list[Tensor], rate: Any, group: Group) -> Tensor:
    """What to take off the weight. Moves the history on."""
    momentum, kept, delta = group["momentum"], solver.square_decay, solver.delta
    first, second = history[0], history[-1]
    match solver.method:
        case "sgd":
            return first.mul_(momentum).add_(g * rate)
        case "nesterov":
            step = g * rate
            return step.add_(first.mul_(momentum).add_(step), alpha=momentum)
        case "adagrad":
            return rate * g / (first.addcmul_(g, g).sqrt() + delta)
        case "rmsprop":
            return rate * g / (first.lerp_(g.square(), 1 - kept).sqrt() + delta)
        case "adadelta":
            first.lerp_(g.square(), 1 - momentum)
            step = g * ((second + delta) / (first + delta)).sqrt()
            second.lerp_(step.square(), 1 - momentum)
            return rate * step
        case "adam":
            first.lerp_(g, 1 - momentum)
            second.lerp_(g.square(), 1 - kept)
            # Unlike PyTorch's, delta joins the root before that is corrected for its start at 0.
            correction = sqrt(1 - kept ** group["update"]) / (1 - momentum ** group["update"])
            return rate * correction * first / (second.sqrt() + delta)


def _larc_rate(larc: Larc, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> Tensor:
    size, slope = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(gradient)
    ratio = (1 - group["momentum"]) * larc.eta * size / slope
    local = torch.where((size > 0) & (slope > 0), ratio, 1.0)
    if larc.turbo:
        history = state["momentum_buffer"]
        cosine = (gradient * history).sum() / (slope * torch.linalg.vector_norm(history))
        state["agreement"] = 0.95 * state.get("agreement", 0.0) + 0.05 * cosine.nan_to_num(0, 0, 0)
        local = local - 0.9 * state["agreement"]
    return local.clamp(max=group["lr"]) if larc.clip else local * group["lr"]
