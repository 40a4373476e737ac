"""A net's layers, wired up into a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from math import prod

from halfstep import limits
from halfstep.formats.caffe import (
    data_layers,
    loss_layers,
    map_layers,
    shape_layers,
    ssd,
    value_layers,
)
from halfstep.formats.caffe.data_layers import DataLayer
from halfstep.formats.caffe.layer import MANY, Converter, LayerBuilder, Value
from halfstep.formats.caffe.net_text import State, check_supported, layers_of
from halfstep.formats.caffe.parameters import read_parameters
from halfstep.formats.caffe.precision import read_policy
from halfstep.formats.caffe.text import Text
from halfstep.formats.model import Definition
from halfstep.ir.arithmetic import Detach
from halfstep.ir.graph import Graph, Node, Shape, ShapeError, describe
from halfstep.ir.heads import Head
from halfstep.ir.losses import Criterion, CrossEntropy
from halfstep.recipe import Initialization, Recipe, Solver

CONVERTERS: dict[str, Converter] = {
    **map_layers.CONVERTERS,
    **value_layers.CONVERTERS,
    **shape_layers.CONVERTERS,
    **loss_layers.CONVERTERS,
    **ssd.CONVERTERS,
}
SUPPORTED = ("Input", *data_layers.TYPES, *CONVERTERS)

_USUAL_SOLVER = Solver(momentum=0.9, decay=0.0005)
"""For a net that comes without one. No other update rule obeys `lr_mult` and `decay_mult`."""


@dataclass(frozen=True)
class Net:
    definition: Definition
    results: Mapping[str, str]
    """The node of each blob that no layer reads, in name order: what Caffe reports."""
    batches: Mapping[str, int]
    """The first axis of each input."""
    layers: tuple[tuple[str, tuple[str, ...]], ...]
    """Each layer that computes something, and its nodes."""


class UnknownSizeError(Exception):
    """Only a data layer's missing data could tell how large the input is."""

    def __init__(self, layer: LayerBuilder, source: str) -> None:
        super().__init__(f"{layer.where()}: the size of its images depends on {source}")


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What is known from outside the net's text."""

    blob_counts: Mapping[str, int] = field(default_factory=dict)
    """Of the layers in the weights."""
    sample: Shape | None = None
    """An image's shape, for a data layer that cannot tell."""
    predicts: bool = False
    """Whether the outputs are what the losses judge, even if the inputs are Input layers."""
    half_solver: bool = False
    other_nets: tuple[Text, ...] = ()
    """Of the same solver."""


def build_net(net: Text, state: State, hints: Hints) -> Net:
    for text in (net, *hints.other_nets):
        if text.unknown_field:
            check_supported(layers_of(text), SUPPORTED)
            raise text.unknown_field
    if not layers_of(net):
        net.fail("it has no layers. Give the prototxt of a net or a solver.")
    blocks = layers_of(net, state)
    others = (layer for text in (net, *hints.other_nets) for layer in layers_of(text))
    check_supported(blocks, SUPPORTED, others)
    wiring = _Wiring(state.phase, hints)
    for block in blocks:
        wiring.add(block)
    if not any(layer.nodes for layer in wiring.layers):
        net.fail(f"the net computes nothing in the {state.phase} phase. Check its layers' rules.")

    results = {blob: wiring.blobs[blob].node for blob in sorted(wiring.unread)}
    judged = wiring.predictions() if wiring.data or hints.predicts else ()
    nodes = ssd.join_heads([node for layer in wiring.layers for node in layer.nodes])
    heads = [name for n in nodes if isinstance(n.op, Head) for name in n.op.raw_inputs(n)]
    computed = {node.name for node in nodes}
    results = {blob: name for blob, name in results.items() if name in computed}
    outputs = tuple(dict.fromkeys(heads)) or judged or tuple(results.values()) or (nodes[-1].name,)

    read = {name for node in nodes for name in node.inputs}
    inputs = {name: shape for name, shape in wiring.inputs.items() if name in read}
    parameters = read_parameters(wiring.layers)
    samples = {name: shape[1:] for name, shape in inputs.items()}
    aliases = {blob: each.node for blob, each in wiring.blobs.items() if each.node in computed}
    try:
        graph = Graph(samples, tuple(nodes), outputs, parameters.ties, aliases)
    except ShapeError as error:
        net.fail(str(error))
    first = wiring.data[0] if wiring.data else None
    recipe = Recipe(
        batch=next(iter(inputs.values()))[0],
        initialization=Initialization(fillers=parameters.fillers),
        solver=_USUAL_SOLVER,
        multipliers=parameters.multipliers,
        losses=wiring.losses,
    )
    definition = Definition(
        graph,
        first.preprocessing if first else wiring.preprocessing,
        recipe,
        policy=read_policy(net, wiring.layers, graph, hints.half_solver),
        layout=parameters.layout,
    )
    batches = {name: shape[0] for name, shape in inputs.items()}
    layers = [(each.spec.name, tuple(n.name for n in each.nodes)) for each in wiring.layers]
    return Net(definition, results, batches, tuple(each for each in layers if each[1]))


class _Wiring:
    """Follows the blobs from layer to layer."""

    def __init__(self, phase: str, hints: Hints) -> None:
        self.layers: list[LayerBuilder] = []
        self.blobs: dict[str, Value] = {}
        self.unread: set[str] = set()
        self.inputs: dict[str, Shape] = {}
        """With the batch axis."""
        self.losses: dict[str, float] = {}
        self.data: list[DataLayer] = []
        self.preprocessing = data_layers.DEPLOY
        self._phase, self._hints = phase, hints
        self._taken: set[str] = set()

    def add(self, block: Text) -> None:
        spec = block.message
        layer = LayerBuilder(
            block, self._phase, [], self._taken, self._hints.blob_counts.get(spec.name)
        )
        limits.CONNECTIONS.check(max(len(spec.bottom), len(spec.top)), layer.where())
        layer.bottoms = [self._bottom(layer, index) for index in range(len(spec.bottom))]
        self._check_tops(layer)
        if converter := CONVERTERS.get(spec.type):
            layer.expect(converter.bottoms, converter.tops, converter.takes_maps)
            made = converter.add_nodes(layer)
            tops = [made] if isinstance(made, Value) else list(made)
        else:
            shapes = self._declared(layer) if spec.type == "Input" else self._fed(layer)
            tops = [self._input(layer, *each) for each in zip(spec.top, shapes, strict=False)]
        self.layers.append(layer)
        self._weigh(layer, tops)
        self.unread.difference_update(spec.bottom)
        for blob, value in zip(spec.top, tops, strict=False):
            self.blobs[blob] = value
            self.unread.add(blob)

    def predictions(self) -> tuple[str, ...]:
        """What the main loss judges, as probabilities where that is class scores."""
        found = [
            (self.losses.get(node.name, 0), index, node, layer)
            for index, layer in enumerate(self.layers)
            for node in layer.nodes
            if isinstance(node.op, Criterion)
        ]
        if not found:
            return ()
        *_, node, layer = max(found, key=lambda each: each[:2])
        scores = layer.bottoms[0]
        if not isinstance(node.op, CrossEntropy):
            return (scores.node,)
        return (value_layers.softmax_of(layer, scores, node.op.axis).node,)

    def _bottom(self, layer: LayerBuilder, index: int) -> Value:
        spec = layer.spec
        if (blob := spec.bottom[index]) not in self.blobs:
            close = get_close_matches(blob, self.blobs, n=1)
            layer.fail(
                f"no layer before it has the top {blob!r} in the {self._phase} phase. "
                + (f"Did you mean {close[0]!r}?" if close else "Check the name and the rules."),
                "bottom",
            )
        if spec.propagate_down and len(spec.propagate_down) != len(spec.bottom):
            layer.fail("give one propagate_down for each bottom, or none.", "propagate_down")
        value = self.blobs[blob]
        blocked = spec.propagate_down and not spec.propagate_down[index]
        if not blocked or value.node in self.inputs or spec.type in ssd.CONVERTERS:
            return value
        name = layer.claim(f"{spec.name}/detach")
        layer.nodes.append(Node(name, Detach(), (value.node,)))
        return replace(value, node=name)

    def _check_tops(self, layer: LayerBuilder) -> None:
        spec = layer.spec
        for index, blob in enumerate(spec.top):
            in_place = spec.bottom[index : index + 1] == [blob]
            if (blob in self.blobs and not in_place) or blob in spec.top[:index]:
                layer.fail(f"an earlier layer has the top {blob!r} too. Rename one.", "top")

    def _declared(self, layer: LayerBuilder) -> list[Shape]:
        layer.expect(bottoms=0, tops=MANY)
        shapes = [tuple(shape.dim) for shape in layer.spec.input_param.shape]
        if len(shapes) not in (1, len(layer.spec.top)):
            layer.fail("give it one shape, or one for each top.", "input_param")
        if layer.spec.HasField("transform_param") and not self.inputs:
            self.preprocessing = data_layers.read_transform(layer.text)
        return shapes * (len(layer.spec.top) // len(shapes))

    def _fed(self, layer: LayerBuilder) -> list[Shape]:
        layer.expect(bottoms=0, tops=range(1, 3))
        data = data_layers.read_data_layer(layer.text)
        if (shape := data.shape or self._hints.sample) is None:
            raise UnknownSizeError(layer, data.feed.source)
        self.data.append(data)
        labels = (1, 1, 1, 8) if layer.spec.type == "AnnotatedData" else (data.feed.batch,)
        return [(data.feed.batch, *shape), labels]

    def _input(self, layer: LayerBuilder, blob: str, shape: Shape) -> Value:
        if min(shape, default=0) < 1:
            layer.fail(
                f"the shape of {blob!r} is {describe(shape) or 'empty'}. Give sizes above 0."
            )
        what = f"its {describe(shape):.80} top"
        limits.TENSOR.check(prod(shape[1:]), layer.where(), f"one sample of {what}")
        limits.BATCH.check(prod(shape), layer.where(), what)
        name = blob if blob not in self._taken else layer.claim(blob)
        self._taken.add(name)
        self.inputs[name] = shape
        return Value(name, shape)

    def _weigh(self, layer: LayerBuilder, tops: list[Value]) -> None:
        weights = list(layer.spec.loss_weight)
        if weights and len(weights) != max(len(layer.spec.top), 1):
            layer.fail("give one loss_weight for each top, or none.", "loss_weight")
        if layer.spec.type in ssd.CONVERTERS and layer.spec.type.endswith("Loss"):
            return  # A head holds its own weight.
        if not weights and layer.spec.type.endswith("Loss"):
            weights = [1.0]
        for value, weight in zip(tops, weights, strict=False):
            if weight:
                self.losses[value.node] = self.losses.get(value.node, 0) + weight
