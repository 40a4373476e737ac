"""What this machine speeds up, measured on two small networks, and why."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halfstep.bench.precisions import BenchOptions, PrecisionResult, compare, usual_precisions
from halfstep.devices import visible_gpus
from halfstep.errors import counted
from halfstep.formats.builtin import sequential
from halfstep.formats.model import Definition
from halfstep.formats.random_weights import plausible_weights
from halfstep.ir import ops
from halfstep.ir.graph import Op
from halfstep.kernels import cpu, triton
from halfstep.kernels.native.tuning import cpu_name
from halfstep.network.network import Network
from halfstep.policy import Policy
from halfstep.precision.gpu import automatic, gpu_of, why_unusable

_CHANNELS, _SIDE = 128, 26
_SECONDS = 0.08
_NOTICEABLE = 1.1


@dataclass(frozen=True)
class DeviceResult:
    """The timings and facts of one device."""

    device: str
    name: str
    rows: dict[str, list[PrecisionResult]]
    """By workload."""
    facts: tuple[str, ...]

    @property
    def gains(self) -> dict[str, float]:
        """The workloads that `auto` speeds up by more than chance would."""
        return {
            workload: row.speedup
            for workload, rows in self.rows.items()
            for row in rows
            if row.precision == "auto" and set(row.kernels) != set(rows[0].kernels)
            if row.speedup and row.speedup >= _NOTICEABLE
        }

    @property
    def verdict(self) -> str:
        if self.gains:
            listed = ", ".join(f"{name} {gain:.1f}x" for name, gain in self.gains.items())
            return f"auto is faster than fp32 here: {listed}."
        rows = [(each[0], row) for each in self.rows.values() for row in each]
        if all(row.kernels == fp32.kernels for fp32, row in rows if row.precision == "auto"):
            return (
                "Nothing is faster than fp32 here, so auto runs in FP32. fp16 and bf16 still "
                "reproduce a GPU's rounding and overflow, and make model files half the size."
            )
        return (
            "The 16-bit kernels ran, but measured no faster than fp32. If the machine was busy, "
            "try again when it is idle; otherwise let `halfstep bench` decide for your own model."
        )

    def as_json(self) -> dict[str, Any]:
        rows = {name: [row.as_json() for row in rows] for name, rows in self.rows.items()}
        about = {"device": self.device, "name": self.name, "facts": self.facts}
        return about | {"workloads": rows, "verdict": self.verdict}


def devices() -> list[torch.device]:
    usable = [index for index in visible_gpus() if not why_unusable(index)]
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in usable)]


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        problems = [why_unusable(index) for index in visible_gpus()]
        return problems[0] if all(problems) else None
    if torch.version.cuda is None:
        return (
            f"PyTorch {torch.__version__} was built without CUDA. For a GPU, install a CUDA build."
        )
    return (
        f"PyTorch was built for CUDA {torch.version.cuda}, but sees no GPU. Check that "
        "`nvidia-smi` lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
    )


def benchmark_device(device: torch.device) -> DeviceResult:
    on_gpu = device.type == "cuda"
    dense = _network(_conv(3), _conv(3), _conv(3))
    mobile = _network(_conv(1), _conv(3, groups=_CHANNELS), _conv(1))
    # A GPU needs far more work than a CPU before arithmetic, not launching, takes the time.
    batch = 128 if on_gpu else 2
    workloads = {
        "3x3 inference": (dense, False),
        "depthwise inference": (mobile, False),
        "3x3 training": (dense, True),
    }
    policies = {x: Policy(x) for x in usual_precisions(device) if x != "int16" or cpu.status().isa}
    rows = {
        name: compare(net, policies, BenchOptions(device, batch, train, seconds=_SECONDS), name)
        for name, (net, train) in workloads.items()
    }
    if on_gpu:
        return DeviceResult(str(device), gpu_of(device).name, rows, tuple(_gpu_facts(device)))
    return DeviceResult(str(device), cpu_name() or platform.machine(), rows, tuple(_cpu_facts()))


def _conv(size: int, groups: int = 1) -> ops.Conv:
    return ops.Conv(
        _CHANNELS,
        (size, size),
        padding=(size // 2, size // 2),
        groups=groups,
        bias=False,
        norm=ops.BatchNorm(),
        activation=ops.Activation("leaky", 0.1),
    )


def _network(*body: Op) -> Network:
    graph = sequential((_CHANNELS, _SIDE, _SIDE), *body, ops.GlobalPool(), ops.Softmax())
    return Network(Definition(graph), plausible_weights(graph)).eval()


def _cpu_facts() -> Iterator[str]:
    status, threads = cpu.status(), torch.get_num_threads()
    yield f"PyTorch uses {torch.backends.cpu.get_cpu_capability()} on {counted(threads, 'thread')}."
    if status.isa:
        yield f"The int16 kernels use {status.isa.upper()}."
    else:
        yield f"The int16 kernels cannot run: {status.reason.rstrip('.')}."


def _gpu_facts(device: torch.device) -> Iterator[str]:
    gpu = gpu_of(device)
    yield f"{automatic(gpu)[1]}."
    if not gpu.triton:
        yield "Triton does not support it, so bias and activation take passes of their own."
    elif not triton.installed():
        yield "Triton is not installed, so bias and activation take passes of their own."
