"""The records of the training benchmark and of the sweep as Markdown."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from benchmarks.records import table

Row = Mapping[str, Any]

_COLUMNS = {
    "loop": "Plain loop",
    "step": "`step`",
    "autocast": "`autocast`",
    "compile": "`torch.compile`",
}


def ours(row: Row) -> Row:
    """Halfstep's cell: the plain loop's, if it was measured."""
    return row.get("loop") or row.get("step", {})


def markdown(rows: Mapping[str, Row]) -> str:
    names = [name for name in _COLUMNS if any(name in row for row in rows.values())]
    header = ["Model", "Batch", "FP32, ms", *map(_COLUMNS.get, names), "Memory", "Start, s"]
    lines = []
    for model, row in rows.items():
        cells = [row.get(name, {}) for name in names]
        fp32 = next((cell for cell in cells if "fp32_ms" in cell), {})
        lines.append(
            [
                *(model, f"{row['batch']} x {row['size']}", _figure(fp32, "fp32_ms", "{:.0f}")),
                *(_speedup(cell) + _figure(cell, "loop_speedup", " ({:.2f})") for cell in cells),
                _figure(ours(row), "saved_share", "{:.2f}"),
                _figure(ours(row), "start_adds_s", "{:.1f}"),
            ]
        )
    return table("Speed-up of a step over FP32", header, lines)


def sweep_markdown(models: Mapping[str, Row]) -> str:
    columns = list(dict.fromkeys((size, name) for _, size, name, _ in _cases(models)))

    def text(cell: Row) -> str:
        errors = "error" in cell and f", {cell['error']:.0e} ({cell['rounding_error']:.0e})"
        return _speedup(cell) + (errors or "")

    return table(
        "Speed-up, gradient error, and FP32's own error when its inputs are rounded to FP16",
        ["Model", *(f"{size}, {name}" for size, name in columns)],
        (
            [model, *(text(row.get(size, {}).get(name, {})) for size, name in columns)]
            for model, row in models.items()
        ),
    )


def sweep_summary(models: Mapping[str, Row]) -> str:
    speedups: dict[tuple[str, str], dict[str, float]] = {}
    for model, size, name, cell in _cases(models):
        # A failure must not pass for a model that is no slower.
        speedups.setdefault((size, name), {})[model] = cell.get("speedup", 0.0)
    lines = (
        [
            *(size.replace("x", " x "), _COLUMNS[name], str(len(of))),
            f"{min(of.values()):.2f}x ({min(of, key=of.get)})",
            *(f"{pick(of.values()):.2f}x" for pick in (median, max)),
        ]
        for (size, name), of in speedups.items()
    )
    header = ["Batch", "In", "Models", "Lowest", "Median", "Highest"]
    return table("Speed-up of a step over FP32", header, lines)


def _cases(models: Mapping[str, Row]) -> list[tuple[str, str, str, Row]]:
    return [
        (model, size, name, cell)
        for model, row in models.items()
        for size, cells in row.items()
        for name, cell in cells.items()
    ]


def _speedup(cell: Row) -> str:
    return "failed" if "failed" in cell else _figure(cell, "speedup", "{:.2f}x")


def _figure(cell: Row, key: str, form: str) -> str:
    return form.format(cell[key]) if key in cell else ""
