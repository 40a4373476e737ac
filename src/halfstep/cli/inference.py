"""What the commands that run a model share: opening it, and saying where the time went."""

from typing import TYPE_CHECKING

import click

from halfstep.cli.console import note
from halfstep.errors import warn

if TYPE_CHECKING:
    import torch

    from halfstep.engine.engine import Engine
    from halfstep.engine.pipeline import Times
    from halfstep.formats.model import Definition, Weights

FRACTION = click.FloatRange(0, 1)

nms = click.option(
    "--nms",
    type=FRACTION,
    metavar="IOU",
    help="Drop a box that overlaps a better one of its class by more.  "
    "[default: the model's own, else 0.45]",
)
top = click.option(
    "--top",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="K",
    help="How many of a classifier's best classes count.",
)


def engine_for(
    definition: "Definition",
    weights: "Weights | None",
    precision: str | None,
    device: "torch.device",
    threads: int | None,
) -> "Engine":
    from halfstep.engine.compiler import compile
    from halfstep.network.network import Network

    if weights is None:
        warn("the model's weights are random, so its results mean nothing. Give --weights.")
    return compile(Network(definition, weights).eval(), precision, threads=threads, device=device)


def report_times(times: "Times") -> None:
    if not times.images:
        return
    stages = {"reading": times.reading, "network": times.network}
    if times.decoding:
        stages["decoding and NMS"] = times.decoding + times.nms
    each = ", ".join(f"{name} {1e3 * spent / times.images:.2f}" for name, spent in stages.items())
    note(
        f"{times.images} image{'s' * (times.images != 1)} in {times.total:.2f} s. "
        f"Milliseconds an image, overlapped: {each}.",
        style="dim",
    )
