"""What the guard costs: a healthy `Stepper.step` against the same plan in a bare loop.

    python -m benchmarks.guard [MODEL ...] [--precision P] [--seconds S] [--threads N]

The bare loop scales the loss and unscales the gradients, as the plan needs. It checks nothing and
can undo nothing. Both loops train the same model, with a rate of zero so that the work is constant.
"""

import argparse
import json
from functools import partial

import torch
from torch import Tensor

import halfstep
from benchmarks.architectures import ARCHITECTURES, network
from halfstep.measure.timing import interleave
from halfstep.precision.tf32 import tf32


def measure(name: str, precision: str, seconds: float, device: torch.device) -> dict[str, object]:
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
    return {
        "model": name,
        "batch": batch,
        "plan": stepper.plan.summary(),
        **{key: timing.as_json() for key, timing in timings.items()},
        "cost": timings["guarded"].median / timings["bare"].median - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "tiny-yolo-voc"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "fp16", "int16"])
    parser.add_argument("--seconds", type=float, default=15.0, help="for each model")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [measure(m, options.precision, options.seconds, options.device) for m in options.models]
    print(
        json.dumps({"torch": torch.__version__, "threads": options.threads, "rows": rows}, indent=2)
    )


if __name__ == "__main__":
    main()
