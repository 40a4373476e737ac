import socket

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.distributed import compress, link
from halfstep.distributed.link import Endpoint
from halfstep.distributed.process_group import ProcessGroup
from halfstep.training.parallel import Parallelism, Replica
from tests.distributed.ranks import on_ranks


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([("a", 1000), ("a", None)], ("none", "the link is the loopback")),
        ([("a", None), ("a", None), ("b", 25_000)], ("fp16", "the link's speed is unknown")),
        ([("a", 25_000), ("b", 2500)], ("fp16", "the slowest network card has 2.5 Gbit/s")),
        ([("a", 25_000), ("b", 10_000)], ("none", "the slowest network card has 10 Gbit/s")),
    ],
)
def test_the_slowest_end_decides(ends, expected):
    assert link.format_between([Endpoint(*each) for each in ends]) == expected


@pytest.mark.parametrize(
    ("speed", "physical", "ours", "expected"),
    [
        ("25000", True, True, 25_000),
        ("10000", False, True, None),
        ("25000", True, False, None),
        ("-1", True, True, None),
        ("", True, True, None),
    ],
)
def test_only_a_physical_card_has_a_speed(tmp_path, monkeypatch, speed, physical, ours, expected):
    index, name = socket.if_nameindex()[0]
    (tmp_path / name / ("device" if physical else "queues")).mkdir(parents=True)
    (tmp_path / name / "speed").write_text(f"{speed}\n")
    (tmp_path / name / "ifindex").write_text(f"{index + (not ours)}\n")
    monkeypatch.setattr(link, "_INTERFACES", tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", name)
    assert link.own_endpoint().megabits == expected


def test_gpus_keep_fp16():
    assert link.choose_format(None, torch.device("cuda"), False).format == "fp16"


def choices(rank, size):
    def sent(**options):
        model = DistributedDataParallel(nn.Linear(1024, 1, bias=False))
        compression = compress(model, **options)
        model(torch.ones(1024)).backward()
        return compression.format, compression.bytes_sent

    def resumed(earlier, **options):
        ranks = Parallelism(ProcessGroup(rank, [""] * size), **options)
        replica = Replica(nn.Linear(1, 1), ranks, torch.device("cpu"))
        replica.resume_with(earlier)
        return replica.parallelism.format

    found = {"loopback": sent(), "feedback": sent(error_feedback=True)}
    found["resumed"] = [
        resumed({"ranks": 2, "format": "fp16"}),
        resumed({"ranks": 3, "format": "fp16"}),
        resumed({"ranks": 2, "format": "fp16"}, compress="bf16"),
        resumed({"ranks": 2, "format": "none"}, error_feedback=True),
    ]
    link.own_endpoint = lambda: Endpoint(f"machine {rank}", (100_000, 1000)[rank])
    return found | {"one slow card": sent()}


def test_all_ranks_make_one_choice_and_a_resumed_run_keeps_it():
    for found in on_ranks(2, choices):
        assert found.pop("resumed") == ["fp16", "none", "bf16", "fp16"]
        assert found.pop("loopback") == ("none", 4 * 1024)
        assert found["feedback"] == found["one slow card"] == ("fp16", pytest.approx(2048, rel=0.1))
