"""Copies the records into the manual's tables and chart, or prints all tables of one record.

python -m benchmarks.manual [RECORD]
"""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import accuracy, chart, datasets, dynamo, guard, long_run, loops, report, ui
from benchmarks.deployment import report as deployment_report
from benchmarks.detectors import report as detectors_report
from benchmarks.distributed import link
from benchmarks.onnx_files import report as onnx_report
from benchmarks.peers import report as inference_report
from benchmarks.processes import ROOT
from benchmarks.records import RESULTS
from benchmarks.summaries import SUMMARIES, Record
from benchmarks.training import fine_tune
from benchmarks.training import report as training_report
from halfstep.files import write_atomically

_PLACE = re.compile(r"(<!-- record: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
"""It names a summary, or else a record."""

TABLES: dict[str, Callable[[Record], str]] = {
    **dict.fromkeys(
        ("inference", "inference-avx2", "inference-today"),
        lambda record: inference_report.markdown(record["models"]),
    ),
    **dict.fromkeys(
        ("training", "training-avx2"), lambda record: training_report.markdown(record["models"])
    ),
    **dict.fromkeys(
        ("bccd", "fine-tune", "mnist"), lambda record: accuracy.markdown(record["runs"])
    ),
    "datasets": lambda record: datasets.markdown(record["images"], record["formats"]),
    "deployment": deployment_report.markdown,
    "detectors": lambda record: detectors_report.markdown(record["models"]),
    "distributed-link": lambda record: "\n\n".join(
        [link.steps_table(record["steps"]), link.model_table(record["model"])]
    ),
    "distributed-loopback": lambda record: link.steps_table(record["steps"]),
    "dynamo": lambda record: dynamo.markdown(record["rows"]),
    "engine-guard": lambda record: guard.markdown(record["rows"]),
    "fine-tune-timm": lambda record: fine_tune.markdown(record["settings"], record["runs"]),
    "guard": lambda record: guard.steps_markdown(record["rows"]),
    "long-run": long_run.markdown,
    "loops": lambda record: loops.markdown(record["runs"]),
    "onnx-files": onnx_report.markdown,
    "report": lambda record: report.markdown(record["runs"]),
    "training-sweep": lambda record: training_report.sweep_summary(record["models"]),
    "ui": ui.markdown,
}
"""What each record shows in full."""


def files() -> dict[Path, str]:
    """What each file should hold."""
    pages = (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    return {page: _filled(page) for page in pages} | {ROOT / "docs/speed.svg": _chart()}


def _filled(page: Path) -> str:
    root = "" if page.parent == ROOT else "../"
    return _PLACE.sub(lambda at: f"{at[1]}{_tables(at[2], root)}\n{at[3]}", page.read_text())


def _path(name: str) -> Path:
    return RESULTS / f"{name}.json"


def _read(name: str) -> dict[str, Any]:
    return json.loads(_path(name).read_text())


def _tables(place: str, root: str) -> str:
    tables, names = SUMMARIES.get(place) or (TABLES[place], (place,))
    records = {name: _read(name) for name in names if _path(name).exists()}
    if not records:
        return "Not measured yet."
    by_machine: dict[str, list[str]] = {}
    for name, record in records.items():
        hardware = record["hardware"]
        machine = (
            f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['instruction_sets'][-1]}"
        )
        by_machine.setdefault(machine, []).append(f"[{name}]({root}benchmarks/results/{name}.json)")
    sources = (f"{machine}: {', '.join(links)}." for machine, links in by_machine.items())
    return "\n".join([tables(*records.values()), "", *sources])


def _chart() -> str:
    inference = {
        name: [records[peer].get("speedup") for peer in ("halfstep", "openvino-default", "ncnn")]
        for name, records in _read("inference-today")["models"].items()
    }
    training = {
        name: [cell.get("speedup") for cell in (training_report.ours(row), row.get("autocast", {}))]
        for name, row in _read("training")["models"].items()
    }
    return chart.svg(
        [
            chart.Panel(
                "Inference, over ONNX Runtime and OpenVINO in FP32",
                ("Halfstep", "OpenVINO's default", "ncnn"),
                inference,
            ),
            chart.Panel(
                "A training step, over PyTorch", ("Halfstep", "autocast in BF16"), training
            ),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.manual", description=__doc__.partition("\n")[0]
    )
    parser.add_argument("record", nargs="?", choices=[x for x in TABLES if _path(x).exists()])
    if name := parser.parse_args().record:
        print(TABLES[name](_read(name)))
        return
    for path, text in files().items():
        write_atomically(path, text)


if __name__ == "__main__":
    main()
