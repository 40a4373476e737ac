"""A network's forward and backward passes in training, replayed as two CUDA graphs.

The loss and the update stay outside: the one depends on how many objects a batch holds, and the
other on whether the step was finite.

`torch.cuda.make_graphed_callables` does not serve. It hands out its gradient buffers, which the
next pass of an accumulated step overwrites, and its warm-up moves batch norm's statistics.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.func import functional_call

from halfstep.backends.cuda.capture import GraphRecorder, Replay, check_replay
from halfstep.errors import warn
from halfstep.fast_path import FastPath, check_close
from halfstep.formats.model import layer_of
from halfstep.ir.maps import Crop
from halfstep.kernels import triton
from halfstep.network.network import Network
from halfstep.precision.gpu import gpu_of
from halfstep.precision.stepper import Stepper
from halfstep.torch_compat import foreach_copy_, foreach_mul
from halfstep.training.forward import Forward
from halfstep.training.fused_norms import FusedNorms

MAX_RECORDINGS = 24
"""Darknet's multi-scale training draws from about 10 sizes at 416 pixels, and 20 at 896."""
_UNRECORDED = "--graph could not record the network"
_GRADIENT_TOLERANCE = 5e-2
"""cuDNN adds up gradients in no fixed order, and BF16 then rounds each layer's differently."""


def graphed(network: Network, stepper: Stepper) -> Forward:
    """A stand-in for `network.run`. Make a new one after changing a layer's hooks or settings."""
    device = next(network.parameters()).device
    if device.type != "cuda":
        warn(f"--graph needs a CUDA device, so training on the {device.type} runs without it.")
        return network.run
    fuse = gpu_of(device).triton and triton.installed()
    return GraphedPasses(network, stepper, GraphRecorder(device), FusedNorms() if fuse else None)


@dataclass(frozen=True)
class _Recording:
    images: Tensor
    forward: Replay
    outputs: tuple[Tensor, ...]
    output_grads: tuple[Tensor, ...]
    backward: Replay
    parameters: tuple[Tensor, ...]
    """Those that get a gradient."""
    grads: list[Tensor]


class GraphedPasses:
    """Records each input size when it first comes, and all of them anew after a repair."""

    def __init__(
        self, network: Network, stepper: Stepper, recorder: GraphRecorder, norms: FusedNorms | None
    ) -> None:
        self._network, self._stepper, self._norms = network, stepper, norms
        stepper.bare = True  # A recording cannot hold the checks that a model makes of itself.
        self._recorder, self._graphs = recorder, FastPath("Training goes on without it.")
        self._recordings: OrderedDict[object, _Recording] = OrderedDict()
        self._grads: dict[str, Tensor] = {}
        self._recorded_for: object = None
        self.replays = 0
        for node in network.graph.nodes:
            if isinstance(node.op, Crop):
                reason = f"layer {node.name} draws its random crop on the host"
                self._graphs.disable(f"{_UNRECORDED} ({reason})")

    def __call__(self, images: Tensor, names: Sequence[str]) -> tuple[Tensor, ...]:
        # A diagnosis watches the layers one by one, and a replay would not show it any.
        if self._stepper.diagnosing:
            self._forget()  # Their pool holds the memory of a whole pass, which this one needs.
            return self._network.run(images, names)
        if self._graphs.failure or not torch.is_grad_enabled():
            return self._network.run(images, names)
        recording = self._recording(images, tuple(names))
        if recording is None:
            return self._network.run(images, names)
        return _Replayed.apply(self, recording, images, *recording.parameters)

    def _recording(self, images: Tensor, names: tuple[str, ...]) -> _Recording | None:
        network = self._network
        tensors = (*network.parameters(), *network.buffers())
        addresses = [(each.data_ptr(), each.requires_grad) for each in tensors]
        state = (self._stepper.plan, network.training, addresses)
        if state != self._recorded_for:
            self._forget()
            self._recorded_for = state
        key = (images.shape, images.dtype, names)
        if key not in self._recordings:
            recording = None
            with self._graphs.checking(_UNRECORDED, RuntimeError):
                recording = self._record(images, names)
            if self._graphs.failure:
                self._forget()
            if recording is None:
                return None
            self._recordings[key] = recording
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def _record(self, images: Tensor, names: tuple[str, ...]) -> _Recording | None:
        """None if the batch is not finite, since a recording could not be checked on it."""
        network, static = self._network, images.detach().clone()
        trained = {key: each for key, each in network.named_parameters() if each.requires_grad}
        twins: dict[str, Tensor] = {}

        def forward() -> tuple[Tensor, ...]:
            # A leaf's autograd node belongs to the stream that first used it, and a capture that
            # touched another stream's would fail. These share the weights' memory, nothing else.
            twins.update({key: each.detach().requires_grad_() for key, each in trained.items()})
            with self._norms.installed_on(network) if self._norms else nullcontext():
                return functional_call(network, twins, (static, names))

        def gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> dict[str, Tensor]:
            live = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
            if not live:
                raise RuntimeError("no gradient reaches a layer yet")
            roots, root_grads = zip(*live, strict=True)
            found = torch.autograd.grad(roots, list(twins.values()), root_grads, allow_unused=True)
            return {key: grad for key, grad in zip(twins, found, strict=True) if grad is not None}

        def rehearse() -> tuple[list[Tensor], list[Tensor], dict[str, Tensor]]:
            outputs = forward()
            # Small enough that FP16 holds their sums over a map, and far above its underflow.
            noise = [torch.randn_like(each) * max(each.numel(), 1) ** -0.25 for each in outputs]
            return [each.detach() for each in outputs], noise, gradients(outputs, noise)

        with _leaving_no_trace(network, images.device):
            expected, seeds, reached = self._recorder.warm_up(rehearse)
        if not all(each.isfinite().all() for each in expected):
            return None
        # One set of gradients for all sizes: each set is as large as the model.
        for key in set(reached) - set(self._grads):
            self._grads[key] = torch.empty_like(trained[key])
        grads = [self._grads[key] for key in reached]

        def backward() -> None:
            foreach_copy_(grads, list(gradients(outputs, seeds).values()))

        with _leaving_no_trace(network, images.device):
            replay_forward, outputs = self._recorder.record(forward)
            replay_backward, _ = self._recorder.record(backward)
        outputs = tuple(each.detach() for each in outputs)
        with _leaving_no_trace(network, images.device):
            replay_forward()
            replay_backward()
        check_replay(outputs, expected)
        _check_gradients(self._grads, reached)
        parameters = tuple(trained[key] for key in reached)
        return _Recording(
            static, replay_forward, outputs, tuple(seeds), replay_backward, parameters, grads
        )

    def _forget(self) -> None:
        self._recordings.clear()
        self._grads.clear()


def _check_gradients(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """By layer, because the gradient of a bias before a batch norm is only rounding noise."""
    for layer, group in groupby(expected, layer_of):
        keys = list(group)
        ours, theirs = (torch.cat([x[key].flatten() for key in keys]) for x in (found, expected))
        finite = theirs.isfinite()
        subject = f"its replay gives layer {layer} other gradients,"
        check_close(subject, [ours[finite]], [theirs[finite]], _GRADIENT_TOLERANCE)


@contextmanager
def _leaving_no_trace(network: Network, device: torch.device) -> Iterator[None]:
    """Puts the running statistics and the random generators back afterwards."""
    saved = [(each, each.clone()) for each in network.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for buffer, before in saved:
            buffer.copy_(before)


class _Replayed(torch.autograd.Function):
    """Both directions return copies, because the next replay overwrites the originals."""

    @staticmethod
    def forward(
        ctx: Any, owner: GraphedPasses, recording: _Recording, images: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        recording.images.copy_(images)
        recording.forward()
        owner.replays += 1
        ctx.owner, ctx.recording, ctx.turn = owner, recording, owner.replays
        return tuple(each.clone() for each in recording.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.turn != ctx.owner.replays:
            raise RuntimeError("a recorded pass must be back-propagated once, before the next one")
        # A loss that the caller keeps must not keep the recording's memory.
        recording, ctx.recording, ctx.turn = ctx.recording, None, None
        for static, grad in zip(recording.output_grads, output_grads, strict=True):
            static.copy_(grad)
        recording.backward()
        return None, None, None, *foreach_mul(recording.grads, 1.0)
