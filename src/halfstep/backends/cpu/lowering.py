"""Each operation as calls of the native library, or as a view that needs none."""

from collections.abc import Callable
from math import prod
from typing import Any

from halfstep.backends.cpu import feature_maps
from halfstep.backends.cpu.placement import cut
from halfstep.backends.cpu.site import Site
from halfstep.ir import arithmetic, maps, ops, reshaping
from halfstep.ir.folding import factor_and_shift
from halfstep.ir.graph import Op
from halfstep.kernels.native import abi
from halfstep.kernels.native.abi import Function, Operation
from halfstep.kernels.native.views import View


def _concatenate(op: ops.Concat, at: Site) -> View:
    parts = [x.narrow(*block) if (block := cut(op, x.shape)) else x for x in at.inputs]
    if len(parts) == 1:
        return parts[0]
    whole, start = at.result(max(parts, key=lambda x: prod(x.shape)).order), 0
    for part in parts:
        place = whole.narrow(op.axis, range(start, start := start + part.shape[op.axis]))
        if place.expand(place.shape) != part.expand(part.shape):
            at.code.compute(place, part)
    return whole


def _narrow(op: Op, at: Site) -> View | None:
    part = cut(op, at.x.shape)
    return at.x.narrow(*part) if part and part[1].step > 0 else None


def _shuffle(op: maps.ShuffleChannels, at: Site) -> View:
    batch, channels, *rest = at.shape
    groups = at.x.split((batch, op.groups, channels // op.groups, *rest))
    return at.code.reshaped(groups.permute((0, 2, 1, *range(3, 3 + len(rest)))), at.shape)


def _add(op: ops.Add, at: Site) -> View | None:
    alike = all(x.shape == at.shape for x in at.inputs)
    return _eltwise(ops.Eltwise("sum"), at) if alike else None


def _eltwise(op: ops.Eltwise, at: Site) -> View | None:
    if at.activation is None:
        return None
    terms, function = at.inputs, Function[op.operation.upper()]
    if op.axis is not None:
        terms[1] = _lined_up(terms[1], at, op.axis)
    for index, factor in enumerate(op.factors):
        if factor != 1:
            term, scale = terms[index], at.code.constant(factor)
            terms[index] = at.code.compute(at.temporary(term), term, Function.PRODUCT, scale)
    while len(terms) > 2:
        terms[:2] = [at.code.compute(at.temporary(terms[0]), terms[0], function, terms[1])]
    return at.compute(terms[0], function, terms[1]) if len(terms) > 1 else at.compute(terms[0])


def _lined_up(part: View, at: Site, axis: int) -> View:
    return part.split((*part.shape, *[1] * (len(at.shape) - axis - len(part.shape))))


def _scale(op: arithmetic.Scale, at: Site) -> View | None:
    return _affine(at, at.tensors.get("factor", 1.0), at.tensors.get("bias"), op.axis)


def _batch_norm(op: ops.BatchNorm | arithmetic.CountedBatchNorm, at: Site) -> View | None:
    return _affine(at, *factor_and_shift(op, at.tensors), axis=1)


def _affine(at: Site, factor: Any, shift: Any, axis: int = 0) -> View | None:
    addend = None if shift is None else _lined_up(at.code.constant(shift), at, axis)
    return at.compute(at.x, Function.PRODUCT, _lined_up(at.code.constant(factor), at, axis), addend)


def _power(op: arithmetic.Power, at: Site) -> View | None:
    if op.power == 1:
        return _affine(at, op.scale, op.shift or None)
    x, number = at.x, at.code.constant
    if (op.scale, op.shift) != (1, 0):
        x = at.code.compute(
            at.temporary(x), x, Function.PRODUCT, number(op.scale), number(op.shift)
        )
    if op.power == 0.5:
        return at.compute(x, Function.SQRT)
    if op.power == 2:
        return at.compute(x, Function.PRODUCT)
    return at.compute(x, Function.POWER, number(op.power))


def _unary(op: arithmetic.Unary, at: Site) -> View | None:
    if op.function == "neg":
        return _affine(at, -1.0, None)
    if op.function == "reciprocal":
        return at.compute(at.code.constant(1.0), Function.QUOTIENT, at.x)
    return at.compute(at.x, Function[op.function.upper()])


def _reduce(name: str, at: Site) -> View:
    function = Function.SUM if name == "mean" else Function[name.upper()]
    return at.code.reduce(at.result(at.x.order), at.x, function, mean=name == "mean")


def _softmax(op: ops.Softmax, at: Site) -> View:
    x, call = at.x, abi.Softmax(log=op.log)
    if op.temperature != 1:
        x = at.code.compute(at.temporary(x), x, Function.QUOTIENT, at.code.constant(op.temperature))
    if op.axis is None:
        runs = (at.shape[0], op.groups, prod(at.shape[1:]) // op.groups)
        x, out = at.code.reshaped(x, runs), at.code.new(runs)
    else:
        out = at.result(x.order)
    axis = 2 if op.axis is None else op.axis % len(at.shape)
    at.code.emit_columns(Operation.SOFTMAX, call, {"input": x, "output": out}, axis)
    return out.split(at.shape)


def _layer_norm(op: arithmetic.LayerNorm, at: Site) -> View:
    rank, inner = len(at.shape), len(op.size)
    rows = (*at.shape[:-inner], prod(op.size))
    order = (*(axis for axis in at.x.order if axis < rank - inner), *range(rank - inner, rank))
    out = at.placement.place(at.step.output, order, lambda view: view.reshape(rows))
    weight, bias = (at.code.constant(at.tensors[key]).address for key in ("weight", "bias"))
    views = {"output": out.split(rows), "input": at.code.reshaped(at.x, rows)}
    at.code.emit_rows(
        Operation.LAYER_NORM, abi.LayerNorm(weight=weight, bias=bias, eps=op.eps), views
    )
    return out


def _group_norm(op: arithmetic.GroupNorm, at: Site) -> View | None:
    """Channel by channel first, which fills vectors however few channels a group has."""
    code, (batch, channels, *sides) = at.code, at.shape
    each, grouped = (batch, channels, *[1] * len(sides)), (batch, op.groups, channels // op.groups)

    def group_mean(centre: View | None = None) -> View:
        means = code.reduce(code.new(each), at.x, mean=True, centre=centre)
        shared = code.reduce(code.new((*grouped[:2], 1)), means.split(grouped), mean=True)
        return code.compute(code.new(grouped), shared).split(each)

    mean = group_mean()
    spread = code.compute(code.new(each), group_mean(mean), Function.SUM, code.constant(op.eps))
    factor = code.compute(code.new(each), spread, Function.POWER, code.constant(-0.5))
    shift = code.compute(code.new(each), mean, Function.PRODUCT, factor)
    shift = code.compute(code.new(each), shift, Function.PRODUCT, code.constant(-1.0))
    return at.compute(at.x, Function.PRODUCT, factor, shift)


def _matmul(op: arithmetic.MatMul, at: Site) -> View:
    left, right = at.inputs
    out = at.result(tuple(range(len(at.shape))))
    views = {"output": out, "left": left, "right": right}
    # The result's columns fill the vectors, so a narrow one is computed as its transpose.
    if at.shape[-1] < min(at.shape[-2], 16):
        swap = (*range(len(at.shape) - 2), -1, -2)
        views = dict(zip(views, (x.permute(swap) for x in (out, right, left)), strict=True))
    at.code.emit_stack(Operation.MATMUL, abi.MatMul(), views)
    return out


def _attention(op: arithmetic.Attention, at: Site) -> View:
    views = dict(zip(("query", "key", "value", "mask"), at.inputs, strict=False))
    if "mask" in views:
        views["mask"] = views["mask"].expand((*at.shape[:-1], views["key"].shape[-2]))
    # With the heads side by side, as in the queries, joining them again is free.
    out = at.result(views["query"].order)
    at.code.emit_stack(Operation.ATTENTION, abi.Attention(scale=op.scale), {"output": out} | views)
    return out


Row = Callable[[Any, Site], View | None]

VIEWS: dict[type[Op], Row] = {
    reshaping.Reshape: lambda _, at: at.code.reshaped(at.x, at.shape),
    **dict.fromkeys((reshaping.Narrow, reshaping.Slice), _narrow),
    reshaping.Permute: lambda op, at: at.x.permute(op.axes(len(at.shape) - 1)),
    reshaping.Expand: lambda _, at: at.x.expand(at.shape),
    maps.ShuffleChannels: _shuffle,
    ops.Concat: _concatenate,
}
"""Operations that only move values. The result has the type of the inputs."""

ELEMENTWISE: dict[type[Op], Row] = {
    ops.Activation: lambda _, at: at.compute(at.x),
    ops.Add: _add,
    ops.Eltwise: _eltwise,
    **dict.fromkeys((ops.BatchNorm, arithmetic.CountedBatchNorm), _batch_norm),
    arithmetic.Scale: _scale,
    arithmetic.PRelu: lambda _, at: at.compute(
        at.x, Function.PRELU, _lined_up(at.code.constant(at.tensors["slope"]), at, 1)
    ),
    arithmetic.Power: _power,
    arithmetic.Unary: _unary,
    arithmetic.GroupNorm: _group_norm,
}
"""Operations whose last call can apply an activation."""

NATIVE: dict[type[Op], Row] = {
    **VIEWS,
    **ELEMENTWISE,
    arithmetic.Constant: lambda _, at: at.code.constant(at.tensors["value"]).expand(at.shape),
    arithmetic.Reduce: lambda op, at: _reduce(op.function, at),
    ops.GlobalPool: lambda op, at: _reduce(op.mode, at),
    ops.Softmax: _softmax,
    arithmetic.LayerNorm: _layer_norm,
    arithmetic.MatMul: _matmul,
    arithmetic.Attention: _attention,
    ops.Pool: feature_maps.pool,
    ops.Upsample: feature_maps.upsample,
    maps.Resize: feature_maps.resize,
    reshaping.Pad: feature_maps.pad,
}
"""An operation without a row, or whose row gives None, is left to the fallback. Convolutions and
linear layers come packed: see `convolutions`."""
