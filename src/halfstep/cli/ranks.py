"""Running a training command as one process, as the launcher of several, or as one of those."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING

import click

from halfstep.cli import options
from halfstep.distributed.launch import RANK_LOST, launch
from halfstep.distributed.seat import seat_in
from halfstep.errors import HalfstepError, HalfstepWarning
from halfstep.training.interruption import Interrupted

if TYPE_CHECKING:
    import torch

    from halfstep.distributed.team import Team

FORMATS = ("fp16", "bf16", "none")
TIMEOUT = 300
SHORTEST_TIMEOUT = 3


def on_every_rank(
    work: Callable[["Team"], None], count: int | None, flag: str, timeout: float, way_on: str
) -> None:
    """`count` is the number of ranks that `flag` asks for. `way_on` follows the loss of one."""

    def tell(message: str, code: int = RANK_LOST) -> None:
        """Past Python's streams, which a progress bar may hold, or this rank may have muted."""
        if code == RANK_LOST:
            end = "\n" if "\n" in message else " "
            message += f"{end}All ranks have been stopped. {way_on}"
        restore_cursor = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""
        os.write(2, (restore_cursor + (message and f"error: {message}\n")).encode(errors="replace"))

    seat = seat_in(os.environ)
    if (seat is None or seat.size == 1) and count and count > 1:
        words = click.get_current_context().obj
        raise click.exceptions.Exit(launch([sys.executable, "-m", "halfstep", *words], count, tell))
    if seat is None or seat.size == 1:
        from halfstep.distributed.team import Team

        work(Team(restarted=seat is not None and seat.restarted))
        return
    if count not in (None, seat.size):
        raise HalfstepError(
            f"{flag} asks for {count} ranks, and {seat.launcher} has started {seat.size}. Leave "
            f"out {flag}."
        )
    from halfstep.distributed.job import taking_part

    # DDP also compares the strides of axes of length one, which say nothing about the layout.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    try:
        with taking_part(seat, timeout, tell, (Interrupted,)) as team, _heard_if_leading(team):
            work(team)
    except Interrupted as stop:
        if seat.rank:
            raise click.exceptions.Exit(stop.exit_code) from None
        raise


def set_up(
    team: "Team", device: str | None, threads: int | None, cards: Sequence[int] = ()
) -> "torch.device":
    """As `options.set_up`. Each rank takes a GPU of its own, from `cards` if they are given."""
    import torch

    from halfstep.distributed.job import card_for

    if team.size > 1 and device != "cpu" and torch.cuda.is_available():
        if device not in (None, "cuda"):
            cards = [options.set_up(device).index]
        device = f"cuda:{card_for(team, cards)}"
    return options.set_up(device, threads)


def traffic(sent: int, waited: float) -> str:
    return (
        f"rank 0 sent {sent / 1e6:,.1f} MB of gradients, and waited {waited:.1f} s for the network"
    )


def refuse_a_restart(team: "Team", way_on: str) -> None:
    if team.restarted:
        raise HalfstepError(
            "torchrun has restarted the job, and this command would begin again and overwrite "
            f"what it has saved. {way_on} `halfstep train` goes on by itself."
        )


@contextmanager
def _heard_if_leading(team: "Team") -> Iterator[None]:
    """The others print nothing, and send their warnings to the leader."""
    if team.leads:
        yield
        return
    sent: set[str] = set()

    def send(message: Warning | str, category: type[Warning], *place: object) -> None:
        if issubclass(category, HalfstepWarning) and str(message) not in sent:
            sent.add(str(message))
            team.remarks.append(str(message))

    with (
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = send  # type: ignore[assignment]
        yield
