"""A policy resolved for a session, whose layers run in the native int16 kernels or in FP32."""

from collections.abc import Iterable
from dataclasses import replace

from halfstep.backends.cpu.packing import native_geometries
from halfstep.formats.onnx.reading.file import OnnxNode
from halfstep.formats.onnx.reading.program import PRODUCTS, Program
from halfstep.ir.names import node_name
from halfstep.policy import FP32, PRESETS, Policy, Settings
from halfstep.precision.plan import FOLLOW, LayerInfo, LayerPlan, Plan, asked_settings

IN_ONNX_RUNTIME = "in ONNX Runtime"


def native_plan(program: Program, policy: Policy) -> Plan:
    graph, products, islands = program.graph, program.graph.macs(), program.islands
    asked = asked_settings([LayerInfo(node.name, node.op.kind) for node in graph.nodes], policy)
    packed, taken = native_geometries(graph, asked), set(graph.shapes())
    rows = _foreign(program.head.nodes if program.head else (), policy, taken)
    for node in graph.nodes:
        wanted, multiplies = asked[node.name], node.name in products
        row = LayerPlan(node.name, node.op.kind, wanted, FP32, "fp32" * multiplies)
        if node.name in islands:
            rows += _foreign(islands[node.name].part.nodes, policy, taken)
            row = replace(row, reason=IN_ONNX_RUNTIME)
        elif is_narrow(wanted) and node.name in packed:
            storage = "fp32" if wanted.forward_type == "fp32" else "fp16"
            row = replace(row, resolved=Settings.of(storage, "int16"), kernel="int16")
        elif is_narrow(wanted) and wanted.forward_type != "fp32" and not node.op.fp32_output:
            row = replace(row, resolved=FOLLOW)
        rows.append(row)
    rows += _foreign(program.tail.nodes if program.tail else (), policy, taken)
    return Plan(policy, "CPU", tuple(rows))


def whole_plan(nodes: Iterable[OnnxNode], policy: Policy, why: str) -> Plan:
    """For a file that ONNX Runtime runs as it is."""
    rows = _foreign(nodes, policy, set())
    reason = f"{IN_ONNX_RUNTIME}: {why}" if why else IN_ONNX_RUNTIME
    return Plan(policy, "CPU", tuple(replace(row, reason=reason) for row in rows))


def suits_a_session(policy: Policy) -> bool:
    """Any other needs PyTorch, to emulate or to calibrate."""
    return policy.base in ("auto", "int16", "fp32") and not policy.uses_int8


def is_narrow(asked: Settings) -> bool:
    return asked.forward_math in ("auto", "int16")


def _foreign(nodes: Iterable[OnnxNode], policy: Policy, taken: set[str]) -> list[LayerPlan]:
    rows = []
    for node in nodes:
        taken.add(name := node_name(node.label, taken))
        kernel = "int8" if node.kind.startswith("QLinear") else "fp32" * (node.kind in PRODUCTS)
        rows.append(LayerPlan(name, node.kind, PRESETS[policy.base], FP32, kernel, IN_ONNX_RUNTIME))
    return rows
