"""A reading as a graph that stands alone: its outputs are the module's tensors, in their shapes."""

from dataclasses import replace

from torch import fx

from halfstep.formats.arrays import Array
from halfstep.formats.pytorch.fragment import Fragment
from halfstep.formats.pytorch.program import operation
from halfstep.formats.pytorch.reader import Reading
from halfstep.ir.arithmetic import Constant
from halfstep.ir.graph import Graph, Node, Op
from halfstep.ir.opaque import Opaque
from halfstep.ir.ops import Identity
from halfstep.ir.reshaping import Narrow, Reshape


def foreign_call(reading: Reading) -> str | None:
    """The first call that stays with PyTorch."""
    functions = [node.op.function for node in reading.graph.nodes if isinstance(node.op, Opaque)]
    fragments = [each for each in (*functions, reading.tail) if isinstance(each, Fragment)]
    return next((operation(call) for each in fragments for call in each.nodes), None)


def whole_graph(reading: Reading) -> tuple[Graph, dict[str, Array]]:
    """For a reading at a batch of 1. The outputs are `output`, or `output0` and so on."""
    graph, tail, tensors = reading.graph, reading.tail, dict(reading.tensors)
    if tail.nodes:
        return graph, tensors
    held, shapes = dict(zip(tail.inputs, graph.outputs, strict=True)), graph.shapes()
    results = [each for each in tail.outputs if isinstance(each, fx.Node)]
    names = [f"output{k}" for k in range(len(results))] if len(results) > 1 else ["output"]
    nodes = list(graph.nodes)
    for name, result in zip(names, results, strict=True):
        shape = tuple(result.meta["val"].shape)
        if (source := held.get(result)) is None:  # It is the same for any batch.
            value = tail.constants[result].float().flatten().numpy(force=True)
            tensors[f"{name}_value.value"], source = value, f"{name}_once"
            nodes.append(Node(f"{name}_value", Constant(value.shape), (next(iter(graph.inputs)),)))
            nodes.append(Node(source, Narrow(0, 0, 1), (nodes[-1].name,)))
            op: Op = Reshape(shape, 0, 2)
        elif shape[:1] != (1,):
            op = Reshape((-1, *shape[1:]), 0, len(shapes[source]) + 1)
        else:
            op = Reshape(shape[1:], 1, len(shapes[source]))
            op = Identity() if shape[1:] == shapes[source] else op
        nodes.append(Node(name, op, (source,)))
    return replace(graph, nodes=tuple(nodes), outputs=tuple(names)), tensors
