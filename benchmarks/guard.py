"""What the guard costs: a healthy `Stepper.step` against the same plan in a bare loop.

    python -m benchmarks.guard [MODEL ...] [--precision P] [--seconds S] [--threads N]

The bare loop scales the loss and unscales the gradients, as the plan needs. It checks nothing and
can undo nothing. Both loops train the same model, with a rate of zero so that the work is constant.
They take turns, and the cost is the median ratio of neighbouring steps.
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
from benchmarks.records import RESULTS, table, write_record
from halfstep.measure.timing import interleave
from halfstep.precision.tf32 import tf32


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

    def bare() -> float:
        optimizer.zero_grad()
        value = loss()
        value.backward(torch.full_like(value, scale))
        if scale != 1:
            torch._foreach_mul_([parameter.grad for parameter in parameters], 1 / scale)
        optimizer.step()
        return value.item()

    contenders = {"bare": bare, "guarded": partial(stepper.step, loss)}
    with tf32(stepper.plan.tf32):
        timings = interleave(contenders, seconds=seconds, min_rounds=5, device=device)
    pairs = zip(timings["guarded"].samples, timings["bare"].samples, strict=True)
    return {
        "model": name,
        "batch": batch,
        "plan": stepper.plan.summary(),
        **{key: timing.as_json() for key, timing in timings.items()},
        "cost": median(guarded / bare for guarded, bare in pairs) - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "tiny-yolo-voc"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "fp16", "int16"])
    parser.add_argument("--seconds", type=float, default=15.0, help="for each model")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=RESULTS / "guard.json")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [measure(m, options.precision, options.seconds, options.device) for m in options.models]
    write_record(options.out, threads=options.threads, precision=options.precision, rows=rows)
    cells = [
        (row["model"], str(row["batch"]), f"{row['bare']['median_ms']:.2f}", f"{row['cost']:.1%}")
        for row in rows
    ]
    print(table("The guard", ["model", "batch", "bare step, ms", "cost"], cells))


if __name__ == "__main__":
    main()
