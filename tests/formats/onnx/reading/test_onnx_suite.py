"""ONNX's own operator tests, on the table of operators."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from halfstep import HalfstepError
from halfstep.formats.onnx.reading.file import OnnxFile
from halfstep.formats.onnx.reading.specialise import ROWS
from tests.formats.onnx.reading.graphs import program_of, run

QUICK = ["conv", "convtranspose", "maxpool", "resize", "slice", "gemm", "clip", "softmax", "split"]


def cases(modules=None):
    with warnings.catch_warnings(action="ignore"):
        if modules is None:
            return node_cases.collect_testcases(None)
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return [
        x
        for x in node_cases._NodeTestCases
        if x.name.split("_")[1] in modules and "expanded" not in x.name
    ]


def is_right(found, expected, case):
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return False
        rtol, atol = (1e-2, 2e-3) if theirs.dtype == np.float16 else (case.rtol, 1e-5)
        if not np.allclose(ours, theirs, rtol, max(atol, case.atol), equal_nan=True):
            return False
    return True


def forms(case):
    """The case as it is, and with all but its first input as constants, as weights are."""
    inputs, expected = ([np.asarray(x) for x in each] for each in case.data_sets[0])
    names = [each.name for each in case.model.graph.input]
    for fed in sorted({1, len(names)}):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.ir_version = min(model.ir_version, 10)
        del model.graph.input[fed:]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, inputs[fed:], names[fed:]))
        yield model, dict(zip(names[:fed], inputs, strict=False)), expected


def float_cases(modules):
    for case in cases(modules):
        values = [x for each in case.data_sets[0] for x in each]
        plain = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" for x in values
        )
        if plain and case.data_sets[0][0] and any(x.dtype.kind == "f" for x in values):
            yield case


def translated_operators(modules):
    """The operators that ran in the graph. Every case that did has given the right result."""
    kinds, wrong = set(), []
    for case in float_cases(modules):
        for model, feeds, expected in forms(case):
            try:
                if not is_right(
                    OnnxFile(model.SerializeToString()).whole(1)(feeds), expected, case
                ):
                    continue
            except HalfstepError:  # ONNX Runtime lacks this operator or opset.
                continue
            batches = {1, *next(iter(feeds.values())).shape[:1]} - {0}
            for program in filter(None, [program_of(model, feeds, each) for each in batches]):
                wrong += [case.name] * (not is_right(run(program, feeds), expected, case))
                kinds |= {x.op_type for x in model.graph.node} - {x.kind for x in program.foreign}
    assert not wrong
    return kinds


def test_a_sample_of_the_operator_tests():
    assert {kind.lower() for kind in translated_operators(QUICK)} >= set(QUICK)


@pytest.mark.slow
def test_every_operator_test_that_onnx_runtime_passes():
    untested = {"com.microsoft.Gelu", "LayerNormalization"}  # Its cases ask for the mean too.
    assert translated_operators(None) >= set(ROWS) - untested
