"""Where each buffer of a program lives in one arena.

Calls are made before that is known, with virtual addresses: a buffer's number and an offset.
"""

from collections.abc import Iterator, Mapping
from ctypes import Structure, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VIRTUAL, _OFFSET_BITS = 1 << 63, 40
_ALIGNMENT = 64


def virtual_address(buffer: int) -> int:
    return _VIRTUAL | buffer << _OFFSET_BITS


def buffer_and_offset(address: int) -> tuple[int, int] | None:
    """None for a real address."""
    return divmod(address - _VIRTUAL, 1 << _OFFSET_BITS) if address >= _VIRTUAL else None


def virtual_parts(addresses: NDArray[np.uint64]) -> tuple[NDArray[Any], ...]:
    """Which are virtual, and for those their buffers and offsets."""
    return addresses >= _VIRTUAL, *np.divmod(
        addresses % np.uint64(_VIRTUAL), np.uint64(1 << _OFFSET_BITS)
    )


def virtual_pointers(call: Structure) -> Iterator[tuple[c_uint64, int, int]]:
    """Each field of `call` that has a virtual address, with its buffer and offset."""
    for place in pointer_places(type(call)):
        field = c_uint64.from_buffer(call, place)
        if found := buffer_and_offset(field.value):
            yield field, *found


@cache
def pointer_places(kind: type[Structure]) -> list[int]:
    """In bytes."""
    places = []
    for name, member, *_ in kind._fields_:
        inner = pointer_places(member) if issubclass(member, Structure) else []
        places += [getattr(kind, name).offset + at for at in ([0] if member is c_void_p else inner)]
    return places


def allocate(sizes: Mapping[int, int], lives: Mapping[int, range]) -> dict[int, int]:
    """Each buffer's offset. Those that are never alive together share memory."""
    offsets: dict[int, int] = {}
    for buffer in sorted(lives, key=sizes.__getitem__, reverse=True):
        life = lives[buffer]
        rivals = [x for x in offsets if lives[x].start < life.stop and life.start < lives[x].stop]
        offset = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[buffer] > offsets[other]:
                offset = max(offset, -(-(offsets[other] + sizes[other]) // _ALIGNMENT) * _ALIGNMENT)
        offsets[buffer] = offset
    return offsets
