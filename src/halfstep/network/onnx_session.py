"""An ONNX model in ONNX Runtime."""

import json
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import HalfstepError
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.builder import Builder

_CPU = torch.device("cpu")
_TENSORRT = "TensorrtExecutionProvider"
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
        options = libraries.session_options(torch.get_num_threads(), optimized)
        if log:
            options.enable_profiling, options.profile_file_prefix = True, str(log)
        if device.type == "cpu":
            self._session = library.InferenceSession(model, options, ["CPUExecutionProvider"])
        else:
            self._session = _in_tensorrt(model, options, device)
        self._device = device
        self.inputs: list[str] = [each.name for each in self._session.get_inputs()]
        self.outputs: list[str] = [each.name for each in self._session.get_outputs()]

    def __call__(self, x: Tensor | Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        given = x if isinstance(x, Mapping) else {self.inputs[0]: x}
        feeds = {name: given[name].detach().cpu().contiguous().numpy() for name in self.inputs}
        results = self._session.run(None, feeds)
        return tuple(torch.from_numpy(each).to(self._device) for each in results)


def check_provider(device: torch.device) -> None:
    """Raises if the runtime cannot run a model on `device`."""
    libraries.onnxruntime()
    if device.type != "cpu":
        # A provider is listed even without its libraries, so it has to be tried.
        b = Builder()
        b.input("x", [1])
        b.output("y", b("Relu", "x"), [1])
        Session(b.model({}).SerializeToString(), device)


def _in_tensorrt(model: bytes, options: Any, device: torch.device) -> Any:
    """Left alone, the runtime would print to standard output, and go on in floats."""
    library, onnx = libraries.onnxruntime(), libraries.onnx()
    options.log_severity_level = 3  # Its log names a library that is missing.
    problem = "this ONNX Runtime has no provider for it"
    if _TENSORRT in library.get_available_providers():
        # With this flag TensorRT may choose FP16 for any layer, and without it for none.
        types = {each.data_type for each in onnx.load_from_string(model).graph.initializer}
        flags = {"trt_int8_enable": True, "trt_fp16_enable": onnx.TensorProto.FLOAT16 in types}
        on_gpu = {"device_id": device.index or 0}
        providers = [(_TENSORRT, on_gpu | flags), ("CUDAExecutionProvider", on_gpu)]
        try:
            with redirect_stdout(sys.stderr):  # Older releases ignore `enable_fallback`.
                session = library.InferenceSession(model, options, providers, enable_fallback=False)
        except Exception as error:  # The runtime's own share no base class.
            problem = "its provider failed: " + str(error).strip().partition("\n")[0].rstrip(".")
        else:
            session.disable_fallback()
            if _TENSORRT in session.get_providers():
                return session
            problem = "ONNX Runtime could not load its libraries"
    raise HalfstepError(
        f"INT8 on a GPU runs in TensorRT, and {problem}. Install onnxruntime-gpu and the TensorRT "
        "that it was built for, or use --device cpu."
    )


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
