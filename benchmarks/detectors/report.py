"""The runs of the detector benchmark, and their tables."""

from statistics import fmean
from typing import Any

from benchmarks.records import table

PEER, MINUTES = "yolo11n", (2, 5, 10)
PARTS = {
    "auto": "detector bccd",
    "fp32": "detector bccd -p fp32",
    "animals": "detector animals",
    "cells": "classifier cells",
    **{f"minutes-{each}": f"detector bccd --minutes {each}" for each in MINUTES},
}
"""What follows `halfstep train`."""

Runs = dict[str, dict[str, Any]]
"""By seed."""


def markdown(rows: dict[str, Runs]) -> str:
    defaults = (
        [f"`{words}`", _scores(runs), f"{_mean(runs, 'score'):.3f}", _seconds(runs)]
        for part, words in PARTS.items()
        if "minutes" not in part and (runs := rows.get(part))
    )
    pairs = {each: [rows.get(f"{side}-{each}") for side in ("minutes", PEER)] for each in MINUTES}
    timed = (
        [
            str(minutes),
            *(cell(runs) if runs else "" for runs in pair for cell in (_scores, _seconds)),
        ]
        for minutes, pair in pairs.items()
        if any(pair)
    )
    tables = (
        table(
            "mAP@0.5 or top-1 with default settings",
            ["`halfstep train`", "By seed", "Mean", "Start to finish, s"],
            defaults,
        ),
        table(
            "mAP@0.5 on BCCD in a given time",
            ["Minutes", "Halfstep, ImageNet backbone", "s", "YOLO11n, random weights", "s"],
            timed,
        ),
    )
    return "\n\n".join(filter(None, tables))


def _mean(runs: Runs, key: str) -> float:
    return fmean(run[key] for run in runs.values())


def _scores(runs: Runs) -> str:
    return ", ".join(f"{runs[seed]['score']:.3f}" for seed in sorted(runs, key=int))


def _seconds(runs: Runs) -> str:
    return f"{_mean(runs, 'seconds'):.0f}"
