"""Reads a module, for inputs of given shapes, into a graph and a tail that PyTorch runs."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from halfstep.formats.arrays import Array
from halfstep.formats.builder import Unsupported
from halfstep.formats.pytorch.assembly import Assembly
from halfstep.formats.pytorch.fragment import Fragment
from halfstep.formats.pytorch.origins import Origins
from halfstep.formats.pytorch.program import ExportError, export, tensors_in
from halfstep.ir.graph import Graph, Shape, ShapeError
from halfstep.ir.opaque import Opaque
from halfstep.ir.passes import PASSES, optimize
from halfstep.ir.rewriter import Pass
from halfstep.torch_compat import TreeSpec, tree_unflatten


@dataclass(frozen=True)
class Reading:
    """Read at a batch of 1, it is the module mapped over a batch of any size."""

    graph: Graph
    tensors: Mapping[str, Array]
    """On a CPU, most are views of the module's own."""
    layers: Mapping[str, tuple[str | None, ...]]
    """For each node, the modules whose work it does. None stands for code outside any layer."""
    results: Mapping[str, tuple[str, Shape]]
    """For some nodes, the module whose first result it holds, and that result's full shape."""
    calls: Mapping[str, str]
    """The node that does the work of each call, by the name that `torch.export` gives the call."""
    tail: Fragment
    """From the graph's outputs to the module's."""
    structure: TreeSpec

    @property
    def batch(self) -> int:
        return self.tail.batch

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> tuple[Tensor, ...]:
        """What the graph takes, given what the module does."""
        pairs = zip(tensors_in(args, kwargs), self.graph.inputs.values(), strict=True)
        return tuple((x if x.shape[1:] == y else x.reshape(-1, *y)).float() for x, y in pairs)

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """What the module returns, given what the graph does."""
        return tree_unflatten(self.tail(*outputs), self.structure)

    def using(self, layers: Mapping[str, Callable[[Tensor], Tensor]]) -> "Reading":
        """With `layers` in place of the modules so named that PyTorch runs."""
        bound = {
            node.name: replace(op, function=replace(op.function, layers=layers))
            for node in self.graph.nodes
            if isinstance(op := node.op, Opaque) and isinstance(op.function, Fragment)
        }
        tail = replace(self.tail, layers=layers)
        return replace(self, graph=self.graph.with_ops(bound), tail=tail)

    @property
    def body(self) -> Hashable:
        """Equal for the readings whose graphs differ in nothing but the sizes of their images."""
        tensors = tuple((key, id(array)) for key, array in self.tensors.items())
        inputs = tuple(x[:1] if len(x) == 3 else x for x in self.graph.inputs.values())
        return inputs, self.graph.nodes, self.graph.outputs, tensors, tuple(self.layers.items())


def read(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = {},
    layers: Collection[str] = (),
    *,
    batch: int | None = None,
    earlier: Iterable[Reading] = (),
    passes: Sequence[Pass] = PASSES,
) -> Reading:
    """`model` is in eval mode, and `layers` are the modules to tell apart. Raises `ExportError`.

    `batch` defaults to the first size of the inputs, or to 1 if they differ in it. Where one of
    the `earlier` readings has an equal tensor, the result shares it.
    """
    program, origins = export(model, args, kwargs), Origins(model, layers)
    sizes = {len(x) if x.dim() else 1 for x in tensors_in(args, kwargs)}
    try:
        assembly = Assembly(program, origins, batch or (sizes.pop() if len(sizes) == 1 else 1))
        tail, values = assembly.fragment(program.outputs), assembly.values
        new = optimize(*assembly.builder.finish([values[x].node for x in tail.inputs]), passes)
    except (Unsupported, ShapeError) as error:
        raise ExportError(str(error) or "an input is empty") from None
    work: dict[str, tuple[str | None, ...]] = {}
    for old, name in new.hosts.items():
        work[name] = (*work.get(name, ()), assembly.layers.get(old))
    results = {
        new.holders[x.node]: (name, x.shape)
        for name, call in origins.results(program).items()
        if (x := values.get(call)) and x.node in new.holders
    }
    others = [each.tensors for each in earlier]
    return Reading(
        new.graph,
        {key: _shared(x, (y[key] for y in others if key in y)) for key, x in new.tensors.items()},
        {node.name: work.get(node.name, (None,)) for node in new.graph.nodes},
        results,
        {call.name: new.hosts[x.node] for call, x in values.items() if x.node in new.hosts},
        tail,
        program.structure,
    )


def _shared(array: Array, candidates: Iterable[Array]) -> Array:
    for each in candidates:
        if each.__array_interface__ == array.__array_interface__ or np.array_equal(each, array):
            return each
    return array
