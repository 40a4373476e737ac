"""Halfstep's own model file: a definition and its weights in one safetensors file."""

import base64
import json
import zlib
from typing import Any

from halfstep import limits
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.formats import records, tensor_file
from halfstep.formats.arrays import FP32, DType, check_finite, narrowed
from halfstep.formats.migration import migrated
from halfstep.formats.model import Definition, Weights
from halfstep.formats.size_limits import check_size_limits
from halfstep.ir.graph import ShapeError

KIND = "model"
VERSION = 2
"""Of checkpoints too. `migration` has what changed."""

_READABLE = {KIND: VERSION, "checkpoint": VERSION}
"""A checkpoint holds a model too, beside tensors whose keys start with `state/`."""

_LARGEST_DEFINITION = 64 << 20


def definition_from_json(data: Any, source: StrPath) -> Definition:
    """`source` is the file that the data came from."""
    try:
        with limits.bounded_nesting(source):
            definition = records.from_json(Definition, migrated(data))
        check_size_limits(definition, source)
        if "bit_depth" not in data.get("preprocessing", {}):
            # It was trained when 16-bit images were always read by their top 8 bits.
            definition = definition.with_bit_depth(16)
    except (ValueError, ArithmeticError, ShapeError) as error:
        raise _damaged(source, error) from None
    return definition


def _damaged(path: StrPath, problem: object) -> HalfstepError:
    return HalfstepError(
        f"{path}: its model definition cannot be read ({problem}). Copy the file again, or "
        "upgrade Halfstep if a newer release wrote it."
    )


def write_model(
    path: StrPath, definition: Definition, weights: Weights, dtype: DType = FP32
) -> None:
    """Stores each tensor in `dtype`, or in FP32 with a warning if it does not fit."""
    check_finite(weights.tensors, path)
    tensors = {key: narrowed(tensor, dtype) for key, tensor in weights.tensors.items()}
    kept = [key for key, tensor in tensors.items() if tensor.dtype != dtype]
    # As plain text, a deep and narrow net's definition would eat into the saving of 16 bits.
    packed = zlib.compress(json.dumps(records.to_json(definition)).encode(), level=9)
    header = {
        "definition": base64.b64encode(packed).decode(),
        "seen": weights.seen,
        "kept_fp32": kept,
    }
    tensor_file.write(path, KIND, VERSION, header, tensors)
    if kept:
        warn(f"{path}: saved in FP32, being outside the range of {dtype.name}: {', '.join(kept)}.")


def read_model(path: StrPath) -> tuple[Definition, Weights]:
    """The model of a model file or a checkpoint. The tensors keep their stored types."""
    kind, header, tensors = tensor_file.read_any(path, _READABLE)
    try:
        data, seen = header["definition"], int(header["seen"])
        if kind == KIND:
            packed = base64.b64decode(data)
            with limits.bounded_nesting(path):
                data = json.loads(zlib.decompressobj().decompress(packed, _LARGEST_DEFINITION))
        else:
            tensors = {key: each for key, each in tensors.items() if not key.startswith("state/")}
    except (KeyError, TypeError, ValueError, OverflowError, zlib.error) as error:
        raise _damaged(path, error) from None
    definition = definition_from_json(data, path)
    shapes = definition.graph.tensors()
    found = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if wrong := sorted(key for key in shapes | found if shapes.get(key) != found.get(key)):
        raise _damaged(path, f"it does not agree with the tensor {wrong[0]}")
    check_finite(tensors, path)
    return definition, Weights({key: tensors[key] for key in shapes}, seen)
