"""The ONNX operators that only move values."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from halfstep.formats.builder import GraphBuilder, Operand, require
from halfstep.formats.onnx.reading.call import Call, Row
from halfstep.formats.onnx.reading.tensors import FLOAT, FLOAT16

_MOST_PIECES = 16
"""Indices of a `Gather` that are worth a slice each."""


def _reshape(b: GraphBuilder, call: Call) -> Operand:
    x, sizes = call[0], list(call.numbers("shape", 1))
    if not call.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = prod(x.shape) // -prod(sizes)
    require(min(sizes, default=1) > 0 and prod(sizes) == prod(x.shape))
    return b.reshape(x, sizes)


def _flatten(b: GraphBuilder, call: Call) -> Operand:
    x, axis = call[0], call.get("axis", 1)
    require(abs(axis) <= len(x.shape))
    return b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _squeeze(b: GraphBuilder, call: Call) -> Operand:
    shape, axes = call[0].shape, call.numbers("axes", 1)
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    gone = ones if axes is None else [range(len(shape))[axis] for axis in axes]
    require(axes != () and set(gone) <= set(ones))
    return b.reshape(call[0], [size for axis, size in enumerate(shape) if axis not in gone])


def _unsqueeze(b: GraphBuilder, call: Call) -> Operand:
    like = np.broadcast_to(0, call[0].shape)
    return b.reshape(call[0], np.expand_dims(like, call.numbers("axes", 1)).shape)


def _transpose(b: GraphBuilder, call: Call) -> Operand:
    axes = list(range(len(call[0].shape)))
    require(sorted(order := call.get("perm", axes[::-1])) == axes)
    return b.permute(call[0], order)


def _cast(_: GraphBuilder, call: Call) -> Operand:
    """Precision is the plan's to choose, so a cast between floats is nothing."""
    call.get("saturate"), call.get("round_mode")
    require(call.get("to") in (FLOAT, FLOAT16))
    return call[0]


def _dropout(_: GraphBuilder, call: Call) -> Operand:
    call.get("ratio"), call.get("seed")
    require(not call.constant(2))
    return call[0]


def _slice(b: GraphBuilder, call: Call) -> Operand:
    x, starts, ends = call[0], call.numbers("starts", 1), call.numbers("ends", 2)
    axes = call.numbers("axes", 3, range(len(starts)))
    steps = call.numbers("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step > 0:
            x = b.narrow(x, range(len(x.shape))[axis], start, end, step)
        else:  # As from BGR to RGB. Runtimes disagree about bounds on the wrong side.
            require(start >= -x.shape[axis] and end < x.shape[axis])
            x = _picked(b, x, axis, list(range(x.shape[axis])[start:end:step][: _MOST_PIECES + 1]))
    return x


def _split(b: GraphBuilder, call: Call) -> list[Operand]:
    x, axis, count = call[0], call.axis(0), len(call.node.outputs)
    size, piece = x.shape[axis], -(-x.shape[axis] // count)
    sizes = call.numbers("split", 1)
    if sizes is None:
        require(call.get("num_outputs") == count or size % count == 0)
        sizes = [*[piece] * (count - 1), size - piece * (count - 1)]
    require(sum(sizes) == size and min(sizes) > 0 and len(sizes) == count)
    return [b.narrow(x, axis, *span) for span in pairwise(accumulate(sizes, initial=0))]


def _gather(b: GraphBuilder, call: Call) -> Operand:
    x, axis, indices = call[0], call.axis(0), call.constant(1)
    assert indices is not None
    picked = _picked(b, x, axis, [range(x.shape[axis])[at] for at in indices.ravel().tolist()])
    return b.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _picked(b: GraphBuilder, x: Operand, axis: int, indices: list[int]) -> Operand:
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step > 0 and indices == list(range(indices[0], indices[-1] + 1, step)):
        return b.narrow(x, axis, indices[0], indices[-1] + 1, step)
    require(len(indices) <= _MOST_PIECES)
    return b.concat([b.narrow(x, axis, at, at + 1) for at in indices], axis)


def _concat(b: GraphBuilder, call: Call) -> Operand:
    axis = call.axis()
    require(len({(len(x.shape), *x.shape[:axis], *x.shape[axis + 1 :]) for x in call.all}) == 1)
    return b.concat(call.all, axis)


def _tile(b: GraphBuilder, call: Call) -> Operand:
    pairs = list(zip(call.numbers("repeats", 1), call[0].shape, strict=True))
    kept = [pair if pair[0] != 1 else pair[1:] for pair in pairs]
    x = b.reshape(call[0], [size for pair in kept for size in (1, pair[-1])[-len(pair) :]])
    x = b.expand(x, tuple(size for pair in kept for size in pair))
    return b.reshape(x, [*map(prod, pairs)])


def _pad(b: GraphBuilder, call: Call) -> Operand:
    x, pads, rank = call[0], call.numbers("pads", 1), len(call[0].shape)
    axes = [range(rank)[axis] for axis in call.numbers("axes", 3, range(rank))]
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    mode = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
    chosen = mode[call.get("mode", "constant")]
    require(chosen != "reflect" or all(max(given[axis]) < x.shape[axis] for axis in given))
    value = float(np.ravel(call.numbers("value", 2) or 0.0)[0])
    return b.pad(x, [given.get(axis, (0, 0)) for axis in range(rank)], chosen, value)


def _depth_to_space(b: GraphBuilder, call: Call) -> Operand:
    (batch, channels, height, width), k = call[0].shape, call.get("blocksize")
    require(k > 0 and channels % k**2 == 0)
    blocks, order = {
        "DCR": ((k, k, channels // k**2), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels // k**2, k, k), (0, 1, 4, 2, 5, 3)),
    }[call.get("mode", "DCR")]
    x = b.permute(b.reshape(call[0], (batch, *blocks, height, width)), order)
    return b.reshape(x, (batch, channels // k**2, height * k, width * k))


def _space_to_depth(b: GraphBuilder, call: Call) -> Operand:
    (batch, channels, height, width), k = call[0].shape, call.get("blocksize")
    require(k > 0 and height % k == width % k == 0)
    x = b.reshape(call[0], (batch, channels, height // k, k, width // k, k))
    x = b.permute(x, (0, 3, 5, 1, 2, 4))
    return b.reshape(x, (batch, channels * k**2, height // k, width // k))


VIEWS: dict[str, Row] = {
    "Identity": lambda _, call: call[0],
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
}
"""These serve constants too, which they do not copy."""
ROWS: dict[str, Row] = {
    **VIEWS,
    "Cast": _cast,
    "Dropout": _dropout,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": _concat,
    "Expand": lambda b, call: b.expand(
        call[0], np.broadcast_shapes(call[0].shape, call.numbers("shape", 1))
    ),
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
