"""The training loss of a classifier or a detector, read from the last layers of its graph.

Darknet prints a cost and propagates a Δ that is not that cost's gradient. A loss here has the
cost as its value and minus Δ as its gradient. Everything is computed in FP32.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from halfstep.detection.aligned_loss import aligned_loss
from halfstep.detection.decode import HeadInputs
from halfstep.detection.loss import head_loss
from halfstep.detection.ssd_loss import why_untrainable
from halfstep.errors import HalfstepError, warn
from halfstep.ir.classes import class_count
from halfstep.ir.decoded import DecodedBoxes
from halfstep.ir.graph import Graph, describe
from halfstep.ir.heads import AnchorFree, Grid, heads_of
from halfstep.ir.losses import Criterion, targets_of
from halfstep.ir.ops import Cost, Softmax
from halfstep.ir.ssd import Ssd
from halfstep.network.losses import measure

_MASKED = -1234
"""The target that a `masked` cost ignores."""


@dataclass(frozen=True)
class LossOutput:
    """The loss and metrics of one pass."""

    loss: Tensor
    """Summed over the images and over the loss's terms."""
    correct: Tensor | None = None
    """How many images a classifier got right, as an integer."""
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The values of the graph's own losses and scores, by node."""


class Loss(Protocol):
    nodes: tuple[str, ...]
    """The nodes whose values it is called with."""
    terms: int
    """The layers that have a cost. The loss that Darknet prints is their mean."""
    classes: int

    def __call__(
        self, values: Sequence[Tensor], targets: Tensor, input_size: tuple[int, int], seen: int
    ) -> LossOutput: ...


def loss_of(graph: Graph, losses: Mapping[str, float] | None = None) -> Loss:
    """`losses` are those of `Recipe.losses`."""
    if not heads_of(graph):
        return WeightedLosses(graph, losses) if losses else ClassificationLoss(graph)
    if losses:
        warn(f"only the detection head is trained, not the loss of {', '.join(losses)}.")
    if all(isinstance(head, AnchorFree) for _, head in heads_of(graph)):
        return AnchorFreeLoss(graph)
    return DetectionLoss(graph)


class AnchorFreeLoss:
    """One term for all heads, which compete for each object. Its gradient is the true one."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.terms, self.classes = HeadInputs(graph).nodes, 1, class_count(graph)

    def __call__(
        self, values: Sequence[Tensor], targets: Tensor, input_size: tuple[int, int], seen: int
    ) -> LossOutput:
        return LossOutput(aligned_loss(values, targets))


class WeightedLosses:
    """The sum of the nodes that the model marks as losses. Its gradient is the true one."""

    def __init__(self, graph: Graph, weights: Mapping[str, float]) -> None:
        measures = [node for node in graph.nodes if isinstance(node.op, Criterion)]
        self._weights = weights
        self._outputs = GraphOutputs(graph, [*weights, *(node.name for node in measures)])
        self.nodes, self.terms, self.classes = self._outputs.nodes, 1, class_count(graph)

    def __call__(
        self, values: Sequence[Tensor], targets: Tensor, input_size: tuple[int, int], seen: int
    ) -> LossOutput:
        found = self._outputs(values, targets)
        first, *others = (weight * found[name].sum() for name, weight in self._weights.items())
        measures = {name: value.detach() for name, value in found.items()}
        return LossOutput(sum(others, first) * len(targets), outputs=measures)


class DetectionLoss:
    def __init__(self, graph: Graph) -> None:
        found = heads_of(graph)
        for node, head in found:
            if isinstance(head, DecodedBoxes):
                raise HalfstepError(
                    f"layer {node.name}: an exported detector can be run but not trained. Train "
                    "the model that it was exported from."
                )
            if isinstance(head, Grid):
                raise HalfstepError(
                    f"layer {node.name}: YOLOv1's [detection] head can be run but not trained. "
                    "Train a model with a [region] or [yolo] head."
                )
            if isinstance(head, Ssd) and (problem := why_untrainable(head)):
                raise HalfstepError(f"layer {node.name} cannot be trained: {problem}")
        self._heads = [head for _, head in found]
        self._inputs = HeadInputs(graph)
        self.nodes = self._inputs.nodes
        self.terms = len(found)
        self.classes = self._heads[-1].classes

    def __call__(
        self, values: Sequence[Tensor], targets: Tensor, input_size: tuple[int, int], seen: int
    ) -> LossOutput:
        raws = self._inputs(dict(zip(self.nodes, values, strict=True)), input_size)
        first, *others = (
            head_loss(head, raw, targets, input_size, seen)
            for head, raw in zip(self._heads, raws, strict=True)
        )
        return LossOutput(sum(others, first))


class ClassificationLoss:
    """A softmax, cost layers, or a softmax and then cost layers, at the end of the graph."""

    def __init__(self, graph: Graph) -> None:
        nodes = {node.name: node for node in graph.nodes}
        name = graph.nodes[-1].name
        self._costs: list[Cost] = []
        self._softmax: Softmax | None = None
        while name in nodes and isinstance(op := nodes[name].op, Cost | Softmax):
            if isinstance(op, Softmax) and op.axis is not None:
                break
            name = nodes[name].inputs[0]
            if isinstance(op, Softmax):
                self._softmax = op
                break
            self._costs.append(op)
        self.nodes: tuple[str, ...] = (name,)
        self.terms = len(self._costs) + (self._softmax is not None)
        self.classes = prod(graph.shapes()[name])
        if not self.terms:
            raise HalfstepError(
                f"layer {name}: the network ends in a {nodes[name].op.kind} layer, which has no "
                "loss to train on. End it with [softmax], [cost], [region] or [yolo]."
            )

    def __call__(
        self, values: Sequence[Tensor], targets: Tensor, input_size: tuple[int, int], seen: int
    ) -> LossOutput:
        raw = values[0].flatten(1)
        targets = targets.to(raw.device, non_blocking=True)
        output = raw.detach()
        correct = (output.argmax(1) == targets.argmax(1)).sum()
        terms = []
        if self._softmax:
            output, cost = _softmax_cost(self._softmax, output, targets)
            terms.append((cost, targets - output))
        # Darknet's softmax hands on the Δ of a cost layer as it is, without a derivative.
        terms += [_distance(op, output, targets) for op in self._costs]
        cost, delta = terms[0]
        for more_cost, more_delta in terms[1:]:
            cost, delta = cost + more_cost, delta + more_delta
        pull = (raw * delta).sum()
        # The bracket is zero, or NaN after an overflow, and its gradient is minus Δ.
        return LossOutput(cost + (pull.detach() - pull), correct)


def _softmax_cost(op: Softmax, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities, and -Σ ln p over every target that is not zero, whatever its weight."""
    if op.temperature != 1:
        logits = logits / op.temperature
    log_p = logits.unflatten(1, (op.groups, -1)).log_softmax(2).flatten(1)
    return log_p.exp(), -(log_p * (targets != 0)).sum()


def _distance(op: Cost, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The cost and the Δ of a cost layer."""
    error = targets - output
    if op.form == "masked":
        error = error.masked_fill(targets == _MASKED, 0)
    if op.form == "smooth":
        cost = torch.where(error.abs() < 1, error.square(), 2 * error.abs() - 1)
        return cost.sum(), op.scale * error.clamp(-1, 1)
    return error.square().sum(), op.scale * error


class GraphOutputs:
    """The losses and scores that a graph holds as nodes, computed from a batch's targets.

    The network runs only up to their inputs, so it may be a captured graph or an engine.
    """

    def __init__(self, graph: Graph, names: Iterable[str]) -> None:
        """`names` are the nodes to give the values of."""
        by_name, targets = {node.name: node for node in graph.nodes}, targets_of(graph)
        self._wanted = [by_name[name] for name in dict.fromkeys(names)]
        needed = [
            source
            for node in self._wanted
            for source in (node.inputs if isinstance(node.op, Criterion) else [node.name])
        ]
        self.nodes = tuple(name for name in dict.fromkeys(needed) if name not in targets)
        """What the network has to compute."""
        self._targets = {name: graph.inputs[name] for name in needed if name in targets}

        images = next(iter(graph.inputs))
        others = {name for node in graph.needed_for(self.nodes) for name in node.inputs}
        if extra := sorted(others.intersection(graph.inputs) - {images}):
            raise HalfstepError(
                f"the network computes on {extra[0]!r} as well as {images!r}, and a data set "
                "gives one image and one label. Train it from Python, with halfstep.prepare."
            )

    def __call__(self, values: Sequence[Tensor], targets: Tensor) -> dict[str, Tensor]:
        """`targets` has a row for each sample: class probabilities, or the values to reach."""
        known = dict(zip(self.nodes, values, strict=True))
        targets = targets.to(values[0].device, non_blocking=True)
        for name, shape in self._targets.items():
            if prod(shape) not in (1, targets.shape[1]):
                raise HalfstepError(
                    f"the network wants {describe(shape)} values of {name!r} for each image, and "
                    "the data set gives a class. Train it from Python, with halfstep.prepare."
                )
            known[name] = targets.argmax(1) if prod(shape) < targets.shape[1] else targets
        return {
            node.name: measure(node.op, *(known[name] for name in node.inputs))
            if isinstance(node.op, Criterion)
            else known[node.name]
            for node in self._wanted
        }
