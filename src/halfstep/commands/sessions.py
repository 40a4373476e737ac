"""`inspect` for a model that runs in a session, and inputs to run it on. It needs no PyTorch."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from halfstep.commands.model_options import ModelOptions
from halfstep.commands.summary import Row, summary_of
from halfstep.formats.arrays import Array, type_name
from halfstep.formats.model import Definition
from halfstep.formats.onnx.reading.file import OnnxFile
from halfstep.formats.onnx.reading.metadata import NotDescribed, example_shapes
from halfstep.formats.onnx.reading.program import read_program
from halfstep.ir.graph import Graph, Op
from halfstep.policy import PRESETS
from halfstep.precision.plan import FOLLOW, LayerPlan, Plan
from halfstep.runtime.session import Session


def random_inputs(file: OnnxFile, batch: int | None = None) -> dict[str, Array]:
    """Noise for pixels, and ones for indices and sizes."""
    shapes, random, inputs = example_shapes(file), np.random.default_rng(0), {}
    for each in file.inputs:
        shape = shapes[each.name]
        shape = (batch, *shape[1:]) if batch and shape else shape
        x = random.random(shape, np.float32) * (255 if each.dtype == np.uint8 else 1)
        pixels = each.dtype is not None and (each.dtype.kind == "f" or each.dtype == np.uint8)
        inputs[each.name] = np.asarray(x if pixels else np.ones(shape), each.dtype)
    return inputs


def summarize_session(options: ModelOptions) -> tuple[dict[str, Op], Plan, Row]:
    """The operation of each layer that has one, the plan, and what `inspect --json` prints."""
    model, stored = options.for_session()
    session = Session(model, precision=options.precision, threads=options.threads)
    file, inputs = model.file, random_inputs(model.file)
    session.run(None, inputs)
    plan = session.plan
    if model.definition:
        graph = model.definition.graph
        report = summary_of(model.definition, stored, _by_node(plan, graph))
        return {node.name: node.op for node in graph.nodes}, plan, report

    program = read_program(file, {name: x.shape for name, x in inputs.items()})
    graph = program.graph if program else Graph({}, (), ())
    report = summary_of(Definition(graph), None, plan)
    kinds = {layer.name: layer.kind for layer in plan.layers}
    operations = {x.name: x.op for x in graph.nodes if kinds.get(x.name) == x.op.kind}
    for row in report["layers"]:
        if row["name"] not in operations:  # The file's node, which the graph has in another form.
            row |= {"inputs": (), "shape": ()}
    weights = [x for x in file.store.arrays.values() if x.size > 1 and x.dtype != np.int64]
    with suppress(NotDescribed):
        report["names"] = model.task.names
    report |= {
        "inputs": {name: x.shape[1:] or x.shape for name, x in inputs.items()},
        "outputs": [each.name for each in file.outputs],
        "parameters": sum(x.size for x in weights),
        "multiply_adds": sum(graph.macs().values()),
        "stored": dict(Counter(type_name(x.dtype) for x in weights)),
    }
    return operations, plan, report


def _by_node(plan: Plan, graph: Graph) -> Plan:
    """A session runs a layer as any number of steps, named `LAYER`, `LAYER#2` and so on."""
    steps = sorted(plan.layers, key=lambda step: bool(step.kernel))
    main = {step.name.partition("#")[0]: step for step in steps}
    fused = LayerPlan("", "", PRESETS[plan.policy.base], FOLLOW)
    rows = (replace(main.get(x.name, fused), name=x.name, kind=x.op.kind) for x in graph.nodes)
    return replace(plan, layers=tuple(rows))
