"""A recipe's update rule, Darknet's or a Caffe solver's, as a PyTorch optimiser.

Darknet sums the gradient G over a batch of B images, and then does

    u = momentum * u - G - decay * B * w
    w = w + rate / B * u

which is PyTorch's SGD on the loss per image.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import exp, sqrt

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from halfstep.errors import HalfstepError
from halfstep.formats.model import layer_of
from halfstep.network.network import Network
from halfstep.optim.pure import unpacked
from halfstep.optim.solver import HISTORIES, SolverOptimizer
from halfstep.recipe import Drift, LayerTraining, Recipe, Solver
from halfstep.torch_compat import foreach_lerp_

_USUAL = LayerTraining()
History = Sequence[Mapping[str, Tensor]]
"""For each of the method's one or two histories, its tensors by their keys in the network."""
_SETTLING = 1000
"""Updates that follow the switch to the average, in which batch-norm statistics catch up."""
_AVERAGED_EVERY = 4
"""Neighbouring updates' weights are much alike, and each reading of them takes time."""
_AVERAGE_STARTS = 4
"""So many time constants before the end. Earlier weights would make up under 2% of the result."""


class UpdateRule:
    """Call `before` and `after` around each step of `optimizer`."""

    def __init__(self, network: nn.Module, recipe: Recipe, *, fused: bool) -> None:
        """Puts the network in training mode. `fused` is safe for FP32 parameters only."""
        self._network = network
        self._layers = recipe.layers
        self._barriers: dict[str, RemovableHandle] = {}
        self._idle: list[Tensor] = []
        self._clipped = [
            (weight, limit)
            for key, weight, layer in self._parameters()
            if (limit := layer.clip) is not None and _is_weight(network, key)
        ]
        network.train()
        for name, layer in recipe.layers.items():
            network.get_submodule(name).train(not layer.frozen)

        groups: dict[tuple[float, int, bool], list[Tensor]] = defaultdict(list)
        for key, parameter, layer in self._parameters():
            if layer.frozen or layer.first_update is None:
                parameter.requires_grad_(False)
            elif parameter.requires_grad:
                decays = recipe.update.decay_all or _is_weight(network, key)
                groups[layer.rate_factor, layer.first_update, decays].append(parameter)
        if not groups:
            raise HalfstepError(
                "the model has nothing to train: it has no weights, or they are all frozen. "
                "Remove `stopbackward` or `train_only_bn` from its last layers."
            )
        self._pace = [(factor, first) for factor, first, _ in groups]
        self.optimizer = _optimizer(
            [(parameters, decays) for (*_, decays), parameters in groups.items()], recipe, fused
        )

    def before(self, update: int, rate: float) -> bool:
        """Sets the rates and the gradient's barriers. Returns whether the barriers moved."""
        for group, (factor, first) in zip(self.optimizer.param_groups, self._pace, strict=True):
            group["lr"] = rate * factor if update >= first else 0.0
        blocked = {
            name
            for name, layer in self._layers.items()
            if layer.blocks_gradient_until is None or update <= layer.blocks_gradient_until
        }
        if blocked == self._barriers.keys():
            return False
        for barrier in self._barriers.values():
            barrier.remove()
        self._barriers = {
            name: self._network.get_submodule(name).register_forward_hook(_detach)
            for name in blocked
        }
        self._idle = [
            parameter
            for key, parameter, _ in self._parameters()
            if parameter.requires_grad and layer_of(key) in blocked
        ]
        return True

    def with_idle_weights(self, loss: Tensor) -> Tensor:
        """The same loss, giving blocked layers a zero gradient: they need one to decay."""
        return sum((weight[:0].sum() for weight in self._idle), loss)

    def after(self) -> None:
        for weight, limit in self._clipped:
            weight.detach().clamp_(-limit, limit)

    def _parameters(self) -> Iterator[tuple[str, Tensor, LayerTraining]]:
        for key, parameter in self._network.named_parameters():
            yield key, parameter, self._layers.get(layer_of(key), _USUAL)


def _is_weight(network: nn.Module, key: str) -> bool:
    """As opposed to a bias, a batch norm's scale or a shortcut's mixing term."""
    if not isinstance(network, Network):
        return network.get_parameter(key).dim() > 1
    return key.endswith(".weight") and not key.endswith("norm.weight")


def _detach(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.detach()


def _optimizer(
    groups: list[tuple[list[Tensor], bool]], recipe: Recipe, fused: bool
) -> torch.optim.Optimizer:
    update = recipe.update
    settings = [
        {"params": parameters, "weight_decay": update.decay if decays else 0.0}
        for parameters, decays in groups
    ]
    if update.rule == "adamw":
        return torch.optim.AdamW(settings, betas=update.betas, eps=update.eps, fused=fused or None)
    if update.rule == "adam":
        # Darknet's Adam sees the summed gradient, against which eps is B times smaller.
        eps = update.eps / recipe.batch
        return torch.optim.Adam(settings, betas=update.betas, eps=eps, fused=fused or None)
    sgd = torch.optim.SGD(settings, momentum=update.momentum, fused=fused or None)
    if fused and update.momentum:
        # The fused kernel leaves these uninitialised if its first step is skipped.
        for parameters, _ in groups:
            for parameter in parameters:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


class SolverRule:
    """A Caffe solver, with each tensor's multipliers. It has the methods of `UpdateRule`."""

    def __init__(self, network: nn.Module, recipe: Recipe, solver: Solver) -> None:
        """Puts the network in training mode."""
        network.train()
        self._solver, self._last = solver, recipe.iterations
        self._trained: dict[str, Tensor] = {}
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for key, tensor in network.named_parameters():  # A shared one comes once, as its owner's.
            rate, decay = recipe.multipliers.get(key, (1.0, 1.0))
            if tensor.requires_grad_(tensor.requires_grad and rate != 0).requires_grad:
                groups[rate, decay].append(tensor)
                self._trained[key] = tensor
        if not groups:
            raise HalfstepError(
                "the model has nothing to train: it has no weights, or all have lr_mult: 0. "
                "Raise lr_mult in the layers that should learn."
            )
        self._decay_factors = [decay for _, decay in groups]
        self.optimizer = SolverOptimizer(
            [{"params": tensors, "rate_factor": rate} for (rate, _), tensors in groups.items()],
            solver,
        )

    def before(self, update: int, rate: float) -> bool:
        solver, over = self._solver, min((update - 1) / max(self._last, 1), 1.0)
        momentum = _drifted(solver.momentum, solver.momentum_drift, over)
        if solver.momentum_cap is not None:
            momentum = min((1 - sqrt(rate) / 2) ** 2, solver.momentum_cap)
        decay = _drifted(solver.decay, solver.decay_drift, over)
        for group, factor in zip(self.optimizer.param_groups, self._decay_factors, strict=True):
            group.update(lr=rate, momentum=momentum, weight_decay=decay * factor, update=update)
        return False

    def with_idle_weights(self, loss: Tensor) -> Tensor:
        return loss

    def after(self) -> None:
        pass

    def history(self) -> History:
        """In FP32, for the tensors that have been updated."""
        states = {
            key: unpacked(self.optimizer.state.get(tensor, {}))
            for key, tensor in self._trained.items()
        }
        return [
            {key: state[name] for key, state in states.items() if name in state}
            for name in HISTORIES[self._solver.method]
        ]

    def load_history(self, history: History) -> None:
        names = HISTORIES[self._solver.method]
        for key, tensor in self._trained.items():
            self.optimizer.state[tensor] = {
                name: tensor.detach().float().clone().copy_(saved[key])
                for name, saved in zip(names, history, strict=True)
            }


def _drifted(start: float, drift: Drift | None, over: float) -> float:
    return start if drift is None else start + (drift.end - start) * over**drift.power


class WeightAverage:
    """A moving average of the weights over the later part of a run, which then replaces them.

    Darknet's does so a while before the end. `Recipe.average` has batch norm's statistics too, and
    does so with the last update.
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        if recipe.average:
            self._weights |= {key: x for key, x in model.named_buffers() if ".running_" in key}
        self.tensors: dict[str, Tensor] = {}
        """FP32 whatever the weights are: 16 bits would round every one of its steps away."""

    @torch.no_grad()
    def update(self, recipe: Recipe, update: int, stride: int = 1) -> None:
        """`stride` is how far the count moves with each update."""
        last, every, decay = recipe.iterations, 1, recipe.ema
        start, switch = last // 2, last - _SETTLING
        if span := recipe.average * last:
            start, switch, every = round(last - _AVERAGE_STARTS * span), last, _AVERAGED_EVERY
            decay = exp(-every / span)
        if not decay or update < start:
            return
        if not self.tensors:
            self.load(self._weights)
        elif update < switch and update % every < stride:
            latest = [self._weights[name].float() for name in self.tensors]
            foreach_lerp_(list(self.tensors.values()), latest, 1 - decay)
        elif switch <= update < switch + stride:
            for name, weight in self._weights.items():
                weight.copy_(self.tensors[name])

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = {
            name: torch.empty_like(self._weights[name], dtype=torch.float32).copy_(tensor.detach())
            for name, tensor in tensors.items()
        }
