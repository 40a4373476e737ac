"""One job's process. It writes down each result as soon as it has one."""

import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import torch

from benchmarks.architectures import network
from benchmarks.cuda import contenders, resnet
from benchmarks.cuda.contenders import Work
from benchmarks.cuda.jobs import Settings
from halfstep.backends.cuda.capture import fastest_convolutions
from halfstep.bench import demo
from halfstep.data.synthetic import draw_dataset
from halfstep.errors import HalfstepWarning
from halfstep.fast_path import relative_error
from halfstep.files import write_atomically
from halfstep.timing import interleave, wait_for
from halfstep.training.run import open_run

Records = dict[str, dict[str, Any]]


def measure(model: str, task: str, names: Sequence[str], settings: Settings) -> Iterator[Records]:
    """A record for each contender: its figures, or why it has none."""
    device = torch.device(settings.device)
    if task == "demo":
        yield from ({name: _demo(name, settings)} for name in names)
    elif task == "loop":
        yield _race(partial(resnet.loop, settings=settings), names, settings, device)
    elif task == "cpu":
        yield from _on_threads(model, names, settings)
    else:
        build = {"inference": contenders.inference, "training": contenders.training}[task]
        net = network(model, settings.size, settings.narrow)
        yield _race(partial(build, net=net, settings=settings), names, settings, device)


def _race(
    build: Callable[[str], Work],
    names: Sequence[str],
    settings: Settings,
    device: torch.device,
    exact: Sequence[torch.Tensor] | None = None,
) -> Records:
    """Times the contenders in turns. Their first results are compared with `exact`, or fp32's."""
    torch.zeros(1, device=device)  # CUDA's own start is nobody's build time.
    works, firsts, records = {}, {}, {}
    with fastest_convolutions():
        for name in names:
            start = time.perf_counter()
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", HalfstepWarning)
                    work = build(name)
                    first = [each.detach().cpu() for each in work()]
                    for _ in range(settings.warm_up):
                        work()
                wait_for(device)
            except Exception as error:  # One that fails must not cost the others their result.
                records[name] = {"failed": f"{type(error).__name__}: {str(error)[:400]}"}
                continue
            works[name], firsts[name] = work, first
            seconds = time.perf_counter() - start
            records[name] = {"build_seconds": seconds, "fallbacks": _fallbacks(caught)}
        seconds = settings.seconds * len(works)
        timings = interleave(works, seconds=seconds, min_rounds=5, warm_up=0, device=device)
    for name, timing in timings.items():
        records[name] |= timing.as_json()
        if expected := exact or firsts.get("fp32"):
            errors = list(map(relative_error, firsts[name], expected))
            records[name]["error"] = max(errors) if all(map(isfinite, errors)) else None
    return records


def _on_threads(model: str, names: Sequence[str], settings: Settings) -> Iterator[Records]:
    """One after another: in turns, each runtime's spinning threads would slow the other."""
    net, cores = network(model, settings.size, settings.narrow), len(os.sched_getaffinity(0))
    build, exact = contenders.on_cpu(net)
    for name in names:
        runtime, _, threads = name.partition("-")
        if int(threads) > cores:
            yield {name: {"skipped": f"this machine has {cores} cores"}}
            continue
        torch.set_num_threads(int(threads))
        yield {name: _race(build, [runtime], settings, torch.device("cpu"), exact)[runtime]}


def _demo(precision: str, settings: Settings) -> dict[str, Any]:
    """A whole run of `halfstep demo`'s detector, from image files to its score."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HalfstepWarning)
        data = draw_dataset(Path(folder, "data"), *settings.demo_images, seed=0, hard=True)
        request = {"model": str(demo.MODEL), "data": str(data), "precision": precision}
        request |= {"seed": 0, "iterations": settings.demo_iterations}
        with open_run(Path(folder, "run"), request, torch.device(settings.device)) as run:
            run.train()
            _, score = run.finish().headline
    return {
        "map50": score,
        "iterations": run.trainer.iteration,
        "seconds": run.trainer.total.seconds,
        "plan": run.trainer.stepper.plan.summary(),
        "fallbacks": _fallbacks(caught),
    }


def _fallbacks(caught: Sequence[warnings.WarningMessage]) -> list[str]:
    return sorted({str(each.message) for each in caught if each.category is HalfstepWarning})


def main(job: dict[str, Any]) -> None:
    settings, records = Settings(**job["settings"]), {}
    if settings.pretend and job["task"] != "cpu":
        from tests.cuda import pretend

        pretend.install()
    for found in measure(job["model"], job["task"], job["names"], settings):
        records |= found
        write_atomically(job["output"], json.dumps(records))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
