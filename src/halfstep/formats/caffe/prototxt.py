"""Reads a net or a solver, with its weights, as one model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath, read_text
from halfstep.formats.caffe import data_layers, ssd
from halfstep.formats.caffe.caffemodel import Layers, matched, read_caffemodel
from halfstep.formats.caffe.digits import with_job_files
from halfstep.formats.caffe.net import Hints, Net, UnknownSizeError, build_net
from halfstep.formats.caffe.net_text import State, layers_of
from halfstep.formats.caffe.precision import read_type
from halfstep.formats.caffe.solver import (
    MissingNetError,
    NetUse,
    named_weights,
    testing_net,
    training_net,
    with_solver,
)
from halfstep.formats.caffe.text import Text, read_prototxt
from halfstep.formats.model import Model, ReadOptions, Weights
from halfstep.formats.paths import suffix_of
from halfstep.formats.size_limits import check_size_limits
from halfstep.ir.arithmetic import CountedBatchNorm
from halfstep.ir.graph import Shape, describe

_PROTOTXT = {".prototxt", ".pbtxt", ".proto", ".protxt"}
_NEVER_PROTOTXT = {".cfg", ".safetensors", ".weights", ".caffemodel", ".yaml"}
_PROTOTXT_FIELD = re.compile(r"^[^#\n]*?\b(?:layers?[ \t]*:?\s*\{|base_lr[ \t]*:)", re.MULTILINE)
_USUAL_SIDES = (28, 32, 48, 64, 96, 112, 128, 224, 227, 256, 299, 300, 512)


def is_prototxt(path: StrPath) -> bool:
    """By its name or, for a name such as `deploy.pt` or `net.txt`, by what it says."""
    if (suffix := suffix_of(path)) not in _NEVER_PROTOTXT:
        with suppress(HalfstepError):
            return suffix in _PROTOTXT or bool(_PROTOTXT_FIELD.search(read_text(path)))
    return False


def read_model(path: StrPath, options: ReadOptions) -> Model:
    """With its caffemodels, since their blobs settle what the text leaves open."""
    text, like = read_prototxt(path), options.like
    files = _named_in(text) if options.named_weights else []
    files = [options.weights] if options.weights else files
    layers = {name: blobs for file in files for name, blobs in read_caffemodel(file).items()}
    hints = Hints(
        blob_counts={layer.name: len(layer.tensors) for layer in like.layout} if like else {},
        sample=options.sample or (next(iter(like.graph.inputs.values())) if like else None),
    )
    definition = _model_of(text, layers, hints).definition
    # A net that Halfstep trained on its images as written takes no mean from beside it.
    if not like or like.preprocessing != definition.preprocessing:
        definition = with_job_files(definition, Path(path))
    if not files:
        return Model(definition)
    source = ", ".join(map(str, files))
    return Model(definition, matched(layers, definition, source, options.any_classes), source)


def read_weights(path: StrPath, model: Model, any_classes: bool) -> Weights:
    return matched(read_caffemodel(path), model.definition, path, any_classes)


def solver_weights(path: StrPath) -> list[StrPath]:
    return _named_in(read_prototxt(path))


def _named_in(text: Text) -> list[StrPath]:
    return list(named_weights(text)) if is_solver(text) else []


def is_solver(text: Text) -> bool:
    return text.message.DESCRIPTOR.name == "Solver"


def _model_of(text: Text, weights: Layers, hints: Hints) -> Net:
    """A solver's training net, or a net in the TEST phase if it has an input there."""
    if is_solver(text):
        return _with_stored_statistics(solver_net(text, weights, hints))
    state = State().merged(text.message.state)
    sources = ("Input", *data_layers.TYPES)
    if not any(layer.message.type in sources for layer in layers_of(text, state)):
        state = replace(state, phase="TRAIN")
    net = net_of(NetUse(text, state), weights, hints)
    trains = state.phase == "TRAIN" or net.definition.recipe.training_feed
    return _with_stored_statistics(net) if trains else net


def _with_stored_statistics(net: Net) -> Net:
    """A training net's `use_global_stats: false` is about training, and the model also predicts."""
    graph = net.definition.graph
    norms = {x.name: x.op for x in graph.nodes if isinstance(x.op, CountedBatchNorm)}
    stored = {name: replace(op, statistics=None) for name, op in norms.items() if op.mixes_samples}
    return replace(net, definition=replace(net.definition, graph=graph.with_ops(stored)))


def net_of(use: NetUse, weights: Layers, hints: Hints) -> Net:
    return _completed(_built(use, weights, hints), use, use, None)


def solver_net(
    solver: Text,
    weights: Layers,
    hints: Hints,
    stages: State | None = None,
    test: int | None = None,
) -> Net:
    """The training net, or test net number `test`. `stages` adds to the solver's states."""

    def staged(use: NetUse) -> NetUse:
        if stages is None:
            return use
        level, joined = stages.level or use.state.level, use.state.stages | stages.stages
        return replace(use, state=replace(use.state, level=level, stages=joined))

    training = testing = staged(training_net(solver))
    if solver.message.test_iter:
        try:
            testing = testing_net(solver, test or 0)
        except MissingNetError as error:
            warn(f"{error} Going on without it.")
    half = read_type(solver, "solver_data_type") == "fp16"
    nets = training.text, testing.text
    hints = replace(hints, predicts=True, half_solver=half, other_nets=nets)
    net = _built(training if test is None else testing, weights, hints)
    definition = replace(net.definition, recipe=with_solver(net.definition.recipe, solver))
    return _completed(replace(net, definition=definition), training, testing, solver)


def _completed(net: Net, training: NetUse, testing: NetUse, solver: Text | None) -> Net:
    """Adds what the data layers of both phases say, whichever phase was built."""
    train = _data_layer(training, "TRAIN" if solver is None else training.state.phase)
    test = _data_layer(testing, testing.state.phase) if testing.state.phase == "TEST" else None
    definition, recipe = net.definition, net.definition.recipe
    if train:
        recipe = replace(recipe, training_feed=train.feed, augmentation=train.augmentation)
        recipe = recipe if solver else replace(recipe, batch=train.feed.batch)
    if test:
        recipe = replace(recipe, test_feed=test.feed)
    if train and test and net.definition.preprocessing == train.preprocessing:
        # The levels must stay those that are trained on. How an image is fitted need not.
        fitted = {name: getattr(test.preprocessing, name) for name in ("fit", "canvas")}
        if train.shape == test.shape and not train.preprocessing.mean_image:
            definition = replace(definition, preprocessing=replace(train.preprocessing, **fitted))
    blocks = [*layers_of(training.text), *layers_of(testing.text)]
    definition = ssd.complete(replace(definition, recipe=recipe), blocks, solver)
    check_size_limits(definition, (solver or training.text).path)
    return replace(net, definition=definition)


def _data_layer(use: NetUse, phase: str) -> data_layers.DataLayer | None:
    layers = layers_of(use.text, replace(use.state, phase=phase))
    fed = [layer for layer in layers if layer.message.type in data_layers.TYPES]
    if not fed:
        return None
    first, unread = data_layers.read_data_layer(fed[0]), [each.message.name for each in fed[1:]]
    return replace(first, feed=replace(first.feed, unread=tuple(unread)))


def _built(use: NetUse, weights: Layers, hints: Hints) -> Net:
    if weights:
        hints = replace(hints, blob_counts={name: len(blobs) for name, blobs in weights.items()})
    try:
        return build_net(use.text, use.state, hints)
    except UnknownSizeError as unknown:
        problem = str(unknown)
    guesses = list(_guesses(weights))
    for sample in guesses:
        with suppress(HalfstepError):
            net = build_net(use.text, use.state, replace(hints, sample=sample))
            if weights:
                matched(weights, net.definition, "")
            verdict = ", which fits the weights"
            break
    else:  # Something else is wrong, which a size that is large enough brings to light.
        sample, verdict = max(guesses), ", though the weights fit no usual size"
        net = build_net(use.text, use.state, replace(hints, sample=sample))
    warn(f"{problem}, which is missing. Assuming {describe(sample)}{verdict if weights else ''}.")
    return net


def _guesses(weights: Layers) -> Iterator[Shape]:
    filters = (blobs[0].tensor for blobs in weights.values() if blobs[0].tensor.ndim == 4)
    channels = next((each.shape[1] for each in filters if each.shape[1] <= 4), 3)
    # Weights fit a net without inner products at any size, so the commonest comes first.
    sides: Sequence[int] = (224, *_USUAL_SIDES) if weights else _USUAL_SIDES[1:]
    return ((channels, side, side) for side in sides)
