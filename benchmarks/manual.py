"""Copies the records into the manual's tables and chart: `python -m benchmarks.manual`."""

import json
import re
from pathlib import Path
from typing import Any

from benchmarks import accuracy, chart, datasets, dynamo, guard, long_run, loops, report
from benchmarks.deployment import report as deployment_report
from benchmarks.distributed import link
from benchmarks.onnx_files import report as onnx_report
from benchmarks.peers import report as inference_report
from benchmarks.processes import ROOT
from benchmarks.records import RESULTS, table
from benchmarks.training import fine_tune
from benchmarks.training import report as training_report
from halfstep.files import write_atomically

_PLACE = re.compile(r"(<!-- record: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIRST_TABLES = {"inference": 1, "inference-today": 2}
"""How many tables are shown of these records: the rest is much as with AVX2."""


def files() -> dict[Path, str]:
    """What each file should hold."""
    pages = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    return {
        path: _PLACE.sub(lambda place: f"{place[1]}{_tables(place[2])}\n{place[3]}", text)
        for path, text in pages.items()
    } | {ROOT / "docs/speed.svg": _chart()}


def _read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _tables(name: str) -> str:
    if name == "headlines":
        return _headlines()
    if not (RESULTS / f"{name}.json").exists():
        return "Not measured yet."
    record = _read(name)
    if name.startswith("inference"):
        tables = inference_report.markdown(record["models"])
    elif name == "training-sweep":
        tables = training_report.sweep_summary(record["models"])
    elif name.startswith("training"):
        tables = training_report.markdown(record["models"])
    elif name == "datasets":
        tables = datasets.markdown(record["images"], record["formats"])
    elif name == "deployment":
        tables = deployment_report.markdown(record)
    elif name == "distributed-loopback":
        tables = link.steps_table(record["steps"])
    elif name == "engine-guard":
        tables = guard.markdown(record["rows"])
    elif name == "guard":
        tables = guard.steps_markdown(record["rows"])
    elif name == "dynamo":
        tables = dynamo.markdown(record["rows"])
    elif name == "fine-tune-timm":
        tables = fine_tune.markdown(record["settings"], record["runs"])
    elif name == "loops":
        tables = loops.markdown(record["runs"])
    elif name == "onnx-files":
        tables = onnx_report.markdown(record)
    elif name == "long-run":
        tables = long_run.markdown(record)
    elif name == "report":
        tables = report.markdown(record["runs"])
    else:
        tables = accuracy.markdown(record["runs"])
    if name in _FIRST_TABLES:
        tables = "\n\n".join(tables.split("\n\n")[: 2 * _FIRST_TABLES[name]])
    hardware = record["hardware"]
    return (
        f"{tables}\n\n{hardware['cpu']}, {hardware['cores']} cores, "
        f"{hardware['instruction_sets'][-1]}. [Record](../benchmarks/results/{name}.json)."
    )


def _headlines() -> str:
    rows = [
        [
            name,
            f"{of['halfstep']['speedup']:.1f}x",
            f"{of['halfstep']['speedup'] / of['openvino-default']['speedup']:.1f}x",
            f"{of['halfstep']['error']:.0e}",
        ]
        for name, of in _read("inference-today")["models"].items()
    ]
    header = ["Model", "Over FP32", "Over OpenVINO's default (BF16)", "Error"]
    return table("Inference on two cores with AVX-512 VNNI", header, rows)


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


if __name__ == "__main__":
    for path, text in files().items():
        write_atomically(path, text)
