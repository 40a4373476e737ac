"""Times the contenders of one model in turns, in a process with the benchmark's settings."""

import copy
import time
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.processes import Contender, serve, started
from benchmarks.training.contenders import HALFSTEP, RIVALS, Training, training
from benchmarks.training.models import Task, task
from halfstep.bench.memory import saved_bytes
from halfstep.timing import Timing, interleave

Cells = dict[str, dict[str, Any]]
"""By contender."""

_CLOSE = 1.1
"""Below this speed-up, the noise of a short race could hide a slowdown."""
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# glibc otherwise hands large tensors back to the system, and each step faults them in again.
# That costs FP32 more than it costs Halfstep, so leaving it would flatter the ratios.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def new_worker(threads: int, avx2: bool, data: Path = Path()) -> AbstractContextManager[Contender]:
    settings = {"OMP_NUM_THREADS": str(threads)} | _KEEP_MEMORY | (_AVX2 if avx2 else {})
    return started("benchmarks.training.worker", [data.resolve()], settings)


class Worker:
    def __init__(self, data: str) -> None:
        self._data = Path(data)
        self._task: Task
        self._running: dict[str, Training] = {}

    def warm(self, model: str, batch: int, size: int) -> dict[str, Any]:
        self._task = task(model, batch, size, self._data)
        return self._start("compile")

    def race(
        self, model: str, batch: int, size: int, names: list[str], seconds: float, rerun: float = 0
    ) -> Cells:
        """Every ratio is to FP32 in this race. `loop_speedup` is the loop's over a rival.

        A close race is run again for `rerun` seconds, and then only that one counts.
        """
        self._running = {}
        self._task, cells = task(model, batch, size, self._data), {}
        for name in ("fp32", *names):
            try:
                cells[name] = self._start(name)
            except Exception as error:
                if name not in RIVALS:
                    raise
                cells[name] = {"failed": traceback.format_exception_only(error)[0].splitlines()[0]}
        steps = {name: each.step for name, each in self._running.items()}
        timings = interleave(steps, seconds=seconds, warm_up=0)
        ours = (timings[name] for name in names if name in HALFSTEP)
        if rerun and any(_ratio(timings["fp32"], each) < _CLOSE for each in ours):
            timings = interleave(steps, seconds=rerun, warm_up=0)
        fp32 = timings.pop("fp32")
        for name, timing in timings.items():
            cell = cells[name]
            cell |= timing.as_json()
            cell |= {"fp32_ms": fp32.median * 1e3, "speedup": _ratio(fp32, timing)}
            cell["fp32_first_loss"] = cells["fp32"]["first_loss"]
            cell["start_adds_s"] = cell.pop("start_s") - cell.pop("start_steps") * timing.median
            if name in RIVALS and "loop" in timings:
                cell["loop_speedup"] = _ratio(timing, timings["loop"])
        return {name: cells[name] for name in names}

    def saved(self) -> Cells:
        """What Halfstep's contenders of the last race keep for the backward pass."""
        sizes = {
            name: saved_bytes(each.step, each.model)
            for name, each in self._running.items()
            if name not in RIVALS
        }
        fp32 = sizes.pop("fp32")
        return {name: {"saved_mb": x / 1e6, "saved_share": x / fp32} for name, x in sizes.items()}

    def errors(self) -> Cells:
        """Their gradients' error by norm, and that of FP32 on weights and images rounded to FP16.

        It is measured after the race, so on the path that was timed.
        """
        job, plain = self._task, self._running["fp32"].model
        state = job.model.state_dict()

        def gradient(model: nn.Module, dtype: torch.dtype = torch.float32) -> Tensor:
            rounded = copy.copy(state)  # With its metadata, which some models read.
            rounded.update((key, x.to(dtype).to(x.dtype)) for key, x in state.items())
            model.load_state_dict(rounded)
            model.zero_grad()
            torch.manual_seed(1)
            job.loss(model, job.images.to(dtype).float()).backward()
            return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

        expected = gradient(plain).double()

        def error(found: Tensor) -> float:
            return float((found - expected).norm() / expected.norm())

        rounding = error(gradient(plain, torch.float16))
        return {
            name: {"error": error(gradient(each.model)), "rounding_error": rounding}
            for name, each in self._running.items()
            if name in HALFSTEP
        }

    def _start(self, name: str) -> dict[str, Any]:
        if name == "autocast" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return {"failed": "no BF16"}  # PyTorch's fallback takes minutes for a step.
        # Halfstep examines its first two passes, so both count as its start.
        model, steps = copy.deepcopy(self._task.model), 2 if name in HALFSTEP else 1
        torch.manual_seed(1)
        began = time.perf_counter()
        contender = training(name, self._task, model)
        losses = [contender.step() for _ in range(steps)]
        self._running[name] = contender
        seconds = time.perf_counter() - began
        return {"first_loss": losses[0], "start_s": seconds, "start_steps": steps}


def _ratio(slow: Timing, fast: Timing) -> float:
    """The median over the rounds, which a drift of the machine's speed does not move."""
    return median(a / b for a, b in zip(slow.samples, fast.samples, strict=True))


if __name__ == "__main__":
    serve(Worker)
