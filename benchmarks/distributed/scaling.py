"""A model of the exchange among more machines than were measured."""

import time
from statistics import median

import torch

from halfstep.distributed import wire
from halfstep.distributed.parcels import parcels_of

PARAMETERS = 25_600_000
"""ResNet-50's, in four of DDP's buckets."""
_BUCKETS = 4


def packing_seconds(ranks: int) -> float:
    """For one parameter: all that a rank computes in an exchange, on one core."""
    gradients = [torch.randn(PARAMETERS // _BUCKETS)]
    parcels, samples = parcels_of((len(gradients[0]),), ranks), []
    for _ in range(9):
        began = time.perf_counter()
        for parcel in parcels:
            shares = parcel.gathered(gradients).view(ranks, -1, wire.BLOCK)
            messages = wire.encode(shares, torch.float16)
            wire.encode(wire.mean(messages, torch.float16), torch.float16)
            parcel.scatter(wire.decode(messages, torch.float16), gradients)
        samples.append(time.perf_counter() - began)
    return median(samples) / len(gradients[0])


def modelled(ranks: int, packing: float, message: float, ratio: float) -> dict[str, object]:
    """Nothing overlaps. FP32 is a ring for each bucket, and FP16 has `ratio` of its bytes."""
    ring = 2 * (ranks - 1) / ranks * 4 * PARAMETERS
    parcels = len(parcels_of((PARAMETERS // _BUCKETS,), ranks))
    messages = 2 * (ranks - 1) * _BUCKETS * message
    extra = packing * PARAMETERS + messages * (parcels - 1)
    return {
        "ranks": ranks,
        "packing_seconds_per_parameter": packing,
        "pays_below_gigabits": 8e-9 * (1 - ratio) * ring / extra,
        "seconds": {
            gigabits: {
                "fp32": messages + 8e-9 * ring / gigabits,
                "fp16": messages + 8e-9 * ring * ratio / gigabits + extra,
            }
            for gigabits in (1, 10, 25, 100)
        },
    }
