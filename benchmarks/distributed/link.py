"""Gradient exchange between network namespaces: its bytes and its time. Needs root.

    python -m benchmarks.distributed.link [--loopback]

The contenders take turns in the same processes, one thread and one namespace for each rank.
`--loopback` times two ranks in this namespace, and needs no root.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.distributed import scaling
from benchmarks.distributed.namespaces import INTERFACE, machines, why_unavailable
from benchmarks.distributed.worker import CONTENDERS
from benchmarks.processes import ROOT
from benchmarks.records import RESULTS, table, write_record

CASES = (
    ("cnn", 2, 50, 15),
    ("cnn", 2, 100, 25),
    ("mlp", 2, 1000, 7),
    ("mlp", 2, None, 7),
    ("cnn", 4, 100, 7),
)
"""The model, the ranks, the link's Mbit/s, and the steps that are timed."""
LOOPBACK_CASES = (("cnn", 60), ("mlp", 15))


def on_machines(ranks: int, megabits: int | None, *task: object) -> Any:
    with machines(ranks, megabits) as ends:
        return _run([end.command() for end in ends], INTERFACE, task)


def on_loopback(ranks: int, *task: object) -> Any:
    return _run([[]] * ranks, "lo", task)


def _run(prefixes: list[list[str]], interface: str, task: tuple[object, ...]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        worker = (sys.executable, "-m", "benchmarks.distributed.worker", f"{folder}/store")
        commands = [
            [*prefix, *worker, interface, *map(str, (rank, len(prefixes), *task))]
            for rank, prefix in enumerate(prefixes)
        ]
        processes = [subprocess.Popen(each, cwd=ROOT, stdout=subprocess.PIPE) for each in commands]
        try:
            return json.loads(processes[0].communicate()[0])
        finally:
            for process in processes:
                with process:
                    process.kill()


def steps_table(steps: list[dict]) -> str:
    def step(case: dict) -> list[str]:
        rows = case["contenders"]
        ratio = rows["halfstep-fp16"]["bytes_counted"] / rows["fp32"]["bytes_counted"]
        setting = [case["model"], str(case["ranks"]), str(case["megabits"] or "unlimited")]
        return [*setting, *(f"{1e3 * row['seconds']:.1f}" for row in rows.values()), f"{ratio:.3f}"]

    header = ["model", "ranks", "Mbit/s", "no transfer", *CONTENDERS, "bytes, of FP32's"]
    return table("Milliseconds a step", header, map(step, steps))


def model_table(model: list[dict]) -> str:
    def forecast(row: dict) -> list[str]:
        pairs = (f"{1e3 * s['fp32']:.0f} / {1e3 * s['fp16']:.0f}" for s in row["seconds"].values())
        return [str(row["ranks"]), *pairs, f"{row['pays_below_gigabits']:.1f}"]

    rates = [f"{each} Gbit/s" for each in model[0]["seconds"]]
    header = ["Ranks", *rates, "FP16 pays below, Gbit/s"]
    return table("Modelled ms, FP32 / FP16", header, map(forecast, model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loopback", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if options.loopback:
        steps = [
            {"model": model, "ranks": 2, "megabits": None, "rounds": rounds}
            | on_loopback(2, "steps", model, rounds)
            for model, rounds in LOOPBACK_CASES
        ]
        write_record(options.out or RESULTS / "distributed-loopback.json", steps=steps)
        print(steps_table(steps))
        return
    if reason := why_unavailable():
        parser.exit(2, f"{reason}\n")
    torch.set_num_threads(1)
    steps = [
        {"model": model, "ranks": ranks, "megabits": megabits, "rounds": rounds}
        | on_machines(ranks, megabits, "steps", model, rounds)
        for model, ranks, megabits, rounds in CASES
    ]
    rows = steps[-1]["contenders"]
    ratio = rows["halfstep-fp16"]["bytes_counted"] / rows["fp32"]["bytes_counted"]
    message = steps[0]["message_seconds"]
    model = [scaling.modelled(n, scaling.packing_seconds(n), message, ratio) for n in (8, 64)]
    write_record(options.out or RESULTS / "distributed-link.json", steps=steps, model=model)
    print(steps_table(steps), model_table(model), sep="\n\n")


if __name__ == "__main__":
    main()
