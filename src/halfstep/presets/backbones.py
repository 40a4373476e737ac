"""ResNets, MobileNetV3 and EfficientNet as graph nodes, from the names and shapes of tensors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from statistics import fmean

import numpy as np

from halfstep.errors import HalfstepError
from halfstep.formats.arrays import FP32, Array
from halfstep.ir.graph import Graph, Node, Op, Shape, ShapeError
from halfstep.ir.ops import Activation, Add, BatchNorm, Conv, Eltwise, Function, GlobalPool, Pool
from halfstep.presets.hub import Pretrained, read_pretrained

INPUT, PREFIX = "input", "backbone_"
RANDOM = "random"
STRIDES = (8, 16, 32)
NORM = BatchNorm(momentum=0.1)

_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_CLASSIFIER = re.compile(r"(fc|classifier|conv_head)\.(weight|bias)|.*\.num_batches_tracked")
_ARCHITECTURES = re.compile(
    r"(wide_|tv_)?resne(t\d+(_2)?|xt\d+_\d+x\d+d)|mobilenetv3_(large|small)_\d+|efficientnet_b\d"
)
"""Their relatives have the same tensors, but other padding, pooling or activations."""


@dataclass(frozen=True)
class Backbone:
    nodes: tuple[Node, ...]
    tensors: dict[str, Array]
    """By the keys of the graph. None of them for random weights."""
    levels: tuple[str, ...]
    """The last node at each of `STRIDES`."""
    top: str
    """The node that its own classifier pooled."""
    mean: tuple[float, ...]
    scale: float
    """With `mean`, as in `Preprocessing`."""


def load_backbone(source: str) -> Backbone:
    if source == RANDOM:
        return _built(Pretrained(source, {}), _resnet18_shapes())
    found = read_pretrained(source)
    return _built(found, {key: each.shape for key, each in found.tensors.items()})


def _built(found: Pretrained, shapes: Mapping[str, Shape]) -> Backbone:
    b = _Builder(shapes)
    if found.architecture and not _ARCHITECTURES.fullmatch(found.architecture):
        raise _unsupported(found, f"it is a {found.architecture}")
    try:
        stages, top = _mobile(b) if "conv_stem.weight" in shapes else _resnet(b)
        needed = Graph({INPUT: (3, 64, 64)}, tuple(b.nodes), (top,)).tensors()
    except KeyError as error:
        raise _unsupported(found, f"it has no tensor {error.args[0]}") from None
    except (ShapeError, ValueError, IndexError, ZeroDivisionError):
        raise _unsupported(found, "its tensors do not fit one another") from None
    for key in sorted(set(shapes) - set(b.sources.values())):
        if not _CLASSIFIER.fullmatch(key):
            raise _unsupported(found, f"it has a tensor {key}")
    for key, source in b.sources.items():
        if shapes.get(source) != needed[key]:
            raise _unsupported(found, f"its tensor {source} is missing or has another shape")
    last = {b.strides[name]: name for name in stages}
    if max(last, default=0) != STRIDES[-1]:
        raise _unsupported(found, "it has another number of stages")

    tensors = {
        key: found.tensors[source].astype(FP32)
        for key, source in b.sources.items()
        if found.tensors
    }
    # Preprocessing has one scale for all channels. The first layer makes up the difference.
    std, stem = fmean(found.std), f"{b.nodes[0].name}.conv.weight"
    if tensors:
        tensors[stem] *= (std / np.array(found.std, FP32))[:, None, None]
    mean, levels = tuple(255 * each for each in found.mean), tuple(last[each] for each in STRIDES)
    return Backbone(tuple(b.nodes), tensors, levels, top, mean, 1 / (255 * std))


def _unsupported(found: Pretrained, problem: str) -> HalfstepError:
    return HalfstepError(
        f"{found.source}: it is not a backbone that Halfstep builds ({problem}). Give a ResNet, "
        "ResNeXt or Wide ResNet of timm or torchvision, or timm's MobileNetV3 or EfficientNet-B0 "
        "to B8. Their d, s, t, SE and tf_ variants are not supported."
    )


class _Builder:
    """Adds nodes, and notes which of the file's tensors each of theirs is."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self.nodes: list[Node] = []
        self.sources: dict[str, str] = {}
        self.channels, self.strides = {INPUT: 3}, {INPUT: 1}

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.shapes

    def numbered(self, pattern: str, first: int = 0) -> Iterator[str]:
        """`pattern` with each number, for as long as a tensor's name starts like that."""
        names = map(pattern.format, count(first))
        return takewhile(lambda name: any(x.startswith(f"{name}.") for x in self.shapes), names)

    def add(self, layer: str, op: Op, *inputs: str, stride: int = 1) -> str:
        name = PREFIX + layer.replace(".", "_")
        self.nodes.append(Node(name, op, inputs))
        self.channels[name] = op.filters if isinstance(op, Conv) else self.channels[inputs[0]]
        self.strides[name] = self.strides[inputs[0]] * stride
        return name

    def conv(
        self, x: str, layer: str, norm: str | None, function: Function = "linear", stride: int = 1
    ) -> str:
        """With the batch norm `norm`, or else with a bias."""
        filters, channels, height, width = self.shapes[f"{layer}.weight"]
        op = Conv(
            filters,
            (height, width),
            (stride, stride),
            (height // 2, width // 2),
            groups=self.channels[x] // channels,
            bias=norm is None,
            norm=NORM if norm else None,
            activation=Activation(function),
        )
        name = self.add(layer, op, x, stride=stride)
        self.sources[f"{name}.conv.weight"] = f"{layer}.weight"
        if norm is None:
            self.sources[f"{name}.conv.bias"] = f"{layer}.bias"
        else:
            self.sources |= {f"{name}.norm.{each}": f"{norm}.{each}" for each in _NORM_TENSORS}
        return name


def _resnet(b: _Builder) -> tuple[list[str], str]:
    """The output of each stage, and the last node."""
    x = b.conv(INPUT, "conv1", "bn1", "relu", 2)
    x = b.add("maxpool", Pool("max", (3, 3), (2, 2), (1, 1, 1, 1)), x, stride=2)
    stages: list[str] = []
    for stage in b.numbered("layer{}", 1):
        for index, block in enumerate(b.numbered(stage + ".{}")):
            x = _residual_block(b, x, block, 2 if stages and not index else 1)
        stages.append(x)
    return stages, x


def _residual_block(b: _Builder, x: str, block: str, stride: int) -> str:
    """Two layers, or a bottleneck of three. The last but one has the stride."""
    y, last = x, 3 if b.has(f"{block}.conv3") else 2
    for at in range(1, last + 1):
        layers, step = (f"{block}.conv{at}", f"{block}.bn{at}"), stride if at == last - 1 else 1
        y = b.conv(y, *layers, "linear" if at == last else "relu", step)
    if b.has(f"{block}.downsample.0"):
        x = b.conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=stride)
    return b.add(block, Add(Activation("relu")), y, x)


_MobileStages = tuple[tuple[int, Function], ...]
_EFFICIENTNET: _MobileStages = tuple((stride, "swish") for stride in (1, 2, 2, 2, 1, 2, 1))
_MOBILENET_LARGE: _MobileStages = (
    *((1, "relu"), (2, "relu"), (2, "relu")),
    *((2, "hardswish"), (1, "hardswish"), (2, "hardswish"), (1, "hardswish")),
)
_MOBILENET_SMALL: _MobileStages = ((2, "relu"), (2, "relu"), *_MOBILENET_LARGE[3:])


def _mobile(b: _Builder) -> tuple[list[str], str]:
    """As `_resnet`. Only an EfficientNet has a batch norm after its last convolution."""
    efficient, names = b.has("bn2"), list(b.numbered("blocks.{}"))
    plan = _EFFICIENTNET if efficient else _MOBILENET_LARGE if len(names) > 6 else _MOBILENET_SMALL
    # MobileNetV2 and the lite models differ in having no gates, and in their activations.
    b.shapes["blocks.2.0.se.conv_reduce.weight"]
    x, stages = b.conv(INPUT, "conv_stem", "bn1", plan[-1][1], 2), []
    for stage, (stride, function) in zip(names, plan, strict=True):
        for index, block in enumerate(b.numbered(stage + ".{}")):
            x = _mobile_block(b, x, block, 1 if index else stride, function)
        stages.append(x)
    return stages, b.conv(x, "conv_head", "bn2", "swish") if efficient else x


def _mobile_block(b: _Builder, x: str, block: str, stride: int, function: Function) -> str:
    """An inverted residual, the same without its expansion, or one convolution."""
    norms = map(f"{block}.bn{{}}".format, count(1))
    if b.has(f"{block}.conv"):
        return b.conv(x, f"{block}.conv", next(norms), function, stride)
    expands = b.has(f"{block}.conv_pwl")
    y = b.conv(x, f"{block}.conv_pw", next(norms), function) if expands else x
    y = b.conv(y, f"{block}.conv_dw", next(norms), function, stride)
    if b.has(f"{block}.se.conv_reduce"):
        smooth = function == "swish"
        gate = b.add(f"{block}.se.pool", GlobalPool(), y)
        gate = b.conv(gate, f"{block}.se.conv_reduce", None, "swish" if smooth else "relu")
        gate = b.conv(
            gate, f"{block}.se.conv_expand", None, "logistic" if smooth else "hardsigmoid"
        )
        y = b.add(f"{block}.se", Eltwise("product", broadcast=True), y, gate)
    y = b.conv(y, f"{block}.conv_pwl" if expands else f"{block}.conv_pw", next(norms))
    return b.add(block, Add(), y, x) if stride == 1 and b.channels[y] == b.channels[x] else y


def _resnet18_shapes() -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}

    def layer(conv: str, norm: str, filters: int, channels: int, size: int) -> None:
        shapes[f"{conv}.weight"] = filters, channels, size, size
        shapes.update({f"{norm}.{each}": (filters,) for each in _NORM_TENSORS})

    layer("conv1", "bn1", channels := 64, 3, 7)
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            layer(f"{block}.conv1", f"{block}.bn1", filters, channels, 3)
            layer(f"{block}.conv2", f"{block}.bn2", filters, filters, 3)
            if channels != filters:
                layer(f"{block}.downsample.0", f"{block}.downsample.1", filters, channels, 1)
            channels = filters
    return shapes
