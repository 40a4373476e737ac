"""The ONNX operators that compute: element by element, along axes, and matrix products."""

from collections.abc import Callable
from functools import partial, reduce
from math import isclose, prod
from typing import get_args

import numpy as np

from halfstep.formats.builder import GraphBuilder, Operand, Value, require
from halfstep.formats.onnx.reading.call import Call, Row
from halfstep.ir import arithmetic, ops
from halfstep.ir.graph import Op


def _each(op: Op | Callable[[Call], Op]) -> Row:
    return lambda b, call: b.apply(op if isinstance(op, Op) else op(call), call[0])


def _combined(operation: str) -> Row:
    def row(b: GraphBuilder, call: Call) -> Operand:
        operands = sorted(call.all, key=lambda x: not isinstance(x, Value))
        return reduce(partial(b.eltwise, operation), operands if len(operands) > 2 else call.all)

    return row


def _mean(b: GraphBuilder, call: Call) -> Operand:
    return b.affine(reduce(partial(b.eltwise, "sum"), call.all), 1 / len(call.operands))


def _clip(b: GraphBuilder, call: Call) -> Operand:
    bounds = [call.get(name, call.optional(at)) for at, name in enumerate(("min", "max"), 1)]
    low, high = (np.array(x, np.float32) if isinstance(x, float) else x for x in bounds)
    require(all(prod(x.shape) == 1 for x in (low, high) if x is not None))
    return b.clamp(call[0], *(None if x is None else b.reshape(x, ()) for x in (low, high)))


def _hard_sigmoid(b: GraphBuilder, call: Call) -> Operand:
    alpha, beta = call.get("alpha", 0.2), call.get("beta", 0.5)
    scale = 1.0 if isclose(alpha, 1 / 6, rel_tol=1e-6) else 6 * alpha
    return b.apply(ops.Activation("hardsigmoid"), b.affine(call[0], scale, 6 * (beta - 0.5)))


def _prelu(b: GraphBuilder, call: Call) -> Operand:
    x, slope = call.all
    require(np.broadcast_shapes(x.shape, slope.shape) == x.shape)
    long = [axis for axis, size in enumerate(slope.shape, -len(slope.shape)) if size > 1]
    if not isinstance(slope, Value) and long in ([], [1 - len(x.shape)]):
        return b.prelu(x, slope)
    positive = b.apply(ops.Activation("relu"), x)
    negative = b.eltwise("product", b.eltwise("difference", x, positive), slope)
    return b.eltwise("sum", positive, negative)


def _reduction(function: str, power: int = 1, root: bool = False) -> Row:
    def row(b: GraphBuilder, call: Call) -> Operand:
        x, axes = call[0], call.numbers("axes", 1)
        require(not call.get("noop_with_empty_axes") or axes)
        every = range(len(x.shape))
        axes = [every[axis] for axis in axes or every]
        y = b.reduce(function, x if power == 1 else b.apply(arithmetic.Power(power), x), axes)
        y = b.apply(arithmetic.Unary("sqrt"), y) if root else y
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return y if call.get("keepdims", 1) else b.reshape(y, kept)

    return row


def _softmax(b: GraphBuilder, call: Call) -> Operand:
    """Before opset 13 it spans all the axes from `axis` on."""
    x, log = call[0], call.node.kind == "LogSoftmax"
    if call.opset >= 13:
        return b.softmax(x, call.axis(-1), log)
    axis = call.axis(1)
    if prod(x.shape[axis + 1 :]) == 1:
        return b.softmax(x, axis, log)
    rows = b.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    return b.reshape(b.softmax(rows, axis, log), x.shape)


def _batch_norm(b: GraphBuilder, call: Call) -> Operand:
    x, *statistics = call.all
    call.get("momentum")
    require(
        call.get("spatial", 1) and not call.get("training_mode") and len(call.node.outputs) == 1
    )
    require(all(each.shape == x.shape[1:2] for each in statistics))
    return b.batch_norm(x, statistics, call.get("epsilon", 1e-5))


def _group_norm(b: GraphBuilder, call: Call) -> Operand:
    x, weight, bias = call.all
    call.get("stash_type")
    require(len(x.shape) > 2 and weight.shape == bias.shape == x.shape[1:2])
    groups = call.get("num_groups", x.shape[1])
    require(groups > 0)
    return b.group_norm(x, groups, weight, bias, call.get("epsilon", 1e-5))


def _layer_norm(b: GraphBuilder, call: Call) -> Operand:
    call.get("stash_type")
    size, eps = call[0].shape[call.axis(-1) :], call.get("epsilon", 1e-5)
    return b.layer_norm(call[0], size, call[1], call.optional(2), eps)


def _gemm(b: GraphBuilder, call: Call) -> Operand:
    left, right, bias = call[0], call[1], call.optional(2)
    require(len(left.shape) == len(right.shape) == 2)
    left = b.permute(left, (1, 0)) if call.get("transA") else left
    weight = right if call.get("transB") else b.permute(right, (1, 0))
    require(left.shape[1] == weight.shape[1])
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    if alpha == beta == 1:
        return b.linear(left, weight, bias)
    sums = b.affine(b.linear(left, weight), alpha)
    if bias is None or beta == 0:
        return sums
    return b.eltwise("sum", sums, b.affine(bias, beta) if isinstance(bias, Value) else bias * beta)


def _matmul(b: GraphBuilder, call: Call) -> Operand:
    left, right = call.all
    require(left.shape[-1] == right.shape[-2:][0])
    return b.matmul(left, right)


def _attention(b: GraphBuilder, call: Call) -> Operand:
    query, key, value, mask = call[0], call[1], call[2], call.optional(3)
    call.get("q_num_heads"), call.get("kv_num_heads"), call.get("qk_matmul_output_mode")
    require(not any(call.node.inputs[4:]) and not call.get("is_causal") and not call.get("softcap"))
    require(len(query.shape) == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2])
    if mask is not None:
        require(mask.shape[-1] == key.shape[2])
        # A row that is wholly masked has a meaning of its own.
        require(not isinstance(mask, Value) and mask.dtype.kind == "f" and np.isfinite(mask).all())
    return b.attention(query, key, value, call.get("scale", query.shape[-1] ** -0.5), mask)


_ACTIVATIONS: dict[str, ops.Function] = {
    "Relu": "relu",
    "Sigmoid": "logistic",
    "Tanh": "tanh",
    "Mish": "mish",
    "HardSwish": "hardswish",
    "Softplus": "softplus",
    "com.microsoft.Gelu": "gelu_erf",
}
_GELUS: dict[str, ops.Function] = {"none": "gelu_erf", "tanh": "gelu"}
_SWISHES: dict[float, ops.Function] = {1.0: "swish"}
_OPERATIONS = {
    **{"Add": "sum", "Sum": "sum", "Sub": "difference", "Mul": "product", "Div": "quotient"},
    **{"Pow": "power", "Max": "max", "Min": "min"},
}

ROWS: dict[str, Row] = {
    **{kind: _each(ops.Activation(function)) for kind, function in _ACTIVATIONS.items()},
    **{
        name.capitalize(): _each(arithmetic.Unary(name))
        for name in get_args(arithmetic.UnaryFunction)
    },
    "LeakyRelu": _each(lambda call: ops.Activation("leaky", call.get("alpha", 0.01))),
    "Gelu": _each(lambda call: ops.Activation(_GELUS[call.get("approximate", "none")])),
    "Swish": _each(lambda call: ops.Activation(_SWISHES[call.get("alpha", 1.0)])),
    "Elu": _each(lambda call: arithmetic.Elu(call.get("alpha", 1.0))),
    "Selu": _each(
        lambda call: arithmetic.Elu(call.get("alpha", 1.6732632), call.get("gamma", 1.050701))
    ),
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "PRelu": _prelu,
    **{kind: _combined(operation) for kind, operation in _OPERATIONS.items()},
    "Mean": _mean,
    **{f"Reduce{x.capitalize()}": _reduction(x) for x in ("mean", "sum", "max", "min")},
    "ReduceSumSquare": _reduction("sum", 2),
    "ReduceL2": _reduction("sum", 2, root=True),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "LayerNormalization": _layer_norm,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Attention": _attention,
}
