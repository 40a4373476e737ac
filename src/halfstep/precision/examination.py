"""Which layers of a traced module 16 bits would blur, found in an FP32 pass over the same data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from halfstep.precision.choice import gradient_loses, loss_in, peak_of, pixels_of
from halfstep.precision.conv_matmul import Window
from halfstep.tracing.builder import Op
from halfstep.tracing.layers import Conv, Norm
from halfstep.tracing.passes import narrow_values
from halfstep.tracing.trace import Call, Tensors, Trace, Value

_SECOND, _ROUND = 32, 128
"""The passes that are examined: the first, this one, and then one in each round."""
_PEAKS = 2.0**-4, 2.0**14
"""Between these FP16 has ten binades of normal numbers under a tensor's peak, and two above."""
_DRIFT = 4
"""Binades by which an input's peak may move before the module is examined again."""
_OFFSET = 32.0
"""A mean of so many standard deviations costs five bits."""
FAR_APART = "16 bits would lose its gradients, for values far apart"


@dataclass
class Findings:
    """Plain data, which a stepper saves so that a resumed run goes on exactly."""

    passes: int = 0
    peaks: list[int] = field(default_factory=list)
    """The exponent of each input's, when last examined."""
    first: str = ""
    """What the first layer would then have lost."""
    lossy: dict[str, str] = field(default_factory=dict)
    """The layers that multiply in FP32, with the reason."""
    wide: list[str] = field(default_factory=list)
    """The values that are stored in FP32."""
    wrapper: str = ""
    """The kind of call, if any, in which the module calls nothing but itself, as to add a loss."""

    def count_pass(self, peaks: list[int], first: str) -> bool:
        """Whether to examine this pass."""
        self.passes += 1
        moved = len(peaks) != len(self.peaks) or any(
            abs(a - b) > _DRIFT for a, b in zip(peaks, self.peaks, strict=True)
        )
        due = (
            moved or first != self.first or self.passes in (1, _SECOND) or not self.passes % _ROUND
        )
        if due:
            self.peaks, self.first = peaks, first
        return due

    def spoils(self, layer: str, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> bool:
        if loses := gradient_loses(grad, x, weight):
            self.lossy = self.lossy | {layer: FAR_APART}
        return loses


class Examiner:
    def __init__(self, trace: Trace, ops: dict[Call, Op]) -> None:
        self._trace, self._ops = trace, ops
        self._narrow = narrow_values([*ops.values()], trace.outputs)
        self._first = next((op for op in ops.values() if isinstance(op, Conv)), None)
        self.names: dict[Value, str] = {}
        """The same for inputs of any shape."""
        counts: Counter[str] = Counter()
        for call in trace.calls:
            for value in call.outputs:
                counts[call.layer] += 1
                self.names[value] = f"{call.layer}#{counts[call.layer]}"

    def glance(self, inputs: Sequence[Tensor], guards: bool) -> tuple[list[int], str]:
        """What every pass looks at. `guards`: its first layer is the model's."""
        peaks = [_exponent(peak_of(x)) for x in inputs if x.is_floating_point()]
        if guards and (op := self._first) and op.x in self._trace.inputs:
            tensors = self._trace.start(inputs)
            if op.weight in tensors:
                return peaks, _loss_in(op, tensors)
        return peaks, ""

    def visit(self, found: Findings, call: Call, tensors: Tensors) -> None:
        op = self._ops.get(call)
        wide = [x for x in call.outputs if x in self._narrow and _out_of_range(tensors[x])]
        if isinstance(op, Conv) and not op.in_fp32:
            if reason := _loss_in(op, tensors):
                found.lossy[op.layer] = reason
            if op.x in self._narrow and peak_of(tensors[op.weight]) > 2**8:
                wide.append(op.x)  # Such a weight would bring out FP16's subnormals.
            if op.bias and op.out in self._narrow:
                squares, variances = _moments(_as_map(op, tensors[op.out]))
                wide += [op.out] * bool(squares.sum() > _OFFSET**2 * variances.sum())
        if isinstance(op, Norm) and op.x in self._narrow:
            squares, variances = _moments(tensors[op.x])
            least = np.maximum(squares / _OFFSET**2, 2.0**-20)
            wide += [op.x] * bool((variances + op.eps < least).any())
        found.wide += [self.names[each] for each in wide]


def _exponent(peak: float) -> int:
    return math.frexp(peak)[1] if 0 < peak < math.inf else -1000


def _out_of_range(x: Tensor) -> bool:
    peak = peak_of(x)
    return 0 < peak < _PEAKS[0] or peak > _PEAKS[1]


@np.errstate(all="ignore")
def _moments(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The square of each channel's mean, and its variance."""
    pixels = pixels_of(x)
    return pixels.mean(0) ** 2, pixels.var(0)


def _as_map(op: Conv, x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1], 1, 1) if op.is_linear else x


def _loss_in(op: Conv, tensors: Tensors) -> str:
    weight, g = tensors[op.weight], op.geometry
    window = Window(g.stride, g.padding, g.dilation, op.transposed, (0, 0), g.groups)
    return loss_in(_as_map(op, tensors[op.x]), _as_map(op, weight), None, window, True, False)
