"""The back end for a plan with INT8 layers: the model's ONNX form, in ONNX Runtime."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.backends.arguments import tensors_of
from halfstep.backends.base import Backend
from halfstep.backends.exporter import Exporter
from halfstep.errors import HalfstepError, some_of, warn
from halfstep.fast_path import FastPath, Mismatch, check_close, relative_error
from halfstep.formats.onnx.writer import Options
from halfstep.ir.graph import Shape
from halfstep.network.export import Export
from halfstep.network.onnx_session import Session, kernels_of
from halfstep.policy import FP32, Policy, Settings
from halfstep.precision.plan import Plan
from halfstep.timing import interleave

_SHAPES = 4
"""Each input size has its own session, with its own copy of the weights."""
_INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul"}
_FLOAT_KERNELS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm"}
_SLACK = 0.05
_NOISE = 1.05
_RACED_CALLS = 5


class Int8Backend(Backend):
    name, quantized = "ONNX Runtime", True

    def __init__(self, exporter: Exporter, policy: Policy, device: torch.device) -> None:
        self._exporter, self._policy, self._device = exporter, policy, device
        self.loaded = lru_cache(_SHAPES)(self._load)

    def __call__(self, x: Tensor) -> Any:
        export, _, session = self.loaded(tuple(x.shape[1:]))
        return export.finish(session(x))

    def seconds_by_layer(self, x: Tensor) -> dict[str, float]:
        export, model, _ = self.loaded(tuple(x.shape[1:]))
        seconds: dict[str, float] = defaultdict(float)
        for kernel in kernels_of(model, x, self._device):
            if layer := next(iter(export.layers.get(kernel.layer, ())), None):
                seconds[layer] += kernel.seconds
        return dict(seconds)

    def _load(self, sample: Shape) -> tuple[Export, bytes, Session]:
        export = self._exporter(self._policy, sample)
        if len(export.definition.graph.inputs) > 1:
            raise HalfstepError("the model has several inputs, and INT8 takes one. Use fp16.")
        model = export.serialized(Options(outputs="raw", symmetric=self._device.type == "cuda"))
        return export, model, Session(model, self._device)


def select_int8(
    backend: Int8Backend, reference: nn.Module, asked: Plan, probe: Tensor
) -> Plan | None:
    """The plan that it runs, or None if the runtime proves wrong. `probe` is one input."""
    export, model, session = backend.loaded(tuple(probe.shape[1:]))
    export.report_fallbacks()
    plan = _observed(asked, export, model, probe)
    int8 = FastPath(f"The network runs in {asked.policy.without_int8().base} instead.")

    # The runtime's fused kernels must agree with the same file run node by node, in floats,
    # about as well as that agrees with FP32.
    unfused, exact = Session(model, optimized=False)(probe), tensors_of(reference(probe.clone()))
    rounding = max(map(relative_error, tensors_of(export.finish(unfused)), exact))
    with int8.checking("ONNX Runtime is wrong on this device", Mismatch):
        check_close("its integer kernels are", session(probe), unfused, 2 * rounding + _SLACK)
    return None if int8.failure else plan


def warn_if_slower(int8: Backend, auto: Backend, x: Tensor) -> None:
    calls = {"int8": lambda: int8(x.clone()), "auto": lambda: auto(x.clone())}
    timings = interleave(calls, seconds=0, min_rounds=_RACED_CALLS, warm_up=0, device=x.device)
    if (ours := timings["int8"].best) > _NOISE * (theirs := timings["auto"].best):
        warn(
            f"INT8 is slower than auto on this machine: {ours * 1e3:.3g} ms a call against "
            f"{theirs * 1e3:.3g}. Use it for a smaller file or for other hardware."
        )


def _observed(asked: Plan, export: Export, model: bytes, probe: Tensor) -> Plan:
    """The plan, with the kernels that the runtime's profile shows."""
    ran = defaultdict(set)
    for kernel in kernels_of(model, probe, probe.device, runs=1):
        ran[kernel.layer].add(kernel.operator)
    layers = {
        x.name: replace(x, resolved=FP32, kernel=x.kernel and "fp32", reason="", algorithm="")
        for x in asked.layers
    }
    for node, kind in export.types.items():
        name = "fp32" if kind.name == "bf16" else kind.name
        floats = ran[node] & _FLOAT_KERNELS and not ran[node] & _INTEGER_KERNELS
        emulated = {"int8": floats, "fp16": not probe.is_cuda}.get(name)
        # TensorRT's part of the model is one node in the profile, whatever kernels it chose.
        note = " emulated" if emulated else " unconfirmed" if probe.is_cuda and not floats else ""
        for layer in (layers[each] for each in export.layers[node] if each is not None):
            layers[layer.name] = replace(
                layer,
                resolved=Settings.of(name),
                kernel=layer.kernel and name + note,
                reason=kind.reason,
            )
    if slow := [name for name, layer in layers.items() if layer.kernel == "int8 emulated"]:
        warn(f"ONNX Runtime multiplies these INT8 layers in floats, slowly: {some_of(slow)}.")
    if not any(layer.kernel.startswith("int8") for layer in layers.values()):
        warn("no layer runs in INT8: the last weights before an output never do.")
    return asked.with_layers(replace(layer, pending=False) for layer in layers.values())
