"""Network namespaces that stand in for machines. They have no names, and end with their block."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "wire"


@dataclass(frozen=True)
class Machine:
    holder: int
    """The process that keeps the namespace alive."""
    address: str = ""

    def command(self, *words: object) -> list[str]:
        return ["nsenter", "--target", str(self.holder), "--net", *map(str, words)]

    def run(self, line: str) -> None:
        subprocess.run(self.command(*line.split()), check=True, capture_output=True, text=True)


def why_unavailable() -> str | None:
    if missing := [each for each in ("unshare", "nsenter", "ip", "tc") if not shutil.which(each)]:
        return f"{', '.join(missing)} not found; install util-linux and iproute2"
    try:
        with machines(2, 1000):
            return None
    except (OSError, subprocess.CalledProcessError) as error:
        return f"cannot make a rate-limited link here: {getattr(error, 'stderr', None) or error}"


@contextmanager
def machines(count: int, megabits: int | None) -> Iterator[list[Machine]]:
    """Two share a cable, and more a switch. Each sends and receives at most `megabits` a second."""
    with ExitStack() as stack:
        ends = [_machine(stack, f"10.0.0.{number + 1}") for number in range(count)]
        if count == 2:
            ends[0].run(_cable(INTERFACE, ends[1]))
        else:
            switch = _machine(stack, "")
            switch.run("ip link add name switch up type bridge")
            for number, end in enumerate(ends):
                switch.run(_cable(port := f"port{number}", end))
                switch.run(f"ip link set dev {port} master switch up")
                _limit(switch, port, megabits)
        for end in ends:
            end.run(f"ip address add {end.address}/24 dev {INTERFACE}")
            end.run(f"ip link set dev {INTERFACE} up")
            end.run("ip link set dev lo up")
            _limit(end, INTERFACE, megabits)
        yield ends


def bytes_transmitted(interface: str) -> int:
    """By the kernel's counter for an interface of this process, headers included."""
    rows = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return next(int(counters.split()[8]) for name, counters in rows if name.strip() == interface)


def _machine(stack: ExitStack, address: str) -> Machine:
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    if not holder.stdout.readline():
        raise OSError(holder.stderr.read().strip())
    return Machine(holder.pid, address)


def _cable(name: str, far: Machine) -> str:
    return f"ip link add name {name} type veth peer name {INTERFACE} netns {far.holder}"


def _limit(machine: Machine, interface: str, megabits: int | None) -> None:
    if megabits:
        burst = max(125 * megabits, 32_000)  # A millisecond's worth.
        rule = f"tbf rate {megabits}mbit burst {burst} latency 200ms"
        machine.run(f"tc qdisc add dev {interface} root {rule}")
