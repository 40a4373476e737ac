"""Small ONNX models, and programs run on the reference back end against ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import torch

from halfstep.formats.model import Definition, Weights
from halfstep.formats.onnx.reading.file import OnnxFile
from halfstep.formats.onnx.reading.program import read_program
from halfstep.ir.opaque import Opaque
from halfstep.network.network import Network


def model_of(text, opset=18, **constants):
    """`text` is a graph in ONNX's own syntax. A constant that is given as a shape is random."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> g {text}')
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = (random.normal(size=value) / np.sqrt(np.prod(value[1:]))).astype(np.float32)
        elif not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def noise(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def in_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def program_of(model, feeds, batch=1):
    file = OnnxFile(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    shapes = {name: x.shape for name, x in feeds.items() if isinstance(x, np.ndarray)}
    return read_program(file, shapes, batch, threads=1)


def run(program, feeds, samples=1):
    def on_tensors(node):
        if not isinstance(op := node.op, Opaque):
            return node
        return replace(node, op=replace(op, function=lambda *x: torch.as_tensor(op.function(*x))))

    graph = replace(program.graph, nodes=tuple(map(on_tensors, program.graph.nodes)))
    net = Network(Definition(graph), Weights({k: x.copy() for k, x in program.tensors.items()}))

    def model(*inputs):
        with torch.no_grad():
            given = dict(zip(graph.inputs, map(torch.tensor, inputs), strict=True))
            return [each.numpy() for each in net.eval()(given)]

    return program(model, [feeds[name] for name in program.inputs], samples)


def assert_same(found, expected, tolerance=1e-4):
    """Relative to each output's largest finite value."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        share = max(tolerance, 2e-3) if theirs.dtype == np.float16 else tolerance
        largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * largest + 1e-9)


def checked(model, feeds, batch=1):
    """The program, once it has given ONNX Runtime's results."""
    program = program_of(model, feeds, batch)
    assert_same(run(program, feeds), in_onnx_runtime(model, feeds))
    return program


def foreign(program):
    return [node.kind for node in program.foreign]
