"""Concat, Slice, Reshape and the other layers that only rearrange values."""

from dataclasses import replace
from math import prod

from halfstep.formats.caffe import schema
from halfstep.formats.caffe.layer import MANY, Converter, LayerBuilder, Value
from halfstep.ir import ops, reshaping
from halfstep.ir.graph import ShapeError, describe


def _concat(layer: LayerBuilder) -> Value:
    settings, shapes = layer.spec.concat_param, [bottom.shape for bottom in layer.bottoms]
    axis = layer.axis(schema.given(settings, "concat_dim", settings.axis))
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        layer.fail(
            f"it joins {', '.join(map(describe, shapes))} along axis {axis}, but they differ along "
            "another. Check the layers that it names, and the size of the network's input."
        )
    op = ops.Concat(axis=axis, of_maps=axis == 1 and len(shapes[0]) == 4)
    return layer.add(op, batch=None if axis else sum(each[0] for each in shapes))


def _slice(layer: LayerBuilder) -> list[Value]:
    settings, parts = layer.spec.slice_param, len(layer.spec.top)
    axis = layer.axis(schema.given(settings, "slice_dim", settings.axis))
    cuts = tuple(settings.slice_point)
    if cuts and len(cuts) != parts - 1:
        layer.fail(f"it has {len(cuts)} slice_point for {parts} tops. Give {parts - 1}.")
    pieces = [reshaping.Slice(axis, part, parts, cuts) for part in range(parts)]
    try:
        sizes = [len(piece.span(layer.bottoms[0].shape[axis])) for piece in pieces]
    except ShapeError as error:
        layer.fail(error.problem, "slice_param")
    return [
        layer.add(piece, batch=None if axis else size)
        for piece, size in zip(pieces, sizes, strict=True)
    ]


def _crop(layer: LayerBuilder) -> Value:
    settings, (source, model) = layer.spec.crop_param, layer.bottoms
    count = len(source.shape) - layer.axis(settings.axis)
    offsets = tuple(settings.offset) or (0,)
    if len(offsets) not in (1, count):
        layer.fail(f"it has {len(offsets)} offsets for {count} axes. Give one, or one for each.")
    op = reshaping.CropLike(offsets * (count // len(offsets)))
    return layer.add(op, batch=model.shape[0] if count == len(source.shape) else None)


def _flatten(layer: LayerBuilder) -> Value:
    settings = layer.spec.flatten_param
    axis, end = layer.axis(settings.axis), layer.axis(settings.end_axis)
    if end < axis:
        layer.fail("its end_axis comes before its axis. Correct one of them.", "flatten_param")
    batch = None if axis else prod(layer.bottoms[0].shape[: end + 1])
    return layer.add(reshaping.Reshape((-1,), axis, end + 1 - axis), batch=batch)


def _reshape(layer: LayerBuilder) -> Value:
    settings, whole = layer.spec.reshape_param, layer.bottoms[0].shape
    axis = settings.axis if settings.axis >= 0 else len(whole) + 1 + settings.axis
    count = len(whole) - axis if settings.num_axes == -1 else settings.num_axes
    if not whole or min(axis, count) < 0 or axis + count > len(whole):
        layer.fail(
            f"its axis and num_axes reach outside the {describe(whole) or 'scalar'} bottom. "
            "Correct them.",
            "reshape_param",
        )
    sizes = tuple(settings.shape.dim)
    op = reshaping.Reshape(sizes, axis, count, whole[0])
    try:
        shape = op.applied_to(whole)
    except ShapeError as error:
        layer.fail(error.problem, "reshape_param")
    if axis == 0 and count and sizes and shape[0] == whole[0]:
        # The same thing for the declared batch size, and right for any other.
        op = replace(op, sizes=(0, *sizes[1:]))
    return layer.add(op, batch=shape[0] if shape else None, scalar=not shape)


CONVERTERS = {
    "Concat": Converter(_concat, bottoms=MANY),
    "Slice": Converter(_slice, tops=MANY),
    "Split": Converter(lambda layer: layer.bottoms * len(layer.spec.top), tops=MANY),
    "Silence": Converter(lambda _: (), bottoms=MANY, tops=0),
    "Crop": Converter(_crop, bottoms=2),
    "Flatten": Converter(_flatten),
    "Reshape": Converter(_reshape),
}
