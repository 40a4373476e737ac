"""The record as Markdown."""

from collections.abc import Mapping
from typing import Any

from benchmarks.records import table

Rows = Mapping[str, Any]

_ABOUT = ("version", "date", "hardware", "versions")


def markdown(record: Rows) -> str:
    parts = {name: part["results"] for name, part in record.items() if name not in _ABOUT}
    tables = _exports(parts["export"]), drops(record), times(parts["speed"])
    return "\n\n".join([*tables, _tuning(parts["tune"])])


def _exports(models: Rows) -> str:
    rows = [
        [
            name,
            f"{row['largest_raw_difference']:.0e}",
            f"{row['relative_difference']:.0e}",
            f"{row['fp16_share']:.1%}",
            *(f"{row[key]:.2f}" if key in row else "" for key in ("score", "fp16_score")),
        ]
        for name, row in models.items()
    ]
    header = ["Model", "Largest raw difference", "Relative, decoded", "FP16's size"]
    return table("ONNX Runtime against Halfstep's FP32", [*header, "Score", "In FP16"], rows)


def drops(record: Rows) -> str:
    models = {name[5:]: part["results"] for name, part in record.items() if name[:5] == "int8-"}

    def cell(found: Rows) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(found["drop"], *found["interval"])

    quantisers = [name for name in next(iter(models.values())) if name != "fp32_map50"]
    rows = [[name, *(cell(row[name]) for row in models.values())] for name in quantisers]
    return table("Points of mAP@0.5 lost in INT8, with 90% intervals", ["INT8 by", *models], rows)


def times(runs: Rows) -> str:
    rows = [[name, f"{x['median_ms']:.0f}", f"{x['spread']:.0%}"] for name, x in runs.items()]
    return table("yolov3 at 416x416", ["Run as", "ms", "Spread"], rows)


def _tuning(runs: Rows) -> str:
    rows = [
        [
            name,
            run["for"],
            ", ".join(list(run["most_sensitive"])[:2]),
            f"{run['precision']}, {len(run['widened'])} layers promoted",
            f"{run['drop']:.2f}",
            f"{run['seconds']:.0f}",
        ]
        for name, run in runs.items()
        if name != "planted_between"
    ]
    title = "`tune --max-drop 1` on yolo-fastest, and with an offset planted between layers "
    header = ["Model", "For", "Most sensitive", "Answer", "Drop", "Seconds"]
    return table(title + " and ".join(runs["planted_between"]), header, rows)
