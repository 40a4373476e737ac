"""Warm-up for a short run: batch norm's momentum, and the biases of fresh detection heads."""

import math
from math import prod

import torch
from torch import nn

from halfstep.errors import HalfstepError
from halfstep.ir.heads import AnchorFree, Yolo, heads_of
from halfstep.network.network import Network
from halfstep.training.parallel import Shard

_EARLY_MOMENTUM = 0.1
_EARLY_PASSES = 500
_OBJECT_SHARE = 0.01
_WEIGHT_FACTOR = 0.1


class MomentumWarmup:
    """Starts batch norm's momentum high, which has no effect on what is learned.

    At Darknet's 0.01 the statistics are of much earlier weights, and a short run evaluates badly.
    It moves in two jumps and not smoothly, because a captured graph holds it fixed.
    """

    def __init__(self, network: Network, shard: Shard) -> None:
        _check_batch_size(network, shard.smallest_pass)
        self._norms = [
            (norm, norm.momentum or 0.0, name in network.fresh)
            for name, layer in network.named_children()
            for norm in layer.modules()
            if isinstance(norm, nn.BatchNorm2d)
        ]
        self._last_early = _EARLY_PASSES // shard.passes
        self._stage: tuple[bool, bool] | None = None

    def before(self, update: int) -> bool:
        """Sets the momentum for an update. Returns whether it changed."""
        first, early = stage = update == 1, update <= self._last_early
        if stage == self._stage or not self._norms:
            return False
        self._stage = stage
        for norm, momentum, fresh in self._norms:
            # A fresh layer's statistics are a guess, which the first batch replaces outright.
            norm.momentum = 1.0 if first and fresh else max(momentum, _EARLY_MOMENTUM * early)
        return True


def _check_batch_size(network: Network, images: int) -> None:
    """Refuses passes of `images` that would leave a batch norm one value to take a variance of."""
    shapes = network.graph.shapes()
    for name, layer in network.named_children():
        learns = any(isinstance(part, nn.BatchNorm2d) and part.training for part in layer.modules())
        if learns and images * prod(shapes[name][1:]) == 1:
            raise HalfstepError(
                f"layer {name}: its batch norm would see one value in a pass of one image. "
                "Use a larger batch or fewer subdivisions."
            )


@torch.no_grad()
def init_detection_heads(network: Network) -> None:
    """Makes each fresh head start by predicting its anchors, and an object in few of them.

    A random `[yolo]` head sees an object in every second slot. Those all push the same way, which
    can wreck a pretrained body unless the burn-in is as long as Darknet's.
    """
    parameters = dict(network.named_parameters())
    for node, head in heads_of(network.graph):
        layer = node.inputs[0]
        bias = parameters.get(f"{layer}.conv.bias")
        if layer not in network.fresh or bias is None:
            continue
        if isinstance(head, AnchorFree):
            scores = bias[4:]
        elif isinstance(head, Yolo) and not head.new_coords:
            scores = bias.view(len(head.mask), -1)[:, -head.classes - 1]
        else:  # These multiply Δ by the logistic's slope, so they would hardly leave such a start.
            continue
        parameters[f"{layer}.conv.weight"].mul_(_WEIGHT_FACTOR)
        scores.fill_(math.log(_OBJECT_SHARE / (1 - _OBJECT_SHARE)))
