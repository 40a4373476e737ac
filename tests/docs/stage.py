"""A folder with a tiny stand-in for every file that the manual names."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn

import halfstep
from halfstep.data.images import read_image, write_image
from halfstep.data.synthetic import NAMES
from halfstep.data.video import writing_video
from tests.data.databases import annotated, write_database
from tests.formats import ssds
from tests.presets.tiny import write_resnet
from tests.training.tiny import DETECTOR, detector, digits

SIDE = 48
BACKBONE = "backbone.safetensors"
_IDLE = "[convolutional]\nfilters=8\nsize=1\nactivation=leaky\n\n"
_DEEP = DETECTOR.replace("[dropout]", _IDLE + "[route]\nlayers=-1\n\n" * 60 + "[dropout]")
"""The manual asks yolov3 for its layer 61."""
_SOLVER = 'net: "{}" base_lr: 0.001 lr_policy: "fixed" max_iter: 3 snapshot_prefix: "snapshot"'
_LENET = """
layer { name: "mnist" type: "Data" top: "data" top: "label" transform_param { scale: 0.004 }
  data_param { source: "mnist_train_lmdb" backend: LMDB batch_size: 8 } }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
  inner_product_param { num_output: 10 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["ip", "label"] top: "loss" }
"""


def build(folder):
    """Call it with `folder` as the working directory: Caffe's paths start there."""
    _, data = detector(folder)
    pictures = sorted((data.parent / "images").glob("*.jpg"))
    labels = [np.loadtxt(path.with_suffix(".txt"), ndmin=2) for path in pictures]
    boxes = [np.c_[r[:, 0], r[:, 1:3] - r[:, 3:] / 2, r[:, 1:3] + r[:, 3:] / 2] for r in labels]
    samples = list(zip(pictures, boxes, strict=True))
    _pictures(folder, pictures)
    _labelled(folder, pictures)
    _darknet(folder, data)
    _caffe(folder, samples)
    for name in ("VOC2007", "BCCD", "my_data"):
        _voc(
            folder / name, samples, ("red", "blue", "green") if name == "BCCD" else ("red", "blue")
        )
    _coco(folder, samples)
    digits(folder / "mnist")
    shutil.copytree(Path(__file__).parents[2] / "examples", folder / "examples")


def variables():
    """What the Python examples take for granted."""
    model = nn.Sequential()
    model.add_module("backbone", nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()))
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("head", nn.Linear(8, 2))
    x, y = torch.rand(2, 3, 32, 32), torch.arange(2)
    return {
        **{"halfstep": halfstep, "torch": torch, "model": model, "x": x, "y": y},
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "criterion": nn.CrossEntropyLoss(),
        "loader": [(x, y)] * 2,
        "micro_batches": [(x, y)] * 2,
        "net": halfstep.load("yolov3.cfg", "yolov3.weights"),
        "pixels": read_image("dog.jpg"),
    }


def _pictures(folder, pictures):
    (folder / "photos").mkdir()
    for name in ("dog.jpg", "cat.jpg", "photo.jpg", "photos/first.jpg"):
        write_image(folder / name, read_image(pictures[0]))
    (folder / "list.txt").write_text("dog.jpg\ncat.jpg\n")
    with writing_video(folder / "street.mp4", 12, read_image(pictures[0]).shape[:2]) as write:
        for path in pictures[:3]:
            write(read_image(path))


def _labelled(folder, pictures):
    """Two data sets without a split, and what stands in for the hub's backbones."""
    shutil.copytree(pictures[0].parent, folder / "parts")
    (folder / "parts/classes.txt").write_text("\n".join(NAMES))
    shutil.copytree(folder / "parts", folder / "photos", dirs_exist_ok=True)
    for index, path in enumerate(pictures):
        write_image(folder / "kinds" / NAMES[index % 2] / path.name, read_image(path))
    write_resnet(folder / BACKBONE)


def _darknet(folder, data):
    for stem in ("yolov3", "yolov4", "yolov4-tiny", "yolo", "yolo-fastest-1.1", "model"):
        (folder / f"{stem}.cfg").write_text(_DEEP if stem == "yolov3" else DETECTOR)
        halfstep.load(folder / f"{stem}.cfg").save(folder / f"{stem}.weights")
    shutil.copyfile(folder / "yolov4-tiny.weights", folder / "yolov4-tiny.conv.29")
    shutil.copyfile(data.with_suffix(".names"), folder / "coco.names")
    halfstep.load("model.cfg", "model.weights", names="coco.names").save("model.safetensors")
    halfstep.load("model.safetensors").save("model.onnx")
    (folder / "data").mkdir()
    for name in ("obj.data", "coco.data", "cells.data", "data/obj.data"):
        (folder / name).write_text(data.read_text().replace("= shapes", "= shapes/shapes"))
    lists = "train: shapes/shapes-train.txt\nval: shapes/shapes-valid.txt\n"
    (folder / "data.yaml").write_text(f"{lists}names: [{', '.join(NAMES)}]\n")


def _caffe(folder, samples):
    body = ssds.BODY.replace('"body"', '"conv1"')
    files = {
        "deploy": ssds.INPUT + body + ssds.OUTPUT,
        "train": ssds.DATA + body + ssds.LOSS,
        "test": ssds.DATA + body + ssds.OUTPUT + ssds.EVALUATE,
        "names": ssds.NAMES,
        "solver": _SOLVER.format("train.prototxt"),
        "lenet": _LENET,
        "lenet_solver": _SOLVER.format("lenet.prototxt"),
    }
    for name, text in files.items():
        (folder / f"{name}.prototxt").write_text(text)
    records = [
        annotated(read_image(path), [(1 + int(kind) % 2, *sides) for kind, *sides in rows])
        for path, rows in samples
    ]
    for name in ("train_lmdb", "pets_train_lmdb"):
        write_database(folder / name, records)
    for name in ("net", "ssd"):
        halfstep.load(folder / "deploy.prototxt").save(folder / f"{name}.caffemodel")


def _voc(folder, samples, names):
    for part in ("Annotations", "JPEGImages"):
        (folder / part).mkdir(parents=True)
    for path, rows in samples:
        shutil.copy(path, folder / "JPEGImages")
        objects = "".join(
            f"<object><name>{names[int(kind) % len(names)]}</name><bndbox>"
            "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(
                *(1 + SIDE * side for side in sides)
            )
            + "</bndbox></object>"
            for kind, *sides in rows
        )
        (folder / f"Annotations/{path.stem}.xml").write_text(f"<annotation>{objects}</annotation>")


def _coco(folder, samples):
    found = [(image, row) for image, (_, rows) in enumerate(samples) for row in rows]
    content = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
        "images": [
            {"id": index, "file_name": str(path.relative_to(folder)), "width": SIDE, "height": SIDE}
            for index, (path, _) in enumerate(samples)
        ],
        "annotations": [
            {"id": index + 1, "image_id": image, "category_id": int(row[0])}
            | {"bbox": (SIDE * np.r_[row[1:3], row[3:] - row[1:3]]).tolist()}
            for index, (image, row) in enumerate(found)
        ],
    }
    for name in ("instances_train2017.json", "instances_val2017.json"):
        (folder / name).write_text(json.dumps(content))
