# mypy: allow-untyped-defs
"""Activations and their derivatives on FP32 blocks, for use inside kernels.

Each choice is a `where` whose condition is false for NaN, so that a NaN is passed on and an
overflow cannot hide. `maximum` would swallow it.
"""

import triton
import triton.language as tl


@triton.jit
def _tanh_softplus(x):
    # With n = eˣ(eˣ + 2) it is n / (n + 2), which is 1 in FP32 long before eˣ overflows.
    e = tl.exp(tl.where(x > 20.0, 20.0, x))
    n = e * (e + 2.0)
    return n / (n + 2.0)


@triton.jit
def activate(x, slope, FUNCTION: tl.constexpr):
    if FUNCTION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif FUNCTION == "leaky":
        x = tl.where(x < 0.0, x * slope, x)
    elif FUNCTION == "relu6":
        x = tl.where(x < 0.0, 0.0, tl.where(x > 6.0, 6.0, x))
    elif FUNCTION == "logistic":
        x = tl.sigmoid(x)
    elif FUNCTION == "swish":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "mish":
        x = x * _tanh_softplus(x)
    else:
        tl.static_assert(FUNCTION == "linear")
    return x


@triton.jit
def derivative(x, slope, FUNCTION: tl.constexpr):
    """Of `activate`, at its input. At a kink it takes the side that PyTorch takes."""
    if FUNCTION == "relu":
        d = tl.where(x > 0.0, 1.0, 0.0)
    elif FUNCTION == "leaky":
        d = tl.where(x > 0.0, 1.0, slope)
    elif FUNCTION == "relu6":
        d = tl.where((x > 0.0) & (x < 6.0), 1.0, 0.0)
    elif FUNCTION == "logistic":
        s = tl.sigmoid(x)
        d = s * (1.0 - s)
    elif FUNCTION == "swish":
        s = tl.sigmoid(x)
        d = s * (1.0 + x * (1.0 - s))
    elif FUNCTION == "mish":
        t = _tanh_softplus(x)
        d = t + x * tl.sigmoid(x) * (1.0 - t * t)
    else:
        tl.static_assert(FUNCTION == "linear")
        d = tl.full(x.shape, 1.0, tl.float32)
    return d
