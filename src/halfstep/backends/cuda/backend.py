"""A program as a back end: one recorded graph for each input shape."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from halfstep.backends.base import Backend, Visit
from halfstep.backends.cuda.capture import GraphRecorder, Replay, check_replay
from halfstep.backends.cuda.executor import Executor
from halfstep.fast_path import FastPath

MAX_GRAPHS = 8


@dataclass(frozen=True)
class _RecordedGraph:
    replay: Replay
    input: Tensor
    outputs: tuple[Tensor, ...]


class CudaBackend(Backend):
    def __init__(self, executor: Executor, recorder: GraphRecorder) -> None:
        self._executor, self._recorder = executor, recorder
        self._graphs = FastPath("Kernels are launched one by one.")
        self._recordings: OrderedDict[torch.Size, _RecordedGraph] = OrderedDict()
        triton = any(each.triton for each in executor.program.instructions)
        self.name = "cuda+triton" if triton else "cuda"

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        if self._graphs.failure:
            return self._executor.run(x)
        if x.shape not in self._recordings:
            return self._record(x)
        self._recordings.move_to_end(x.shape)
        recording = self._recordings[x.shape]
        recording.input.copy_(x)
        recording.replay()
        return tuple(output.clone() for output in recording.outputs)

    def trace(self, x: Tensor, visit: Visit) -> None:
        self._executor.run(x, visit)

    def _record(self, x: Tensor) -> tuple[Tensor, ...]:
        """Runs `x` eagerly, and keeps a recording if its replay gives the same."""
        static = x.clone()
        run = partial(self._executor.run, static)
        # Copies, because an output can be a view of `static`.
        expected = [each.clone() for each in self._recorder.warm_up(run)]
        if not all(each.isfinite().all() for each in expected):
            return tuple(expected)  # Nothing could be checked against these.
        with self._graphs.checking("a CUDA graph could not be used", RuntimeError):
            replay, outputs = self._recorder.record(run)
            replay()
            check_replay(outputs, expected)
            self._recordings[x.shape] = _RecordedGraph(replay, static, outputs)
        while len(self._recordings) > (0 if self._graphs.failure else MAX_GRAPHS):
            self._recordings.popitem(last=False)
        return tuple(expected)
