"""Per-channel statistics of each activation, and the results' sensitivity to errors in it.

A small error δ moves the results by J·δ. For a random r, (r·J·δ)² is on average the square of that
distance, and one backward pass gives r·J for all values at once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from halfstep.detection.decode import HeadInputs, candidates
from halfstep.detection.ssd_boxes import Predictions, column_of
from halfstep.errors import HalfstepError
from halfstep.ir import ops
from halfstep.ir.graph import Graph
from halfstep.ir.heads import heads_of
from halfstep.quantize.calibration_table import Range
from halfstep.quantize.rounding import CLAMPS

_PLAUSIBLE = 0.005
"""The least score of a box that counts towards AP."""
_SMALLEST_BOX = 0.01
_WEIGHED = 16
"""The inputs that also get a backward pass."""


class FoldedNetwork(Protocol):
    """A graph as a module, with batch norm folded, in FP32 and on the CPU."""

    @property
    def graph(self) -> Graph: ...

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]: ...

    def get_submodule(self, target: str) -> nn.Module: ...

    def state_dict(self) -> dict[str, Any]: ...


@contextmanager
def observing(folded: FoldedNetwork, observer: Callable[[str, Tensor], object]) -> Iterator[None]:
    """Shows each layer's output, and as `LAYER.sums` what its own activation reads."""

    def show(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        observer(name, output)

    def show_sum(name: str, _: nn.Module, terms: tuple[Tensor, ...]) -> None:
        if len(terms) == 2 and terms[0].shape == terms[1].shape:
            observer(name, terms[0] + terms[1])

    with ExitStack() as hooks:
        for node in folded.graph.nodes:
            layer, op, sums = folded.get_submodule(node.name), node.op, f"{node.name}.sums"
            hooks.enter_context(layer.register_forward_hook(partial(show, node.name)))
            if not isinstance(op, ops.Conv | ops.Linear | ops.Add):
                continue
            if op.activation.function in CLAMPS:
                continue
            if isinstance(op, ops.Add):
                hooks.enter_context(layer.register_forward_pre_hook(partial(show_sum, sums)))
            else:
                product = layer.get_submodule(op.kind.lower())
                hooks.enter_context(product.register_forward_hook(partial(show, sums)))
        yield


def values_and_gradients(
    folded: FoldedNetwork, x: Tensor, generator: torch.Generator
) -> tuple[dict[str, Tensor], dict[str, Tensor], float]:
    """Every value, r·J for those that the results depend on, and the results' squared norm."""
    values: dict[str, Tensor] = {}
    with observing(folded, values.__setitem__), torch.enable_grad():
        values[next(iter(folded.graph.inputs))] = x = x.detach().requires_grad_()
        results, size = _results(folded, x, values)
        probe = results @ torch.randn(len(results), generator=generator)
    live = {name: value for name, value in values.items() if value.requires_grad}
    found = torch.autograd.grad(probe, list(live.values()), allow_unused=True)
    gradients = {name: each for name, each in zip(live, found, strict=True) if each is not None}
    return {name: value.detach() for name, value in values.items()}, gradients, size


def _results(folded: FoldedNetwork, x: Tensor, values: dict[str, Tensor]) -> tuple[Tensor, float]:
    """A classifier's logits. For a detector, the roots of its scores, and its boxes by score."""
    graph, outputs = folded.graph, folded(x)
    if not (heads := heads_of(graph)):
        flat = torch.cat([values[_before_softmax(graph, name)].flatten() for name in graph.outputs])
        return flat, float(flat.detach().square().sum())
    size, parts, total = (x.shape[2], x.shape[3]), [], 0.0
    raws = HeadInputs(graph)(dict(zip(graph.outputs, outputs, strict=True)), size)
    for (_, head), raw in zip(heads, raws, strict=True):
        if isinstance(raw, Predictions):
            scores = raw.probabilities()[0][:, column_of(raw.head, torch.arange(head.classes))]
            boxes = raw.offsets[0].mean(1) * (raw.priors[1] if raw.head.use_variances else 1)
        else:
            found = candidates(head, raw, size, _PLAUSIBLE)
            sides = found.boxes[:, 2:].detach().abs().clamp(min=_SMALLEST_BOX)
            scores, boxes = found.scores, found.boxes / sides.tile(2)
        roots = scores.clamp(min=_PLAUSIBLE).sqrt() - _PLAUSIBLE**0.5
        parts += [roots.flatten(), (boxes * roots.detach().amax(1, keepdim=True)).flatten()]
        total += float(roots.detach().square().sum())
    return torch.cat(parts), total


def _before_softmax(graph: Graph, name: str) -> str:
    """Probabilities near 1 hide any error that is too small to flip them."""
    for node in reversed(graph.nodes):
        if node.name == name and (isinstance(node.op, ops.Softmax) or node.op.passes_through):
            name = node.inputs[0]
    return name


@dataclass(frozen=True)
class ChannelStatistics:
    lows: Tensor
    """(inputs, channels)"""
    highs: Tensor
    mean: Tensor
    weight: Tensor
    """What noise of variance 1 in the channel adds to the squared error of one input's results."""
    factors: Tensor
    """What equalisation divides each channel by."""

    def of(self, inputs: slice) -> "ChannelStatistics":
        return replace(self, lows=self.lows[inputs], highs=self.highs[inputs])

    def extremes(self, equalized: bool = True) -> Range:
        """Of the whole value. They include zero."""
        factors = self.factors if equalized else 1.0
        low, high = (self.lows / factors).min(), (self.highs / factors).max()
        return min(float(low), 0.0), max(float(high), 0.0)

    @property
    def sensitivity(self) -> float:
        """`weight`, for noise in all channels of the equalised value."""
        return float(self.weight @ self.factors.square())


Statistics = Mapping[str, ChannelStatistics]


def channel_statistics(folded: FoldedNetwork, inputs: Iterable[Tensor]) -> Statistics:
    seen: dict[str, list[Tensor]] = {}
    weights: dict[str, list[Tensor]] = {}

    def measure(name: str, x: Tensor) -> None:
        rows = rows_of(x)
        seen.setdefault(name, []).append(torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)]))

    generator = torch.Generator().manual_seed(0)
    for number, x in enumerate(inputs):
        if number >= _WEIGHED:
            with observing(folded, measure):
                measure(next(iter(folded.graph.inputs)), x)
                folded(x)
            continue
        values, gradients, _ = values_and_gradients(folded, x, generator)
        for name, value in values.items():
            measure(name, value)
        for name, gradient in gradients.items():
            weights.setdefault(name, []).append(rows_of(gradient).square().sum(0))

    found = {}
    for name, each in seen.items():
        lows, highs, means = torch.stack(each).unbind(1)
        if not means.isfinite().all():
            raise HalfstepError(
                f"layer {name.removesuffix('.sums')} gives NaN or infinity on the calibration "
                "images, in FP32 too. Check the weights, and how the images are prepared."
            )
        ones = torch.ones_like(means[0])
        weight = torch.stack(weights.get(name, [0 * ones])).mean(0)
        found[name] = ChannelStatistics(lows, highs, means.mean(0), weight.nan_to_num(), ones)
    return found


def rows_of(x: Tensor) -> Tensor:
    """(positions, channels)"""
    return x.movedim(1, -1).reshape(-1, x.shape[1]) if x.dim() > 1 else x.reshape(-1, 1)
