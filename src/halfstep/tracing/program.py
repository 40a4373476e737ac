"""The forward and the backward pass of some operations, each as one native call."""

import ctypes
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels.cpu.memory import in_huge_pages
from halfstep.kernels.native import abi, library
from halfstep.kernels.native.arena import allocate, buffer_and_offset, pointer_places, virtual_parts
from halfstep.kernels.native.assembler import Call
from halfstep.kernels.native.pages import empty_bytes
from halfstep.kernels.native.views import CHANNELS_LAST, FP32, Order, View
from halfstep.tracing import passes
from halfstep.tracing.builder import Builder, Op, Probe
from halfstep.tracing.layers import Norm
from halfstep.tracing.trace import Running, Value

Watcher = Callable[[str, Tensor, Tensor | None, Tensor | None], None]
"""Gets a layer, and the operands of its int16 gradients: see `Probe`."""

_STEPS, _SCRATCH, _SAVED, _TENSORS = range(4)
"""The blocks of memory that addresses count from. Each tensor is one more."""


class Memory:
    """Blocks that passes have finished with. Fresh memory would cost a page fault for each page."""

    def __init__(self) -> None:
        self._free: dict[int, NDArray[np.uint8]] = {}

    def take(self, size: int) -> NDArray[np.uint8]:
        """It comes back when the last reference to it has gone."""
        free = self._free.copy()
        # The smallest that fits, or else the largest, which gives way to a new one.
        key = min(free, key=lambda x: (len(free[x]) < size, abs(len(free[x]) - size)), default=0)
        block = self._free.pop(key, None)  # Another thread may have been quicker.
        if block is None or len(block) < size:
            block = empty_bytes(size)
        lease = block[:size]
        weakref.finalize(lease, self._free.__setitem__, id(block), block)
        return lease


class _Linked:
    """Calls in one block of words, whose addresses are filled in for each run."""

    def __init__(self, calls: Sequence[Call]) -> None:
        sizes = (-(-ctypes.sizeof(arguments) // 8) for _, arguments in calls)
        starts = [*accumulate(sizes, initial=2 * len(calls))]
        self.count, self._words = len(calls), np.zeros(starts.pop(), np.uint64)
        places, times = [], []
        for time, ((operation, arguments), start) in enumerate(zip(calls, starts, strict=True)):
            self._words[2 * time : 2 * time + 2] = operation, 8 * start
            ctypes.memmove(
                self._words.ctypes.data + 8 * start,
                ctypes.addressof(arguments),
                ctypes.sizeof(arguments),
            )
            own = pointer_places(type(arguments))
            places += [start + place // 8 for place in own]
            times += [time] * len(own)
        virtual, buffers, offsets = virtual_parts(self._words[places])
        self._places, self._buffers = np.array(places, np.intp)[virtual], buffers[virtual].tolist()
        self._words[self._places] = offsets[virtual]
        self.lives: dict[int, range] = {}
        """The calls during which each buffer is needed."""
        for buffer, time in zip(self._buffers, np.array(times)[virtual].tolist(), strict=True):
            self.lives[buffer] = range(
                self.lives[buffer].start if buffer in self.lives else time, time + 1
            )

    def place(self, homes: Mapping[int, tuple[int, int]], sizes: Mapping[int, int]) -> None:
        """`homes` has the block and the offset of some buffers. The others share scratch memory."""
        offsets = allocate(sizes, {x: life for x, life in self.lives.items() if x not in homes})
        self.scratch = max((offset + sizes[x] for x, offset in offsets.items()), default=0)
        self._homes = {x: (_SCRATCH, offset) for x, offset in offsets.items()} | dict(homes)
        self._words[self._places] += np.array([self._homes[x][1] for x in self._buffers], np.uint64)
        self._blocks = np.array(
            [self._homes[x][0] for x in self._buffers] + [_STEPS] * self.count, np.intp
        )
        self._places = np.concatenate([self._places, np.arange(1, 2 * self.count, 2)])

    def run(
        self,
        memory: Memory,
        saved: int,
        tensors: Sequence[Tensor],
        probes: Sequence[Probe] = (),
        watcher: Any = None,
    ) -> None:
        words, scratch = self._words.copy(), memory.take(self.scratch)
        bases = [words.ctypes.data, scratch.ctypes.data, saved, *map(Tensor.data_ptr, tensors)]
        words[self._places] += np.array(bases, np.uint64)[self._blocks]

        def real(view: View | None) -> Tensor | None:
            if view is None or (found := buffer_and_offset(view.address)) is None:
                return None
            block, offset = self._homes[found[0]]
            return torch.from_numpy(view._replace(address=bases[block] + offset + found[1]).array())

        done = 0
        for probe in probes:
            library.run_at(bases[_STEPS] + 16 * done, probe.time - done)
            watcher(probe.layer, *map(real, probe[2:]))
            done = probe.time
        library.run_at(bases[_STEPS] + 16 * done, self.count - done)


class Program:
    """For inputs with the strides of these, and that need a gradient as these do."""

    def __init__(
        self,
        ops: Sequence[Op],
        inputs: Mapping[Value, Tensor],
        layouts: Mapping[Value, tuple[int, ...]],
        outputs: Sequence[Value],
        wide: Collection[Value],
        memory: Memory,
    ) -> None:
        """`layouts` has the strides that some outputs must get. `wide` values stay out of FP16."""
        tracked = [op.running for op in ops if isinstance(op, Norm) and op.running]
        ops = passes.fused(ops, outputs)
        narrow = passes.narrow_values(ops, {*wide, *outputs})
        self.rounded = rounded = passes.narrow_values(ops, {*wide, *outputs}, forward=True)
        self._builder = b = Builder(ops, narrow, rounded, passes.parts_of(ops, narrow, rounded))
        self._inputs, self._outputs, self._memory = list(inputs), outputs, memory
        for value, x in inputs.items():
            b.views[value] = View(b.code.new(value.shape).address, FP32, value.shape, x.stride())
        self._strides = [x.stride() for x in inputs.values()]
        b.wanted.update(value for value, x in inputs.items() if x.requires_grad)
        self._layouts = {value: b.views[value].order for value in inputs}
        self._homes = {_buffer(b.views[x]): (_TENSORS + index, 0) for index, x in enumerate(inputs)}
        b.forward()
        calls, results = b.code.take_calls(), [b.views[each] for each in outputs]
        self.differentiable = [each in b.wanted for each in outputs]
        self._computed = [_dense(each.shape, each.order) for each in results]
        """The layouts in which gradients are taken."""
        self._results = [
            like._replace(strides=layouts.get(value, like.strides))
            for value, like in zip(outputs, self._computed, strict=True)
        ]
        forward_buffers = len(b.code.sizes)

        # The backward pass shows what has to be saved: all that it reads of the forward pass.
        backward = _Backward(self, self.differentiable)
        saved = [
            0,
            *(x for x in backward.linked.lives if 0 < x < forward_buffers and x not in self._homes),
        ]
        offsets = [*accumulate((-(-b.code.sizes[x] // 64) * 64 for x in saved), initial=0)]
        self._saved_bytes = offsets.pop() + 64
        self._homes |= {x: (_SAVED, offset) for x, offset in zip(saved, offsets, strict=True)}
        self._backwards = {tuple(self.differentiable): backward.placed()}

        homes = dict(self._homes)
        idle = {
            time
            for copy, times in b.copying.items()
            if _buffer(copy) not in homes
            for time in times
        }
        calls = [call for time, call in enumerate(calls) if time not in idle]
        for index, (view, like) in enumerate(zip(results, self._results, strict=True)):
            self._hand_out(view, like, homes, _TENSORS + len(inputs) + index)
        self._forward = _Linked(calls + b.code.take_calls())
        self._forward.place(homes, b.code.sizes)
        self._tracking(tracked)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor, bool]:
        """The outputs, what the backward pass needs, and whether all stayed finite on the way."""
        outputs, saved = [*map(_new, self._results)], self._memory.take(self._saved_bytes)
        library.overflowed()
        self._forward.run(self._memory, saved.ctypes.data, [*inputs, *outputs])
        statistics = saved[: 4 * self._builder.statistics.shape[0]].view(np.float32)
        finite = not library.overflowed() and bool(np.isfinite(statistics).all())
        return outputs, torch.from_numpy(saved), finite

    def as_compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A hook on saved tensors may hand back another layout."""
        return [
            x if x.stride() == strides else in_layout(x, strides)
            for x, strides in zip(inputs, self._strides, strict=True)
        ]

    def track(self, saved: Tensor, tensors: Mapping[Value, Tensor]) -> None:
        """Updates the running statistics from those of a forward pass."""
        if self._tracked:
            self._track.run(
                self._memory, saved.data_ptr(), [tensors[each] for each in self._tracked]
            )

    def backward(
        self,
        inputs: Sequence[Tensor],
        saved: Tensor,
        grads: Sequence[Tensor | None],
        watcher: Watcher | None,
        watched: slice,
    ) -> list[Tensor | None]:
        """`watcher` sees these of the convolutions, counted from the last."""
        key = tuple(
            each is not None and wanted
            for each, wanted in zip(grads, self.differentiable, strict=True)
        )
        if key not in self._backwards:
            self._backwards[key] = _Backward(self, key).placed()
        backward = self._backwards[key]
        arriving = [
            in_layout(readable(grad), like.strides)
            for grad, like, given in zip(grads, self._computed, key, strict=True)
            if given and grad is not None
        ]
        results = [like and _new(like) for like in backward.results]
        tensors = [*inputs, *arriving, *(each for each in results if each is not None)]
        backward.linked.run(
            self._memory,
            saved.data_ptr(),
            tensors,
            backward.probes[watched] if watcher else (),
            watcher,
        )
        return results

    def _hand_out(
        self, view: View, like: View, homes: dict[int, tuple[int, int]], block: int
    ) -> None:
        """Sees to it that a tensor gets `view`: by being its buffer if it can, else by a copy."""
        code, buffer = self._builder.code, _buffer(view)
        whole = code.sizes.get(buffer) == 4 * prod(view.shape) and view.dtype == FP32
        if (
            buffer in homes
            or not whole
            or view.expand(view.shape).strides != like.expand(like.shape).strides
        ):
            buffer = _buffer(
                code.compute(like._replace(address=code.new(like.shape).address), view)
            )
        homes[buffer] = block, 0

    def _tracking(self, tracked: Sequence[Running]) -> None:
        code, homes = self._builder.code, dict(self._homes)
        self._tracked: list[Value] = []

        def address(item: Value | float) -> int:
            if not isinstance(item, Value):
                return code.constant(item).address
            homes[_buffer(view := code.new(item.shape))] = _TENSORS + len(self._tracked), 0
            self._tracked.append(item)
            return view.address

        for running in tracked:
            mean, variance, count = self._builder.notes[id(running)]
            addresses = (
                *map(address, running[:2]),
                mean.address,
                variance.address,
                address(running.momentum),
            )
            code.emit(
                abi.Operation.RUNNING_STATISTICS,
                abi.RunningStatistics(*addresses, mean.shape[1], count / (count - 1)),
            )
        self._track = _Linked(code.take_calls())
        self._track.place(homes, code.sizes)


class _Backward:
    """For gradients that arrive at some of the outputs."""

    def __init__(self, program: Program, given: Sequence[bool]) -> None:
        self._program, b = program, program._builder
        arriving = {
            value: like._replace(address=b.code.new(like.shape).address)
            for value, like, present in zip(program._outputs, program._computed, given, strict=True)
            if present
        }
        first = _TENSORS + len(program._inputs)
        self._own = {
            _buffer(view): (first + index, 0) for index, view in enumerate(arriving.values())
        }
        b.backward(arriving)
        self.results: list[View | None] = []
        for value in program._inputs:
            like = _dense(value.shape, program._layouts[value]) if value in b.gradients else None
            if like:
                program._hand_out(b.gradients[value].view, like, self._own, first + len(self._own))
            self.results.append(like)
        self.linked, self.probes = _Linked(b.code.take_calls()), b.probes

    def placed(self) -> "_Backward":
        self.linked.place(self._program._homes | self._own, self._program._builder.code.sizes)
        return self


def readable(x: Tensor) -> Tensor:
    """With its values in its memory: PyTorch can leave a negation for later, or zeros unstored."""
    x = x.to_dense() if x.is_sparse else x
    return x.clone() if x.is_neg() or not x.data_ptr() else x


def in_layout(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x`, or a copy with these strides."""
    same = x.stride() == strides or all(
        size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)
    )
    return (
        x if same else torch.empty_strided(x.shape, strides, dtype=x.dtype, device="cpu").copy_(x)
    )


def _dense(shape: tuple[int, ...], order: Order) -> View:
    """PyTorch's batch norm has wrong gradients if a channels-last row has any other strides."""
    one_row = len(shape) == 4 and shape[2] == 1 and order == (0, 3, 2, 1)
    return View.dense(0, FP32, shape, CHANNELS_LAST if one_row else order)


def _new(like: View) -> Tensor:
    return in_huge_pages(
        torch.empty_strided(like.shape, like.strides, dtype=torch.float32, device="cpu")
    )


def _buffer(view: View) -> int:
    return (buffer_and_offset(view.address) or (-1,))[0]
