"""Lines and numbers in the small text files that describe a data set."""

import re
from collections.abc import Iterator

from halfstep import limits
from halfstep.errors import HalfstepError, shortened
from halfstep.files import StrPath, read_text

# A # inside a word, before a digit or on its own is data: "C#", "photo #2.jpg", the character #.
_COMMENT = re.compile(r"(?:^|\s)#(?!\d|$).*")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(?:[eE][+-]?\d+)?")
# Byte-order marks left by joining files, zero-width spaces, and DOS's end-of-file mark.
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def lines_of(path: StrPath, limit: limits.Limit = limits.TEXT_FILE) -> Iterator[tuple[int, str]]:
    """Each line that says something, by its number, without its comment and outer spaces."""
    for number, line in enumerate(_INVISIBLE.sub("", read_text(path, limit)).split("\n"), 1):
        if content := _COMMENT.sub("", line.strip()).strip():
            yield number, content


def unquoted(value: str) -> str:
    """Without the quotes that a spreadsheet or "Copy as path" puts round a value."""
    if len(value) > 2 and value[0] == value[-1] and value[0] in "\"'":
        return value[1:-1].strip()
    return value


def number_in(word: str, where: str, what: str) -> float:
    """`word` as a finite number; `where` and `what` name it if it is none."""
    if _NUMBER.fullmatch(word) and abs(value := float(word)) < 1e30:
        return value
    if _DECIMAL_COMMA.fullmatch(word):
        raise HalfstepError(
            f"{where}: {what} is {word!r}, with a decimal comma. "
            f"Write {word.replace(',', '.')}, with a point."
        )
    raise HalfstepError(f"{where}: {what} is {shortened(word)!r}. Write a number there.")


def whole_number_in(word: str, where: str, what: str) -> int:
    """Also takes `3.0`, which is how NumPy and spreadsheets write 3."""
    value = number_in(word, where, what)
    if not value.is_integer():
        raise HalfstepError(f"{where}: {what} is {word}. Write a whole number there.")
    return int(value)
