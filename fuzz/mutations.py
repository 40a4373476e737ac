"""Random changes to a file. Text is changed by words and lines, so that most of it still parses."""

import re
from random import Random

_TOKEN = re.compile(rb'"[^"\n]*"|[-+]?\.?\d[\d.e]*|\w+|\s+|.', re.DOTALL)
_NUMBER = re.compile(rb"[-+]?\.?\d")
_NUMBERS = [
    *b"0 1 2 3 4 5 7 -1 -2 -3 -0 0.5 -0.5 .001 1.5 99 1001 65536 100000 2147483647".split(),
    *b"2147483648 -2147483649 4294967295 9223372036854775807 1e9 1e29 1e38 1e308 1e999".split(),
    *"1e-30 1e-320 nan inf NaN Infinity 0x10 1_0 1,5 true null ٣ ²".encode().split(),
    *(b"9" * digits for digits in (30, 400, 5000)),
]
_MARKS = [
    *rb"""{ } [ ] [] {} < > </ : = , ; # " ' "" ~ .. / - &#0; &a *a !!set""".split(),
    *rb'\ \x00 \ud800 "\ud800" "\u0000"'.split(),
    *(b"\n", b"\r", b"\t", b" ", b"\0", b"\x1a", b"\xff", b"\xef\xbb\xbf", b"\xe2\x80\xa8"),
    *(b"a" * 300, b"a/" * 3000, b"[" * 3000, b"a{" * 3000, b"<a>" * 3000, b" ," * 20000),
]
_WORDS = [bytes([byte]) * width for byte in (0, 0x7F, 0x80, 0xFF) for width in (1, 2, 4, 8)]


def mutated_text(data: bytes, random: Random) -> bytes:
    if random.random() < 0.25:
        return b"\n".join(_shuffled(data.split(b"\n"), random))
    tokens = _TOKEN.findall(data) or [b""]
    numbers = [at for at, token in enumerate(tokens) if _NUMBER.match(token)]
    at, choice = random.randrange(len(tokens)), random.random()
    if choice < 0.5 and numbers:
        tokens[random.choice(numbers)] = random.choice(_NUMBERS[: random.choice((10, None))])
    elif choice < 0.7:
        alike = [token for token in tokens if _kind(token) == _kind(tokens[at])]
        tokens[at] = random.choice(alike)
    elif choice < 0.9:
        tokens[at : at + random.randrange(2)] = [random.choice(_MARKS + _NUMBERS)]
    elif choice < 0.97:
        tokens = _shuffled(tokens, random)
    else:
        return mutated_bytes(data, random)
    return b"".join(tokens)


def mutated_bytes(data: bytes, random: Random) -> bytes:
    # Headers hold the sizes, so half of the changes go near the start.
    at = random.randint(0, random.choice((min(len(data), 64), len(data))))
    piece = random.choice([random.randbytes(random.randint(1, 4)), random.choice(_WORDS)])
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])
    edits = [(piece, len(piece)), (flipped, 1), (piece, 0), (b"", len(piece)), (b"", len(data))]
    [(inserted, removed)] = random.choices(edits, weights=(3, 3, 1, 1, 1))
    return data[:at] + inserted + data[at + removed :]


def _shuffled(parts: list[bytes], random: Random) -> list[bytes]:
    """With a short run of them dropped, moved or repeated."""
    start = random.randrange(len(parts))
    stop = start + random.choice((1, 1, 1, 2, 5))
    rest = parts[:start] + parts[stop:] if random.random() < 0.7 else parts
    if rest is not parts and random.random() < 0.6:
        return rest
    at = random.randint(0, len(rest))
    return rest[:at] + parts[start:stop] + rest[at:]


def _kind(token: bytes) -> tuple[bool, ...]:
    return token.startswith(b'"'), token.isupper(), token[:1].isalpha(), token.isspace()
