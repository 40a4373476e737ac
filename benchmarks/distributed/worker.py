"""One rank of `link` and `extremes`. Rank 0 prints the result as JSON."""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import halfstep
from benchmarks.distributed.namespaces import bytes_transmitted

CONTENDERS = ("fp32", "pytorch-fp16", "halfstep-fp16", "halfstep-bf16", "halfstep-auto")


def wrapped(model: nn.Module, contender: str) -> tuple[DistributedDataParallel, Callable[[], int]]:
    """The model, and the count of bytes that the contender itself reports."""
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if contender == "pytorch-fp16":
        wrapper.register_comm_hook(None, fp16_compress_hook)
    if not contender.startswith("halfstep"):
        return wrapper, lambda: 0
    compression = halfstep.distributed.compress(wrapper, contender.removeprefix("halfstep-"))
    return wrapper, lambda: compression.bytes_sent


def workload(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    if name == "cnn":
        model, shape = halfstep.load("cnn").train(), (8, 1, 28, 28)
    else:
        pairs = ((nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8))
        model, shape = nn.Sequential(*(layer for pair in pairs for layer in pair)), (8, 1024)
    torch.manual_seed(dist.get_rank())
    return model, torch.rand(shape)


def stepping(name: str, contender: str) -> tuple[Callable[[], None], Callable[[], int]]:
    model, x = workload(name)
    wrapper, reported = wrapped(model, contender)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with wrapper.no_sync() if contender == "no-transfer" else nullcontext():
            output = wrapper(x)
            (output[0] if isinstance(output, tuple) else output).square().sum().backward()
        optimizer.step()

    return step, reported


def steps(name: str, rounds: str) -> dict[str, object]:
    transmitted = partial(bytes_transmitted, os.environ["GLOO_SOCKET_IFNAME"])
    contenders = {each: stepping(name, each) for each in ("no-transfer", *CONTENDERS)}
    samples: dict[str, list[tuple[float, int, int]]] = {each: [] for each in contenders}
    shuffler = random.Random(0)  # A step inherits the state of TCP from the one before it.
    for _ in range(2 + int(rounds)):  # DDP settles its buckets in the first two.
        for contender in shuffler.sample([*contenders], len(contenders)):
            step, reported = contenders[contender]
            dist.barrier()
            before = (time.perf_counter(), transmitted(), reported())
            step()
            dist.barrier()  # A step ends when the last rank's does.
            after = (time.perf_counter(), transmitted(), reported())
            samples[contender].append(tuple(b - a for a, b in zip(before, after, strict=True)))
    rows = {}
    for contender, found in samples.items():
        seconds, counted, claimed = zip(*found[2:], strict=True)
        rows[contender] = {
            "seconds": statistics.median(seconds),
            "fastest": min(seconds),
            "slowest": max(seconds),
            "bytes_counted": statistics.mean(counted),
            "bytes_reported": statistics.mean(claimed) or None,
        }
    parameters = sum(each.numel() for each in workload(name)[0].parameters())
    return {"parameters": parameters, "message_seconds": message_seconds(), "contenders": rows}


def message_seconds() -> float:
    """What one message to one rank costs when it is too small to take time on the wire."""
    small, samples = torch.zeros(dist.get_world_size()), []
    for _ in range(200):
        began = time.perf_counter()
        dist.all_to_all_single(torch.empty_like(small), small)
        samples.append(time.perf_counter() - began)
    return statistics.median(samples) / (dist.get_world_size() - 1)


def extremes() -> list[dict[str, object]]:
    rank, size, rows = dist.get_rank(), dist.get_world_size(), []
    for magnitude in (1e5, 1e-9):
        torch.manual_seed(0)
        gradients = magnitude * torch.randn(size, 100_000)
        exact = gradients.double().mean(0)
        for contender in CONTENDERS[1:-1]:
            wrapper, _ = wrapped(model := nn.Linear(len(exact), 1, bias=False), contender)
            wrapper(gradients[rank]).sum().backward()
            found = model.weight.grad[0]
            dist.all_gather(everyones := [torch.empty_like(found) for _ in range(size)], found)
            bits = [each.view(torch.int32) for each in everyones]
            error = float((found - exact).norm() / exact.norm())
            rows.append(
                {
                    "ranks": size,
                    "magnitude": magnitude,
                    "contender": contender,
                    "error": error if found.isfinite().all() else None,
                    "identical": all(torch.equal(bits[0], each) for each in bits),
                }
            )
    return rows


def main(store: str, interface: str, rank: str, size: str, task: str, *arguments: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=int(size), rank=int(rank))
    result = {"steps": steps, "extremes": extremes}[task](*arguments)
    if rank == "0":
        print(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
