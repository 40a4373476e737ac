"""What Halfstep raises and warns about."""

import os
import warnings


class HalfstepError(Exception):
    """A mistake in what the user supplied. The message names the place and the way out."""


class HalfstepWarning(UserWarning):
    """Something was dropped, assumed or replaced by a fallback, and the work went on."""


def place(path: str | os.PathLike[str], line: int | None = None) -> str:
    """`path:line`, the form that editors and terminals link."""
    return os.fspath(path) if line is None else f"{os.fspath(path)}:{line}"


def warn(message: str) -> None:
    warnings.warn(message, HalfstepWarning, stacklevel=3)
