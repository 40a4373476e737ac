"""Runs a function on several ranks over the loopback."""

import multiprocessing
import os
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank is forked from one process that has paid for the imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "torch._dynamo", "halfstep.cli.main", "halfstep.training.run"]
)


def on_ranks(size, function, *arguments):
    """What `function(rank, size, *arguments)` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            FORKS.Process(target=_rank, args=(rank, size, folder, function, arguments))
            for rank in range(size)
        ]
        assert finished(ranks) == [0] * size
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(size)]


def finished(processes):
    """Starts them, and returns their exit codes."""
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _rank(rank, size, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=500), world_size=size, rank=rank
    )
    torch.save(function(rank, size, *arguments), Path(folder, f"{rank}.pt"))
    dist.barrier()
