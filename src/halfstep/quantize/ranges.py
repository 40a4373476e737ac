"""From the histogram of a value to the range that its 256 levels cover."""

from typing import Literal

import torch
from torch import Tensor

from halfstep.formats.onnx.calibration import Range
from halfstep.graph.ops import Activation
from halfstep.network.activations import activate

Method = Literal["least-error", "percentile", "min-max"]
METHODS: tuple[Method, ...] = ("least-error", "percentile", "min-max")

BINS = 1024
_TAIL = 1e-5
"""The share of the numbers that `percentile` leaves out at each end."""
_SHARES = torch.logspace(0, -1.5, 48)
"""Of an extreme, where `least-error` tries to cut."""
_CLIPPING = 1.0


def range_of(counts: Tensor, extremes: Range, after: Activation, method: Method) -> Range:
    """`counts` span `extremes`. `after` is the activation that alone reads the value."""
    low, high = extremes
    centres = low + (torch.arange(BINS) + 0.5) * ((high - low) / BINS)
    if method == "percentile":
        below = counts.double().cumsum(0) / counts.sum()
        ends = torch.searchsorted(below, torch.tensor([_TAIL, 1 - _TAIL]).double())
        half = (high - low) / BINS / 2
        low, high = float(centres[ends[0]]) - half, float(centres[ends[1]]) + half
    elif method == "least-error":
        low, high = _least_error(counts, centres, extremes, after)
    if after.function in ("relu", "relu6"):
        return 0.0, min(high, 6.0) if after.function == "relu6" else high
    return min(low, 0.0), max(high, 0.0)


def _least_error(counts: Tensor, centres: Tensor, extremes: Range, after: Activation) -> Range:
    """Clipping against rounding, both as the activation passes them on.

    A leaky ReLU shrinks an error below zero tenfold, so most of that side can be given up.
    """

    def passed(x: Tensor) -> Tensor:
        return activate(x[..., None], after)[..., 0]

    lows, highs = min(extremes[0], 0) * _SHARES, max(extremes[1], 0) * _SHARES
    exact, width = passed(centres), (extremes[1] - extremes[0]) / BINS
    slopes = (passed(centres + width / 2) - passed(centres - width / 2)) / width
    below = (passed(centres.maximum(lows[:, None])) - exact).square() @ counts
    above = (passed(centres.minimum(highs[:, None])) - exact).square() @ counts
    # Zero is on every grid, and after a ReLU it is most of the numbers.
    rounded = (slopes.square() * (centres.abs() > width)) @ counts
    steps = (highs - lows[:, None]) / 255
    errors = _CLIPPING * (below[:, None] + above) + rounded * steps.square() / 12
    row, column = divmod(int(errors.argmin()), len(_SHARES))
    return float(lows[row]), float(highs[column])
