"""The page's charts, and the axes that they share with Darknet's chart.png.

A plotting library would cost many times the whole page, which training rewrites as it goes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal

from halfstep.report.analysis import STEPS, Analysis
from halfstep.report.formatting import duration, number, share, size
from halfstep.report.history import History
from halfstep.report.layers import FP16_LARGEST, LayerStats, PassStats, ValueRange
from halfstep.report.meters import StepBucket

_TICKS = 5
_Point = tuple[float, float]
_Bar = tuple[LayerStats, PassStats, ValueRange]
_WIDE = 20
"""A loss that spans this factor is drawn on a logarithmic axis."""
_SMALLEST, _LARGEST = 1e-100, 1e100
"""An axis's arithmetic stays finite between these."""
_MOST_NAMES = 8


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        """In percent of the axis's length, and never beyond its ends."""
        points = (min(max(value, self.low), self.high), self.low, self.high)
        at, low, high = map(math.log, points) if self.logarithmic else points
        return round(100 * (at - low) / (high - low), 2)


RANGE_AXIS = Axis(
    1e-11, 1e8, {10.0**power: f"1e{power}" if power else "1" for power in range(-9, 7, 3)}, True
)
"""The same for every run, so that they can be compared by eye."""


def linear(
    values: Iterable[float],
    label: Callable[[float], str] = number,
    *,
    snug: bool = False,
    steps: int = _TICKS,
) -> Axis:
    """It includes zero. A snug one counts in whole numbers, and ends at the largest value."""
    values = [0.0, *values]
    low, high = min(values), max(values)
    high = high if high > low else low + 1
    rough = (high - low) / steps
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    step = max(step, 1) if snug else step
    first, last = math.floor(low / step), (math.floor if snug else math.ceil)(high / step)
    ticks = {at * step: label(at * step) for at in range(first, last + 1)}
    return Axis(first * step, max(high, last * step), ticks)


def logarithmic(
    values: Iterable[float], label: Callable[[float], str] = number, *, base: float = 10.0
) -> Axis:
    """For positive values. It has a little room at each end."""
    powers = [math.log(value, base) for value in values]
    room = max(max(powers) - min(powers), 2) / 20
    low, high = min(powers) - room, max(powers) + room
    stride = math.ceil((high - low) / _TICKS)
    marks = [base**power for power in range(math.ceil(low), math.ceil(high), stride)]
    if base == 10 and high - low < 2.5:
        marks = [mark * factor for mark in marks for factor in (0.2, 0.5, 1, 2, 5)]
    low, high = base**low, base**high
    return Axis(low, high, {mark: label(mark) for mark in marks if low <= mark <= high}, True)


@dataclass(frozen=True)
class Curve:
    run: int
    points: list[_Point]
    band: list[_Point] = field(default_factory=list)
    """The outline of the single steps that the points average."""
    name: str = ""
    """If it is not a run's. `run` then only picks its colour."""
    marked: _Point | None = None


@dataclass(frozen=True)
class LineChart:
    title: str
    note: str
    x: Axis
    y: Axis
    curves: list[Curve]
    label: Callable[[float], str] = number
    dots: bool = False

    def path(self, points: list[_Point]) -> str:
        """In a square of 100, with y downwards."""
        return " ".join(f"{self.x(x):g},{100 - self.y(y):.2f}" for x, y in points)


def charts_of(runs: Sequence[History]) -> Iterator[LineChart]:
    """Those that have something to show."""
    x = linear([max(run.iteration for run in runs)], snug=True)

    def curves(value: Callable[[StepBucket], float | None]) -> list[Curve]:
        found = (Curve(at, _points(run, value)) for at, run in enumerate(runs))
        return [curve for curve in found if curve.points]

    if losses := curves(lambda bucket: bucket.loss):
        yield _loss_chart(x, losses, runs)
    yield from _score_charts(x, runs)
    if speeds := curves(lambda bucket: bucket.images_per_second or None):
        yield LineChart("Throughput", "images a second", x, linear(_values(speeds)), speeds)
    if scales := curves(lambda bucket: max(bucket.lowest_scale, _SMALLEST)):
        note = "not needed: it stays at 1" if set(_values(scales)) == {1} else "on the gradients"
        yield LineChart("Loss scale", note, x, logarithmic(_values(scales), base=2), scales)
    if rates := curves(lambda bucket: bucket.rate):
        yield LineChart("Learning rate", "", x, linear(_values(rates)), rates)
    if any(_values(sent := curves(lambda bucket: bucket.sent / bucket.steps))):
        yield LineChart(
            "Bytes sent", "by a process in a step", x, linear(_values(sent), size), sent, size
        )
    if any(_values(waits := curves(lambda bucket: bucket.network / bucket.steps))):
        yield LineChart(
            "Network wait", "in a step", x, linear(_values(waits), duration), waits, duration
        )


def _loss_chart(x: Axis, means: list[Curve], runs: Sequence[History]) -> LineChart:
    values, curves = _values(means), []
    for mean in means:
        upper = _points(runs[mean.run], lambda bucket: bucket.highest_loss)
        lower = _points(runs[mean.run], lambda bucket: bucket.lowest_loss)
        curves.append(Curve(mean.run, mean.points, [] if upper == lower else upper + lower[::-1]))
    if min(values) > 0 and max(values) > _WIDE * min(values):
        return LineChart("Training loss", "per image, logarithmic", x, logarithmic(values), curves)
    return LineChart("Training loss", "per image", x, linear(values), curves)


def _score_charts(x: Axis, runs: Sequence[History]) -> Iterator[LineChart]:
    for measure in dict.fromkeys(score.measure for run in runs for score in run.scores):
        found = (
            Curve(at, [(s.iteration, s.value) for s in run.scores if s.measure == measure])
            for at, run in enumerate(runs)
        )
        curves = [curve for curve in found if curve.points]
        y = linear([1.0], "{:.0%}".format)
        kinds = dict.fromkeys(runs[curve.run].settings.eval_set.kind for curve in curves)
        note = f"on {next(iter(kinds))}" if len(kinds) == 1 else "on training images in some runs"
        yield LineChart(measure, note, x, y, curves, "{:.2%}".format, dots=True)


def analysis_charts(analysis: Analysis) -> Iterator[LineChart]:
    unit = linear([1.0])
    if shown := analysis.commonest_curves():
        curves = [
            Curve(at, _by_recall(each.precision), name=analysis.name(each.class_id))
            for at, each in enumerate(shown)
        ]
        note = "of each class" + ("" if analysis.has_boxes else " against the rest")
        if len(shown) < len(analysis.curves):
            note += f", for the commonest {len(shown)} of {len(analysis.curves)}"
        yield LineChart("Precision by recall", note, unit, unit, curves)
    if (table := analysis.by_threshold) and analysis.best_threshold is not None:
        # Where no box is left, there is no precision.
        given = [row for row in zip(*astuple(table), strict=False) if row[2]]
        precision, recall, f1 = ([(row[0], row[at]) for row in given] for at in (1, 2, 3))
        best = analysis.best_threshold, analysis.best_f1 or 0.0
        curves = [
            Curve(0, f1, name=f"F1, best at {analysis.best_threshold:g}", marked=best),
            Curve(1, precision, name="precision"),
            Curve(2, recall, name="recall"),
        ]
        yield LineChart("By threshold", "all classes together", unit, unit, curves)


def _by_recall(precisions: list[float]) -> list[_Point]:
    """It drops to 0 at the highest recall that is reached."""
    points = [(step / STEPS, value) for step, value in enumerate(precisions) if value]
    return points if len(points) > STEPS else [*points, (points[-1][0] if points else 0, 0)]


def _points(run: History, value: Callable[[StepBucket], float | None]) -> list[_Point]:
    pairs = ((bucket.last, value(bucket)) for bucket in run.steps.buckets)
    return [
        (x, min(max(y, -_LARGEST), _LARGEST) if abs(y) >= _SMALLEST else 0.0)
        for x, y in pairs
        if y is not None and math.isfinite(y)
    ]


def _values(curves: list[Curve]) -> list[float]:
    return [y for curve in curves for _, y in curve.points]


@dataclass(frozen=True)
class RangeChart:
    title: str
    bars: list[_Bar]
    remark: str

    def named(self) -> dict[int, str]:
        """As many of the layers' names as fit under the chart, by position."""
        longest = max(len(layer.name) for layer, *_ in self.bars)
        room = _MOST_NAMES * 2 if longest < 3 else _MOST_NAMES if longest < 6 else 4
        stride = -(-len(self.bars) // room)
        return {at: layer.name for at, (layer, *_) in enumerate(self.bars) if at % stride == 0}


def range_charts(run: History) -> list[RangeChart]:
    scale = run.layers.audited_scale
    titles: dict[Literal["forward", "backward"], str] = {
        "forward": "Activations",
        "backward": "Gradients" + ("" if scale == 1 else f" × loss scale {number(scale)}"),
    }
    charts = []
    for direction, title in titles.items():
        sides = [(layer, getattr(layer, direction)) for layer in run.layers.by_name.values()]
        if bars := [(layer, side, side.range) for layer, side in sides if side.range]:
            charts.append(RangeChart(title, bars, _remark(bars)))
    return charts


def _remark(bars: list[_Bar]) -> str:
    peak, top = max((values.peak, layer.name) for layer, _, values in bars)
    lost, faint = max((values.underflow, layer.name) for layer, _, values in bars)
    room = FP16_LARGEST / max(peak, RANGE_AXIS.low)
    place = f"{number(room)}× below" if room >= 1 else f"{number(1 / room)}× above"
    remark = f"The peak, {number(peak)} in layer {top}, is {place} the limit."
    if not lost:
        return f"{remark} No sampled value is too small for FP16."
    return f"{remark} Up to {share(lost)} of the values (layer {faint}) are too small for FP16."
