"""Fine-tunes timm's pretrained classifiers on photographs, in FP32 and under `auto`.

    python -m benchmarks.training.fine_tune --data FOLDER

The task is to name the supercategory of a COCO object from a crop of its box. The crops of
train2017 train, and those of val2017 score. Needs the packages in `requirements/zoo.txt`, and
downloads the weights.
"""

import argparse
import copy
import json
import sys
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import halfstep
from benchmarks.peers.models import as_for_imagenet
from benchmarks.records import RESULTS, table, write_record
from halfstep.precision.runtime import runtime_of

MODELS = ("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k")
PRECISIONS = ("fp32", "auto")
BATCH, RATE, SMALLEST_BOX = 16, 5e-4, 24
Crops = tuple[Tensor, Tensor]
"""Images and labels."""


def crops(root: Path, split: str, size: int) -> Crops:
    coco = json.loads((root / f"annotations/instances_{split}.json").read_text())
    kind_of = {each["id"]: each["supercategory"] for each in coco["categories"]}
    kinds, images, labels = sorted(set(kind_of.values())), [], []
    pictures = {x["id"]: cv2.imread(str(root / split / x["file_name"])) for x in coco["images"]}
    for box in coco["annotations"]:
        left, top, width, height = map(int, box["bbox"])
        if min(width, height) >= SMALLEST_BOX and not box["iscrowd"]:
            crop = pictures[box["image_id"]][top : top + height, left : left + width]
            images.append(cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA)[..., ::-1])
            labels.append(kinds.index(kind_of[box["category_id"]]))
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return as_for_imagenet(pixels / 255), torch.tensor(labels)


def pretrained(name: str, classes: int) -> nn.Module:
    model = import_module("timm").create_model(name, pretrained=True, num_classes=classes)
    # timm's random weights for few classes are large, and the first steps would harm the features.
    nn.init.zeros_(model.get_classifier().weight)
    return model.train().to(memory_format=torch.channels_last)


def fine_tune(model: nn.Module, precision: str, seed: int, epochs: int, training: Crops) -> None:
    """The seed sets the order of the crops and their flips, equally for both precisions."""
    images, labels = training
    torch.manual_seed(seed)
    if precision != "fp32":
        halfstep.prepare(model, precision)
    optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), len(labels) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, epochs * steps)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels), generator=generator).split(BATCH)[:steps]:
            x, flipped = images[rows], torch.rand(BATCH, generator=generator) < 0.5
            x[flipped] = x[flipped].flip(-1)
            optimizer.zero_grad()
            logits = model(x.contiguous(memory_format=torch.channels_last))
            F.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def scores(model: nn.Module, held_out: Crops) -> dict[str, float]:
    images, labels = held_out
    logits = torch.cat([model.eval()(x) for x in images.split(4 * BATCH)])
    return {
        "accuracy": float((logits.argmax(1) == labels).double().mean()),
        "loss": float(F.cross_entropy(logits, labels)),
    }


def markdown(settings: dict[str, Any], runs: list[dict[str, Any]]) -> str:
    rows = []
    for key in dict.fromkeys((run["model"], run["precision"]) for run in runs):
        ours = [run for run in runs if (run["model"], run["precision"]) == key]
        accuracy, loss = (fmean(x[k] for x in ours) for k in ("accuracy", "loss"))
        each = ", ".join(f"{run['accuracy']:.3f}" for run in ours)
        spread = np.ptp([run["accuracy"] for run in ours])
        rows.append((*key, each, *(f"{x:.3f}" for x in (accuracy, spread, loss))))
    header = ["Model", "Precision", "For each seed", "Mean", "Range", "Loss"]
    title = f"Accuracy on held-out crops (the commonest class has {settings['commonest']:.3f})"
    return table(title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.training.fine_tune", description=__doc__.partition("\n")[0]
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds datasets/coco")
    add("--models", nargs="+", default=list(MODELS), help="any of timm's pretrained ones")
    add("--seeds", type=int, default=3)
    add("--epochs", type=int, default=3)
    add("--size", type=int, default=96)
    add("--output", type=Path, default=RESULTS / "fine-tune-timm.json")
    options = parser.parse_args()
    root, runs = options.data / "datasets/coco", []
    training, held_out = (crops(root, split, options.size) for split in ("train2017", "val2017"))
    settings = {"epochs": options.epochs, "size": options.size, "batch": BATCH, "rate": RATE}
    settings |= {"training": len(training[1]), "held_out": len(held_out[1])}
    settings["commonest"] = int(held_out[1].bincount().max()) / len(held_out[1])
    classes = int(max(training[1].max(), held_out[1].max())) + 1
    models = {name: pretrained(name, classes) for name in options.models}
    for seed in range(options.seeds):
        for name in options.models:
            for precision in PRECISIONS:
                model = copy.deepcopy(models[name])
                fine_tune(model, precision, seed, options.epochs, training)
                run = {"model": name, "precision": precision, "seed": seed}
                if runtime := runtime_of(model):  # `auto` is free to stay in FP32.
                    run["plan"] = runtime.plan.summary()
                runs.append(run | scores(model, held_out))
                print(runs[-1], file=sys.stderr)
        write_record(options.output, settings=settings, runs=runs)
    print(markdown(settings, runs))


if __name__ == "__main__":
    main()
