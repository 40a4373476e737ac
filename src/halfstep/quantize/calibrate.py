"""Two passes over some inputs: one for the size of each channel, one for each value's histogram."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.errors import HalfstepError
from halfstep.formats.onnx.calibration import Calibration, Channels, is_product, weight_of
from halfstep.formats.onnx.layer_types import PASSING, activation_of
from halfstep.graph.graph import Graph
from halfstep.graph.ops import LINEAR, Activation
from halfstep.network.network import Network
from halfstep.quantize.equalization import factors_for
from halfstep.quantize.observation import observe
from halfstep.quantize.ranges import BINS, Method, range_of

Progress = Callable[[int, int], object]

_SAMPLE = 1 << 16
"""About how many numbers of a value go into its histogram from each image."""


@dataclass
class _Channels:
    low: Tensor
    high: Tensor
    total: Tensor
    """The sum of the images' means."""


def calibrate(
    folded: Network,
    inputs: Sequence[Tensor],
    method: Method = "least-error",
    progress: Progress = lambda *_: None,
) -> Calibration:
    """`folded` is on the CPU and in FP32, and `inputs` are batches of one."""
    graph = folded.graph
    if len(graph.inputs) > 1:
        raise HalfstepError(
            "the model has several inputs, and INT8 is calibrated on one. Use fp16."
        )

    def counting(first: int) -> Iterator[Tensor]:
        for done, x in enumerate(inputs, first):
            yield x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
            progress(done + 1, 2 * len(inputs))

    seen: dict[str, _Channels] = {}

    def measure(name: str, x: Tensor) -> None:
        rows = _rows(x)
        low, high, mean = rows.amin(0), rows.amax(0), rows.mean(0)
        if old := seen.get(name):
            low, high, mean = low.minimum(old.low), high.maximum(old.high), mean + old.total
        seen[name] = _Channels(low, high, mean)

    observe(folded, counting(0), measure)
    for name, each in seen.items():
        if not each.total.isfinite().all():
            raise HalfstepError(
                f"{name} holds NaN or infinity on the calibration images, in FP32 too. Check the "
                "weights and how the images are prepared."
            )
    after = _activations_after(graph)
    peaks = {name: each.high.maximum(-each.low) for name, each in seen.items()}
    for name in peaks.keys() & after.keys():
        if after[name].function in ("relu", "leaky"):
            peaks[name] = seen[name].high.maximum(-seen[name].low * abs(after[name].slope))
    by_layer = factors_for(graph, peaks)
    factors = {name: by_layer[name.removesuffix(".sums")] for name in seen}
    extremes = {
        name: (float((x.low / factors[name]).min()), float((x.high / factors[name]).max()))
        for name, x in seen.items()
    }
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(BINS))

    def count(name: str, x: Tensor) -> None:
        rows = _rows(x)
        # An odd stride does not keep to the same columns of a map.
        stride = rows.numel() // _SAMPLE | 1
        counts[name] += torch.histc(rows[::stride] / factors[name], BINS, *extremes[name])

    varying = {name for name, (low, high) in extremes.items() if low < high}
    if method != "min-max":
        observe(folded, counting(len(inputs)), lambda n, x: count(n, x) if n in varying else None)
    ranges = {
        name: range_of(
            counts[name], ends, after.get(name, LINEAR), method if name in varying else "min-max"
        )
        for name, ends in extremes.items()
    }
    tensors = folded.state_dict()
    products = {
        node.name: Channels(
            factors[source := node.inputs[0]],
            factors[node.name],
            (seen[source].total / len(inputs) / factors[source]).bfloat16().float(),
            float(weight_of(node, tensors).norm()),
        )
        for node in graph.nodes
        if node.name in seen and is_product(node.op)
    }
    return Calibration(ranges, products)


def _rows(x: Tensor) -> Tensor:
    """(positions, channels)"""
    return x.movedim(1, -1).reshape(-1, x.shape[1]) if x.dim() > 1 else x.reshape(-1, 1)


def _activations_after(graph: Graph) -> dict[str, Activation]:
    """For the values that nothing but an activation reads."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    after = {f"{node.name}.sums": activation_of(node.op) for node in graph.nodes}
    for node in reversed(graph.nodes):
        if len(readers[node.name]) == 1 and node.name not in graph.outputs:
            (reader,) = readers[node.name]
            if isinstance(reader.op, Activation):
                after[node.name] = reader.op
            elif isinstance(reader.op, PASSING) and reader.name in after:
                after[node.name] = after[reader.name]
    return {name: x for name, x in after.items() if not x.function.startswith("normalize")}
