"""Finding NaN and infinity in gradients, and keeping them from the weights in a plain loop."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.errors import HalfstepError, warn
from halfstep.kernels.cpu.finite import surely_finite
from halfstep.torch_compat import (
    after_backward,
    all_parameters,
    backward_id,
    foreach_check_and_unscale_,
    foreach_norm,
    sparse_values,
)

_steps: list[None] = []
"""One entry for each stepper that is in its backward pass. A GPU runs that in another thread."""


def check_and_multiply(tensors: list[Tensor], flag: Tensor, factor: Tensor) -> None:
    """Sets the flag if any element is not finite, in the same pass over memory."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    for (device, dtype), group in groups.items():
        if dtype.itemsize == 2:
            # The fused operation lacks BF16 on CUDA, and these are never unscaled in place.
            group = [peaks_of(group)]
        found = flag.to(device)
        foreach_check_and_unscale_(group, found, factor.to(device))
        if found is not flag:
            flag.copy_(found)


def peaks_of(tensors: list[Tensor]) -> Tensor:
    """The largest magnitude in each, in FP32 on the device of the first."""
    peaks = foreach_norm(tensors, torch.inf)
    return torch.stack([each.to(peaks[0].device) for each in peaks]).float()


def dense_part(gradient: Tensor) -> Tensor:
    """A dense real tensor that shares the gradient's memory."""
    if gradient.is_sparse:
        return sparse_values(gradient)
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def gradients_of(leaves: Iterable[Tensor]) -> list[Tensor]:
    """As dense parts, without the empty ones."""
    parts = (dense_part(each.grad) for each in leaves if each.grad is not None)
    return [each for each in parts if each.numel()]


@contextmanager
def guard_suspended() -> Iterator[None]:
    """For a stepper, which checks the gradients itself."""
    _steps.append(None)
    try:
        yield
    finally:
        _steps.pop()


class GradientGuard:
    """Checks the model's `.grad` when a backward pass ends, after DDP has averaged them.

    If one is not finite all become None, which an optimiser skips. Every rank sees the same.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # A parameter's hooks are invisible to the collector.
        self._handles: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        self._pass = -1

    def cover(self) -> None:
        """Takes in the parameters that are new."""
        for each in self._parameters():
            known = id(each) in self._handles and self._handles[id(each)][0]() is each
            # `functional_call` may have put a computed tensor in a parameter's place.
            if not known and each.is_leaf and each.is_floating_point() and not each.is_inference():
                trained = each.requires_grad  # A frozen one may be released later.
                handle = each.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                self._handles[id(each)] = weakref.ref(each.requires_grad_(trained)), handle

    def remove(self) -> None:
        for _, handle in self._handles.values():
            handle.remove()
        self._handles.clear()

    def _parameters(self) -> list[nn.Parameter]:
        return [] if (model := self._model()) is None else all_parameters(model)

    def _arrived(self, _: Tensor) -> None:
        if not _steps and self._pass != (now := backward_id()):
            self._pass = now
            after_backward(lambda: after_backward(self._check))  # After DDP's own callback.

    @torch.no_grad()
    def _check(self) -> None:
        if not (gradients := gradients_of(self._parameters())) or surely_finite(gradients):
            return
        if not peaks_of(gradients).isfinite().all():
            for each in self._parameters():
                each.grad = None
            warn(
                "a gradient is not finite, in FP32 either. All the model's gradients were set to "
                "None, so that the optimiser skips this batch. Check its data and the loss."
            )
        narrow = [each for each in gradients if each.dtype == torch.float16]
        if narrow and peaks_of(narrow).amax() < torch.finfo(torch.float16).tiny:
            raise HalfstepError(
                "these gradients are too small for pure-fp16 to hold at their true size. Train "
                'with stepper.step, or use "fp16", which keeps them in FP32.'
            )
