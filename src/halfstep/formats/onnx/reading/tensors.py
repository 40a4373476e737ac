"""The tensors that an ONNX file stores, inside it or as external data."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from halfstep import limits
from halfstep.errors import HalfstepError
from halfstep.files import reading
from halfstep.formats.arrays import Array
from halfstep.formats.onnx import libraries

FLOAT, FLOAT16, BFLOAT16, EXTERNAL = 1, 10, 16, 1
_TYPES = {
    FLOAT: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    FLOAT16: ("float16", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
}
"""The element types that NumPy has, and the field that holds each if `raw_data` does not."""
DTYPES = {code: np.dtype(name) for code, (name, _) in _TYPES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_IN_MEMORY = 8 << 20
"""Bytes of a model's tensors, after which the large ones go to a temporary file."""
_PAGE = 4096


def size_of(tensor: Any, place: str) -> int:
    """The number of values that it declares."""
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > 32:
        raise damaged(place, f"tensor {tensor.name!r} has the shape {list(tensor.dims)!s:.80}")
    limits.TENSOR.check(prod(filter(None, tensor.dims)), place, f"tensor {tensor.name!r}")
    return int(prod(tensor.dims))


def to_array(tensor: Any, place: str, folder: Path | None) -> Array:
    """For a tensor of one of `DTYPES`."""
    dtype, size = DTYPES[tensor.data_type], size_of(tensor, place)
    if tensor.data_location == EXTERNAL:
        data = external_data(tensor, place, folder, size * dtype.itemsize)
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        numbers = np.array(getattr(tensor, _TYPES[tensor.data_type][1]))
        data = numbers.astype(np.uint16 if tensor.data_type == FLOAT16 else dtype).tobytes()
    if len(data) != size * dtype.itemsize:
        needed = f"its shape {list(tensor.dims)} needs {size * dtype.itemsize:,}"
        raise damaged(place, f"tensor {tensor.name!r} has {len(data):,} bytes, but {needed}")
    return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))


def to_proto(name: str, array: Array) -> Any:
    code = BFLOAT16 if array.dtype.name == "bfloat16" else CODES[array.dtype]
    return libraries.schema().TensorProto(
        name=name, dims=array.shape, data_type=code, raw_data=array.tobytes()
    )


def external_data(tensor: Any, place: str, model: Path | None, expected: int | None) -> bytes:
    """`expected` is the number of bytes that the tensor's shape needs, if that is known."""
    entries = {each.key: each.value for each in tensor.external_data}
    path = _beside(model, entries.get("location", ""), f"{place}: tensor {tensor.name!r}")
    with reading(path, limits.TENSOR_FILE) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            start = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or (expected or size - start)
        except ValueError:
            start = length = -1
        most = 16 * size_of(tensor, place)
        if start < 0 or not 0 <= length <= most or expected not in (None, length):
            raise damaged(place, f"tensor {tensor.name!r} has a wrong offset or length in {path}")
        if start + length > size:
            raise HalfstepError(
                f"{path}: it is cut off at {size:,} bytes, and tensor {tensor.name!r} ends at "
                f"{start + length:,}. Copy it again."
            )
        file.seek(start)
        return file.read(length)


def _beside(model: Path | None, location: str | bytes, what: str) -> Path:
    """A model that is itself a link, as in Hugging Face's cache, may link into its real folder."""
    what = f"{what} is stored in {location!r:.200}"
    if model is None:
        raise HalfstepError(f"{what}, and bytes have no folder to find that in. Give the path.")
    if isinstance(location, str) and "\0" not in location:
        relative = Path(os.path.normpath(location.replace("\\", "/")))
        real = Path(os.path.realpath(model.parent / relative))
        folders = (model.parent.resolve(), model.resolve().parent)
        if relative.anchor or ".." in relative.parts or not any(map(real.is_relative_to, folders)):
            raise HalfstepError(
                f"{what}, which is outside the model's folder. Export the model with its data "
                "beside it."
            )
        if os.path.isfile(real):
            return real
    raise HalfstepError(f"{what}, and the model's folder has no such file. Copy it there.")


def damaged(place: str, problem: str) -> HalfstepError:
    return HalfstepError(f"{place}: {problem}. The file is damaged: copy or export it again.")


def _temporary_file() -> Any:
    import tempfile  # A small model starts sooner without it.

    return tempfile.TemporaryFile(buffering=0)


def _is_mapped(array: object) -> bool:
    return _is_mapped(array.base) if isinstance(array, np.ndarray) else isinstance(array, mmap.mmap)


class Store:
    """A private copy of a model's tensors, so that its file may change or go once it is open.

    A large model's are mapped from a nameless temporary file. They take memory only while in use,
    which matters since a back end keeps packed weights of its own.
    """

    def __init__(self, arrays: Iterable[tuple[str, Array]]) -> None:
        self.arrays: dict[str, Array] = {}
        self._map: mmap.mmap | None = None
        spilled, held, file = {}, 0, None
        for name, array in arrays:
            if _is_mapped(array):
                self.arrays[name] = array
                continue
            if held > _IN_MEMORY and array.nbytes > _PAGE and hasattr(mmap, "MADV_DONTNEED"):
                with suppress(OSError):  # Without room on a disk, they stay in memory.
                    file = file or _temporary_file()
                    start = file.seek(-file.tell() % 64, os.SEEK_CUR)
                    if file.write(np.ascontiguousarray(array).data) == array.nbytes:
                        spilled[name] = (array.shape, array.dtype, start)
                        continue
            self.arrays[name], held = array, held + array.nbytes
        if file:
            with file:
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if spilled else None
        for name, (shape, dtype, start) in spilled.items():
            self.arrays[name] = np.ndarray(shape, dtype, self._map, start)

    @property
    def is_large(self) -> bool:
        return self._map is not None

    def release(self) -> None:
        """Gives back the memory of the mapped ones. They are read again when they are next used."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
