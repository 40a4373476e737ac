"""The forms of operators that exporters write, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.formats.onnx.reading.graphs import (
    assert_same,
    checked,
    foreign,
    in_onnx_runtime,
    model_of,
    noise,
    program_of,
    run,
)

MAP, NHWC = (1, 4, 6, 8), (1, 6, 8, 4)
NATIVE = [
    (7, MAP, "y = Upsample<scales=[1.,1.,2.,2.]>(x)", {}),
    (9, MAP, "y = Upsample(x, s)", {"s": [1.0, 1, 3, 3]}),
    (9, MAP, "y = Slice<starts=[1,-3], ends=[3,99], axes=[1,3]>(x)", {}),
    (9, MAP, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(x)", {}),
    (9, MAP, "y = Clip<min=0., max=6.>(x)", {}),
    (11, MAP, 'y = Clip(x, "", high)', {"high": 0.5}),
    (11, MAP, "y = Softmax(x)", {}),
    (11, MAP, "y = Softmax<axis=2>(x)", {}),
    (11, MAP, "a, y = Split<axis=1, split=[1,3]>(x)", {}),
    (11, MAP, "y = ReduceMean<axes=[2,3], keepdims=0>(x)", {}),
    (13, MAP, "y = Softmax<axis=1>(x)", {}),
    (13, MAP, "y = Gather<axis=1>(x, i)", {"i": [2, 1, 0]}),
    (13, MAP, "y = Gather<axis=2>(x, i)", {"i": -1}),
    (13, MAP, "y = Slice(x, a, b, c, a)", {"a": [-1], "b": [-(2**63) + 1], "c": [1]}),
    (13, MAP, "y = Tile(x, r)", {"r": [1, 2, 1, 3]}),
    (13, MAP, "y = PRelu(x, s)", {"s": (4, 1, 1)}),
    (13, NHWC, "y = PRelu(x, s)", {"s": (1, 1, 4)}),
    (13, NHWC, 'y = Resize<mode="linear">(x, "", s)', {"s": [1.0, 2, 2, 1]}),
    (13, MAP, "y = HardSigmoid(x)", {}),
    (13, MAP, "y = Div(c, x)", {"c": 2.0}),
    (13, MAP, "y = Pow(x, c)", {"c": 3}),
    (13, MAP, "y = Sum(c, c, x)", {"c": (8,)}),
    (13, MAP, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', {}),
    (13, MAP, "y = InstanceNormalization(x, a, b)", {"a": (4,), "b": (4,)}),
    (17, NHWC, "y = LayerNormalization(x, a, b)", {"a": (4,), "b": (4,)}),
    (21, MAP, "y = GroupNormalization<num_groups=2>(x, a, b)", {"a": (4,), "b": (4,)}),
    (13, (1, 4, 9), "y = Conv<pads=[2,0], strides=[2]>(x, w)", {"w": (5, 4, 3)}),
    (13, (1, 6), "y = Gemm<alpha=2., beta=0.5>(x, w, b)", {"w": (6, 5), "b": (5,)}),
    (13, (1, 6), "y = Gemm<transB=1>(x, w, b)", {"w": (5, 6), "b": (1, 5)}),
]


def declared(shape, body):
    return f"(float[{','.join(map(str, shape))}] x) => (y) {{ {body} }}"


@pytest.mark.parametrize(("opset", "shape", "body", "constants"), NATIVE, ids=str)
def test_a_form_is_translated(opset, shape, body, constants):
    model = model_of(declared(shape, body), opset, **constants)
    assert not checked(model, {"x": noise(*shape)}).foreign


def test_an_opset_older_than_onnx_runtime_is_converted():
    model = model_of("(float[1,4,6,8] x) => (float[1,4,6,8] y) { y = Mul<broadcast=1>(x, b) }", 6)
    model.graph.initializer.extend(
        model_of("() => () {}", b=[*map(float, range(8))]).graph.initializer
    )
    feeds = {"x": noise(*MAP)}
    assert_same(run(program_of(model, feeds), feeds), [feeds["x"] * np.arange(8, dtype="f")])


def test_an_attribute_that_no_row_reads_leaves_the_node_to_onnx_runtime():
    body = "a = Relu(x)  y = ConvTranspose<strides=[2,2], output_shape=[12,16]>(a, w)"
    program = checked(model_of(declared(MAP, body), w=(4, 3, 3, 3)), {"x": noise(*MAP)})
    assert foreign(program) == ["ConvTranspose"]


def agrees_if_translated(model, x):
    try:
        expected = in_onnx_runtime(model, {"x": x})
    except Exception:
        assume(False)
    assume(expected[0].size and (program := program_of(model, {"x": x})))
    assert_same(run(program, {"x": x}), expected)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    size=pairs(5, 9),
    kernel=pairs(1, 4),
    stride=pairs(1, 3),
    pads=st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"])
    | st.tuples(pairs(0, 2), pairs(0, 2)),
    dilation=st.sampled_from([1, 1, 2]),
    flags=pairs(0, 1),
)
def test_windows(kind, size, kernel, stride, pads, dilation, flags):
    settings = f"kernel_shape={kernel}, strides={stride}, dilations={[dilation, 1]}, "
    settings += f'auto_pad="{pads}"' if isinstance(pads, str) else f"pads={pads[0] + pads[1]}"
    settings += f", ceil_mode={flags[0]}" * ("Pool" in kind)
    settings += f", count_include_pad={flags[1]}" * (kind == "AveragePool")
    body = f"y = {kind}<{settings}>({'x' if 'Pool' in kind else 'x, w'})"
    model = model_of(declared((1, 2, *size), body), 19, w=(2, 2, *kernel))
    agrees_if_translated(model, noise(1, 2, *size))


@settings(max_examples=80)
@given(
    size=pairs(1, 7),
    mode=st.sampled_from(["nearest", "linear"]),
    transform=st.sampled_from(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]),
    rounding=st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    target=pairs(1, 14) | st.sampled_from([0.5, 1.5, 2.0, 2.1, 3.0]),
)
def test_resizing(size, mode, transform, rounding, target):
    settings = f'mode="{mode}", coordinate_transformation_mode="{transform}"'
    by_size = isinstance(target, list)
    inputs = 'x, "", "", s' if by_size else 'x, "", s'
    body = f'y = Resize<{settings}, nearest_mode="{rounding}">({inputs})'
    s = [1, 2, *target] if by_size else [1, 1, target, target]
    agrees_if_translated(model_of(declared((1, 2, *size), body), s=s), noise(1, 2, *size))
