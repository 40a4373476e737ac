"""What the guard costs: a healthy `Stepper.step`, and a plain loop, against a bare loop.

    python -m benchmarks.guard [MODEL ...] [--precision P] [--seconds S] [--threads N]

The bare loop runs the same kernels, with the model's own checks off but for those of a trace. It
can undo nothing. All loops train the same model, with a rate of zero so that the work is constant.
They take turns, and the cost is the median ratio of neighbouring steps.

    python -m benchmarks.guard --inference DATA [MODEL ...]

The same for an engine: a healthy call on a photograph, against its back end with nothing checked.
It also counts the comparisons with FP32 that the photographs of DATA's COCO subset lead to.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

import halfstep
from benchmarks.architectures import ARCHITECTURES, network
from benchmarks.peers.models import ROWS, as_for_imagenet
from benchmarks.records import RESULTS, table, write_record
from halfstep.data.images import read_image
from halfstep.data.preprocess import preprocess
from halfstep.precision.context import StepState, stepping
from halfstep.precision.nan_check import guard_suspended
from halfstep.precision.tf32 import tf32
from halfstep.recipe import Preprocessing
from halfstep.timing import Timing, interleave


def measure(name: str, precision: str, seconds: float, device: torch.device) -> dict[str, Any]:
    model, batch = (network(name), 4) if name in ARCHITECTURES else (halfstep.load(name), 64)
    model = model.to(device, memory_format=torch.channels_last).train()
    x = torch.rand(batch, *next(iter(model.graph.inputs.values())), device=device)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.0, momentum=0.9, fused=True)
    stepper = halfstep.prepare(model, optimizer, precision)

    def loss() -> Tensor:
        return sum(output.square().mean() for output in model(x))

    scale = stepper.step(loss).scale

    def plain() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.item()

    def bare() -> float:
        optimizer.zero_grad()
        with stepping(StepState(bare=True)), guard_suspended():
            value = loss()
            value.backward(torch.full_like(value, scale))
        if scale != 1:
            torch._foreach_mul_([parameter.grad for parameter in parameters], 1 / scale)
        optimizer.step()
        return value.item()

    contenders = {"bare": bare, "guarded": partial(stepper.step, loss), "plain": plain}
    with tf32(stepper.plan.tf32):
        timings = interleave(contenders, seconds=seconds, min_rounds=5, device=device)
    return {
        "model": name,
        "batch": batch,
        "plan": stepper.plan.summary(),
        **{key: timing.as_json() for key, timing in timings.items()},
        "cost": _cost(timings["guarded"], timings["bare"]),
        "plain_cost": _cost(timings["plain"], timings["bare"]),
    }


def _cost(checked: Timing, bare: Timing) -> float:
    return median(a / b for a, b in zip(checked.samples, bare.samples, strict=True)) - 1


def steps_markdown(rows: list[dict[str, Any]]) -> str:
    cells = [
        (
            *(row["model"], str(row["batch"]), f"{row['bare']['median_ms']:.1f}"),
            *(f"{row['cost']:.1%}", f"{row['plain_cost']:.1%}", str(row["bare"]["runs"])),
        )
        for row in rows
    ]
    header = ["Model", "Batch", "Unchecked step, ms", "`step`", "A plain loop", "Steps timed"]
    return table("What the checks add", header, cells)


def measure_engine(name: str, data: Path, seconds: float) -> dict[str, Any]:
    model = ROWS[name].load(data)
    engine, x = halfstep.compile(model.module or model.network), model.pictures[:1]
    for path in (photographs := sorted(data.glob("datasets/coco/val2017/*.jpg"))):
        pixels = preprocess(read_image(path), (x.shape[2], x.shape[3]), Preprocessing())
        photograph = torch.from_numpy(pixels)[None]
        engine(as_for_imagenet(photograph).contiguous() if model.module else photograph)
    guard = engine._guard
    checks, backend = guard.checks, guard.selection.backend.concurrent(x)

    timings = interleave(
        {"bare": partial(backend, x), "guarded": partial(engine, x)}, seconds=seconds
    )
    pairs = zip(timings["guarded"].samples, timings["bare"].samples, strict=True)
    return {
        "model": name,
        "plan": engine.plan.summary(),
        "photographs": len(photographs),
        "checks": checks,
        "promoted": len(guard.selection.promoted),
        **{key: timing.as_json() for key, timing in timings.items()},
        "cost": median(guarded / bare for guarded, bare in pairs) - 1,
    }


def markdown(rows: list[dict[str, Any]]) -> str:
    """Of the engines' record."""
    cells = [
        (
            *(row["model"], f"{row['bare']['median_ms']:.2f}", f"{row['cost']:.1%}"),
            *(f"{row['checks']} in {row['photographs']}", str(row["promoted"])),
        )
        for row in rows
    ]
    header = ["Model", "Unchecked call, ms", "Cost", "Photographs compared", "Layers moved"]
    return table("What the checks cost at batch 1", header, cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--inference", type=Path, metavar="DATA", help="time engines")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "fp16", "int16"])
    parser.add_argument("--seconds", type=float, default=15.0, help="for each model")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.inference:
        names = options.models or ["yolo-fastest", "yolov4-tiny", "resnet-50"]
        rows = [measure_engine(name, options.inference, options.seconds) for name in names]
        write_record(
            options.out or RESULTS / "engine-guard.json", threads=options.threads, rows=rows
        )
        return print(markdown(rows))
    names = options.models or ["mlp", "cnn", "tiny-yolo-voc"]
    rows = [measure(m, options.precision, options.seconds, options.device) for m in names]
    out = options.out or RESULTS / "guard.json"
    write_record(out, threads=options.threads, precision=options.precision, rows=rows)
    return print(steps_markdown(rows))


if __name__ == "__main__":
    main()
