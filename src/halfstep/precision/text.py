"""How plans, audits and repairs name layers and line up their columns."""

from collections.abc import Sequence


def label(name: str) -> str:
    """A layer's name in a table. The model's own code has the empty name."""
    return name or "(model)"


def mention(name: str) -> str:
    """A layer's name in a sentence."""
    if name.endswith(":"):  # A second model's own code.
        return f"the forward of {name[:-1]}"
    return f'layer "{name}"' if name else "the model's own forward"


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
