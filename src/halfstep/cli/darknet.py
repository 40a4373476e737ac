"""`halfstep darknet`: parses Darknet's words, and one-dash flags that may stand among them."""

import difflib
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import click

from halfstep.cli.options import COMPRESSIONS, SHORTEST_TIMEOUT, TIMEOUT
from halfstep.compat.darknet.arguments import STREAMING, Arguments, Syntax
from halfstep.errors import HalfstepError, warn


def _flags(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Darknet reads every flag whatever the command, so scripts pass some where they do nothing.
SWITCHES = _flags(
    "-benchmark -benchmark_layers -clear -dont_show -dontdraw_bbox -ext_output -letter_box -map "
    "-nogpu -save_labels -show -show_imgs -topk -cuda_debug_sync"
)
VALUED = _flags(
    "-avgframes -c -chart -gpus -height -hier -http_post_host -i -iou_thresh -json_file_output "
    "-compress -timeout -bit_depth "
    "-json_port -mAP_epochs -mjpeg_port -num_of_clusters -out -out_filename -points -precision "
    "-prefix -s -seed -t -threads -thresh -time_limit_sec -width"
)
EVERYWHERE = _flags("-precision -threads -i -nogpu -dont_show -bit_depth")
_OURS = _flags("--precision --threads --seed --compress --timeout --bit_depth")

_TEST = "-thresh -ext_output -out -letter_box -save_labels"
_DEMO = (
    "-c -thresh -ext_output -letter_box -out_filename -prefix -json_file_output -time_limit_sec "
    "-benchmark -dontdraw_bbox -json_port -mjpeg_port -http_post_host"
)
_TRAIN = "-clear -gpus -compress -timeout -seed -chart -show_imgs -mjpeg_port"

# Commands whose digits people compare with Darknet's default to fp32, and the others to auto.
COMMANDS = {
    Syntax(
        "detector train",
        "DATA CFG [WEIGHTS]",
        f"{_TRAIN} -map -thresh -iou_thresh -mAP_epochs",
        "auto",
    ): "train.train",
    Syntax("detector test", "DATA CFG WEIGHTS [IMAGE]", _TEST): "predict.detector_test",
    Syntax("detector map", "DATA CFG WEIGHTS", "-points -iou_thresh -thresh"): "score.detector_map",
    Syntax("detector valid", "DATA CFG WEIGHTS", "-out"): "results.detector_valid",
    Syntax("detector demo", "DATA CFG WEIGHTS [VIDEO]", _DEMO, "auto"): "video.detector_demo",
    Syntax(
        "detector calc_anchors", "DATA", "-num_of_clusters -width -height -seed"
    ): "anchors.calc_anchors",
    Syntax("detect", "CFG WEIGHTS [IMAGE]", _TEST): "predict.detect",
    Syntax("classifier train", "DATA CFG [WEIGHTS]", f"{_TRAIN} -topk", "auto"): "train.train",
    Syntax("classifier valid", "DATA CFG WEIGHTS"): "score.classifier_valid",
    Syntax("classifier predict", "DATA CFG WEIGHTS [IMAGE]", "-t"): "predict.classifier_predict",
    Syntax("partial", "CFG WEIGHTS OUT N"): "model.partial",
}


def _help() -> str:
    lines = "\n".join(f"{syntax.name} {syntax.words}" for syntax in COMMANDS)
    return (
        f"Run a Darknet command line, with Darknet's flags and output.\n\n\b\n{lines}\n\n"
        "Every command also takes -precision (a preset or a policy file) and -threads. "
        "Put --help after a command for its flags."
    )


@click.command(
    "darknet",
    help=_help(),
    add_help_option=False,
    options_metavar="",
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
@click.argument("line", nargs=-1, type=click.UNPROCESSED, metavar="COMMAND [WORDS AND FLAGS]")
@click.pass_context
def command(context: click.Context, line: tuple[str, ...]) -> None:
    # Darknet takes these two out before it looks for the command words.
    lead = 0
    while line[lead : lead + 1] in (("-i",), ("-nogpu",)):
        lead += 2 if line[lead] == "-i" else 1
    early, line = line[:lead], line[lead:]
    wants_help = not line or not {"--help", "-help", "-h"}.isdisjoint(line)

    for syntax, home in COMMANDS.items():
        words = tuple(syntax.name.split())
        if line[: len(words)] != words:
            continue
        if wants_help:
            flags = " ".join(flag for flag in syntax.flags.split() if flag not in STREAMING)
            click.echo(
                f"Usage: {syntax.usage}\nFlags: {flags} -precision -threads -bit_depth -i -nogpu"
            )
            return
        arguments = parse(syntax, [*early, *line[len(words) :]])
        module, function = home.split(".")
        run = getattr(import_module(f"halfstep.compat.darknet.{module}"), function)
        if module == "train":
            _train(run, arguments, context.obj)
        else:
            run(arguments)
        return

    if not wants_help:
        asked = " ".join(line[: 2 if line[0] in ("detector", "classifier") else 1])
        known = ", ".join(syntax.name for syntax in COMMANDS)
        raise HalfstepError(f"`darknet {asked}` is not a command that Halfstep has. Use {known}.")
    click.echo(context.get_help())


def _train(train: Callable[..., None], args: Arguments, rerun: Callable[[], int]) -> None:
    from halfstep.distributed.job import run_on_all_ranks

    if (compress := args.get("-compress") or "auto") not in COMPRESSIONS:
        raise HalfstepError(f"-compress is {compress!r}. Use auto, fp16, bf16 or none.")
    timeout = args.integer("-timeout", TIMEOUT, SHORTEST_TIMEOUT)
    work, hint = partial(train, args, compress), "Give the last backup as WEIGHTS to go on from it."
    run_on_all_ranks(work, rerun, len(args.gpus) or None, timeout, flag="-gpus", hint=hint)


def parse(syntax: Syntax, line: Sequence[str]) -> Arguments:
    """Reads what follows the command words."""
    used = EVERYWHERE | _flags(syntax.flags)
    words: list[str] = []
    flags: dict[str, str] = {}
    rest = iter(line)
    for word in rest:
        word = "--bit_depth" if word == "--bit-depth" else word
        flag = word[1:] if word in _OURS else word
        if flag in SWITCHES | VALUED:
            value = next(rest, None) if flag in VALUED else ""
            if value is None or value in SWITCHES | VALUED:
                raise HalfstepError(f"{flag} has no value. Put one after it.")
            if flags.setdefault(flag, value) != value:
                warn(f"{flag} is given twice. As in Darknet, the first counts: {flags[flag]}.")
        elif word.startswith("-"):
            # Darknet would take it for a file name, or ignore it and the value after it.
            raise HalfstepError(f"{word} is not a flag of `{syntax.name}`. {_advice(word, used)}")
        else:
            words.append(word)

    for flag in sorted(flags.keys() - used):
        warn(f"{flag} has no effect on `{syntax.name}`.")
        del flags[flag]
    names = syntax.words.split()
    if len(words) > len(names):
        raise HalfstepError(f"{words[len(names)]!r} is one word too many. Usage: {syntax.usage}")
    if missing := [name for name in names[len(words) :] if not name.startswith("[")]:
        raise HalfstepError(f"{missing[0]} is missing. Usage: {syntax.usage}")
    return Arguments(syntax, flags | {x.strip("[]"): y for x, y in zip(names, words, strict=False)})


def _advice(word: str, flags: frozenset[str]) -> str:
    if close := difflib.get_close_matches(word, flags, 1, 0.7):
        return f"Did you mean {close[0]}?"
    return f"It takes {', '.join(sorted(flags))}."
