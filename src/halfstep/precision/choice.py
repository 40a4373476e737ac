"""What `auto` decides for one convolution or linear layer, each time that it is called."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels import cpu
from halfstep.precision.context import Context, current
from halfstep.precision.conv_matmul import Window
from halfstep.precision.plan import LayerPlan, Plan
from halfstep.precision.text import mention

Array = NDArray[np.float64]

_LOSES = "16 bits would lose"
"""How each reason that comes from the data begins."""
_ROUND = 128
"""Passes between two examinations of the data, after those at the first powers of two."""
_WORST = 32.0
"""Rounding errors that grow by this factor cost five bits, and reach a hundredth of the signal."""
_SMALLEST = 2.0**-10
"""Values of this size are near FP16's subnormals."""
_PIXELS, _FEWEST_PIXELS, _FILTERS = 1024, 64, 64


class Choices:
    """The `AutoChoice` of each layer of a model, and when they next sample their data."""

    def __init__(self, training: bool, on_cpu: bool) -> None:
        self.training, self.on_cpu, self.round, self._passes = training, on_cpu, 0, 0
        self.layers: dict[str, AutoChoice] = {}

    def cover(self, widest: Plan, names: list[str]) -> None:
        """Chooses for these layers from now on. `widest` has them in 16 bits."""
        self.layers = {
            name: self.layers.get(name) or AutoChoice(widest[name], self) for name in names
        }
        self._alone = bool(names) and widest.promoting(names, "").plain
        self._noted: dict[str, object] = {}
        self.too_small: set[object] = set()
        """The shapes of the inputs on which no layer gains."""

    def count_pass(self) -> bool:
        """Whether this pass begins a round."""
        self._passes += 1
        begins = self._passes % _ROUND == 0 or _ROUND % self._passes == 0
        if begins:
            self.round += 1
            self.too_small.clear()
        return begins

    def need_open(self) -> str:
        """On a GPU the layers around one that needs FP32 would round its input or its result."""
        names = () if self.on_cpu else (name for name, each in self.layers.items() if each.loses)
        return next((f"{mention(name)} needs them" for name in names), "")

    def gain_nothing(self, context: Context, inputs: Sequence[Tensor]) -> bool:
        """Whether that pass was all FP32, and any other on inputs of its shapes would be."""
        reasons = context.choices.values()
        by_shape = all(each and not each.startswith(_LOSES) for each in reasons)
        wide = not any(each.dtype.itemsize == 2 for each in inputs)
        return by_shape and wide and self._alone and not context.checkpoints

    def noted(self, plan: Plan, reasons: Mapping[str, str]) -> Plan:
        """The plan, with what was chosen in a pass."""
        changed = []
        for name, reason in reasons.items():
            choice = self.layers.get(name)
            if choice is None or self._noted.get(name) == (reason, choice.loses_gradient):
                continue
            self._noted[name] = reason, choice.loses_gradient
            layer = replace(choice.layer, fused=plan[name].fused)
            if reason:
                layer = plan.promoting([name], reason)[name]
            elif choice.loses_gradient:
                layer = replace(layer, reason="its backward pass is FP32, for values far apart")
            if layer != plan[name]:
                changed.append(layer)
        return plan.with_layers(changed) if changed else plan


class AutoChoice:
    """Takes 16 bits where the input's shape gains from them and its values survive them."""

    def __init__(self, layer: LayerPlan, schedule: Choices) -> None:
        self.layer, self.name, self.schedule = layer, layer.name, schedule
        self.on_cpu, self.stores_fp16 = schedule.on_cpu, layer.resolved.forward_type == "fp16"
        self.loses, self.loses_gradient = "", False
        self._round, self._gradient_round, self._first = -1, -1, False

    def takes(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> bool:
        slower = None
        if self.on_cpu and (geometry := window.geometry(weight.shape)):
            slower = cpu.slower_than_fp32(geometry, x.shape, self.schedule.training)
        if torch.compiler.is_compiling() or (context := current.context) is None:
            return not (slower or self.loses)

        # The first layer stands guard for the rest. On a GPU that would cost a wait in each pass.
        first = self.on_cpu and not context.choices
        self._first |= first and not context.recomputing
        due = first or (not slower and self._round != self.schedule.round)
        if due and self.schedule.training and not context.recomputing and not _is_recorded(x):
            found = loss_in(x, weight, bias, window, self.on_cpu, self.stores_fp16)
            if first and found != self.loses:
                self.schedule.round += 1
            self.loses, self._round = found, self.schedule.round
        reason = slower or self.loses
        # A layer that runs at several sizes counts as 16-bit if any of them is.
        if context.choices.get(self.name) != "":
            context.choices[self.name] = reason
        return not reason

    def takes_gradient(self, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> bool:
        """`x` is given if the weights' gradient is wanted, and `weight` if the input's is."""
        if x is not None and "fp32" in self.layer.algorithm:  # Its kernel shares no scales.
            x = None
        due = self._first or self._gradient_round != self.schedule.round
        if due and (x is not None or weight is not None):
            loses = gradient_loses(grad, x, weight)
            self.schedule.round += self._first and loses != self.loses_gradient
            self.loses_gradient, self._gradient_round = loses, self.schedule.round
        return not self.loses_gradient


def gradient_loses(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> bool:
    """Whether int16 would blur the weights' gradient, from `x`, or the input's, from `weight`."""
    squares, growths = pixels_of(grad) ** 2, []
    if weight is not None:
        gains = _on_host(weight[:, :_FILTERS].double().square().flatten(1).sum(1))
        growths.append(_growth(squares.mean(0), gains))
    if x is not None:
        growths.append(_growth(squares.mean(1), (pixels_of(x, grad) ** 2).mean(1)))
    return any(each > _WORST for each in growths)


@np.errstate(all="ignore")
def _growth(a: Array, b: Array) -> float:
    """The factor on a dot product's rounding error, from the squares of its two operands.

    Each operand has one scale, so it is large where the large values of one meet the other's small.
    """
    return float(a.mean() * b.mean() / (a * b).mean()) ** 0.5


def _is_recorded(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _on_host(x: Tensor) -> Array:
    """The first layer's samples are examined in every pass, and NumPy's calls cost far less."""
    return x.detach().to("cpu", torch.float64).numpy()


@lru_cache(maxsize=256)
def _some_places(batch: int, area: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A prime stride visits none twice, and favours no row or column."""
    places = np.arange(min(batch * area, _PIXELS)) * 2_654_435_761 % max(batch * area, 1)
    return places // area, places % area


def pixels_of(x: Tensor, result: Tensor | None = None) -> Array:
    """Some from all over the batch, as rows of channels.

    With the `result` of a 2-D convolution, they are those under the pixels taken from that.
    """
    area = (x if result is None else result).shape[2:].numel()
    samples, places = _some_places(len(x), area)
    if result is not None:
        (height, width), (rows, columns) = x.shape[2:], result.shape[2:]
        places = places // columns * height // rows * width + places % columns * width // columns
    pixels = x.detach().flatten(2).transpose(1, 2)
    if pixels.is_contiguous():  # Whole rows are copied much faster than single values.
        index = torch.from_numpy(samples * pixels.shape[1] + places).to(x.device)
        return _on_host(pixels.flatten(0, 1).index_select(0, index))
    return _on_host(pixels[torch.from_numpy(np.stack([samples, places])).to(x.device).unbind()])


def peak_of(x: Tensor) -> float:
    """The largest magnitude. In the order of its memory, `aminmax` needs no copy."""
    x = x.detach().permute(*sorted(range(x.dim()), key=lambda axis: -x.stride()[axis]))
    low, high = x.aminmax()
    return max(-float(low), float(high))


def _dwarfs_pixels(x: Tensor, pixels: Array) -> bool:
    """Whether the peak would spoil the pixels that share its scale, or flush some when saved."""
    sizes = np.sqrt((pixels**2).mean(1))
    if not len(sizes := np.sort(sizes[sizes > 0])):
        return False
    least = min(float(sizes[len(sizes) // 4]) * 2**11, float(sizes[len(sizes) // 64]) * 2**17)
    return peak_of(x) > least


@torch.no_grad()
@np.errstate(all="ignore")
def loss_in(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, int16: bool, fp16: bool
) -> str:
    """What rounding would cost, by comparing its noise with how much the layer's result varies."""
    if len(pixels := pixels_of(x)) < _FEWEST_PIXELS:
        return ""
    if window.transposed:
        gains, filters = weight.float().square().flatten(1).sum(1), weight.shape[1] * window.groups
    else:
        some = weight[:: max(len(weight) // _FILTERS, 1)] if window.groups == 1 else weight
        gains = some.float().square().flatten(2).sum(2).unflatten(0, (window.groups, -1)).sum(1)
        gains, filters = gains.flatten(), len(some)
    if len(gains) != pixels.shape[1]:
        return ""  # The layer is about to say so.
    variances, sizes, weights = pixels.var(0), (pixels**2).mean(0), _on_host(gains)
    signal, noise, gain, size = weights @ variances, weights @ sizes, weights.sum(), sizes.mean()
    shift = (_on_host(bias) ** 2).mean() * filters if fp16 and bias is not None else 0.0
    if not math.isfinite(noise + size) or not gain:
        return ""
    if not size:  # Such as a dummy pass. The layers after it then see only biases.
        return f"{_LOSES} the biases that follow its input of zeros"
    if noise > _WORST**2 * signal:
        return f"{_LOSES} its input, which varies little around a large offset"
    if shift > _WORST**2 * signal:
        return f"{_LOSES} its result, which varies little around a large bias"
    if int16 and window.groups < len(gains) and gain * size > _WORST**2 * signal:
        return f"{_LOSES} the small channels of its input beside the large ones"
    if int16 and _dwarfs_pixels(x, pixels):
        return f"{_LOSES} the small pixels of its input beside the large ones"
    if fp16 and min(size, (noise + shift) / filters) < _SMALLEST**2:
        return f"{_LOSES} its values, which are too small for FP16"
    return ""
