"""An ONNX model in ONNX Runtime."""

import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import HalfstepError
from halfstep.formats.onnx import libraries

_CPU = torch.device("cpu")
_TENSORRT = "TensorrtExecutionProvider"
_ERRORS_ONLY = 3
_NODE = re.compile(r"([^.]*)(\.\d|_nchwc)")


class Session:
    """Runs on PyTorch's number of threads at the time that it is made."""

    def __init__(
        self,
        model: bytes,
        device: torch.device = _CPU,
        *,
        optimized: bool = True,
        log: Path | None = None,
    ) -> None:
        library = libraries.onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
        options.log_severity_level = _ERRORS_ONLY
        # Between calls the cores belong to decoding, to NMS and to PyTorch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimized:
            options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        if log:
            options.enable_profiling, options.profile_file_prefix = True, str(log)
        self._session = library.InferenceSession(model, options, providers_for(device))
        self._device = device
        self.inputs: list[str] = [each.name for each in self._session.get_inputs()]
        self.outputs: list[str] = [each.name for each in self._session.get_outputs()]

    def __call__(self, x: Tensor | Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        given = x if isinstance(x, Mapping) else {self.inputs[0]: x}
        feeds = {name: given[name].detach().cpu().contiguous().numpy() for name in self.inputs}
        results = self._session.run(None, feeds)
        return tuple(torch.from_numpy(each).to(self._device) for each in results)


def providers_for(device: torch.device) -> list[Any]:
    available = libraries.onnxruntime().get_available_providers()
    if device.type == "cpu":
        return ["CPUExecutionProvider"]
    if _TENSORRT not in available:
        raise HalfstepError(
            "INT8 on a GPU runs in TensorRT, and this ONNX Runtime has no provider for it. Install "
            "onnxruntime-gpu and TensorRT, or use --device cpu."
        )
    on_card = {"device_id": device.index or 0}
    return [(_TENSORRT, on_card | {"trt_int8_enable": True}), ("CUDAExecutionProvider", on_card)]


@dataclass(frozen=True)
class Kernel:
    layer: str
    """A change of layout that the runtime adds counts towards the layer that follows it."""
    operator: str
    seconds: float


def kernels_of(model: bytes, x: Any, device: torch.device = _CPU, runs: int = 7) -> list[Kernel]:
    """What the runtime made of the model, from its profile."""
    with tempfile.TemporaryDirectory() as folder:
        session = Session(model, device, log=Path(folder, "profile"))
        for _ in range(runs):
            session(x)
        events = json.loads(Path(session._session.end_profiling()).read_text())
    times = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            times[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
    kernels, layer = [], ""
    for (name, operator), seconds in reversed(times.items()):
        layer = found[1] if (found := _NODE.match(name)) else layer
        kernels.append(Kernel(layer, operator, statistics.median(seconds)))
    return kernels[::-1]
