"""The matcher behind the graph passes: patterns of nodes, and a graph that is being rewritten."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import isclose
from types import UnionType
from typing import Any

from numpy.typing import NDArray

from halfstep.ir.arithmetic import Power
from halfstep.ir.graph import Graph, Node, Op
from halfstep.ir.names import node_name
from halfstep.ir.ops import Add, Eltwise

Tensors = dict[str, NDArray[Any]]
Captured = dict[str, Any]
Pattern = str | Callable[["Rewriter", str, Captured], Iterator[Captured]]
"""Yields each way in which a value fits. A string captures any value, the same one each time."""


@dataclass(frozen=True)
class Pass:
    pattern: Pattern
    rewrite: Callable[..., str | None]
    """Takes the rewriter, the matched node and the captures by name.

    Gives the node that now has the matched one's value, or None to leave it alone.
    """


def on(pattern: Pattern) -> Callable[[Callable[..., str | None]], Pass]:
    return lambda rewrite: Pass(pattern, rewrite)


class Rewriter:
    def __init__(self, graph: Graph, tensors: Mapping[str, NDArray[Any]]) -> None:
        self.inputs, self.outputs, self.shapes = graph.inputs, graph.outputs, graph.shapes()
        self.nodes = {node.name: Node(node.name, node.op, node.inputs) for node in graph.nodes}
        self.tensors: dict[str, Tensors] = graph.by_node(tensors)
        """By node. They may be the caller's own, so they are replaced and never written to."""
        self.work = {name: [name] for name in self.shapes}
        """The original nodes whose work each one does."""
        self.values = {name: [name] for name in self.shapes}
        """The original nodes whose value each one has."""
        self.readers: Counter[str] = Counter()
        self._free = ""

    def run(self, rule: Pass) -> None:
        """Tries `rule` on each node in running order."""
        nodes, self.nodes, moved = self.nodes, {}, dict[str, str]()
        self.readers = Counter([*self.outputs, *(x for n in nodes.values() for x in n.inputs)])
        kinds = {type(node.op) for node in nodes.values()}
        kinds = {kind for kind in kinds if issubclass(kind, _roots(rule.pattern))}
        for name, node in nodes.items():
            if not moved.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple(moved.get(x, x) for x in node.inputs))
            self.nodes[name] = node
            if type(node.op) not in kinds:
                continue
            for captured in _match(rule.pattern, self, name, {}):
                self._free, readers = name, self.readers[name]
                if (holder := rule.rewrite(self, node, **captured)) is not None:
                    if holder != name:
                        self._move(name, holder, readers)
                        moved[name] = holder
                    break
        self.outputs = tuple(moved.get(name, name) for name in self.outputs)

    def prune(self) -> None:
        """Drops the nodes that no output needs."""
        wanted = set(self.outputs)
        for node in reversed(self.nodes.values()):
            wanted.update(node.inputs if node.name in wanted else ())
        self.nodes = {name: node for name, node in self.nodes.items() if name in wanted}

    def op(self, name: str) -> Any:
        """None for an input."""
        return self.nodes[name].op if name in self.nodes else None

    def add(self, op: Op, *inputs: str, **tensors: NDArray[Any]) -> str:
        """A new node before the matched one."""
        name = node_name(self._free, self.shapes)
        self.shapes[name] = op.shape([self.shapes[each] for each in inputs])
        self.nodes[name], self.tensors[name] = Node(name, op, inputs), tensors
        self.work[name], self.values[name] = [], []
        self.readers.update(inputs)
        return name

    def become(self, op: Op, *inputs: str, **tensors: NDArray[Any]) -> str:
        """Gives the matched node another way to compute its value."""
        name = self._free
        del self.nodes[name]  # It has to follow the nodes that were added for it.
        self.nodes[name], self.tensors[name] = Node(name, op, inputs), tensors
        self.readers.update(inputs)
        return name

    def extend(self, host: str, op: Op, **tensors: NDArray[Any]) -> str:
        """Has `host`, which only the matched node reads, do that node's work too."""
        self.nodes[host] = replace(self.nodes[host], op=op)
        self.tensors[host] = self.tensors[host] | tensors
        self.values[host], self.readers[host] = [], 0
        return host

    def _move(self, name: str, holder: str, readers: int) -> None:
        del self.nodes[name]
        self.work[holder] += self.work[name]
        self.values[holder] += self.values[name]
        self.readers[holder] += readers


def _match(pattern: Pattern, g: Rewriter, value: str, captured: Captured) -> Iterator[Captured]:
    if not isinstance(pattern, str):
        yield from pattern(g, value, captured)
    elif captured.get(pattern, value) == value:
        yield captured | {pattern: value}


def _roots(pattern: Pattern) -> Any:
    """The classes of operation at which it can match, so that a pass skips the other nodes."""
    return getattr(pattern, "roots", Op)


def _rooted(pattern: Any, *roots: Any) -> Any:
    pattern.roots = roots
    return pattern


def node(kind: Op | type | UnionType, *inputs: Pattern, name: str = "", alone: bool = False) -> Any:
    """A node with this operation, or one of this class. `alone`: it has a single reader.

    Without patterns for them, any inputs fit. Sums and products match either way round.
    """

    def match(g: Rewriter, value: str, captured: Captured) -> Iterator[Captured]:
        op = g.op(value)
        fits = op == kind if isinstance(kind, Op) else isinstance(op, kind)
        if not fits or (alone and g.readers[value] > 1):
            return
        sources = g.nodes[value].inputs if inputs else ()
        commutes = isinstance(op, Add) or (
            isinstance(op, Eltwise) and op.operation in ("sum", "product")
        )
        for order in (
            (sources, sources[::-1])[: 1 + commutes] if len(sources) == len(inputs) else ()
        ):
            ways = [captured | {name: value} if name else captured]
            for pattern, source in zip(inputs, order, strict=True):
                ways = [way for before in ways for way in _match(pattern, g, source, before)]
            yield from ways

    return _rooted(match, type(kind) if isinstance(kind, Op) else kind)


def either(*patterns: Pattern) -> Pattern:
    def match(g: Rewriter, value: str, captured: Captured) -> Iterator[Captured]:
        return (way for pattern in patterns for way in _match(pattern, g, value, captured))

    return _rooted(match, *map(_roots, patterns))


def scaled(inner: Pattern, by: float | None = None, plus: float = 0.0) -> Pattern:
    """`by` · (inner + `plus`), spelt with any number of `Power` nodes.

    Without `by` any factor fits, and the capture `factor` is the product of all such.
    """

    def match(g: Rewriter, value: str, captured: Captured) -> Iterator[Captured]:
        scale, shift = 1.0, 0.0
        while True:
            if near(shift, scale * plus) and (by is None or near(scale, by)):
                factor = {"factor": captured.get("factor", 1.0) * scale} if by is None else {}
                yield from _match(inner, g, value, captured | factor)
            if not isinstance(op := g.op(value), Power) or op.power != 1:
                return
            scale, shift = scale * op.scale, shift + scale * op.shift
            (value,) = g.nodes[value].inputs

    return _rooted(match, Power, _roots(inner))


def near(found: float, constant: float) -> bool:
    """Programs spell their constants to five digits or more."""
    return isclose(found, constant, rel_tol=2e-5)
