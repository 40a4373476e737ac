"""The one place that touches PyTorch's global TF32 flags."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Not `cudnn.rnn`: in older releases, moving an RNN to a GPU puts a module in that flag's place.
_FLAGS = [torch.backends._FP32Precision("cuda", each) for each in ("matmul", "conv", "rnn")]


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Sets what cuDNN and cuBLAS may do with FP32 operands, and restores the caller's choice.

    Only the per-operation flags are used. Reading the older `allow_tf32` ones raises once a
    program has set these, while these can always be read.
    """
    before = [flag.fp32_precision for flag in _FLAGS]
    for flag in _FLAGS:
        flag.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        for flag, value in zip(_FLAGS, before, strict=True):
            flag.fp32_precision = value


@contextmanager
def agreeing_with_older_flag() -> Iterator[None]:
    """For `torch.export`, which reads cuDNN's `allow_tf32` and so needs ours to say the same."""
    with tf32(True):
        try:
            allowed = torch.backends.cudnn.allow_tf32
        except RuntimeError:
            allowed = False
    with tf32(allowed):
        yield
