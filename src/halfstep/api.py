"""`train`, `evaluate`, `convert` and `tune`: the commands as functions.

Each command's own declarations check the arguments and supply the defaults, and the same code does
the work.
"""

import difflib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

from halfstep.cli import options as declared
from halfstep.cli.main import COMMANDS
from halfstep.console import as_plain_json
from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.signals import Interrupted


class Result(dict[str, Any]):
    """What a command prints with `--json`. Its keys are attributes too, and its files are paths."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        super().__init__({key: _wrapped(value) for key, value in report.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the result has no {name!r}, only {', '.join(self)}") from None

    def __dir__(self) -> list[str]:
        return [*self, "as_json"]

    def __repr__(self) -> str:
        """Lists are left out: a curve would fill the screen."""
        shown = {k: "[...]" if x and isinstance(x, list) else repr(x) for k, x in self.items()}
        return f"Result({', '.join(f'{key}={text}' for key, text in shown.items())})"

    def as_json(self) -> Any:
        return as_plain_json(self)


def train(
    model: StrPath | nn.Module,
    data: StrPath | None = None,
    *,
    size: int | tuple[int, int] | None = None,
    **options: Any,
) -> Result:
    """Trains into a run folder, as `halfstep train` does.

    Args:
        model: `"detector"`, `"classifier"`, a model's file, or a module, which is trained in
            place. Your own is a classifier: it gets levels from 0 to 1, and gives one logit for
            each class.
        data: The data set. Without a validation split, a fifth of it is held out.
        size: The height and width of a module's input. By default the first image's, up to 224.
        options: The command's, with `_` for `-`: `minutes=5`, `backbone="random"`,
            `out="runs/a"`, `resume=True`, `precision="fp32"` and so on.

    Returns:
        `run` (the folder), `weights`, `best`, `report`, `metrics` and the other keys of `--json`.
    """
    from halfstep.precision.prepare import unprepare
    from halfstep.training import command
    from halfstep.training.user_module import UserModule

    module = UserModule(model, _height_and_width(size)) if isinstance(model, nn.Module) else None
    if module:
        for name in ("weights", "nproc"):
            if options.get(name) is not None:
                raise HalfstepError(f"{name} is for a model's file, not a module. Leave it out.")
        if data is None:
            raise HalfstepError("a module has no data of its own. Give a data set after it.")
    else:
        options["size"] = size
    named = type(model).__name__ if module else model
    context, words = _parsed("train", [named, data], options)
    if (context.params["nproc"] or 1) > 1:
        return _train_in_processes(words, context.params["names"])
    reports = []
    try:
        with _leaving_pytorch_as_it_is():
            command.train(
                declared.given(context),
                context.params["timeout"],
                lambda run, evaluation: reports.append(run.as_json(evaluation)),
                module=module,
            )
    except Interrupted as stop:
        if stop.exit_code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.exit_code) from None
    finally:
        if module:
            unprepare(module.module).eval()
    return Result(reports[0])


def evaluate(model: StrPath, data: StrPath, **options: Any) -> Result:
    """Scores a model's file on a data set, as `halfstep eval` does.

    `options` are the command's, with `_` for `-`: `split="test"`, `iou=0.75`, `out="eval.html"`
    and so on. The result has `map50` or `top1`, `classes` and the other keys of `--json`.
    """
    from halfstep.commands.evaluate import evaluate_model

    context, _ = _parsed("eval", [model, data], options)
    with _leaving_pytorch_as_it_is():
        return Result(evaluate_model(**context.params).as_json())


def convert(model: StrPath, out: StrPath, **options: Any) -> Result:
    """Writes a model's file in the format that the suffix of `out` names, as `halfstep convert`.

    `options` are the command's, with `_` for `-`: `precision="fp16"`, `calibrate="photos/"`,
    `outputs="nms"` and so on. The result has `file`, `bytes` and the other keys of `--json`.
    """
    from halfstep.commands.convert import convert_model

    context, _ = _parsed("convert", [model], {"out": out, **options})
    with _leaving_pytorch_as_it_is():
        return Result(convert_model(declared.given(context), **context.params)[0])


def tune(model: StrPath, data: StrPath, max_drop: float, **options: Any) -> Result:
    """Writes the fastest policy that loses at most `max_drop` points, as `halfstep tune` does.

    `options` are the command's, with `_` for `-` and `goal` for `--for`. The result has `policy`
    (the file), `precision`, `speedup`, `drop` and the other keys of `--json`.
    """
    from halfstep.tuning.tune import tune_model

    context, _ = _parsed("tune", [model, data], {"max_drop": max_drop, **options})
    with _leaving_pytorch_as_it_is():
        return Result(tune_model(**context.params)[0])


def _parsed(
    name: str, arguments: Sequence[object], options: Mapping[str, Any]
) -> tuple[click.Context, list[str]]:
    """The command's parameters, and the command line that gives them."""
    command, words = COMMANDS[name], []
    known = {
        "goal" if flag == "--for" else flag[2:].replace("-", "_"): (flag, option)
        for option in command.params
        for flag in option.opts
        if isinstance(option, click.Option) and flag.startswith("--") and flag != "--json"
    }
    names = options.get("names")
    listed = None if names is None or isinstance(names, str | os.PathLike) else tuple(names)
    for key, value in options.items():
        if value is None or (key == "names" and listed):
            continue
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            raise HalfstepError(f"there is no option {key!r}. Use {', '.join(close or known)}.")
        flag, option = known[key]
        if not option.is_flag:
            words.append(f"{flag}={_word(key, value)}")
        elif isinstance(value, bool):
            words += [flag] if value else option.secondary_opts
        else:
            raise HalfstepError(f"{key} is {value!r}. Give True or False.")
    pairs = zip(("model", "data"), arguments, strict=False)
    words += ["--", *(_word(key, value) for key, value in pairs if value is not None)]
    try:
        context = command.make_context(name, list(words))
    except click.ClickException as error:
        raise HalfstepError(error.format_message()) from None
    del context.params["as_json"]
    if listed:
        context.params["names"] = tuple(map(str, listed))
        context.set_parameter_source("names", click.core.ParameterSource.COMMANDLINE)
    return context, words


def _word(key: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        return ",".join(_word(key, each) for each in value)
    if isinstance(value, Real):
        return str(value)
    raise HalfstepError(
        f"{key} is a {type(value).__name__}. Give a name, a number or the path of a file, as the "
        "command takes. Save a model or a policy to a file first."
    )


def _height_and_width(size: object) -> tuple[int, int] | None:
    match size:
        case None:
            return None
        case int(side) if side > 0:
            return side, side
        case (int(height), int(width)) if min(height, width) > 0:
            return height, width
    raise HalfstepError(f"size is {size!r}. Give pixels: one number, or a height and a width.")


def _train_in_processes(words: list[str], names: object) -> Result:
    """Through the command, since spawned ranks would run the caller's script again."""
    if isinstance(names, tuple):
        raise HalfstepError("with nproc, names is a file. Write them to one, a name on each line.")
    line = [sys.executable, "-m", "halfstep", "train", "--json", *words]
    finished = subprocess.run(line, stdout=subprocess.PIPE, check=False)
    if finished.returncode:
        raise HalfstepError(
            f"the training processes ended with status {finished.returncode}. Their message is on "
            "standard error."
        )
    report = json.loads(finished.stdout)
    files = {key: Path(report[key]) for key in ("run", "weights", "best", "report") if report[key]}
    return Result(report | files)


@contextmanager
def _leaving_pytorch_as_it_is() -> Iterator[None]:
    """A command sets the threads and the seed of its process."""
    threads = torch.get_num_threads()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        torch.set_num_threads(threads)


def _wrapped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Result(value)
    return list(map(_wrapped, value)) if isinstance(value, list | tuple) else value
