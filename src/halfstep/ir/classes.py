"""The number of classes of a graph, and the same graph for another number."""

from dataclasses import replace
from math import prod

from halfstep.ir.graph import Graph, Node, Op, ShapeError
from halfstep.ir.heads import AnchorFree, Grid, Head, Region, Yolo, heads_of
from halfstep.ir.ops import Concat, Conv, GlobalPool, Linear, Pool, SameShape, Softmax
from halfstep.ir.reshaping import Permute, Reshape
from halfstep.ir.ssd import MultiBoxLoss, Ssd


def class_output(graph: Graph) -> str:
    """A classifier's output. Of several, the last that is a softmax."""
    shares = {node.name for node in graph.nodes if isinstance(node.op, Softmax)}
    return max(reversed(graph.outputs), key=shares.__contains__)


def class_count(graph: Graph) -> int:
    """The classes of the last head, or the size of a classifier's output."""
    heads = heads_of(graph)
    return heads[-1][1].classes if heads else prod(graph.shapes()[class_output(graph)])


def with_classes(graph: Graph, classes: int) -> Graph:
    """Resizes each head and the layer that feeds it, or a classifier's last layer."""
    current = class_count(graph)
    if classes == current:
        return graph
    changed: dict[str, Op] = {}
    for node, head in heads_of(graph):
        changed[node.name] = _head_for(head, classes)
        if isinstance(head, Ssd):
            changed |= _by_prior(graph, node, head, head.columns + classes - head.classes)
            continue
        producer = _producer(graph, node.inputs[0])
        changed[producer.name] = _with_more_outputs(
            producer, (classes - head.classes) * _slots(head)
        )
    if not changed:
        producer = _producer(graph, class_output(graph))
        changed[producer.name] = _with_more_outputs(producer, classes - current)
    return graph.with_ops(changed)


def sized_by_classes(graph: Graph) -> set[str]:
    """The tensors whose shapes depend on the number of classes."""
    try:
        wider = with_classes(graph, class_count(graph) + 1).tensors()
    except ShapeError:
        return set()
    return {key for key, shape in graph.tensors().items() if shape != wider[key]}


def _head_for(head: Head, classes: int) -> Head:
    if isinstance(head, Yolo):
        return replace(head, classes=classes, counters_per_class=None)
    return replace(head, classes=classes)


def _by_prior(graph: Graph, node: Node, head: Ssd, columns: int) -> dict[str, Op]:
    """The layers of every map that predict a row of columns, and those that reshape such rows."""
    if head.loss.agnostic:
        raise ShapeError(
            "it counts every object as one class. Turn that off, or give data with one class.",
            node.name,
        )
    nodes = {each.name: each for each in graph.nodes}
    changed: dict[str, Op] = {}
    pending = [node.inputs[1]] if head.shared_offsets else list(node.inputs[:2])
    while pending:
        source = nodes[pending.pop()]
        if isinstance(source.op, SameShape | Concat | Permute | Reshape):
            pending += source.inputs
        else:
            rows = graph.shapes()[source.name][0] // head.columns
            changed[source.name] = _with_more_outputs(source, rows * (columns - head.columns))
    after = set(changed)
    for each in graph.nodes:
        if after.intersection(each.inputs):
            after.add(each.name)
            if isinstance(each.op, Reshape) and each.op.sizes[-1:] == (head.columns,):
                changed[each.name] = replace(each.op, sizes=(*each.op.sizes[:-1], columns))
            elif isinstance(each.op, MultiBoxLoss):
                resized = replace(each.op.head, classes=head.classes + columns - head.columns)
                changed[each.name] = replace(each.op, head=resized)
    return changed


def _slots(head: Head) -> int:
    """How many of the head's input channels each class takes."""
    match head:
        case Yolo():
            return len(head.mask)
        case Region():
            return len(head.anchors)
        case AnchorFree():
            return 1
        case Grid():
            return head.side**2
    raise ShapeError(
        "an exported detector cannot get another number of classes. Fine-tune the model that it "
        "was exported from."
    )


def _producer(graph: Graph, name: str) -> Node:
    """The nearest node at or before `name` that sets the number of channels."""
    nodes = {node.name: node for node in graph.nodes}
    node = nodes[name]
    while node.inputs[0] in nodes and (
        isinstance(node.op, SameShape | GlobalPool | Pool) or node.op.kind == "Flatten"
    ):
        node = nodes[node.inputs[0]]
    return node


def _with_more_outputs(node: Node, extra: int) -> Op:
    match node.op:
        case Conv(filters=filters) if filters + extra > 0:
            return replace(node.op, filters=filters + extra)
        case Linear(features=features) if features + extra > 0:
            return replace(node.op, features=features + extra)
    raise ShapeError(
        f"the class scores come from this {node.op.kind}, which cannot be resized for another "
        "number of classes. Edit the model's definition instead.",
        node.name,
    )
