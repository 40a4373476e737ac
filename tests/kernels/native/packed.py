"""Convolutions with packed weights as calls of the library, beside their results in float64."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from halfstep.ir.ops import Activation
from halfstep.kernels.geometry import Geometry
from halfstep.kernels.native import abi, library
from halfstep.network.activations import activate


def image(x):
    """Of a channels-last array, which may be some channels of a wider one."""
    kind = abi.FLOAT16 if x.dtype == np.float16 else abi.FLOAT32
    wide = x if x.base is None else x.base
    return abi.Image(x.ctypes.data, kind, *x.shape, wide.shape[-1])


def random_image(shape, dtype=np.float16, spare=0, seed=0):
    wide = np.random.default_rng(seed).standard_normal((*shape[:3], shape[3] + spare))
    return wide.astype(dtype)[..., : shape[3]]


def error(found, exact):
    return np.linalg.norm(found - exact) / max(np.linalg.norm(exact), 1e-3)


@dataclass
class Layer:
    g: Geometry
    algorithm: abi.Algorithm
    function: str = "linear"
    """Or "prelu", which has a slope for each filter."""
    extra: tuple[int, int] = (0, 0)

    def __post_init__(self):
        g, random = self.g, np.random.default_rng(self.g.channels + self.g.filters)
        weight = random.standard_normal((g.filters, *g.kernel, g.channels // g.groups), np.float32)
        self.weight = weight / np.float32(weight[0].size ** 0.5)
        self.bias, self.slopes = random.uniform(-1, 2, (2, g.filters)).astype(np.float32)

    def output_shape(self, shape):
        size = self.g.output_size(shape[1] + self.extra[0], shape[2] + self.extra[1])
        return (shape[0], *size, self.g.filters)

    def call(self, shape):
        """It lacks only the addresses of its images."""
        padded = (shape[0], shape[3], shape[1] + self.extra[0], shape[2] + self.extra[1])
        call, self.packed = library.pack(self.weight, self.g, padded, self.algorithm)
        call.input.height, call.input.width = shape[1:3]
        call.window.extra, call.bias = self.extra, self.bias.ctypes.data
        call.activation = abi.activation(self.function.replace("prelu", "leaky"), 0.1)
        call.slopes = self.slopes.ctypes.data if self.function == "prelu" else None
        return call

    def exact(self, x):
        g = self.g
        x, weight = (
            torch.from_numpy(each).double().permute(0, 3, 1, 2) for each in (x, self.weight)
        )
        bias, slopes = (torch.from_numpy(each).double() for each in (self.bias, self.slopes))
        x = F.pad(x, (0, self.extra[1], 0, self.extra[0]))
        y = F.conv2d(x, weight, bias, g.stride, g.padding, g.dilation, g.groups)
        if self.function == "prelu":
            y = F.prelu(y, slopes)
        else:
            y = activate(y, Activation(self.function, 0.1 * (self.function == "leaky")))
        return y.permute(0, 2, 3, 1).numpy()

    def bound(self, x, dtype=np.float16):
        """A call on `x`, and the array that it writes."""
        call, y = self.call(x.shape), np.zeros(self.output_shape(x.shape), dtype)
        call.input, call.output = image(x), image(y)
        return call, y

    def __call__(self, x, dtype=np.float16):
        call, y = self.bound(x, dtype)
        library.run(abi.Operation.CONVOLVE, call)
        return y
