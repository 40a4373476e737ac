"""Two data sets made from public ones: BCCD's cells one by one, and large animals from COCO."""

import json
from collections import defaultdict
from pathlib import Path
from random import Random

import cv2
import numpy as np

from halfstep.data.sources import open_dataset

_PHOTOGRAPHS = {"train": 160, "val": 120}
_SHAPES = (4 / 3, 4 / 3, 3 / 2, 3 / 2, 16 / 9, 1, 3 / 4, 2 / 3)
_SMALLEST_AREA, _MOST_OF_A_PHOTOGRAPH = 4000, 3


def write_cells(bccd: Path, folder: Path) -> Path:
    """Class folders of the boxes in each of BCCD's splits."""
    for split in ("train", "val", "test"):
        dataset = open_dataset(bccd, split)
        for name in dataset.names:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
        for sample in dataset.samples:
            image = cv2.imread(str(sample.path))
            boxes = sample.boxes * np.tile(image.shape[1::-1], 2)
            for at, (box, label) in enumerate(zip(boxes, sample.classes, strict=True)):
                if min(size := box[2:].round().astype(int).tolist()) > 1:
                    path = folder / split / dataset.names[label] / f"{sample.path.stem}_{at}.jpg"
                    cv2.imwrite(str(path), cv2.getRectSubPix(image, size, box[:2].tolist()))
    return folder


def write_animals(coco: Path, folder: Path) -> Path:
    """Photographs of mixed sizes, each with one or two large animals pasted on it.

    Other things are pasted too, so that a cut edge gives nothing away. The splits have no animal,
    thing or background in common.
    """
    animals, things, backgrounds = _sources(coco)
    for split, count in _PHOTOGRAPHS.items():
        ours = [
            [each for at, each in enumerate(kind) if (at % 3 == 0) == (split == "val")]
            for kind in (animals, things, backgrounds)
        ]
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, boxes = _photograph(*ours, Random(f"{split} {index}"))
            cv2.imwrite(str(folder / f"images/{split}/{index}.jpg"), image)
            rows = "".join(f"0 {' '.join(map(str, box))}\n" for box in boxes)
            (folder / f"labels/{split}/{index}.txt").write_text(rows)
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [animal]\n")
    return folder / "data.yaml"


def _sources(coco: Path):
    """The animals and the things of each photograph, and the photographs without an animal."""
    animals, things, backgrounds = [], [], []
    for split in ("train2017", "val2017"):
        labels = json.loads((coco / f"annotations/instances_{split}.json").read_text())
        is_animal = {each["id"]: each["supercategory"] == "animal" for each in labels["categories"]}
        objects = defaultdict(list)
        for each in sorted(labels["annotations"], key=lambda each: -each["area"]):
            objects[each["image_id"], is_animal[each["category_id"]]].append(each)
        for image in labels["images"]:
            path, kind = coco / split / image["file_name"], bool(objects[image["id"], True])
            outlines = [
                (path, each["segmentation"][0])
                for each in objects[image["id"], kind]
                if each["area"] > _SMALLEST_AREA and len(each["segmentation"]) == 1
            ]
            if outlines:
                (animals if kind else things).append(outlines[:_MOST_OF_A_PHOTOGRAPH])
            if not kind:
                backgrounds.append(path)
    return animals, things, backgrounds


def _photograph(animals, things, backgrounds, random: Random):
    side, shape = 220 * 5 ** random.random(), random.choice(_SHAPES) ** 0.5
    background = cv2.imread(str(random.choice(backgrounds)))
    image = cv2.resize(background, (round(side * shape), round(side / shape)))
    _paste(image, *random.choice(random.choice(things)), random.uniform(0.3, 0.7), random)
    halves = random.random() < 0.15
    boxes = []
    for at, part in enumerate(np.array_split(image, 1 + halves, 1)):
        share = random.uniform(0.8 if halves else 0.4, 0.98)
        x, y, w, h = _paste(part, *random.choice(random.choice(animals)), share, random)
        x += at * (image.shape[1] - part.shape[1])
        boxes.append(np.array([x + w / 2, y + h / 2, w, h]) / np.tile(image.shape[1::-1], 2))
    return image, boxes


def _paste(image, path: Path, outline, share: float, random: Random):
    """At `share` of the largest size that fits. Returns the box's left, top, width and height."""
    source, points = cv2.imread(str(path)), np.reshape(outline, (-1, 2))
    turn = cv2.getRotationMatrix2D((0, 0), random.uniform(-15, 15), 1)
    turn[0] *= random.choice((-1, 1))
    turned, room = points @ turn[:, :2].T, np.array(image.shape[1::-1])
    scale = share * min(room / np.ptp(turned, 0))
    size = scale * np.ptp(turned, 0)
    corner = (room - size) * (random.random(), random.random())
    turn *= scale
    turn[:, 2] = corner - scale * turned.min(0)
    mask = cv2.fillPoly(np.zeros(source.shape[:2], np.float32), [points.round().astype(int)], 1)
    moved, mask = (cv2.warpAffine(each, turn, room.tolist()) for each in (source, mask))
    image[...] = image + mask[..., None] * (moved.astype(np.float32) - image)
    return *corner, *size
