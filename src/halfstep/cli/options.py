"""The kinds of option, and the options that commands share. Each is a decorator."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

Decorator = Callable[[Any], Any]

COMPRESSIONS = ("auto", "fp16", "bf16", "none")
TIMEOUT, SHORTEST_TIMEOUT = 300, 3

switch = partial(click.option, is_flag=True)
count = partial(click.option, type=click.IntRange(min=1), metavar="N")
whole = partial(click.option, type=click.IntRange(min=0), metavar="N")
number = partial(click.option, type=float)
score = partial(click.option, type=click.FloatRange(0, 1), metavar="SCORE")
iou = partial(score, metavar="IOU")
file = partial(click.option, type=click.Path(dir_okay=False, path_type=Path), metavar="FILE")
folder = partial(click.option, type=click.Path(file_okay=False, path_type=Path), metavar="DIR")
policy = partial(click.option, "--precision", "-p", metavar="NAME|FILE")
compress = partial(
    click.option,
    type=click.Choice(COMPRESSIONS),
    default="auto",
    help="What gradients travel in between processes; none is FP32, and auto suits the link.",
)
timeout = partial(
    click.option,
    type=click.IntRange(min=SHORTEST_TIMEOUT),
    default=TIMEOUT,
    metavar="SECONDS",
    help="How long a process may keep the others waiting.",
)


def choice(*names: str, of: str, **settings: Any) -> Decorator:
    return click.option(*names, type=click.Choice(of.split(), case_sensitive=False), **settings)


def together(*options: Decorator) -> Decorator:
    return lambda function: reduce(lambda inner, option: option(inner), options[::-1], function)


def take(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes a command's own options from `flags`, which leaves those of its model."""
    return {name: flags.pop(name) for name in names}


def given(context: click.Context) -> dict[str, Any]:
    """The parameters that the user gave, but for `--json`."""
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT and name != "as_json"
    }


model = together(
    click.argument("model"),
    file("--weights", "-w", help="Darknet's .weights, a .caffemodel or Halfstep's .safetensors."),
)
names = file("--names", help="Class names, one a line, in the model's order.")
precision = policy(
    help="auto, fp32, tf32, fp16, bf16, pure-fp16, pure-bf16, int16, int8 (inference only), or a "
    "policy file.  [default: a prototxt's own settings, else auto]"
)
bits = partial(
    count,
    type=click.IntRange(8, 16),
    help="The bits in use in 16-bit images.  [default: the model's own, else what the images show]",
)
preprocessing = together(  # A Caffe deploy net does not say what it was trained on.
    click.option(
        "--mean",
        metavar="N[,N,N]|FILE",
        help="Subtract these 8-bit levels, in the network's channel order, or a .binaryproto.",
    ),
    click.option("--scale", metavar="FACTOR", help="Then multiply by this, such as 1/255."),
    choice("--channel-order", of="rgb bgr", help="[default for all three: the model's own]"),
    bits("--bit-depth"),
)
calibration = together(
    click.option(
        "--calibrate",
        metavar="DATA",
        help="For int8: a data set, whose training images are used, or a folder of images.",
    ),
    choice(
        "--ranges",
        of="least-error percentile min-max",
        help="How --calibrate picks each value's range.  [default: least-error]",
    ),
)
threshold = partial(score, "--threshold", default=0.25)
nms = iou(
    "--nms",
    help="Drop a box that overlaps a better one of its class by more.  "
    "[default: the model's own, else 0.45]",
)
top = count("--top", default=5, metavar="K", help="How many of a classifier's best classes count.")
machine = together(
    click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda if there is one]"),
    count("--threads", help="CPU threads.  [default: the physical cores]"),
)
seed = count("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seeds all randomness.")
as_json = switch("--json", "as_json", help="Print one JSON value, and nothing else, to stdout.")
common = together(machine, seed, as_json)
inference = together(names, nms, top, preprocessing, precision, calibration, common)
