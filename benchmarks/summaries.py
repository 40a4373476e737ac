"""One table for each question of the manual, drawn from one record or several."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from benchmarks.deployment import report as deployment_report
from benchmarks.distributed import link
from benchmarks.onnx_files import report as onnx_report
from benchmarks.records import table
from benchmarks.training import report as training_report

Record = Mapping[str, Any]


def headlines(inference: Record) -> str:
    rows = (
        [
            name,
            _ratio(of["halfstep"]["speedup"]),
            _ratio(of["halfstep"]["speedup"] / of["openvino-default"]["speedup"]),
            *(f"{of[peer]['error']:.0e}" for peer in ("halfstep", "openvino-default")),
        ]
        for name, of in inference["models"].items()
    )
    header = ["Model", "Over FP32", "Over OpenVINO's default (BF16)", "Error", "OpenVINO's error"]
    return table("Inference", header, rows)


def training_headlines(training: Record) -> str:
    def row(name: str, of: Record) -> list[str]:
        ours, autocast = training_report.ours(of), of.get("autocast", {})
        if "speedup" not in ours:
            return [name, "failed", ""]
        if "speedup" not in autocast:
            return [name, _ratio(ours["speedup"]), ""]
        # The record's own ratio is of neighbouring steps, so it is the steadier.
        over = autocast.get("loop_speedup") or ours["speedup"] / autocast["speedup"]
        return [name, _ratio(ours["speedup"]), _ratio(over)]

    rows = (row(*each) for each in training["models"].items())
    return table("A training step", ["Model", "Over FP32", "Over `torch.autocast` (BF16)"], rows)


def detector_headlines(detectors: Record) -> str:
    titles = {
        "auto": "`halfstep train detector`, from an ImageNet backbone",
        "fp32": "The same in FP32",
        "yolo11n-10": "Ultralytics' YOLO11n, from random weights",
    }
    rows = (
        [
            title,
            str(len(runs)),
            f"{fmean(run['score'] for run in runs.values()):.3f}",
            f"{fmean(run['seconds'] for run in runs.values()) / 60:.1f}",
        ]
        for part, title in titles.items()
        if (runs := detectors["models"].get(part))
    )
    header = ["Trainer", "Seeds", "mAP@0.5", "Minutes"]
    return table("A detector for the BCCD blood-cell images, from start to finish", header, rows)


def runtimes(inference: Record) -> str:
    peers = {
        "halfstep": "Halfstep",
        "halfstep-one-thread": "On one thread",
        "onnxruntime": "ONNX Runtime",
        "openvino": "OpenVINO FP32",
        "openvino-default": "OpenVINO's default",
        "ncnn": "ncnn",
    }
    rows = (
        [name, *("failed" if "failed" in of[x] else f"{of[x]['median_ms']:.1f}" for x in peers)]
        for name, of in inference["models"].items()
    )
    return table("Median milliseconds", ["Model", *peers.values()], rows)


def older_models(vnni: Record, avx2: Record) -> str:
    def row(name: str) -> list[str]:
        both = [record["models"][name] for record in (vnni, avx2)]
        int8 = [
            max(of["onnxruntime-int8"], of["openvino-int8"], key=lambda x: x["speedup"])
            for of in both
        ]
        columns = [[of[peer] for of in both] for peer in ("halfstep", "halfstep-direct", "ncnn")]
        return [
            name,
            *(" / ".join(f"{x['speedup']:.1f}" for x in pair) for pair in (*columns, int8)),
            *(f"{x['error']:.0e}" for x in (both[0]["halfstep"], int8[0])),
        ]

    header = ["Model", "Halfstep", "No Winograd", "ncnn", "INT8", "Error", "INT8's error"]
    title = "Speed-up over FP32, with VNNI / with AVX2 alone. Errors are with VNNI"
    return table(title, header, map(row, vnni["models"]))


def memory(inference: Record) -> str:
    rows = (
        [
            name,
            *(
                "{peak_mb:.0f} / {held_mb:.0f}".format_map(of[peer])
                for peer in ("halfstep", "onnxruntime", "openvino", "ncnn")
            ),
            f"{of['halfstep']['compile_seconds']:.1f}",
        ]
        for name, of in inference["models"].items()
    )
    header = ["Model", "Halfstep", "ONNX Runtime", "OpenVINO", "ncnn", "Compiling, s"]
    return table("Megabytes, at the peak / held afterwards", header, rows)


def sessions(record: Record) -> str:
    rows = (
        [
            name.removesuffix("-dynamo"),
            f"{of['auto']['ms']:.1f}",
            _ratio(min(of["onnxruntime"]["ms"], of["openvino"]["ms"]) / of["auto"]["ms"]),
            f"{of['auto']['error']:.0e}",
        ]
        for name, of in record["files"].items()
        if not name.endswith("-script")
    )
    return table("One image in a `Session`", ["File", "ms", "Over FP32", "Error"], rows)


def accuracy(*records: Record) -> str:
    rows = []
    for record in records:
        for name, runs in _runs_by_model(record).items():
            plain, ours = ([x for x in runs if x["precision"] == p] for p in ("fp32", "auto"))
            slow, fast = (_mean_seconds(each) for each in (plain, ours))
            scores = (", ".join(f"{run['accuracy']:.3f}" for run in x) for x in (plain, ours))
            rows.append([name, *scores, slow, fast])
    header = ["Run", "FP32", "`auto`", "FP32, s", "`auto`, s"]
    return table("Held-out mAP@0.5 or top-1 by seed, and the mean time", header, rows)


def _runs_by_model(record: Record) -> dict[str, list[Record]]:
    if isinstance(record["runs"], list):
        named = [(run.get("loop") or run["model"], run) for run in record["runs"]]
        return {name: [run for each, run in named if each == name] for name, _ in named}
    return {
        name: [
            {"precision": precision, "accuracy": run["score"], "seconds": run["command_seconds"]}
            for precision, runs in of.items()
            for run in runs
        ]
        for name, of in record["runs"].items()
    }


def links(*records: Record) -> str:
    def rows(record: Record, unlimited: str) -> Iterable[list[str]]:
        for case in record["steps"]:
            names = "fp32", "pytorch-fp16", "halfstep-fp16", "halfstep-auto"
            times = map(case["contenders"].get, names)
            yield [
                *(f"{case['parameters'] / 1e6:.1f}M", str(case["ranks"])),
                str(case["megabits"] or unlimited),
                *(f"{1e3 * each['seconds']:.0f}" if each else "" for each in times),
            ]

    header = ["Parameters", "Ranks", "Mbit/s", "Plain DDP", "PyTorch", "`fp16`", "`auto`"]
    every = map(rows, records, ("unlimited", "loopback"))
    return table("Median milliseconds a step", header, (row for each in every for row in each))


def _mean_seconds(runs: list[dict[str, Any]]) -> str:
    return f"{fmean(run['seconds'] for run in runs):.0f}" if "seconds" in runs[0] else ""


def presets(mnist: Record) -> str:
    runs = mnist["runs"]
    rows = (
        [model, *(f"{fmean(run['score'] for run in each):.4f}" for each in of.values())]
        for model, of in runs.items()
    )
    return table("Top-1 on MNIST", ["Model", *(f"`{x}`" for x in next(iter(runs.values())))], rows)


def fp16_files(deployment: Record) -> str:
    rows = (
        [name, f"{of['fp16_share']:.1%}", f"{of['score']:.2f}", f"{of['fp16_score']:.2f}"]
        for name, of in deployment["export"]["results"].items()
        if "score" in of
    )
    return table("Exported as FP16", ["Model", "Size", "FP32's score", "Score"], rows)


def int8(deployment: Record) -> str:
    times = deployment_report.times(deployment["speed"]["results"])
    return f"{deployment_report.drops(deployment)}\n\n{times}"


def _ratio(value: float) -> str:
    return f"{value:.1f}x"


SUMMARIES: dict[str, tuple[Callable[..., str], tuple[str, ...]]] = {
    "headlines": (headlines, ("inference-today",)),
    "training-headlines": (training_headlines, ("training",)),
    "detector-headlines": (detector_headlines, ("detectors",)),
    "runtimes": (runtimes, ("inference-today",)),
    "older-models": (older_models, ("inference", "inference-avx2")),
    "memory": (memory, ("inference-avx2",)),
    "sessions": (sessions, ("onnx-files",)),
    "session-start": (onnx_report.start, ("onnx-files",)),
    "accuracy": (accuracy, ("bccd", "fine-tune", "mnist", "loops", "fine-tune-timm")),
    "presets": (presets, ("mnist",)),
    "scaling": (lambda record: link.model_table(record["model"]), ("distributed-link",)),
    "links": (links, ("distributed-link", "distributed-loopback")),
    "int8": (int8, ("deployment",)),
    "fp16-files": (fp16_files, ("deployment",)),
}
"""Each with the records that it is given."""
