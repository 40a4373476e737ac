"""Safetensors files with a versioned header, for models and checkpoints alike."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from halfstep import limits
from halfstep.errors import HalfstepError, check_version
from halfstep.files import StrPath, reading, replacing
from halfstep.formats.arrays import Array, bf16

_KEY = "halfstep"


def write(
    path: StrPath,
    kind: str,
    version: int,
    header: Mapping[str, Any],
    tensors: Mapping[str, Array],
) -> None:
    """Writes the file whole or not at all. `header` holds JSON values."""
    text = json.dumps({"kind": kind, "version": version, "header": header}, separators=(",", ":"))
    dense = {key: np.asarray(array, order="C") for key, array in tensors.items()}
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(dense, scratch, {_KEY: text})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        scratch.chmod(mode)  # Some releases of safetensors leave the file private to its owner.


def read(path: StrPath, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the tensors of a file of this kind, written in `version` or an older one."""
    return read_any(path, {kind: version})[1:]


def read_any(
    path: StrPath, versions: Mapping[str, int]
) -> tuple[str, dict[str, Any], dict[str, Array]]:
    """As `read`, for a file of any of several kinds. Its kind comes first."""
    with _opened(path) as file:
        kind, header = _envelope((file.metadata() or {}).get(_KEY), path, versions)
        return kind, header, _tensors(file)


def read_foreign(path: StrPath) -> dict[str, Array]:
    """The tensors of a safetensors file that another program wrote."""
    with _opened(path) as file:
        return _tensors(file)


def _tensors(file: Any) -> dict[str, Array]:
    keys = file.keys()
    if any(file.get_slice(key).get_dtype() == "BF16" for key in keys):
        bf16()  # Makes the type known to NumPy.
    return {key: file.get_tensor(key) for key in keys}


@contextmanager
def _opened(path: StrPath) -> Iterator[Any]:
    try:
        with reading(path, limits.TENSOR_FILE), safe_open(path, framework="np") as file:
            yield file
    except SafetensorError as error:
        raise HalfstepError(
            f"{path}: it is cut off, or not a safetensors file ({error}). Copy it again."
        ) from None


def _envelope(
    text: str | None, path: StrPath, versions: Mapping[str, int]
) -> tuple[str, dict[str, Any]]:
    way_out = f"Give a {' or '.join(versions)} file that Halfstep wrote."
    try:
        with limits.bounded_nesting(path):
            envelope = json.loads(text or "null")
    except ValueError:
        envelope = None
    match envelope:
        case {"kind": str(kind), "version": int(version), "header": dict(header)}:
            if kind not in versions:
                raise HalfstepError(f"{path}: it is a {kind} file. {way_out}")
            check_version(f"{path}: this {kind} file", version, versions[kind])
            return kind, header
    raise HalfstepError(f"{path}: this safetensors file has no Halfstep header. {way_out}")
