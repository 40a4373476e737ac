"""The link between the ranks, and the format that gradients cross it fastest in.

The choice rests on what the system reports and never on a timing, so a seeded run repeats.
"""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_FAST_MEGABITS = 10_000
"""Packing FP16 on a CPU core costs what it saves at about 4.5 Gbit/s."""
_INTERFACES = Path("/sys/class/net")


class Choice(NamedTuple):
    format: str
    reason: str | None
    """None if the user named the format."""


class Endpoint(NamedTuple):
    """One rank's end of the link."""

    network_stack: str
    """Equal for ranks that reach each other over the loopback."""
    megabits: int | None
    """The rated speed of its network card, if that is known."""


def choose_format(group: Any, device: torch.device, error_feedback: bool) -> Choice:
    """Every rank of the process group must call it, and all get the same choice."""
    if error_feedback:
        return Choice("fp16", "error feedback needs 16 bits")
    if device.type != "cpu":
        return Choice("fp16", "the ranks have GPUs")
    endpoints: list[Any] = [None] * group.size()
    dist.all_gather_object(endpoints, own_endpoint(), group)
    return format_between(endpoints)


def format_between(endpoints: Sequence[Endpoint]) -> Choice:
    if len({each.network_stack for each in endpoints}) == 1:
        return Choice("none", "the link is the loopback")
    slowest = min(each.megabits or 0 for each in endpoints)
    if not slowest:
        return Choice("fp16", "the link's speed is unknown")
    reason = f"the slowest network card has {slowest / 1000:g} Gbit/s"
    return Choice("none" if slowest >= _FAST_MEGABITS else "fp16", reason)


def own_endpoint() -> Endpoint:
    return Endpoint(_network_stack(), _rated_megabits(os.environ.get("GLOO_SOCKET_IFNAME", "")))


def _network_stack() -> str:
    """Namespaces and containers share a kernel, and may share a host name, but not a loopback."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{kernel} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _rated_megabits(interface: str) -> int | None:
    folder = _INTERFACES / interface
    with suppress(OSError, ValueError):
        # A virtual interface claims a speed whatever lies behind it, and /sys may be that of
        # another namespace.
        is_ours = int((folder / "ifindex").read_text()) == socket.if_nametoindex(interface)
        if is_ours and (folder / "device").exists():
            return max(int((folder / "speed").read_text()), 0) or None
    return None
