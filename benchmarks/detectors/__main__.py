"""Times `halfstep train detector` and `train classifier` from start to finish, and scores them.

    python -m benchmarks.detectors --data FOLDER [PART ...] [--seeds N ...] [--peer MINUTES=FILE]

Each run adds itself to the record, so they can be made one at a time. Needs an idle machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.detectors.derived_sets import write_animals, write_cells
from benchmarks.detectors.report import PARTS, PEER, markdown
from benchmarks.records import RESULTS, earlier_rows, write_record
from halfstep.data.images import decoded_size
from halfstep.data.sources import open_dataset
from halfstep.detection.average_precision import Matches, Objects
from halfstep.detection.boxes import to_centres
from halfstep.detection.decode import Detections
from halfstep.presets.backbones import load_backbone
from halfstep.presets.models import DEFAULT_BACKBONE


def halfstep(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "halfstep", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def train(part: str, datasets: Path, seed: int) -> dict[str, Any]:
    """Scores the run's last weights, which no score has had a part in choosing."""
    preset, name, *options = PARTS[part].split()
    with tempfile.TemporaryDirectory() as scratch:
        data = datasets / "bccd"
        if name == "cells":
            data = write_cells(data, Path(scratch, name))
        elif name == "animals":
            data = write_animals(datasets / "coco", Path(scratch, name))
        start = time.perf_counter()
        run = halfstep("train", preset, data, *options, "--seed", seed, "--out", f"{scratch}/run")
        seconds, metrics = time.perf_counter() - start, run["metrics"]
        if name == "cells":  # Training scores on `val`.
            metrics = halfstep("eval", run["weights"], data, "--split", "test")
    return {
        "score": metrics.get("map50", metrics.get("top1")),
        "seconds": seconds,
        "iterations": run["iterations"],
        "classes": metrics["classes"],
        "training": run["training"],
    }


def score_peer(result: Path, bccd: Path) -> dict[str, Any]:
    """The boxes that `ultralytics_peer` wrote, by the scorer of `halfstep eval`."""
    peer = json.loads(result.read_text())
    dataset = open_dataset(bccd, "test", peer["names"])
    matches = Matches(len(dataset.names), 0.5)
    for sample in dataset.samples:
        rows = np.array(peer["boxes"][sample.path.stem], np.float32).reshape(-1, 6)
        boxes = to_centres(rows[:, :4]) / np.tile(decoded_size(sample.path)[::-1], 2)
        found = Detections(boxes, rows[:, 4], rows[:, 5].astype(int), np.arange(len(rows)))
        matches.add(found, Objects(sample.boxes, sample.classes, sample.difficult, sample.crowd))
    score = fmean(matches.average_precisions(0))
    return {"score": score, "seconds": peer["seconds"], "own_score": peer["own_map"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.detectors", description=__doc__.partition("\n")[0]
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, required=True, help="holds datasets/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--peer",
        nargs="+",
        default=[],
        metavar="MINUTES=FILE",
        help="results of ultralytics_peer with its defaults; only the parts named then run",
    )
    parser.add_argument("--output", type=Path, default=RESULTS / "detectors.json")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    datasets, settings = options.data / "datasets", {"backbone": DEFAULT_BACKBONE}
    rows = earlier_rows(options.output, settings)

    def record(name: str, seed: int, run: dict[str, Any]) -> None:
        rows.setdefault(name, {})[str(seed)] = run
        write_record(options.output, settings=settings, models=rows)
        print(f"{name}, seed {seed}: {run['score']:.4f} in {run['seconds']:.0f} s", file=sys.stderr)

    for minutes, _, file in (each.partition("=") for each in options.peer):
        record(f"{PEER}-{minutes}", 0, score_peer(Path(file), datasets / "bccd"))
    load_backbone(DEFAULT_BACKBONE)  # Downloading it is not timed.
    for seed in options.seeds:
        for part in options.parts or ([] if options.peer else PARTS):
            record(part, seed, train(part, datasets, seed))
    print(markdown(rows))


if __name__ == "__main__":
    main()
