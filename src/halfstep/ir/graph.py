"""Nodes and the graph that orders them."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Literal

from halfstep import limits
from halfstep.errors import HalfstepError

Shape = tuple[int, ...]
"""One sample's shape, without the batch axis: (channels, height, width) for a feature map."""


def describe(shape: Shape) -> str:
    return "x".join(map(str, shape))


class ShapeError(HalfstepError):
    """An operation cannot take its inputs. `node` lets a file reader add the line."""

    def __init__(self, problem: str, node: str | None = None) -> None:
        super().__init__(problem if node is None else f"layer {node}: {problem}")
        self.problem = problem
        self.node = node


Int8 = Literal["weights", "rescale", "select"]
"""How an operation runs on 8-bit integers: with quantised weights; without weights, giving values
of a new scale; or only picking among its input's values, which keep their scale."""


class Op(ABC):
    """What a node computes, and all that passes and back ends need to know about it.

    Subclasses are frozen dataclasses of plain values.
    """

    @property
    def kind(self) -> str:
        """What policy rules, stored plans and `inspect` call it."""
        return type(self).__name__

    @abstractmethod
    def shape(self, inputs: Sequence[Shape]) -> Shape:
        """The output's shape. Raises `ShapeError` for inputs that do not fit."""

    def tensors(self, inputs: Sequence[Shape]) -> dict[str, Shape]:
        """The stored tensors, under the names that they have in the layer's `state_dict`."""
        return {}

    def macs(self, inputs: Sequence[Shape]) -> int:
        """Multiply-adds for one sample."""
        return 0

    def int8(self, inputs: Sequence[Shape]) -> Int8 | None:
        """None if runtimes have no integer kernel for it."""
        return "select" if self.passes_through else None

    @property
    def fp32_output(self) -> bool:
        """Whether its result stays FP32 under any policy: probabilities, losses and positions."""
        return False

    @property
    def fp32_math(self) -> bool:
        """Whether it has to compute in FP32, as squares and exponentials overflow FP16."""
        return self.fp32_output

    @property
    def passes_through(self) -> bool:
        """Whether it returns its input in eval mode."""
        return False

    @property
    def channelwise(self) -> bool:
        """Whether each channel comes from that of its one input alone.

        Activations apart, a positive factor on the input's channel is one on the output's.
        """
        return self.passes_through

    @property
    def mixes_samples(self) -> bool:
        """Whether a sample's result may depend on the others in its batch, or on their number."""
        return False


def checked_shape(op: Op, inputs: Sequence[Shape]) -> Shape:
    """`op.shape`, if the layer is within the limits."""
    _check(limits.CONNECTIONS, len(inputs), "it")
    shape = op.shape(inputs)
    check_values(shape, "output")
    for name, tensor in op.tensors(inputs).items():
        check_values(tensor, name.rpartition(".")[2])
    return shape


def check_values(shape: Shape, what: str) -> None:
    if prod(shape) > limits.TENSOR.most:
        _check(limits.TENSOR, prod(shape), f"its {describe(shape):.80} {what}")


def _check(limit: limits.Limit, found: int, what: str) -> None:
    if found > limit.most:
        raise ShapeError(limit.problem(found, what))


@dataclass(frozen=True)
class Node:
    name: str
    op: Op
    inputs: tuple[str, ...]
    shares: str | None = None
    """The earlier node whose tensors this one uses."""


@dataclass(frozen=True)
class Graph:
    """Nodes in running order. Building one checks its names, shapes and sizes."""

    inputs: Mapping[str, Shape]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    """What calling the network returns: the raw input of each head, else the last values."""
    ties: Mapping[str, str] = field(default_factory=dict)
    """Single tensors, as `node.tensor`, that are another one under a second name."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The node behind each name, if the model names its values apart from its layers."""

    def __post_init__(self) -> None:
        _check(limits.LAYERS, len(self.nodes), "the network")
        for shape in self.inputs.values():
            check_values(shape, "input")
        known = set(self.inputs)
        for node in self.nodes:
            if node.name in known:
                raise ShapeError("its name is already taken. Rename one of the two.", node.name)
            for source in (*node.inputs, *filter(None, [node.shares])):
                if source not in known:
                    raise ShapeError(f"it uses {source!r}, which does not precede it.", node.name)
            known.add(node.name)
        for name in self.outputs:
            if name not in known:
                raise ShapeError(f"the output {name!r} is not a layer of the network.")
        for name in self.aliases.values():
            if name not in known:
                raise ShapeError(f"the value {name!r} is not a layer of the network.")
        used, tied = self._used_tensors, self.tied()
        stored = sum(prod(shape) for key, shape in used.items() if key not in tied)
        _check(limits.PARAMETERS, stored, "the network")
        for key, owner in tied.items():
            if key not in used or used[key] != used.get(owner):
                raise ShapeError(f"tensor {key} cannot be shared with {owner}.")

    def shapes(self, inputs: Mapping[str, Shape] | None = None) -> dict[str, Shape]:
        """The shape of every input and node, for the declared input sizes or for others."""
        other = inputs and inputs != self.inputs
        return self._inferred(inputs or {}) if other else dict(self._declared_shapes)

    @cached_property
    def _declared_shapes(self) -> dict[str, Shape]:
        return self._inferred(self.inputs)

    def _inferred(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        shapes = dict(inputs)
        for node in self.nodes:
            try:
                shapes[node.name] = checked_shape(node.op, [shapes[name] for name in node.inputs])
            except ShapeError as error:
                raise ShapeError(error.problem, node.name) from None
        return shapes

    def tensors(self) -> dict[str, Shape]:
        """Every stored tensor as `node.tensor`, in node order."""
        tied = self.tied()
        return {key: shape for key, shape in self._used_tensors.items() if key not in tied}

    def tied(self) -> dict[str, str]:
        """The stored tensor behind each one that a node uses but does not own."""
        tied = dict(self.ties)
        if owners := {node.name: node.shares for node in self.nodes if node.shares}:
            for key in self._used_tensors:
                node, _, name = key.partition(".")
                if node in owners:
                    owned = f"{owners[node]}.{name}"
                    tied[key] = tied.get(owned, owned)
        return tied

    def by_node(self, tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Each node's tensors under its own names for them, those that it shares included."""
        tied, found = self.tied(), {node.name: dict[str, Any]() for node in self.nodes}
        for key in self._used_tensors:
            node, _, name = key.partition(".")
            found[node][name] = tensors[tied.get(key, key)]
        return found

    @cached_property
    def _used_tensors(self) -> dict[str, Shape]:
        shapes = self.shapes()
        return {
            f"{node.name}.{name}": shape
            for node in self.nodes
            for name, shape in node.op.tensors([shapes[name] for name in node.inputs]).items()
        }

    def with_ops(self, ops: Mapping[str, Op]) -> "Graph":
        """With other operations in the nodes so named."""
        nodes = tuple(replace(node, op=ops.get(node.name, node.op)) for node in self.nodes)
        return replace(self, nodes=nodes)

    def needed_for(self, names: Iterable[str]) -> tuple[Node, ...]:
        """The nodes that `names` depend on, themselves included, in running order."""
        wanted = set(names)
        for node in reversed(self.nodes):
            if node.name in wanted:
                wanted.update(node.inputs)
        return tuple(node for node in self.nodes if node.name in wanted)

    def macs(self) -> dict[str, int]:
        """The multiply-adds for one sample, of the nodes that have any: the matrix products."""
        shapes = self.shapes()
        counts = {x.name: x.op.macs([shapes[name] for name in x.inputs]) for x in self.nodes}
        return {name: count for name, count in counts.items() if count}

    def last_of(self, names: Container[str]) -> set[str]:
        """Those of `names` from which a path leads to an output without passing another."""
        reached = set(self.outputs)
        for node in reversed(self.nodes):
            if node.name in reached and node.name not in names:
                reached.update(node.inputs)
        return {name for name in reached if name in names}

    def postprocessing(self, products: Iterable[str] | None = None) -> set[str]:
        """The nodes after the last matrix products, such as box decoding. They stay in FP32."""
        body = self.needed_for(self.macs() if products is None else products)
        return {node.name for node in self.nodes} - {node.name for node in body}

    def depending_on(self, names: Iterable[str]) -> tuple[Node, ...]:
        """The nodes that cannot be computed without the values `names`, in running order."""
        reached = set(names)
        for node in self.nodes:
            if reached.intersection(node.inputs):
                reached.add(node.name)
        return tuple(node for node in self.nodes if node.name in reached)
