"""What Halfstep raises and warns about, and the pieces that its messages are made of."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class HalfstepError(Exception):
    """A mistake in what the user supplied. The message names the place and the way out."""


class EmptySplitError(HalfstepError):
    """A split of a data set has no images. An empty held-out split counts as absent."""


class NewerVersion(HalfstepError):
    """Something stored is sound, but a later release wrote it."""


class NoPyTorchError(HalfstepError, ImportError):
    """The slim install has been asked for something that needs PyTorch."""


class HalfstepWarning(UserWarning):
    """Something was dropped, assumed or replaced by a fallback, and the work went on."""


@contextmanager
def needing_pytorch(what: str) -> Iterator[None]:
    """Turns a failure to find PyTorch into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise NoPyTorchError(
            f"{what} needs PyTorch, which is not installed. Install it with: pip install torch. "
            "Without it there are halfstep.runtime.Session, and predict, inspect and bench for "
            "inference on a CPU in auto, int16 or fp32."
        ) from None


def check_version(
    what: str, found: int, known: int, error: Callable[[str], Exception] = NewerVersion
) -> None:
    if found > known:
        problem = f"{what} has version {found}, and this Halfstep reads up to {known}"
        raise error(f"{problem}. Upgrade Halfstep.")


def place(path: str | os.PathLike[str], line: int | None = None) -> str:
    """`path:line`, the form that editors and terminals link."""
    return os.fspath(path) if line is None else f"{os.fspath(path)}:{line}"


def warn(message: str) -> None:
    warnings.warn(message, HalfstepWarning, stacklevel=3)


def shortened(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some_of(items: Sequence[str], limit: int = 5) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"
