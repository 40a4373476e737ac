"""`native/halfstep.h` as ctypes declarations."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum, auto

import numpy as np

from halfstep.kernels.geometry import Geometry

VERSION = 10
RANK = 6
FLOAT32, FLOAT16 = 0, 1
TYPES = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16}
TAP = np.dtype([("source", np.int32), ("weight", np.float32)])
FUNCTIONS = (
    *("linear", "leaky", "relu6", "logistic", "swish", "mish"),
    *("hardswish", "hardsigmoid", "tanh", "gelu", "gelu_erf"),
)
FAULTS = (
    "instruction set",
    "operation",
    "image",
    "window",
    "shape",
    "algorithm",
    "pointer",
    "activation",
)


class Algorithm(IntEnum):
    DIRECT = 0
    WINOGRAD_2 = 1
    WINOGRAD_4 = 2
    NARROW = 3
    DEPTHWISE = 4


class Operation(IntEnum):
    PACK = 0
    CONVOLVE = auto()
    WEIGHT_GRAD = auto()
    POOL = auto()
    POOL_BACKWARD = auto()
    RESAMPLE = auto()
    ELEMENTWISE = auto()
    REDUCE = auto()
    SOFTMAX = auto()
    LAYER_NORM = auto()
    MATMUL = auto()
    ATTENTION = auto()
    NORM_STATISTICS = auto()
    NORM = auto()
    NORM_SUMS = auto()
    NORM_BACKWARD = auto()
    BOTTLENECK = auto()
    SAVE = auto()
    RELU_BACKWARD = auto()
    ATTENTION_GRAD = auto()
    CHANNEL_SUMS = auto()
    LAYER_NORM_GRAD = auto()
    RUNNING_STATISTICS = auto()
    FINITE = auto()


class Function(IntEnum):
    """`hs_arithmetic`"""

    COPY = 0
    SUM = auto()
    DIFFERENCE = auto()
    PRODUCT = auto()
    QUOTIENT = auto()
    MAX = auto()
    MIN = auto()
    PRELU = auto()
    POWER = auto()
    CHAIN = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    FLOOR = auto()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Image(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int32, "type batch height width channels pitch"))


class Window(Structure):
    _fields_ = _fields(c_int32 * 2, "kernel stride padding dilation extra")

    @property
    def is_pointwise(self) -> bool:
        return (*self.kernel, *self.stride, *self.padding) == (1, 1, 1, 1, 0, 0)


class Activation(Structure):
    _fields_ = (("function", c_int32), ("slope", c_float))


class Conv(Structure):
    _fields_ = (
        *_fields(Image, "input output"),
        ("window", Window),
        *_fields(c_int32, "groups algorithm transposed planar pooled"),
        *_fields(c_void_p, "weights packed bias"),
        ("activation", Activation),
        ("residual", Image),
        ("after", Activation),
        ("slopes", c_void_p),
    )


class Bottleneck(Structure):
    _fields_ = _fields(Conv, "expand depthwise squeeze excite project")


class WeightGrad(Structure):
    _fields_ = (
        *_fields(Image, "input gradient"),
        ("window", Window),
        *_fields(c_int32, "groups algorithm"),
        ("result", c_void_p),
    )


class Pool(Structure):
    _fields_ = (
        *_fields(Image, "input output"),
        ("window", Window),
        ("mean", c_int32),
        *_fields(c_void_p, "choices signs"),
    )


class Resample(Structure):
    _fields_ = (
        *_fields(Image, "input output"),
        *_fields(c_void_p, "rows columns"),
        *_fields(c_int32, "row_taps column_taps"),
    )


class Norm(Structure):
    _fields_ = (
        *_fields(Image, "input output gradient"),
        *_fields(c_void_p, "weight bias mean variance weight_grad bias_grad"),
        ("eps", c_float),
        ("activation", Activation),
        ("pool", Pool),
        ("copy", Image),
        *_fields(c_int32, "standardized fixed group quick"),
        ("residual", Image),
        ("after", Activation),
    )


class Save(Structure):
    _fields_ = (
        ("count", c_int64),
        *_fields(c_void_p, "input output saved"),
        ("peak", POINTER(c_float)),
        ("scale", c_float),
    )


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int32),
        ("sizes", c_int32 * RANK),
        ("strides", c_int64 * RANK),
    )


class Elementwise(Structure):
    _fields_ = (
        *_fields(Tensor, "output left right addend"),
        ("function", c_int32),
        ("activation", Activation),
    )


class Reduce(Structure):
    _fields_ = (*_fields(Tensor, "input output centre"), ("function", c_int32), ("scale", c_float))


class Softmax(Structure):
    _fields_ = (*_fields(Tensor, "input output"), ("log", c_int32))


class LayerNorm(Structure):
    _fields_ = (
        *_fields(Tensor, "input output"),
        *_fields(c_void_p, "weight bias"),
        ("eps", c_float),
    )


class MatMul(Structure):
    _fields_ = _fields(Tensor, "left right output")


class Attention(Structure):
    _fields_ = (*_fields(Tensor, "query key value mask output"), ("scale", c_float))


class AttentionGrad(Structure):
    _fields_ = (("attention", Attention), *_fields(Tensor, "query key value"))


class ChannelSums(Structure):
    _fields_ = (*_fields(Image, "input factor"), ("result", c_void_p), ("scale", c_float))


class LayerNormGrad(Structure):
    _fields_ = (
        *_fields(Image, "input gradient addend output"),
        *_fields(c_void_p, "weight sums"),
        ("eps", c_float),
    )


class RunningStatistics(Structure):
    _fields_ = (
        *_fields(c_void_p, "running_mean running_variance mean variance momentum"),
        ("channels", c_int32),
        ("unbiasing", c_float),
    )


class Finite(Structure):
    _fields_ = (*_fields(c_void_p, "tensors sizes found"), ("count", c_int32))


class Step(Structure):
    _fields_ = (("operation", c_int32), ("arguments", c_void_p))


class Task(Structure):
    _fields_ = (*_fields(c_int32, "step kernel task thread"), *_fields(c_int64, "start end"))


class Log(Structure):
    _fields_ = (("tasks", POINTER(Task)), *_fields(c_int64, "capacity count"))


class Context(Structure):
    _fields_ = (
        *_fields(c_int32, "isa threads"),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("log", POINTER(Log)),
    )


class Monitor(Structure):
    _fields_ = (
        *_fields(c_int64, "samples runs pixels"),
        *_fields(c_int32, "channels known_count"),
        *_fields(c_void_p, "statistics known"),
    )


def window(geometry: Geometry) -> Window:
    return Window(geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)


def activation(function: str, slope: float = 0.0) -> Activation | None:
    """None for a function that the library lacks."""
    if function == "relu":
        function, slope = "leaky", 0.0
    return Activation(FUNCTIONS.index(function), slope) if function in FUNCTIONS else None
