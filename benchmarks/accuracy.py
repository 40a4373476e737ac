"""Trains the same models in several precisions with `halfstep train`, and compares the results.

    python -m benchmarks.accuracy {bccd,fine-tune,mnist} --data FOLDER

Prints a Markdown table and writes the whole record as JSON. Needs an idle machine for its times.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.records import RESULTS, table, write_record

_FASTEST = "{data}/darknet/pretrained/yolo-fastest-1.1/yolo-fastest-1.1"


@dataclass(frozen=True)
class Suite:
    commands: dict[str, str]
    precisions: tuple[str, ...] = ("fp32", "auto")
    seeds: int = 3


SUITES = {
    "bccd": Suite({"bccd-small": "{data}/../models/bccd-small.cfg {data}/datasets/bccd"}),
    "fine-tune": Suite(
        {
            "yolo-fastest": f"{_FASTEST}.cfg {{data}}/datasets/bccd -w {_FASTEST}.weights "
            "--iterations 200 --batch 8"
        }
    ),
    "mnist": Suite(
        {name: f"{name} {{data}}/datasets/mnist --epochs 5" for name in ("mlp", "cnn")},
        ("fp32", "auto", "int16", "fp16", "bf16", "pure-fp16", "pure-bf16"),
        seeds=1,
    ),
}


def train(command: str, data: Path, precision: str, seed: int) -> dict[str, Any]:
    words = [word.format(data=data) for word in command.split()]
    with tempfile.TemporaryDirectory() as folder:
        options = ["-p", precision, "--seed", str(seed), "--out", folder, "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "halfstep", "train", *words, *options],
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    metrics = result["metrics"]
    return {
        "seed": seed,
        "score": metrics.get("map50", metrics.get("top1")),
        "command_seconds": time.perf_counter() - start,
        "bytes_per_parameter": result["bytes_per_parameter"],
        "training": result["training"],
    }


def row(model: str, precision: str, runs: Sequence[dict[str, Any]]) -> list[str]:
    scores = [run["score"] for run in runs]
    return [
        *(model, precision, ", ".join(f"{score:.4f}" for score in scores), f"{fmean(scores):.4f}"),
        f"{fmean(run['command_seconds'] for run in runs):.0f}",
        *(f"{fmean(run['training'][key] for run in runs):.1f}" for key in ("seconds", "waited")),
    ]


def markdown(runs: dict[str, dict[str, list[dict[str, Any]]]]) -> str:
    header = ["Model", "Precision", "Scores", "Mean", "Command, s", "Training, s", "Of it data, s"]
    rows = (row(model, each, of[each]) for model, of in runs.items() for each in of)
    return table("mAP@0.5 or top-1 on the test split", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy", description=__doc__.partition("\n")[0]
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="holds datasets/ and darknet/")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    suite = SUITES[options.suite]
    runs = {model: {each: [] for each in suite.precisions} for model in suite.commands}
    for seed in range(options.seeds or suite.seeds):
        for model, command in suite.commands.items():
            for precision in suite.precisions:
                runs[model][precision].append(run := train(command, options.data, precision, seed))
                print(f"seed {seed}:", *row(model, precision, [run]), file=sys.stderr)
        output = options.output or RESULTS / f"{options.suite}.json"
        write_record(output, commands=suite.commands, runs=runs)
    print(markdown(runs))


if __name__ == "__main__":
    main()
