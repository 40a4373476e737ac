"""How far a back end is from FP32, and at which layer that starts."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from halfstep.backends.base import Backend, Expectation, Reference
from halfstep.fast_path import norm, relative_error, to_numpy
from halfstep.formats.arrays import Array

_FEW = 8
"""Values of one sample. Fewer can all lie near zero by chance, where no relative error is small."""
_WIDE = 256
_STORED = 1 << 20
"""Values that are kept of one layer's output, give or take a channel."""
# What counts against the tolerance, of the error in a map's worst pixel and in an inner layer.
_PIXEL_SHARE, _INNER_SHARE = 1 / 3, 1 / 3
_OFFSET, _SIGNAL_SHARE = 300, 1 / 5
"""An input's level, in deviations, that no 8-bit picture has. Its signal is then judged alone."""
_FLIPS = 0.05
"""The share of a model's decisions that may be near enough to a tie to go either way."""


def first_faulty_layer(
    backend: Backend, reference: Reference, x: Any, tolerance: float
) -> tuple[str, float] | None:
    """The first layer whose output is not what FP32 makes of the same inputs, and its error.

    Each layer of `reference` is fed the back end's values. Rounding then does not pile up with
    depth, so one tolerance serves every network, and the layer named is the one at fault.
    """
    trace: dict[str, Array] = {}
    backend.trace(x, lambda name, value: trace.update({name: to_numpy(value).copy("K")}))
    errors: dict[str, float] = {}

    def compare(name: str, value: Any) -> Array | None:
        if not np.isfinite(expected := to_numpy(value)).all():
            return None
        errors[name] = relative_error(found := trace.pop(name), expected)
        return found if errors[name] <= tolerance else None

    reference.visit(x, list(trace), compare)
    return next((item for item in errors.items() if not item[1] <= tolerance), None)


def maps_over_batch(
    reference: Reference, x: Any, rest: Callable[[Any], object] = lambda _: None
) -> bool:
    """Whether each sample's results are those that it has alone. Those of `x` all differ.

    `rest` gives what a model's outputs hold besides tensors.
    """
    count = len(max(reference.tensors(x), key=lambda each: math.prod(each.shape)))
    together = reference.tensors(whole := reference(x))
    for at in {0, count // 2, count - 1}:
        alone = reference.tensors(part := reference(reference.rows(x, slice(at, at + 1))))
        if len(alone) != len(together) or rest(part) != rest(whole):
            return False
        pairs = zip(alone, together, strict=True)
        if any(not a.ndim or b.shape != (count * len(a), *a.shape[1:]) for a, b in pairs):
            return False
        if not (error := _sample_error(alone, _parts(together, at, count))) < 1e-2:
            return False
        # Another batch size rounds in another order, which some models magnify. Other neighbours
        # in a batch of the same size must change nothing.
        if error > 1e-4:
            copies = reference.tensors(reference(reference.rows(x, [at] * count)))
            if not _sample_error(_parts(copies, at, count), _parts(together, at, count)) < 1e-6:
                return False
    return True


def _parts(outputs: Sequence[Any], at: int, count: int) -> list[Any]:
    return [each[at * len(each) // count : (at + 1) * len(each) // count] for each in outputs]


def _sample_error(found: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(np.max([0.0, *(relative_error(a, b, floor=1e-30) for a, b in pairs)]))


class Fp32Comparison:
    """A back end's outputs for `x` against FP32's, each sample on its own."""

    def __init__(self, backend: Backend, reference: Reference, x: Any, tolerance: float) -> None:
        self._backend, self._reference, self._x, self._tolerance = backend, reference, x, tolerance
        first = to_numpy(reference.tensors(x)[0])
        self._samples = len(first) if first.ndim > 1 else 1
        self._on_offset = first.ndim == 4 and _is_float(first) and _lies_on_offset(first)

    @np.errstate(all="ignore")
    def error(self, outputs: Any, expected: Expectation) -> float:
        """The worst relative error.

        A label, a probability or a lone logit can hide an error, or show one where there is only
        a tie. A model with such outputs is judged by its layers.
        """
        ours, theirs = self._arrays(outputs), self._arrays(expected.outputs)
        errors, by_layers = [0.0], not theirs
        if [x.shape for x in ours] != [x.shape for x in theirs] or expected.selects:
            ours, theirs, by_layers = [], [], True
        for found, wanted in zip(ours, theirs, strict=True):
            if self._shows_errors(wanted):
                errors.append(self._distance(found, wanted))
            else:
                by_layers = True
                errors.append(self._flipped(found, wanted))
        if by_layers:
            judged = self._judged_layers
            layers = [each for each in judged.values() if each[1] >= _FEW]
            errors += [judged[name][0] for name in self._reference.last_layers if name in judged]
            errors += [error * _INNER_SHARE for error, size in layers if size >= _WIDE]
            errors += [error for error, _ in layers[-1:]]
        return max(errors)

    @np.errstate(all="ignore")
    def culprit(self) -> str | None:
        """The first layer whose output has a good part of the error. None: it comes after them."""
        layers, limit = self._layer_errors.items(), self._tolerance / 2
        return next((name for name, (e, size) in layers if size >= _FEW and e > limit), None)

    def _arrays(self, values: Any) -> list[Array]:
        return [x for x in map(to_numpy, self._reference.tensors(values)) if x.size]

    def _shows_errors(self, x: Array) -> bool:
        many = _is_float(x) and x.size >= _FEW * self._samples
        # A quantised back end shows no layers, so its probabilities have to serve.
        return many and (self._backend.quantized or not (x.min() >= 0 and x.max() <= 1))

    def _flipped(self, found: Array, expected: Array) -> float:
        """Zero unless more values differ than ties explain. Then the mean difference."""
        floats, rows = _is_float(expected), self._samples if self._is_batch(expected) else 1
        found, expected = (each.reshape(rows, -1).astype(float) for each in (found, expected))
        off = abs(found - expected) / abs(expected).clip(1) if floats else found != expected
        allowed = _FLIPS * expected.shape[1] + _FEW / 2 * bool(not floats and self._judged_layers)
        wrong = (off > 2 * self._tolerance).sum(1).max() > allowed
        return max(float(off.mean()), 2 * self._tolerance) if wrong else 0

    def _is_batch(self, x: Array) -> bool:
        return x.shape[:1] == (self._samples,)

    def _distance(self, found: Array, expected: Array) -> float:
        usable, batched, errors = np.isfinite(expected), self._is_batch(expected), [0.0]
        if not usable.all():
            found, expected = np.where(usable, found, 0), np.where(usable, expected, 0)
        for ours, theirs in zip(found, expected, strict=True) if batched else [(found, expected)]:
            difference, size = ours - theirs, norm(theirs)
            errors.append(norm(difference) / max(size, float(np.finfo(np.float32).tiny)))
            if batched and theirs.ndim == 3 and size and not self._backend.quantized:
                errors.append(_worst_pixel(difference, theirs) * _PIXEL_SHARE)
                if self._on_offset and (signal := _level_and_deviation(theirs)[1].mean()) > 0:
                    errors.append(float(abs(difference).mean() / signal) * _SIGNAL_SHARE)
        return math.inf if any(map(math.isnan, errors)) else max(errors)

    @cached_property
    def _judged_layers(self) -> dict[str, tuple[float, int]]:
        last, graph = self._reference.last_layers, self._reference.graph
        found = self._errors_of({*last, *graph.outputs}) if last and graph else {}
        return found if last and found.keys() >= set(last) else self._layer_errors

    @cached_property
    def _layer_errors(self) -> dict[str, tuple[float, int]]:
        return self._errors_of(None)

    def _errors_of(self, wanted: set[str] | None) -> dict[str, tuple[float, int]]:
        """In running order: each output's error so far, and its size for one sample."""
        trace: dict[str, Array] = {}
        layers = {}

        def keep(name: str, value: Any) -> None:
            if wanted is None or name in wanted:
                trace[name] = _some_channels(value).copy("K")

        def compare(name: str, value: Any) -> None:
            found, expected = trace.pop(name), _some_channels(value)
            # A probability's error is that of its logit, which has been seen already.
            if found.shape == expected.shape and not _is_gate(expected):
                size = math.prod(value.shape) // self._samples
                layers[name] = self._distance(found, expected), size

        self._backend.trace(self._x, keep)
        if names := [name for name in trace if name]:
            self._reference.visit(self._x, names, compare)
        return layers


def _worst_pixel(difference: Array, expected: Array) -> float:
    """Beside its own size and a typical pixel's. One bright spot would dominate a norm."""
    errors, sizes = (np.einsum("cyx,cyx->yx", x, x, dtype=float) for x in (difference, expected))
    return math.sqrt((errors / sizes.clip(_median(sizes[sizes > 0]))).max())


def _level_and_deviation(maps: Array) -> tuple[Array, Array]:
    """Medians over each map, so that its padded edge does not count."""
    pixels = maps.reshape(*maps.shape[:-2], -1)
    level = _median(pixels)
    return level, _median(abs(pixels - level[..., None]))


def _median(x: Array) -> Array:
    """Along the last axis. NumPy's own imports `numpy.ma`, which delays the first result."""
    return np.asarray(np.sort(x)[..., (x.shape[-1] - 1) // 2 : x.shape[-1] // 2 + 1].mean(-1))


def _lies_on_offset(x: Array) -> bool:
    step = 1 + max(x.shape[2:]) // 128
    level, deviation = _level_and_deviation(x[..., ::step, ::step])
    return bool(((deviation > 0) & (abs(level) / _OFFSET > deviation)).any())


def _is_float(x: Array) -> bool:
    return x.dtype.kind == "f"


def _is_gate(x: Array) -> bool:
    return not x.size or bool(x.min() > 0 and 0.5 <= x.max() <= 1)


def _some_channels(x: Any) -> Array:
    return to_numpy(x[:, :: 1 + math.prod(x.shape) // _STORED] if x.ndim > 1 else x)
