"""A folder with one small valid file of every kind: `seeds/`, and the binary ones made here."""

import gzip
import json
import shutil
import struct
from pathlib import Path

import cv2
import lmdb
import numpy as np
import onnx
import torch

import halfstep
from halfstep.formats import records
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.caffemodel import encode_blob
from halfstep.formats.caffe.solverstate import SolverState, write_solverstate

SEEDS = Path(__file__).with_name("seeds")


def write_project(folder: Path) -> Path:
    shutil.copytree(SEEDS, folder, dirs_exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    pictures = [f"{inner}/{name}.png" for inner in ("images", "voc") for name in "ab"]
    for name in (*pictures, "photo.jpg", "photo.png", "photo.bmp", "photo.tif", "photo.webp"):
        cv2.imwrite(str(folder / name), pixels)
    for kind in ("png", "tif", "ppm"):
        cv2.imwrite(str(folder / f"deep.{kind}"), pixels.astype(np.uint16) << 4)
    _write_models(folder)
    _write_onnx(folder)
    _write_records(folder, pixels)
    images = struct.pack(">4B3I", 0, 0, 8, 3, 2, 4, 4) + bytes(range(32))
    labels = struct.pack(">4BI", 0, 0, 8, 1, 2) + b"\0\1"
    (folder / "idx").mkdir()
    (folder / "idx/train-images-idx3-ubyte").write_bytes(images)
    (folder / "idx/train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels, mtime=0))
    return folder


def write_database(path: Path, record: bytes) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    with lmdb.open(str(path), sync=False) as database, database.begin(write=True) as transaction:
        transaction.put(b"0", record)
    return path


def _write_models(folder: Path) -> None:
    torch.manual_seed(0)
    (folder / "mean.binaryproto").write_bytes(encode_blob(torch.rand(1, 3, 12, 12).numpy() * 255))
    detector = halfstep.load(folder / "detector.cfg")
    detector.save(folder / "detector.weights")
    detector.save(folder / "detector.safetensors", "fp16")
    definition = json.dumps(records.to_json(detector.definition), indent=0)
    (folder / "definition.json").write_text(definition)
    net = halfstep.load(folder / "v1.prototxt")
    net.save(folder / "v1.caffemodel")
    state = SolverState(iteration=5, weights=Path("v1.caffemodel"))
    write_solverstate(folder / "v1.solverstate", state, net.definition, [net.weights().tensors])


def _write_onnx(folder: Path) -> None:
    model = onnx.parser.parse_model((folder / "model.onnxtxt").read_text())
    onnx.save(model, folder / "model.onnx")
    for tensor in model.graph.initializer:  # Only raw data is ever stored outside.
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(
        model,
        folder / "outer.onnx",
        save_as_external_data=True,
        location="outer.data",
        size_threshold=0,
    )


def _write_records(folder: Path, pixels: np.ndarray) -> None:
    plain = schema.new("Datum", channels=3, height=2, width=2, label=1, data=bytes(range(12)))
    image = schema.new(
        "Datum", data=cv2.imencode(".png", pixels[:2, :2])[1].tobytes(), encoded=True
    )
    boxes = schema.new("AnnotatedDatum", datum=image)
    box = boxes.annotation_group.add(group_label=2).annotation.add().bbox
    box.xmin, box.ymin, box.xmax, box.ymax = 0.25, 0.25, 0.5, 0.75
    (folder / "datum.record").write_bytes(plain.SerializeToString())
    (folder / "annotated.record").write_bytes(boxes.SerializeToString())
    write_database(folder / "boxes_lmdb", boxes.SerializeToString())
