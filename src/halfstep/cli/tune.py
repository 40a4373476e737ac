"""`halfstep tune`."""

from pathlib import Path
from typing import Any

import click

from halfstep.cli import options
from halfstep.console import show, show_json, table

Row = dict[str, Any]

_LISTED = 8
"""The most sensitive layers get a row each. The JSON has them all."""


@click.command("tune")
@options.model
@click.argument("data")
@options.number(
    "--max-drop",
    required=True,
    metavar="POINTS",
    help="The mAP or top-1 that may be lost against FP32, in points out of 100.",
)
@options.file("--out", "-o", default="policy.toml", help="Where the policy goes.")
@options.choice(
    "--for",
    "goal",
    of="speed size",
    default="speed",
    help="The least time on this machine, or the smallest ONNX file.",
)
@click.option(
    "--allow",
    multiple=True,
    metavar="NAME[,NAME]",
    help="What the model may run in: int8, int16, fp16, bf16, fp32.  [default: what this device "
    "has, and fp16 with --for size]",
)
@options.count(
    "--images",
    type=click.IntRange(min=2),
    help="Search on N images at most, and confirm on as many.  [default: 500; 10000 of IDX files]",
)
@options.names
@options.preprocessing
@options.common
def command(out: Path, goal: Any, as_json: bool, **flags: Any) -> None:
    """Write the fastest policy within an accuracy budget.

    The search runs MODEL on the training images of DATA. The held-out ones confirm its choice.
    """
    from halfstep.tuning.tune import tune_model

    report, conclusion = tune_model(out=out, goal=goal, **flags)
    if as_json:
        return show_json(report)
    _show_layers(report["layers"])
    _show_plans(report["plans"], goal)
    show(conclusion[0], style="bold")
    return show("\n".join([*conclusion[1:], f"Wrote {out}. Give it to any command with -p."]))


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _show_layers(layers: list[Row]) -> None:
    with_errors, timed = (
        {name: None for x in layers for name in x[key]} for key in ("error", "ms")
    )
    if not with_errors:
        return
    headings = [*(f"{name} error" for name in with_errors), *(f"{name} ms" for name in timed)]
    grid = table("Most sensitive", "Kind", *headings, left=(0, 1))
    for layer in layers[:_LISTED]:
        errors = (_cell(layer["error"].get(name), "{:.1e}") for name in with_errors)
        times = (_cell(layer["ms"].get(name), "{:.3f}") for name in timed)
        grid.add_row(layer["name"], layer["kind"], *errors, *times)
    show(grid)
    show("An error is the relative change of the results if that layer alone is rounded.\n")


def _show_plans(plans: list[Row], goal: str) -> None:
    cost = "Bytes" if goal == "size" else "Speed-up"
    grid = table("Plan", "Layers promoted", cost, "Drop in the search", "Drop held out")
    for plan in plans:
        grid.add_row(
            plan["precision"],
            str(len(plan["widened"])),
            f"{plan['bytes']:,}" if plan["bytes"] else _cell(plan["speedup"], "{:.2f}x"),
            *(_cell(plan[key], "{:.2f}") for key in ("search_drop", "drop")),
        )
    show(grid)
    show()
