"""`halfstep tune`: the images to search and confirm on, the policy file and the report."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfstep.commands.model_options import ModelOptions
from halfstep.console import progress
from halfstep.data.holdout import find_again
from halfstep.data.samples import DataSet, files_of, subset
from halfstep.data.sources import open_dataset, open_for_training
from halfstep.errors import HalfstepError, counted, some_of, warn
from halfstep.files import StrPath, check_writable, write_atomically, writing
from halfstep.ir.graph import Graph
from halfstep.network.network import Network
from halfstep.policy import spelled
from halfstep.quantize.calibration_data import spread
from halfstep.replaced_files import Keeper
from halfstep.training.datasets import count_shared, with_bit_depth_of
from halfstep.tuning.candidates import Goal, allowed_precisions
from halfstep.tuning.search import CONFIDENCE, SearchResult, Trial, find_plan, interval_of

Row = dict[str, Any]

_VERDICTS = {"int8": "Use INT8", "fp32": "Stay in FP32"}
_MOST = {"files": 500, "pixels": 10_000}
"""Images in memory are small, and need no decoding."""
_FEWEST = 2


def tune_model(
    *,
    data: str,
    max_drop: float,
    out: Path,
    goal: Goal,
    allow: Sequence[str],
    images: int | None,
    **flags: Any,
) -> tuple[Row, list[str]]:
    """Takes the command's parameters. Returns what `--json` prints, and the verdict."""
    model = ModelOptions(**flags)
    if not 0 <= max_drop <= 100:
        raise HalfstepError(
            f"the budget cannot be met: --max-drop is {max_drop:g}. Give points from 0 to 100."
        )
    if out.suffix.lower() != ".toml":
        raise HalfstepError(f"{out}: tune writes a policy. End the name in .toml.")
    with writing(out):
        check_writable(out.parent)
    target = model.select_device()
    asked = [spelled(name) for each in allow for name in each.replace(",", " ").split()]
    allowed = allowed_precisions(asked, goal, target)
    definition, stored = model.read()
    if stored is None:
        raise HalfstepError(
            f"{model.model}: random weights have no accuracy to keep. Give --weights."
        )
    definition = model.with_preprocessing(definition)
    search, held_out = split_images(data, definition.names, images, definition.holdout)
    if not definition.preprocessing.bit_depth:
        definition = with_bit_depth_of(definition, (search, held_out), None)
    net = Network(definition, stored).eval()
    with progress("Tuning") as bar:
        result = find_plan(
            net, search, held_out, max_drop, goal, allowed, target, lambda x: bar.advance(status=x)
        )

    report = {"policy": out, "for": goal, "max_drop": max_drop} | _report(result, net.graph)
    report["drop_interval"] = interval_of(result.exact, result.found, len(held_out))
    report["images"] = {"search": len(search), "held_out": len(held_out)}
    conclusion = _conclusion(report, trained_on=held_out.split == "train")
    remarks = "".join(f"# {line}\n" for line in conclusion)
    with Keeper().keeping(out):
        write_atomically(out, remarks + result.chosen.policy.as_toml())
    return report, conclusion


def _report(result: SearchResult, graph: Graph) -> Row:
    errors, seconds = result.profile.errors, result.profile.seconds
    layers: list[Row] = [
        {
            "name": node.name,
            "kind": node.op.kind,
            "error": {k: math.sqrt(x[node.name]) for k, x in errors.items() if node.name in x},
            "ms": {k: 1e3 * x[node.name] for k, x in seconds.items() if node.name in x},
        }
        for node in graph.nodes
    ]
    layers.sort(key=lambda layer: -max(layer["error"].values(), default=0.0))
    measure, exact = result.exact.headline
    return _plan(result.chosen) | {
        "measure": measure,
        "fp32_score": exact,
        "score": result.found.headline[1],
        "plans": [_plan(each) for each in sorted(result.trials, key=lambda each: each.cost)],
        "layers": [layer for layer in layers if layer["error"] or layer["ms"]],
    }


def _plan(trial: Trial) -> Row:
    return {
        "precision": trial.precision,
        "widened": {rule.match: rule.forward_type for rule in trial.policy.rules},
        "speedup": trial.speedup,
        "bytes": trial.size,
        "search_drop": trial.search_drop,
        "drop": trial.drop,
    }


def _conclusion(report: Row, trained_on: bool) -> list[str]:
    precision, widened, (low, high) = (report[k] for k in ("precision", "widened", "drop_interval"))
    verdict = _VERDICTS.get(precision, f"Stay in 16 bits ({precision})")
    if widened:
        verdict += f", except in {some_of([f'{k} ({v})' for k, v in widened.items()], 8)}"
    if report["bytes"]:
        verdict += f": {report['bytes']:,} bytes"
    elif report["speedup"] is None:
        verdict += (
            f" on a device that has it. This machine only emulates {precision}, so its speed is "
            "not known, and here it is slower than FP32"
        )
    elif report["speedup"] < 1:
        verdict = (
            f"FP32 is faster than any plan that --allow and the budget leave. The best, in "
            f"{precision}, has {report['speedup']:.2f} times its speed on this machine"
        )
    elif precision != "fp32":
        verdict += f": {report['speedup']:.2f} times FP32's speed on this machine"
    noun = "image" if trained_on else "held-out image"
    lines = [
        f"{verdict}.",
        f"{report['measure']} on {counted(report['images']['held_out'], noun)}: "
        f"{100 * report['score']:.2f}, and {100 * report['fp32_score']:.2f} in FP32. The drop is "
        f"{report['drop']:.2f} points ({CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}).",
    ]
    untimed = dict.fromkeys(x["precision"] for x in report["plans"] if x["speedup"] is None)
    if untimed and report["speedup"] and not report["bytes"]:
        lines.append(
            f"This machine only emulates {', '.join(untimed)}. To tune for a device that does not, "
            "run this there, or allow nothing else."
        )
    if trained_on:
        lines.append("The search did not use them, but they include training images.")
    if high > report["max_drop"]:
        lines.append(
            f"These images are too few to rule out a drop above {report['max_drop']:g}. More of "
            "them narrow the interval."
        )
    return lines


def split_images(
    source: StrPath, names: Sequence[str], most: int | None, holdout: Sequence[str] = ()
) -> tuple[DataSet, DataSet]:
    """The training and the held-out split, or else two halves. They share no image.

    The second is called `train` if the model may have been trained on some of it.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*(no held-out split|scores on it will be too)")
        trains = True
        try:
            search, held_out = open_for_training(
                source, names or None, lambda lone: find_again(lone, holdout)
            )
        except HalfstepError:  # If it is not for want of a training split, this raises it again.
            search = held_out = open_dataset(source, None, names or None)
            trains = False
    trained_on = search
    unseen = set(map(os.path.abspath, files_of(held_out)))
    if files := list(map(os.path.abspath, files_of(search))):
        search = subset(search, [row for row, file in enumerate(files) if file not in unseen])
    if search is held_out or len(search) < _FEWEST:
        rows = set(spread(len(held_out), len(held_out) // 2))
        others = [row for row in range(len(held_out)) if row not in rows]
        search, held_out = subset(held_out, sorted(rows)), subset(held_out, others)
        warn(f"{source}: it has no two separate splits, so half of it is held out of the search.")
    if min(len(search), len(held_out)) < _FEWEST:
        raise HalfstepError(
            f"{source}: found {counted(len(search) + len(held_out), 'image')}, too few to search "
            "on some and confirm on others. Give a hundred or more."
        )
    most = most or _MOST["files" if unseen else "pixels"]
    held_out = subset(held_out, spread(len(held_out), most))
    if trains and count_shared(trained_on, held_out):
        held_out = replace(held_out, split="train")
    return subset(search, spread(len(search), most)), held_out
