"""InnerProduct, BatchNorm, Scale, activations and the other layers for any number of axes."""

from dataclasses import replace
from typing import Literal

from halfstep.errors import warn
from halfstep.formats.caffe import schema
from halfstep.formats.caffe.layer import MANY, BlobSpec, Converter, LayerBuilder, Value
from halfstep.formats.caffe.map_layers import weight_and_bias
from halfstep.formats.caffe.schema import Message
from halfstep.ir import arithmetic, ops, reshaping
from halfstep.ir.graph import Op, describe
from halfstep.recipe import Filler

_SMALLEST_NVCAFFE_EPS = 1e-5


def _inner_product(layer: LayerBuilder) -> Value:
    settings = layer.spec.inner_product_param
    axis = _within_sample(layer, settings.axis)
    if axis > 1 or settings.transpose:
        dense = arithmetic.Dense(settings.num_output, axis, settings.bias_term, settings.transpose)
        return layer.add(dense, blobs=weight_and_bias(layer, settings, ""))
    linear = ops.Linear(settings.num_output, settings.bias_term)
    column = layer.add(linear, blobs=weight_and_bias(layer, settings, "linear."))
    return layer.add(reshaping.Reshape((-1,), 1, 3), [column])


def _within_sample(layer: LayerBuilder, axis: int) -> int:
    if layer.axis(axis) == 0:
        layer.fail("its axis is 0, which would mix the samples of a batch. Give 1 or more.")
    return layer.axis(axis)


def _batch_norm(layer: LayerBuilder) -> Value:
    layer.axis(1)
    settings = layer.spec.batch_norm_param
    if not 0 <= settings.moving_average_fraction <= 1 or settings.eps < 0:
        layer.fail("it needs moving_average_fraction from 0 to 1, and eps >= 0. Correct them.")
    # NVCaffe 0.15 always has a scale and a bias, whether the prototxt mentions them or not.
    affine = layer.stored_blobs == 5 or settings.scale_bias
    affine = affine or any(map(settings.HasField, ("scale_filler", "bias_filler")))
    statistics: Literal["batch", "stored"] | None = None
    if settings.HasField("use_global_stats") and not affine:  # NVCaffe goes by the phase alone.
        statistics = "stored" if settings.use_global_stats else "batch"
    elif layer.spec.HasField("phase"):
        statistics = "stored" if schema.word(layer.spec, "phase") == "TEST" else "batch"
    # Caffe starts the variance at 0, and so an untrained net multiplies by 316 in each such layer.
    fillers = {"running_mean": Filler(), "running_var": Filler(value=1.0), "count": Filler()}
    if affine:
        fillers["weight"] = layer.filler(settings, "scale_filler", 1.0)
        fillers["bias"] = layer.filler(settings, "bias_filler")
    blobs = [BlobSpec(f"norm.{name}", filler, tunable=False) for name, filler in fillers.items()]
    eps = max(settings.eps, _SMALLEST_NVCAFFE_EPS) if affine else settings.eps
    op = arithmetic.CountedBatchNorm(eps, settings.moving_average_fraction, affine, statistics)
    return layer.add(op, blobs=blobs)


def _scale(layer: LayerBuilder) -> Value:
    settings = layer.spec.scale_param
    op = _covering(layer, settings)
    bias = [BlobSpec("bias", layer.filler(settings, "bias_filler"))] if settings.bias_term else []
    if len(layer.bottoms) == 1:
        factor = BlobSpec("factor", layer.filler(settings, "filler", 1.0))
        return layer.add(replace(op, bias=settings.bias_term), blobs=[factor, *bias])
    product = layer.add(ops.Eltwise("product", axis=op.axis))
    return layer.add(replace(op, factor=False, bias=True), [product], bias) if bias else product


def _bias(layer: LayerBuilder) -> Value:
    settings = layer.spec.bias_param
    op = _covering(layer, settings)
    if len(layer.bottoms) == 2:
        return layer.add(ops.Eltwise("sum", axis=op.axis))
    bias = BlobSpec("bias", layer.filler(settings, "filler"))
    return layer.add(replace(op, factor=False, bias=True), blobs=[bias])


def _covering(layer: LayerBuilder, settings: Message) -> arithmetic.Scale:
    """The axes that the blob of a Scale or Bias covers, or that its second bottom does."""
    whole, axis = layer.bottoms[0].shape, layer.axis(settings.axis)
    if len(layer.bottoms) == 2:
        size = layer.bottoms[1].shape
    elif -1 <= settings.num_axes <= len(whole) - axis:
        size = whole[axis:] if settings.num_axes == -1 else whole[axis : axis + settings.num_axes]
    else:
        layer.fail(f"its {describe(whole)} bottom has too few axes for num_axes. Lower it.")
    if whole[axis : axis + len(size)] != size:
        layer.fail(
            f"its second bottom, {describe(size)}, does not match {describe(whole)} from axis "
            f"{axis} on. Check its axis."
        )
    return arithmetic.Scale(size, axis)


def _activation(layer: LayerBuilder) -> Value:
    spec = layer.spec
    op: Op
    match spec.type:
        case "ReLU":
            slope = spec.relu_param.negative_slope
            op = ops.Activation("leaky", slope) if slope else ops.Activation("relu")
        case "ReLU6":
            if spec.relu6_param.negative_slope or spec.relu_param.negative_slope:
                layer.fail("Halfstep's ReLU6 has no negative_slope. Remove it.")
            op = ops.Activation("relu6")
        case "ELU":
            elu = arithmetic.Elu(spec.elu_param.alpha, getattr(spec.elu_param, "lambda"))
            op = ops.Activation("elu") if elu == arithmetic.Elu() else elu
        case "Power":
            op = arithmetic.Power(
                spec.power_param.power, spec.power_param.scale, spec.power_param.shift
            )
        case _:
            op = ops.Activation("tanh" if spec.type == "TanH" else "logistic")
    return layer.add(op)


def _prelu(layer: LayerBuilder) -> Value:
    layer.axis(1)
    settings = layer.spec.prelu_param
    slope = BlobSpec("slope", layer.filler(settings, "filler", 0.25))
    return layer.add(arithmetic.PRelu(settings.channel_shared), blobs=[slope])


def _dropout(layer: LayerBuilder) -> Value:
    ratio = layer.spec.dropout_param.dropout_ratio
    if not 0 <= ratio < 1:
        layer.fail(f"its dropout_ratio is {ratio:g}. Give one from 0 to below 1.", "dropout_param")
    phase = schema.word(layer.spec, "phase") if layer.spec.HasField("phase") else None
    if phase == "TRAIN" != layer.phase:
        warn(f"{layer.where('phase')}: ignoring its phase. It drops values only in training.")
    return layer.add(ops.Identity() if phase == "TEST" else ops.Dropout(ratio))


def _eltwise(layer: LayerBuilder) -> Value:
    settings, shapes = layer.spec.eltwise_param, [bottom.shape for bottom in layer.bottoms]
    operation, factors = schema.word(settings, "operation"), tuple(settings.coeff)
    if len(set(shapes)) > 1:
        layer.fail(
            f"its bottoms differ in shape ({', '.join(map(describe, shapes))}). Check the layers "
            "that it names, and the size of the network's input."
        )
    if factors and len(factors) != len(shapes):
        layer.fail(f"it has {len(factors)} coeff for {len(shapes)} bottoms. Give one for each.")
    if operation != "SUM":
        return layer.add(ops.Eltwise("max" if operation == "MAX" else "product"))
    if len(shapes[0]) == 4 and set(factors) <= {1}:
        return layer.add(ops.Add())
    return layer.add(ops.Eltwise("sum", factors))


def _axpy(layer: LayerBuilder) -> Value:
    """SENet's a · x + y, with one factor for each channel of each sample."""
    a, x, y = layer.bottoms
    if (
        len(x.shape) != 4
        or x.shape != y.shape
        or a.shape not in (x.shape[:2], (*x.shape[:2], 1, 1))
    ):
        layer.fail(
            f"its bottoms are {', '.join(describe(each.shape) for each in layer.bottoms)}. Give "
            "a factor for each channel, the maps to scale, and maps of that shape to add."
        )
    if len(a.shape) == 4:
        scaled = layer.add(ops.Eltwise("product", broadcast=True), [a, x])
    else:
        scaled = layer.add(ops.Eltwise("product", axis=0), [x, a])
    return layer.add(ops.Add(), [scaled, y])


def softmax_of(layer: LayerBuilder, scores: Value, axis: int) -> Value:
    # A 1x1 map does not count: a larger input makes it a larger one, with a softmax at each pixel.
    whole_sample = axis == 1 and len(scores.shape) == 2
    return layer.add(ops.Softmax(axis=None if whole_sample else axis), [scores])


def _softmax(layer: LayerBuilder) -> Value:
    return softmax_of(layer, layer.bottoms[0], layer.axis(layer.spec.softmax_param.axis))


CONVERTERS = {
    "InnerProduct": Converter(_inner_product),
    "BatchNorm": Converter(_batch_norm),
    "Scale": Converter(_scale, bottoms=range(1, 3)),
    "Bias": Converter(_bias, bottoms=range(1, 3)),
    **dict.fromkeys(("ReLU", "ReLU6", "ELU", "Sigmoid", "TanH", "Power"), Converter(_activation)),
    "PReLU": Converter(_prelu),
    "Dropout": Converter(_dropout),
    "Eltwise": Converter(_eltwise, bottoms=MANY[1:]),
    "Axpy": Converter(_axpy, bottoms=3),
    "Softmax": Converter(_softmax),
}
