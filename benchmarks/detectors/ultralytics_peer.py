"""Trains Ultralytics' YOLO11n on BCCD for a time, and writes its boxes on the test split.

python -m benchmarks.detectors.ultralytics_peer BCCD FOLDER MINUTES [--size N] [--weights FILE]
"""

import argparse
import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

NAMES = ["Platelets", "RBC", "WBC"]


def write_yolo_set(bccd, folder):
    for split in ("train", "val", "test"):
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for stem in (bccd / f"ImageSets/Main/{split}.txt").read_text().split():
            (images / f"{stem}.jpg").write_bytes((bccd / f"JPEGImages/{stem}.jpg").read_bytes())
            root = ElementTree.parse(bccd / f"Annotations/{stem}.xml")
            width, height = (int(root.findtext(f"size/{side}")) for side in ("width", "height"))
            lines = []
            for each in root.iter("object"):
                left, top, right, bottom = (float(corner.text) for corner in each.find("bndbox"))
                centre = (left + right) / 2 / width, (top + bottom) / 2 / height
                size = (right - left) / width, (bottom - top) / height
                if min(size) > 0:
                    label = NAMES.index(each.findtext("name"))
                    lines.append(" ".join(map(str, (label, *centre, *size))))
            (labels / f"{stem}.txt").write_text("\n".join(lines))
    splits = {split: f"images/{split}" for split in ("train", "val", "test")}
    (folder / "data.yaml").write_text(json.dumps({"path": str(folder), "names": NAMES, **splits}))
    return folder / "data.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--weights", default="yolo11n.yaml", help="the default is untrained")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    data = write_yolo_set(arguments.bccd, folder / "data")

    import torch
    from ultralytics import YOLO

    model = YOLO(arguments.weights)
    # Its own setup leaves one core idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
    start = time.perf_counter()
    model.train(
        data=data,
        time=arguments.minutes / 60,
        imgsz=arguments.size,
        batch=8,
        nbs=8,
        val=False,
        plots=False,
        seed=arguments.seed,
        project=folder,
        exist_ok=True,
    )
    seconds = time.perf_counter() - start
    results = model.predict(folder / "data/images/test", conf=0.005, verbose=False)
    boxes = {Path(each.path).stem: each.boxes.data.tolist() for each in results}
    own = model.val(data=data, split="test", plots=False, project=folder).box.map50
    found = {"seconds": seconds, "own_map": own, "names": NAMES, "boxes": boxes}
    (folder / "result.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
