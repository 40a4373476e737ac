"""Measured times against the goals, as data and as a table."""

from typing import Any

Cells = dict[str, dict[str, dict[str, dict[str, Any]]]]
"""A record for each model, task and contender."""

DARKNET = {
    "yolov3": {"inference": 2.8, "training": 1.5},
    "yolo-voc.2.0": {"inference": 3.2, "training": 2.3},
    "tiny-yolo-voc": {"inference": 1.1, "training": 1.4},
}
"""Darknet's published speed-ups of mixed precision over FP32, on a V100."""
_WRONG = 0.05
"""An error against FP32 that is ten times what 16 bits cost these networks."""


def _fastest(cell: dict[str, dict[str, Any]], prefix: str) -> dict[str, Any] | None:
    """Of the variants that were timed. One whose first result was wrong does not count."""
    timed = [
        record
        for name, record in cell.items()
        if name.startswith(prefix) and "median_ms" in record and _is_right(record)
    ]
    return min(timed, key=lambda record: record["median_ms"], default=None)


def _is_right(record: dict[str, Any]) -> bool:
    error = record.get("error", 0)
    return error is not None and error < _WRONG


def goals(cells: Cells) -> list[dict[str, Any]]:
    """Each floor and target. Its ratio is None where one of the two sides was not measured."""
    found = []
    for model, tasks in cells.items():
        for task, cell in tasks.items():
            wanted = [("floor", "fp32", "median_ms", DARKNET[model][task])]
            if task == "inference":
                wanted += [
                    ("target", "amp", "median_ms", 2.0),
                    ("target", "compile", "median_ms", 1.0),
                    ("target", "compile", "build_seconds", 10.0),
                ]
            else:
                wanted += [("target", "amp", "median_ms", 1.3)]
            for kind, against, quantity, least in wanted:
                ours, theirs = _fastest(cell, "halfstep"), _fastest(cell, against)
                ratio = theirs[quantity] / ours[quantity] if ours and theirs else None
                found.append(
                    {"model": model, "task": task, "kind": kind, "against": against}
                    | {"quantity": quantity, "least": least, "ratio": ratio}
                    | {"met": ratio is not None and ratio >= least}
                )
    return found


def table(cells: Cells) -> str:
    lines = []
    for model, tasks in cells.items():
        for task, cell in tasks.items():
            lines.append(f"\n{model}, {task}")
            lines += [f"  {name:18}{_outcome(record)}" for name, record in cell.items()]
    lines.append("")
    for goal in goals(cells):
        what = "build time" if goal["quantity"] == "build_seconds" else "speed"
        ratio = "not measured" if goal["ratio"] is None else f"{goal['ratio']:.2f}x"
        verdict = "" if goal["ratio"] is None else "met" if goal["met"] else "MISSED"
        lines.append(
            f"{goal['model']:14}{goal['task']:10}{what + ' against ' + goal['against']:28}"
            f"{ratio:>12}  {goal['kind']} {goal['least']:g}x {verdict}"
        )
    return "\n".join(lines)


def _outcome(record: dict[str, Any]) -> str:
    if "failed" in record:
        return record["failed"].partition("\n")[0]
    return (
        f"{record['median_ms']:9.3f} ms ±{record['spread']:4.0%}, "
        f"ready in {record['build_seconds']:.1f} s"
        + ("" if _is_right(record) else ", but its result is WRONG")
        + "".join(f"\n    {message}" for message in record["fallbacks"])
    )
