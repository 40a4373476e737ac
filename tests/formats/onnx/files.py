"""ONNX files, as ONNX and ONNX Runtime see them without Halfstep's help."""

import onnx
import onnxruntime
import torch


def run(path, x):
    """The outputs by name, of a file that passes ONNX's own checks."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    given = x if isinstance(x, dict) else {names[0]: x}
    outputs = session.run(None, {name: given[name].contiguous().numpy() for name in names})
    return {
        y.name: torch.from_numpy(z) for y, z in zip(session.get_outputs(), outputs, strict=True)
    }


def fused_operators(path):
    """What ONNX Runtime runs in place of the file's nodes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(path.with_name("fused.onnx")).graph.node]


def assert_near(found, expected, tolerance=1e-4):
    """Everywhere within `tolerance` of the largest magnitude, or of 1."""
    for a, b in zip(found, expected, strict=True):
        scale = max(1.0, float(b.detach().abs().max()))
        torch.testing.assert_close(a, b.detach(), rtol=0, atol=tolerance * scale)
