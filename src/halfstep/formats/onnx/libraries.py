"""The two packages of the `onnx` extra, imported when they are needed."""

import importlib
import importlib.util
import os
from functools import cache
from importlib.machinery import PathFinder
from typing import Any

from halfstep.errors import HalfstepError


def onnx() -> Any:
    return _imported("onnx", "ONNX files and INT8 need")


@cache
def schema() -> Any:
    """ONNX's protobuf classes, without the rest of `onnx`, which takes 30 times as long to import.

    They are the same classes that `onnx` has, whichever is imported first.
    """
    package = importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    if not spec or not spec.loader:
        return onnx()
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return _imported("onnxruntime", "Running ONNX files and INT8 needs")


def session_options(threads: int, optimized: bool = True, alone: bool = False) -> Any:
    """`alone`: no other threads compute, so the session's own may spin between calls."""
    library = onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors are raised, so only fatal ones are logged.
    if not optimized:
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    if not alone:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def has_onnxruntime() -> bool:
    try:
        onnxruntime()
    except HalfstepError:
        return False
    return True


def _imported(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise HalfstepError(
            f"{purpose} the package {name}. Install it with: pip install {name}"
        ) from None
