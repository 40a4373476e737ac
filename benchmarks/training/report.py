"""A run's records as Markdown."""

from collections.abc import Mapping
from typing import Any

from benchmarks.records import table

Records = Mapping[str, Mapping[str, Any]]
"""One model's, by contender."""

_TITLES = {
    "median_ms": "Median milliseconds a step, and the speed-up over FP32",
    "saved_mb": "Megabytes kept for the backward pass",
    "peak_mb": "Peak megabytes of the whole process",
}


def markdown(models: Mapping[str, Records]) -> str:
    return "\n\n".join(filter(None, (_table(models, key) for key in _TITLES)))


def _table(models: Mapping[str, Records], key: str) -> str:
    names = [
        name
        for name in next(iter(models.values()))
        if key == "median_ms" or any(key in of[name] for of in models.values())
    ]
    rows = ([model, *(_cell(of, name, key) for name in names)] for model, of in models.items())
    return table(_TITLES[key], ["Model", *(f"`{name}`" for name in names)], rows)


def _cell(records: Records, name: str, key: str) -> str:
    record, baseline = records[name], records.get("fp32", {}).get(key)
    if key not in record:
        return record.get("failed", "")
    if name == "fp32" or not baseline:
        return f"{record[key]:.0f}"
    ratio = baseline / record[key] if key == "median_ms" else record[key] / baseline
    return f"{record[key]:.0f} ({ratio:.2f}x)"
