"""Caffemodels, which hold each layer's blobs under its name, and the blobs themselves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from halfstep import limits
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath, read_bytes, write_atomically
from halfstep.formats.arrays import FP16, FP32, Array, DType, check_finite, narrowed
from halfstep.formats.caffe import schema
from halfstep.formats.model import Definition, StoredLayer, Weights
from halfstep.ir.classes import sized_by_classes
from halfstep.ir.graph import Shape, describe

_RAW_TYPES = {"DOUBLE": "<f8", "FLOAT": "<f4", "FLOAT16": "<f2"}
_LEGACY_AXES = ("num", "channels", "height", "width")


@dataclass(frozen=True)
class StoredBlob:
    tensor: Array
    """In the type that the file holds."""
    legacy: bool = False
    """The file gives four axes, whatever the blob has."""


Layers = dict[str, list[StoredBlob]]


def decode_blob(data: bytes, where: str) -> StoredBlob:
    """`where` starts the message if the blob is damaged."""

    def damaged(problem: str) -> HalfstepError:
        return HalfstepError(f"{where}: {problem}. The file is damaged: copy it again.")

    blob = schema.decode("Blob", data)
    if blob is None:
        raise damaged("its values cannot be decoded")
    legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = tuple((getattr(blob, axis) for axis in _LEGACY_AXES) if legacy else blob.shape.dim)

    # Numbers may come packed, loose or in several runs. Written again they are one packed run,
    # which NumPy takes whole where Python would fetch a hundred million floats one by one.
    blob.DiscardUnknownFields()
    packed = schema.new("PackedBlob").FromString(blob.SerializeToString())
    dtype: DType
    if raw := packed.double_data:
        dtype = np.dtype("<f8")
    elif raw := packed.data:
        dtype = np.dtype("<f4")
    elif not (raw := packed.raw_data):
        raise damaged("it holds no values")
    elif packed.HasField("raw_data_type") and schema.word(packed, "raw_data_type") in _RAW_TYPES:
        dtype = np.dtype(_RAW_TYPES[schema.word(packed, "raw_data_type")])
    else:
        raise damaged(f"its raw_data_type is none of {', '.join(_RAW_TYPES)}")
    if min(shape, default=1) < 1 or len(shape) > 32 or len(raw) != prod(shape) * dtype.itemsize:
        raise damaged(f"it holds {len(raw) // dtype.itemsize} values for shape {describe(shape)}")
    values = np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="))
    return StoredBlob(values.reshape(shape), legacy)


def encode_blob(tensor: Array) -> bytes:
    """FP16 as NVCaffe's `raw_data`. Anything else as FP32 `data`, which every fork reads."""
    blob = schema.new("PackedBlob")
    blob.shape.SetInParent()
    blob.shape.dim.extend(tensor.shape)
    if tensor.dtype == FP16:
        blob.raw_data_type = "FLOAT16"
        blob.raw_data = tensor.astype("<f2", copy=False).tobytes()
    else:
        blob.data = tensor.astype("<f4", copy=False).tobytes()
    return blob.SerializeToString()


def read_caffemodel(path: StrPath) -> Layers:
    """The blobs of the layers that have any, in their stored types."""
    data = read_bytes(path, limits.CAFFE_FILE)
    model = schema.new("Model")
    is_whole = schema.parse_into(model, data)
    layers = [
        *(each.layer if each.HasField("layer") else each for each in model.layers),
        *model.layer,
    ]
    if not is_whole or not layers:
        raise HalfstepError(f"{path}: {_diagnosis(data, layers)}")
    del data
    found: Layers = {}
    for layer in layers:
        name = layer.name.decode(errors="replace")
        if layer.blobs:
            found[name] = [decode_blob(blob, f"{path}: layer {name}") for blob in layer.blobs]
    return found


def _diagnosis(data: bytes, layers: list[schema.Message]) -> str:
    if data.startswith(b"\x89HDF"):
        return "it is an HDF5 file. Save the snapshot with `snapshot_format: BINARYPROTO`."
    if names := [layer.name for layer in layers if layer.name]:
        name = names[-1][:80].decode(errors="replace")
        return f"it is cut off or damaged after layer {name}. Copy or download it again."
    return "it holds no Caffe layers, or is cut off in the first. Give a whole .caffemodel."


def matched(
    layers: Layers, definition: Definition, path: StrPath, any_classes: bool = False
) -> Weights:
    """The tensors of the layers that the model has too, with `any_classes` for other classes."""
    resizable = sized_by_classes(definition.graph) if any_classes else ()
    shapes, layout = definition.graph.tensors(), definition.layout
    if shapes and not layout:
        raise HalfstepError(
            f"{path}: its weights go by the layers of a prototxt, and the model came from none. "
            "Give the .prototxt that belongs to it as the model."
        )
    tensors: dict[str, Array] = {}
    converted: dict[str, DType] = {}
    for layer in (layer for layer in layout if layer.name in layers):
        values = _shaped(layers[layer.name], layer, shapes, resizable, path)
        if _normalises(layer):
            converted |= {key: each.dtype for key, each in zip(layer.tensors, values, strict=True)}
            values = _averages(values)
        tensors |= dict(zip(layer.tensors, values, strict=True))
    if layout and not tensors:
        found, needed = list(layers)[:3] or ["none has blobs"], [each.name for each in layout[:3]]
        raise HalfstepError(
            f"{path}: none of its layers ({', '.join(found)}) has the name of one in the model "
            f"({', '.join(needed)}). Give the weights that belong to this net."
        )
    check_finite(tensors, path)
    return Weights(tensors, converted=converted)


def _shaped(
    blobs: list[StoredBlob],
    layer: StoredLayer,
    shapes: Mapping[str, Shape],
    resizable: Collection[str],
    path: StrPath,
) -> list[Array]:
    if len(blobs) != len(layer.tensors):
        raise _mismatch(path, layer, f"{len(blobs)} blob(s)", str(len(layer.tensors)))
    sizes = [blob.tensor.size for blob in blobs]
    if _normalises(layer) and len(blobs) == 5 and sizes[4] < sizes[2]:
        blobs = [*blobs[2:], *blobs[:2]]  # NVCaffe 0.15 put the scale and the bias first.
    values = []
    for index, (key, blob) in enumerate(zip(layer.tensors, blobs, strict=True)):
        if _fits(blob, shapes[key], loosely=_normalises(layer)):
            values.append(blob.tensor.reshape(shapes[key]))
        elif key in resizable:
            values.append(blob.tensor)
        else:
            found, needed = (describe(each) or "1" for each in (blob.tensor.shape, shapes[key]))
            raise _mismatch(path, layer, f"{found} values in blob {index}", needed)
    return values


def _fits(blob: StoredBlob, shape: Shape, loosely: bool) -> bool:
    """Scalars and statistics are found with spare axes of 1 on either side."""
    if loosely or not shape:
        return blob.tensor.size == prod(shape)
    return blob.tensor.shape == (1,) * (4 - len(shape)) * blob.legacy + shape


def _mismatch(path: StrPath, layer: StoredLayer, found: str, needed: str) -> HalfstepError:
    return HalfstepError(
        f"{path}: layer {layer.name} has {found}, but the model needs {needed}. Give the weights "
        "that belong to this net, or rename the layer in the prototxt to train it afresh."
    )


def _normalises(layer: StoredLayer) -> bool:
    return layer.kind == "BatchNorm"


def _averages(blobs: list[Array]) -> list[Array]:
    """Three blobs hold weighted sums and the sum of the weights. Five hold averages."""
    mean, variance, count, *affine = blobs
    if affine:  # As in NVCaffe, the first batch of further training replaces the statistics.
        return [mean, variance, np.zeros_like(count), *affine]
    if count == 1:
        return blobs
    factor = 1 / count.astype(np.float64) if count else np.zeros(1)
    return [(mean * factor).astype(FP32), (variance * factor).astype(FP32), count]


def _sums(tensors: list[Array], dtype: DType) -> list[Array]:
    mean, variance, count, *affine = tensors
    if affine or dtype == FP16 or not count:  # Sums would soon overflow FP16.
        return [mean, variance, np.ones_like(count), *affine]
    return [mean * count, variance * count, count]


def write_caffemodel(path: StrPath, definition: Definition, weights: Weights, dtype: DType) -> None:
    """Stores each blob in `dtype`, or in FP32 with a warning if it does not fit."""
    if not definition.layout:
        raise HalfstepError(
            f"{path}: a caffemodel names the layers of a prototxt, and this model came from none. "
            "Save it as .safetensors."
        )
    if dtype not in (FP32, FP16):
        raise HalfstepError(f"{path}: a caffemodel holds fp32 or fp16. Choose one of them.")
    check_finite(weights.tensors, path)
    model, kept = schema.new("Model"), []
    for layer in definition.layout:
        tensors = [weights.tensors[key].astype(FP32, copy=False) for key in layer.tensors]
        tensors = _sums(tensors, dtype) if _normalises(layer) else tensors
        blobs = [narrowed(each, dtype) for each in tensors]
        if any(blob.dtype != dtype for blob in blobs):
            kept.append(layer.name)
        model.layer.add(
            name=layer.name.encode(), type=layer.kind.encode(), blobs=map(encode_blob, blobs)
        )
    if sum(len(blob) for layer in model.layer for blob in layer.blobs) > limits.CAFFE_FILE.most:
        raise HalfstepError(f"{path}: a caffemodel holds under 2 GiB. Save it as .safetensors.")
    write_atomically(path, model.SerializeToString())
    if kept:
        warn(
            f"{path}: some blobs are saved in FP32, being outside FP16's range: {', '.join(kept)}."
        )
