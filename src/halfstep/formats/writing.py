"""A model's weights written in the format that the file's suffix names."""

from pathlib import Path

import torch

from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.caffe.caffemodel import write_caffemodel
from halfstep.formats.darknet.cfg_writer import write_cfg
from halfstep.formats.darknet.weights import write_weights
from halfstep.formats.model import Definition, Weights
from halfstep.formats.model_file import write_model
from halfstep.policy import PRESETS, Policy, inference_policy

SUFFIXES = (".safetensors", ".onnx", ".caffemodel", ".weights", ".cfg")
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def write(path: StrPath, definition: Definition, weights: Weights, precision: str | Policy) -> None:
    """Any format but ONNX, which needs the layers of a network."""
    suffix, dtype = checked_suffix(path), stored_type(path, inference_policy(precision))
    if suffix == ".safetensors":
        write_model(path, definition, weights, dtype)
    elif suffix == ".caffemodel":
        write_caffemodel(path, definition, weights, dtype)
    elif suffix == ".weights":
        write_weights(path, definition, weights)
    elif suffix == ".cfg":
        write_cfg(path, definition)
    else:
        raise HalfstepError(f"{path}: cannot write ONNX from here. Use `halfstep convert`.")


def checked_suffix(path: StrPath) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        choices = f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"
        raise HalfstepError(f"{path}: the suffix picks the format. Use {choices}.")
    return suffix


def stored_type(path: StrPath, policy: Policy) -> torch.dtype:
    """The one type of a file of weights. A policy gives that of its base, and `auto` FP32."""
    if policy.uses_int8 or policy == Policy("int16"):
        raise HalfstepError(
            f"{path}: cannot store weights as integers. Use fp32, fp16 or bf16, or for int8 an "
            ".onnx file."
        )
    name = PRESETS[policy.base].forward_type
    if (dtype := _DTYPES.get(name, torch.float32)) != torch.float32 and Path(
        path
    ).suffix.lower() in (".weights", ".cfg"):
        raise HalfstepError(
            f"{path}: Darknet's files hold FP32 only. Save {name} to a .safetensors file."
        )
    return dtype
