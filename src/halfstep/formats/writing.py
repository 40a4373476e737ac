"""A model written in the format that the file's suffix names."""

from pathlib import Path

import torch

from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.caffe.caffemodel import write_caffemodel
from halfstep.formats.darknet.cfg_writer import write_cfg
from halfstep.formats.darknet.weights import write_weights
from halfstep.formats.model import Definition, Weights
from halfstep.formats.model_file import write_model

_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}


def write(path: StrPath, definition: Definition, weights: Weights, precision: str) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".safetensors", ".caffemodel", ".weights", ".cfg"):
        raise HalfstepError(
            f"{path}: the suffix picks the format. Use .safetensors, .caffemodel, .weights or .cfg."
        )
    if precision not in _DTYPES:
        raise HalfstepError(f"{path}: cannot store weights as {precision}. Use fp32, fp16 or bf16.")
    if suffix == ".safetensors":
        write_model(path, definition, weights, _DTYPES[precision])
    elif suffix == ".caffemodel":
        write_caffemodel(path, definition, weights, _DTYPES[precision])
    elif _DTYPES[precision] != torch.float32:
        raise HalfstepError(
            f"{path}: Darknet's files hold FP32 only. Save {precision} to a .safetensors file."
        )
    elif suffix == ".weights":
        write_weights(path, definition, weights)
    else:
        write_cfg(path, definition)
