"""Files cut into a graph and the parts that ONNX Runtime runs."""

import numpy as np
import onnx
import pytest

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

W = (4, 4, 1, 1)
X = {"x": noise(1, 4, 6, 6)}


def kinds(program):
    return [type(node.op).__name__ for node in program.graph.nodes]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("FastestDet", (1, 3, 352, 352)),
        ("version-RFB-320", (1, 3, 240, 320)),
        ("yunet_n_dynamic", (1, 3, 96, 160)),
    ],
)
def test_other_peoples_exports_are_wholly_in_the_graph(shared, name, shape):
    path = shared / f"data/onnx/{name}.onnx"
    feeds = {"input.1" if name == "FastestDet" else "input": noise(*shape)}
    program = program_of(path, feeds)
    assert not program.foreign
    assert "BatchNorm" not in kinds(program)
    for ours, theirs in zip(run(program, feeds), in_onnx_runtime(path, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)


def test_computed_shapes_are_folded_and_the_graph_takes_any_batch():
    model = model_of(
        """(float[N,4,H,W] x) => (y) {
            c = Conv(x, w)  s = Shape(c)  n = Gather(s, zero)  u = Unsqueeze(n, axes)
            half = Div(two, two)  rest = Neg(half)  to = Concat<axis=0>(u, two, rest)
            y = Reshape(c, to) }""",
        **{"w": W, "zero": 0, "axes": [0], "two": [2]},
    )
    program, feeds = checked(model, X), {"x": noise(3, 4, 6, 6)}
    assert not program.foreign
    assert_same(run(program, feeds, samples=3), in_onnx_runtime(model, feeds))


def test_an_if_on_a_shape_becomes_its_branch():
    model = model_of(
        """(float[N,4,H,W] x) => (y) {
            p = GlobalAveragePool(x)  s = Shape<start=3>(p)  flat = Equal(s, one)
            y = If(flat) <then_branch = a () => (float[N,4,1] t) { t = Squeeze(p, axes) },
                          else_branch = b () => (float[N,4,1,1] e) { e = Identity(p) }> }""",
        **{"one": [1], "axes": [3]},
    )
    assert not checked(model, X).foreign


def test_a_foreign_run_between_products_is_one_opaque_node():
    text = """(float[N,4,6,6] x) => (y) { a = Conv(x, w)  m = Greater(a, zero)  r = Round(a)
        b = Where(m, r, x)  y = Conv(b, w) }"""
    model, feeds = model_of(text, w=W, zero=0.0), {"x": noise(2, 4, 6, 6)}
    program = checked(model, X)
    assert kinds(program) == ["Conv", "Opaque", "Conv"]
    assert foreign(program) == ["Greater", "Round", "Where"]
    assert_same(run(program, feeds, samples=2), in_onnx_runtime(model, feeds))


def test_integer_inputs_and_outputs_stay_before_and_after_the_graph():
    model = model_of(
        """(uint8[1,6,6,4] x, int64[1] k) => (best, places, c) {
            t = Transpose<perm=[0,3,1,2]>(x)  f = Cast<to=1>(t)  c = Conv(f, w)
            top, places = TopK(c, k)  best = Sigmoid(top) }""",
        w=W,
    )
    x = np.random.default_rng(0).integers(0, 255, (1, 6, 6, 4), np.uint8)
    program = checked(model, {"x": x, "k": np.array([2])})
    assert [node.kind for node in program.head.nodes] == ["Transpose", "Cast"]
    assert [node.kind for node in program.tail.nodes] == ["TopK", "Sigmoid"]
    assert kinds(program) == ["Conv"]


def test_what_needs_an_integer_input_after_the_graph_stays_in_the_tail():
    text = """(float[1,4,6,6] x, int64[4] order) => (y) {
        a = Conv(x, w)  b = Gather<axis=1>(a, order)  y = Conv(b, w) }"""
    program = checked(model_of(text, w=W), X | {"order": np.array([3, 1, 0, 2])})
    assert foreign(program) == ["Gather", "Conv"]


def test_a_shape_that_depends_on_values_is_not_folded():
    text = """(float[1,4,6,6] x) => (count) {
        a = Conv(x, w)  r = Relu(a)  places = NonZero(r)  count = Shape(places) }"""
    model = model_of(text, w=W)
    program, other = checked(model, X), {"x": noise(1, 4, 6, 6, seed=5)}
    assert_same(run(program, other), in_onnx_runtime(model, other))


def test_a_subgraph_gets_the_values_that_it_takes_from_outside():
    text = """(float[1,4,6,6] x, bool flag) => (y) { a = Conv(x, w)
        y = If(flag) <then_branch = p () => (float[1,4,6,6] t) { t = Conv(a, w) },
                      else_branch = q () => (float[1,4,6,6] e) { e = Neg(a) }> }"""
    for flag in (True, False):
        assert foreign(checked(model_of(text, w=W), X | {"flag": np.array(flag)})) == ["If"]


def test_outputs_may_be_inputs_constants_or_one_value_twice():
    text = """(float[1,4,6,6] x, float[2] unused) => (float[1,4,6,6] x, a, b, k) {
        a = Conv(x, w)  b = Identity(a)  k = Neg(w) }"""
    checked(model_of(text, w=W), X | {"unused": noise(2)})


def test_fp16_is_read_as_fp32():
    text = "(float16[1,4,6,6] x) => (y) { a = Conv(x, w)  r = Softsign(a)  y = Conv(r, w) }"
    model = model_of(text, w=noise(*W).astype(np.float16))
    assert foreign(checked(model, {"x": X["x"].astype(np.float16)})) == ["Softsign"]


def test_quantised_weights_are_folded():
    text = "(float[1,4,6,6] x) => (y) { w = DequantizeLinear<axis=0>(q, s)  y = Conv(x, w) }"
    model = model_of(text, q=(noise(*W) * 40).astype(np.int8), s=[0.1, 0.2, 0.3, 0.4])
    assert not checked(model, X).foreign


def test_at_the_real_batch_what_crosses_it_is_foreign():
    text = """(float[3,4,6,6] x) => (y) {
        a = Conv(x, w)  m = ReduceMean(a, axes)  b = Sub(a, m)  y = Conv(b, w) }"""
    program = checked(model_of(text, w=W, axes=[0]), {"x": noise(3, 4, 6, 6)}, batch=3)
    assert foreign(program) == ["ReduceMean", "Sub"]


def test_functions_are_inlined_and_nodes_put_in_order():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 18, "own" : 1]>
        g (float[1,4,6,6] x) => (y) { a = own.Twice(x)  y = Relu(a) }
        <domain: "own", opset_import: ["" : 18]> Twice (p) => (q) { q = Add(p, p) }"""
    )
    assert not checked(model, X).foreign
    model = model_of("(float[1,4,6,6] x) => (y) { y = Relu(a)  a = Conv(x, w) }", w=W)
    assert not checked(model, X).foreign


def test_a_file_with_random_numbers_is_left_whole():
    text = (
        "(float[1,4,6,6] x) => (y) { r = RandomNormal<shape=[1]>()  a = Conv(x, w)  y = Add(a, r) }"
    )
    assert program_of(model_of(text, w=W), X) is None
