"""`compress`: DDP's gradients in 16 bits on the wire, and in FP32 wherever they are added.

A 16-bit all-reduce rounds at every hop, and overflows. Here each rank is sent one share of every
rank's gradient, averages those in FP32, and sends the mean to all. That is as many bytes as a
16-bit ring, with two roundings however many ranks there are. Two ranks simply swap everything.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep.distributed.codec import BLOCK, FORMATS, Chunk, Codec, split_into_chunks
from halfstep.distributed.collectives import Collectives, Transfer
from halfstep.distributed.link import Choice, choose_format
from halfstep.errors import HalfstepError
from halfstep.policy import spelled
from halfstep.precision.ranks import attach
from halfstep.precision.wrappers import distributed_wrapper, unwrap
from halfstep.torch_compat import no_torch_dispatch

_MAX_IN_FLIGHT = 4
"""Chunks whose shares may be on their way before the oldest is waited for."""

Pipeline = Iterator[None]
"""A generator that yields after starting each collective, so that the backward pass goes on."""


def compress(
    model: nn.Module,
    format: str = "auto",
    clip: float | None = None,
    *,
    error_feedback: bool = False,
) -> "Compression":
    """Makes a `DistributedDataParallel` model send its gradients in `format`.

    format          "fp16", "bf16", "none" for FP32, or "auto" for the fastest on the ranks' link
    clip            the largest magnitude that a finite element of a rank's gradient is sent with
    error_feedback  whether each step's rounding error is added to the next step's gradient

    Call it on every rank, before the first step. The buckets are the model's own `bucket_cap_mb`.
    """
    wrapper = distributed_wrapper(model)
    if wrapper is None:
        raise HalfstepError(
            f"the model is a {type(model).__name__}. Wrap it in DistributedDataParallel first."
        )
    name = spelled(format) if isinstance(format, str) else None
    if name not in ("auto", *FORMATS, "none"):
        raise HalfstepError(f'the format is {format!r}. Use "fp16", "bf16", "none" or "auto".')
    if clip is not None and not (isinstance(clip, int | float) and 0 < clip < math.inf):
        raise HalfstepError(f"clip is {clip!r}. Use a positive number such as 100, or None.")
    choice = Choice(str(name), None)
    if name == "auto":
        choice = choose_format(wrapper.process_group, wrapper.device, error_feedback)
    compression = Compression(wrapper, choice, clip, error_feedback)
    try:
        wrapper.register_comm_hook(compression, Compression._hook)
    except RuntimeError as error:
        raise HalfstepError(
            "the model already has a communication hook, and PyTorch allows one. Call compress "
            "once, and register no other."
        ) from error
    attach(wrapper, compression)
    return compression


class Compression:
    """DDP's communication hook. Only the backward thread starts collectives, so in one order."""

    def __init__(
        self, wrapper: Any, choice: Choice, clip: float | None, error_feedback: bool
    ) -> None:
        self.loss_scale = 1.0
        """What the gradients are multiplied by. A stepper sets it; with another scaler, you do."""
        self.collectives = Collectives(wrapper.process_group)
        self.use(choice)
        self._clip = clip
        self._residuals = Residuals() if error_feedback and self._codec else None
        self._named = {k: p for k, p in unwrap(wrapper).named_parameters() if p.requires_grad}
        # The hook is then not called for every bucket, so none can be left for a later call.
        self._at_once = getattr(wrapper, "skip_all_reduce_unused_params", False)
        self._on_trial = False
        self._scattering: deque[Pipeline] = deque()
        self._arriving: list[Pipeline] = []
        self._futures: list[tuple[torch.futures.Future[Tensor], Tensor]] = []

    def use(self, choice: Choice) -> None:
        """Sets `format` and `reason`. All ranks must do so between the same two steps."""
        self.format, self.reason = choice
        self._codec = Codec(FORMATS[self.format]) if self.format in FORMATS else None

    @property
    def bytes_sent(self) -> int:
        """Of gradients, by this rank, without the network's own headers."""
        return self.collectives.bytes_sent

    @property
    def seconds_waited(self) -> float:
        """The time that this rank has been blocked on gradients."""
        return self.collectives.seconds_waited

    def state_dict(self) -> dict[str, Tensor]:
        """The mean of the ranks' residuals, which suits any number of ranks. All must call it."""
        kept = self._residuals.kept if self._residuals else {}
        state = {
            key: kept[p] / self.collectives.size for key, p in self._named.items() if p in kept
        }
        for residual in state.values():
            self.collectives.wait(self.collectives.all_reduce(residual), residual.device)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, residual in state.items():
            if key not in self._named or residual.shape != (self._named[key].numel(),):
                raise HalfstepError(
                    f"the saved residual of {key} fits no parameter of this model. Load it into "
                    "the model that it came from."
                )
        if self._residuals:
            self._residuals.load({self._named[key]: each for key, each in state.items()})

    @contextmanager
    def on_trial(self, loss_scale: float) -> Iterator[None]:
        """Backward passes in the block leave the residuals as they are, until `accept`."""
        self.loss_scale, self._on_trial = loss_scale, True
        try:
            yield
        finally:
            self._on_trial = False

    def accept(self) -> None:
        if self._residuals:
            self._residuals.keep()

    def _hook(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer = bucket.buffer()
        future: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        self._futures.append((future, buffer))
        # A repair watches every operation, and must not take the wire's values for gradients.
        with no_torch_dispatch(), torch.no_grad():
            self._send(bucket)
            if bucket.is_last() or self._at_once:
                self._finish()
        return future

    def _send(self, bucket: dist.GradBucket) -> None:
        buffer, codec = bucket.buffer(), self._codec
        if self._clip is not None and not buffer.is_sparse:
            limit = min(self._clip * self.loss_scale, torch.finfo(buffer.dtype).max)
            buffer.copy_(buffer.where(buffer.isinf(), buffer.clamp(-limit, limit)))
        parameters = bucket.parameters()
        if codec is None or buffer.is_sparse or parameters[0].is_complex():
            self._arriving.append(_advance(self._all_reduce_fp32(buffer)))
            return
        sizes = tuple(parameter.numel() for parameter in parameters)
        gradients = buffer.split(sizes)
        feedback = self._residuals.of(parameters) if self._residuals else None
        chunks, earlier = split_into_chunks(sizes, self.collectives.size), len(self._scattering)
        shares, rounds = (self.collectives.size, 2) if self.collectives.size > 2 else (1, 1)
        allocate = partial(codec.allocate, self.collectives.size, device=buffer.device)
        transfers = [
            [
                self.collectives.post_receives(allocate(chunk.blocks // shares))
                for _ in range(rounds)
            ]
            for chunk in chunks
        ]
        for chunk, of_chunk in zip(chunks, transfers, strict=True):
            pipeline = _advance(
                self._all_reduce_compressed(chunk, of_chunk, gradients, feedback, codec)
            )
            if rounds == 1:
                self._arriving.append(pipeline)
                continue
            self._scattering.append(pipeline)
            # Those of earlier buckets have had part of the backward pass to arrive in.
            while earlier > 0 or len(self._scattering) > _MAX_IN_FLIGHT:
                self._arriving.append(_advance(self._scattering.popleft()))
                earlier -= 1

    def _finish(self) -> None:
        while self._scattering:
            self._arriving.append(_advance(self._scattering.popleft()))
        pipelines, futures = self._arriving, self._futures
        self._arriving, self._futures = [], []
        for pipeline in pipelines:
            next(pipeline, None)
        if self._codec:
            self._codec.buffers.reclaim()
        if self._residuals and not self._on_trial:
            # The means are the same everywhere, so all ranks drop a bad step's residuals together.
            finite = [each.isfinite().all() for _, each in futures if not each.is_sparse]
            self._residuals.keep(torch.stack(finite).all() if finite else None)
        for future, buffer in futures:
            future.set_result(buffer)

    def _all_reduce_fp32(self, buffer: Tensor) -> Pipeline:
        values = buffer.to(torch.promote_types(buffer.dtype, torch.float32)).div_(
            self.collectives.size
        )
        work = self.collectives.all_reduce(values)
        yield
        self.collectives.wait(work, buffer.device)
        if values is not buffer:
            buffer.copy_(values)

    def _all_reduce_compressed(
        self,
        chunk: Chunk,
        transfers: list[Transfer],
        gradients: tuple[Tensor, ...],
        feedback: tuple[list[Tensor], list[Tensor]] | None,
        codec: Codec,
    ) -> Pipeline:
        link, scale = self.collectives, self.loss_scale
        shares = link.size if len(transfers) == 2 else 1
        flat = chunk.gather(gradients, codec.scratch(chunk.blocks, gradients[0].device))
        if feedback:
            flat.add_(chunk.gather(feedback[0], torch.empty_like(flat)), alpha=scale)
        values = flat.view(shares, -1, BLOCK)
        link.send(transfers[0], messages := codec.encode(values))
        error = values - codec.decode(messages) if feedback else None
        del flat, values  # A paused pipeline would keep them.

        if shares > 1:
            yield
            mean = codec.mean(link.receive(transfers.pop(0)))
            link.send(transfers[0], messages := codec.encode(mean))
            if error is not None:  # The next mean divides it by the ranks again.
                error[link.rank].add_((mean - codec.decode(messages))[0], alpha=shares)
            del mean
        if feedback and error is not None:
            chunk.scatter(error.div_(scale), feedback[1])
        del error
        yield
        unpack = codec.decode if shares > 1 else codec.mean
        chunk.scatter(unpack(link.receive(transfers.pop())), gradients)


def _advance(pipeline: Pipeline) -> Pipeline:
    next(pipeline)
    return pipeline


class Residuals:
    """Error feedback by parameter: flat FP32, without the loss scale. New ones are pending."""

    def __init__(self) -> None:
        self.kept: dict[Tensor, Tensor] = {}
        self._pending: dict[Tensor, Tensor] = {}

    def of(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The residuals to add, and the pending ones to fill."""
        for parameter in parameters:
            if parameter not in self.kept:
                self.kept[parameter] = parameter.new_zeros(parameter.numel(), dtype=torch.float32)
            self._pending[parameter] = torch.empty_like(self.kept[parameter])
        return [self.kept[p] for p in parameters], [self._pending[p] for p in parameters]

    def keep(self, condition: Tensor | None = None) -> None:
        """Accepts the latest pass; with a condition, only if it holds, which the device decides."""
        for parameter, pending in self._pending.items():
            before = self.kept[parameter]
            self.kept[parameter] = (
                pending if condition is None else pending.where(condition, before)
            )
        self._pending = {}

    def load(self, residuals: Mapping[Tensor, Tensor]) -> None:
        self._pending = {}
        self.kept = {
            parameter: residual.to(parameter.device, torch.float32, copy=True)
            for parameter, residual in residuals.items()
        }
