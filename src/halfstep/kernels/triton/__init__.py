"""Triton kernels for NVIDIA GPUs. Triton is optional: this file imports without it."""

from importlib.util import find_spec

ACTIVATIONS = ("linear", "relu", "leaky", "relu6", "logistic", "swish", "mish")
"""Those that the kernels can apply in passing."""


def installed() -> bool:
    return find_spec("triton") is not None
