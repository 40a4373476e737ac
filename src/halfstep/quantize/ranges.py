"""Chooses each activation's INT8 range: by min-max, by percentile, or for the least error."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from halfstep.quantize.calibration_table import Range
from halfstep.quantize.statistics import (
    FoldedNetwork,
    Statistics,
    observing,
    rows_of,
    values_and_gradients,
)

_BINS = 1024
_TAIL = 1e-5
"""The share of the numbers that `percentile` leaves out at each end."""
_SHARES = 2 ** torch.arange(-1.5, 1.01, 0.25)
"""Of an extreme, where `least_error` tries to end the range."""
_SLACK = 0.15
"""The share by which the squared error may grow in exchange for room for unseen images."""


def min_max(statistics: Statistics) -> dict[str, Range]:
    return {name: each.extremes() for name, each in statistics.items()}


def percentile(
    folded: FoldedNetwork, inputs: Iterable[Tensor], scaled: Statistics
) -> dict[str, Range]:
    ranges = min_max(scaled)
    counts = {name: torch.zeros(_BINS).double() for name, (a, b) in ranges.items() if a < b}

    def count(name: str, x: Tensor) -> None:
        if name in counts:
            counts[name] += torch.histc(rows_of(x) / scaled[name].factors, _BINS, *ranges[name])

    with observing(folded, count):
        for x in inputs:
            count(next(iter(folded.graph.inputs)), x)
            folded(x)
    for name, each in counts.items():
        edges, below = torch.linspace(*ranges[name], _BINS + 1), each.cumsum(0) / each.sum()
        first, last = int((below <= _TAIL).sum()), int((below < 1 - _TAIL).sum())
        ranges[name] = min(float(edges[first]), 0.0), max(float(edges[last + 1]), 0.0)
    return ranges


def least_error(
    folded: FoldedNetwork,
    inputs: Iterable[Tensor],
    scaled: Statistics,
    halves: Sequence[Statistics],
    leaks: Mapping[str, tuple[str, float]],
) -> dict[str, Range]:
    """Weighs what clipping costs the model's results against what rounding does.

    A detector's late layers find things by their rare peaks, and new images have higher ones. So
    each input is clipped at the extremes of the half of the inputs that it is not in, and a range
    may come out wider than anything seen. `halves` are of the even and of the odd inputs. `leaks`
    gives the result and the slope of a ReLU or leaky ReLU that alone reads a value.
    """
    ranges = min_max(scaled)
    clipping = _clipping_errors(folded, inputs, halves)
    errors = {}
    for name in clipping.keys() - {result for result, _ in leaks.values()}:
        lows, highs = ranges[name][0] * _SHARES[:, None], ranges[name][1] * _SHARES
        result, slope = leaks.get(name, (None, 1.0))
        noise = scaled[name].sensitivity * (highs - lows * bool(slope)) ** 2
        noise += scaled[result].sensitivity * (highs - lows * slope) ** 2 if result else 0
        errors[name] = noise / (12 * 255**2) + clipping[name][0][:, None] + clipping[name][1]
        # An end that both halves reach is a limit, as of pixels or of a sigmoid.
        ends = zip(*(half[name].extremes(equalized=False) for half in halves), strict=True)
        for side, (one, other) in zip((errors[name], errors[name].T), ends, strict=True):
            if abs(one - other) <= 1e-4 * abs(one):
                side[_SHARES > 1] = torch.inf
    slack = _SLACK * sum(float(each.min()) for each in errors.values()) / max(len(errors), 1)
    room = _SHARES[:, None].log() + _SHARES.log()
    for name, each in errors.items():
        widest = room.masked_fill(each > each.min() + slack, -torch.inf).argmax()
        low, high = (float(_SHARES[at]) for at in divmod(int(widest), len(_SHARES)))
        ranges[name] = ranges[name][0] * low, ranges[name][1] * high
        # Equalisation gives both the same factors.
        if name in leaks and leaks[name][1] >= 0:
            ranges[leaks[name][0]] = ranges[name][0] * leaks[name][1], ranges[name][1]
    return ranges


def _clipping_errors(
    folded: FoldedNetwork, inputs: Iterable[Tensor], halves: Sequence[Statistics]
) -> dict[str, Tensor]:
    """(2, shares): the mean squared error of the results if a value is cut below, and above."""
    found: dict[str, list[Tensor]] = {}
    generator, bounds = torch.Generator().manual_seed(1), list(map(min_max, halves))
    for number, x in enumerate(inputs):
        other = 1 - number % 2
        values, gradients, _ = values_and_gradients(folded, x, generator)
        for name, gradient in gradients.items():
            rows, slopes, sides = rows_of(values[name]), rows_of(gradient), []
            for end in bounds[other][name]:
                limits = halves[other][name].factors * end
                beyond = rows > limits * _SHARES[0] if end >= 0 else rows < limits * _SHARES[0]
                where = (beyond & bool(end)).nonzero(as_tuple=True)
                limit = limits[where[1]]
                lost = (rows[where] / limit - _SHARES[:, None]).relu_()
                sides.append((lost @ (slopes[where] * limit)).square())
            found.setdefault(name, []).append(torch.stack(sides).nan_to_num())
    return {name: torch.stack(each).mean(0) for name, each in found.items()}
