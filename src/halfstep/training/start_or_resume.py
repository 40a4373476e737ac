"""The settings of `halfstep train`, and the network and data sets of a new or a resumed run."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from halfstep.data.class_mapping import remap_classes
from halfstep.data.holdout import find_again, hold_out
from halfstep.data.images import DEFAULT_BUDGET
from halfstep.data.model_names import read_named
from halfstep.data.samples import DataSet
from halfstep.data.sampling import iterations_for
from halfstep.data.sources import Divide, open_for_training
from halfstep.errors import HalfstepError, HalfstepWarning, warn
from halfstep.formats.caffe.data_layers import DEPLOY
from halfstep.formats.model import Definition, Weights
from halfstep.formats.reading import read_without_weights
from halfstep.ir.classes import class_count, with_classes
from halfstep.network.network import Network
from halfstep.presets.models import DEFAULT_BACKBONE, PRESETS, preset_for
from halfstep.recipe import Recipe
from halfstep.tasks.task import check_task
from halfstep.training.checkpoint import Checkpoint
from halfstep.training.datasets import open_own_data, sample_shape, with_bit_depth_of
from halfstep.training.schedule import SHORTEST_SCHEDULE
from halfstep.training.warmup import init_detection_heads

_LENGTHS = ("epochs", "iterations", "minutes")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """None leaves a setting to the model, or to a rule of thumb."""

    model: str
    data: str | None = None
    weights: str | None = None
    backbone: str | None = None
    names: tuple[str, ...] | None = None
    precision: str | None = None
    bit_depth: int | None = None
    seed: int = 0
    holdout: bool = True
    epochs: int | None = None
    iterations: int | None = None
    minutes: float | None = None
    batch: int | None = None
    subdivisions: int | None = None
    rate: float | None = None
    evaluate_every: int | None = None
    checkpoint_every: int | None = None
    save_precision: str = "fp32"
    cache_mb: int = DEFAULT_BUDGET >> 20
    compress: str = "auto"
    compress_clip: float | None = None
    error_feedback: bool = False
    bucket_mb: float | None = None

    def __post_init__(self) -> None:
        if len(given := [name for name in _LENGTHS if getattr(self, name) is not None]) > 1:
            raise HalfstepError(f"found both --{given[0]} and --{given[1]}. Give one of them.")
        if self.model in PRESETS and not (self.weights or self.backbone):
            object.__setattr__(self, "backbone", DEFAULT_BACKBONE)  # For the run's record.
        if self.model in PRESETS and self.data is None:
            raise HalfstepError(f"a {self.model} needs DATA to train on. Give a data set.")
        if self.backbone is not None and self.model not in PRESETS:
            raise HalfstepError(
                f"--backbone is for `detector` and `classifier`, and {self.model} has its own "
                "layers. Leave it out."
            )
        numbers = {
            "lr": self.rate,
            "minutes": self.minutes,
            "compress-clip": self.compress_clip,
            "bucket-mb": self.bucket_mb,
        }
        for flag, number in numbers.items():
            if number is not None and not 0 < number < math.inf:
                raise HalfstepError(f"--{flag} is {number}. Give a number above 0.")

    @classmethod
    def resuming(cls, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The request that a checkpoint recorded, with the settings that are given anew."""
        if given.get("seed", earlier["seed"]) != earlier["seed"]:
            raise HalfstepError(
                f"--seed is {given['seed']}, but the run was started with {earlier['seed']}. "
                "Leave it out, or start a new run with the checkpoint as --weights."
            )
        if given.keys() & _LENGTHS:
            earlier = {**earlier, **dict.fromkeys(_LENGTHS)}
        if _other_path(given, earlier, "data"):
            before = earlier["data"] or "the model's own data"
            warn(f"{given['data']}: the run trained on {before} so far, and goes on with this one.")
        start = {key: earlier.get(key) for key in ("weights", "backbone")}
        for key in (key for key in start if _other_path(given, start, key)):
            warn(
                f"{given[key]}: it is not used, because a resumed run takes its weights from "
                "its checkpoint. To start from this file, leave out --resume and give a new --out."
            )
        holdout = earlier.get("holdout", False)
        if given.get("holdout", holdout) != holdout:
            warn("a resumed run keeps its split, so --holdout and --no-holdout have no effect.")
        return cls(**{**earlier, **given, **start, "holdout": holdout})

    def recipe(self, written: Recipe) -> Recipe:
        """The model's recipe with the batch and the rate that were asked for."""
        batch = self.batch or written.batch
        subdivisions = self.subdivisions or written.subdivisions
        if self.batch and not self.subdivisions:
            # The fewest equal passes that are no larger than those the model was written for.
            largest = written.batch // written.subdivisions if written.subdivisions > 1 else batch
            subdivisions = next(
                n for n in range(1, batch + 1) if batch % n == 0 and batch <= n * largest
            )
        if batch % subdivisions:
            raise HalfstepError(
                f"--subdivisions {subdivisions} does not divide the batch of {batch} images. "
                "Change one of the two."
            )
        schedule = replace(written.schedule, rate=self.rate or written.schedule.rate)
        return replace(written, batch=batch, subdivisions=subdivisions, schedule=schedule)

    def length(self, recipe: Recipe, images: int) -> int:
        """In iterations, for a training set of `images`. With `minutes` it is a first guess."""
        if self.minutes:
            return recipe.iterations or SHORTEST_SCHEDULE
        if self.epochs is not None:
            return iterations_for(self.epochs, images, recipe.batch)
        if not (length := self.iterations or recipe.iterations):
            raise HalfstepError(
                f"{self.model}: it does not say how long to train. Give --epochs or --iterations."
            )
        return length


def _other_path(given: Mapping[str, Any], earlier: Mapping[str, Any], key: str) -> bool:
    now, before = given.get(key), earlier[key]
    return now is not None and not (before and os.path.realpath(now) == os.path.realpath(before))


def open_data(
    settings: TrainOptions, names: Sequence[str] | None, saved: Definition | None = None
) -> tuple[DataSet, DataSet]:
    """The images of DATA to train and to score on. `saved` is the model of a resumed run."""
    assert settings.data is not None
    return open_for_training(settings.data, names, _divider(settings, saved))


def _divider(settings: TrainOptions, saved: Definition | None) -> Divide:
    def divide(dataset: DataSet) -> tuple[DataSet, DataSet] | None:
        if not settings.holdout or (saved and not saved.holdout):
            return None
        recorded = find_again(dataset, saved.holdout if saved else ())
        return recorded or hold_out(dataset, settings.data or settings.model)

    return divide


def new_run(settings: TrainOptions) -> tuple[Network, DataSet, DataSet]:
    """The network, with its schedule at the beginning, and the images to train and score on."""
    if settings.data is None:
        written, weights = read_named(settings.model, settings.weights, settings.names)
        training, held_out = open_own_data(written, settings.model, _divider(settings, None))
        check_task(written.graph, training)
    else:
        written, weights, training, held_out = _fitted_to_data(settings, settings.data)
    if written.preprocessing == DEPLOY and not (
        written.recipe.training_feed or written.recipe.test_feed
    ):
        warn(
            f"{settings.model}: it does not say how its images are prepared, so it trains on BGR "
            "levels from 0 to 255. For a mean or a scale, give its Input layer a transform_param."
        )
    written = with_bit_depth_of(written, (training, held_out), settings.bit_depth)
    torch.manual_seed(settings.seed)
    recipe = settings.recipe(written.recipe)
    written = replace(written, names=training.names, recipe=recipe, holdout=held_out.digests)
    network = Network(written, weights)
    network.seen = 0
    init_detection_heads(network)
    if network.definition.recipe.batch == 1 and settings.batch is None:
        warn(f"{settings.model}: its batch is one image, which is meant for testing. Give --batch.")
    return network, training, held_out


def _fitted_to_data(
    settings: TrainOptions, data: str
) -> tuple[Definition, Weights | None, DataSet, DataSet]:
    # A mistake in the model shows before the data is read. The second reading repeats the warnings.
    with warnings.catch_warnings(action="ignore", category=HalfstepWarning):
        written = None if settings.model in PRESETS else read_without_weights(settings.model)
    training, held_out = open_data(settings, settings.names)
    weights: Weights | None
    if written is None:
        start = settings.backbone, settings.weights
        written, weights = preset_for(settings.model, training, *start, settings.batch)
    else:
        check_task(written.graph, training)
        sample = sample_shape(training) if written.recipe.training_feed else None
        written, weights = read_named(
            settings.model, settings.weights, classes=len(training.names), sample=sample
        )
    if weights and settings.names is None and sorted(written.names) == sorted(training.names):
        # The weights already know these classes, perhaps in another order.
        training, held_out = (
            remap_classes(part, written.names, data) for part in (training, held_out)
        )
    return written, weights, training, held_out


def resumed_run(settings: TrainOptions, checkpoint: Checkpoint) -> tuple[Network, DataSet, DataSet]:
    """The model's file is read again, so that a corrected schedule takes effect."""
    saved = checkpoint.definition
    written = saved if settings.model in PRESETS else read_without_weights(settings.model, saved)
    if settings.data is None:
        named, divide = replace(written, names=saved.names), _divider(settings, saved)
        training, held_out = open_own_data(named, settings.model, divide)
    else:
        training, held_out = open_data(settings, saved.names, saved)
    check_task(saved.graph, training)
    if class_count(written.graph) != len(saved.names):
        written = replace(written, graph=with_classes(written.graph, len(saved.names)))
    written = written.with_bit_depth(settings.bit_depth or saved.preprocessing.bit_depth)
    recipe = settings.recipe(written.recipe)
    definition = replace(written, names=training.names, recipe=recipe, holdout=held_out.digests)
    check_resumable(definition, len(training), settings, checkpoint)
    network = Network(definition, checkpoint.weights)
    network.fresh = frozenset(checkpoint.state["fresh"])
    return network, training, held_out


def check_resumable(
    definition: Definition, images: int, settings: TrainOptions, checkpoint: Checkpoint
) -> None:
    """For a run that now has this model and so many training images."""
    _check_same_run(definition, checkpoint.definition, settings)
    if images != (before := checkpoint.state["images"]):
        source = settings.data or settings.model
        warn(f"{source}: it has {images} training images now, and had {before}.")
    last = settings.length(definition.recipe, images)
    if last < checkpoint.iteration and not settings.minutes:
        raise HalfstepError(
            f"the run is already at iteration {checkpoint.iteration}, past the {last} asked for. "
            "--iterations and --epochs count from the start of the run: give a larger number."
        )


def _check_same_run(now: Definition, saved: Definition, settings: TrainOptions) -> None:
    """The optimiser's state and the place in the data mean nothing under other essentials."""
    essentials: dict[str, Sequence[object]] = {
        "network": (now.graph, saved.graph),
        "batch size": (now.recipe.batch, saved.recipe.batch),
        "update rule": (now.recipe.update, saved.recipe.update),
        "solver type": [x.recipe.solver and x.recipe.solver.method for x in (now, saved)],
        "set of multipliers": (now.recipe.multipliers, saved.recipe.multipliers),
        "training of single layers": (now.recipe.layers, saved.recipe.layers),
    }
    for what, (new, old) in essentials.items():
        if new != old:
            raise HalfstepError(
                f"{settings.model}: the {what} is not the one that the run was started with. "
                "Put it back, or start a new run with the checkpoint as --weights."
            )
    same_depth = now.preprocessing.bit_depth == saved.preprocessing.bit_depth
    if (now.recipe, now.preprocessing) != (saved.recipe, saved.preprocessing) or not same_depth:
        warn(f"{settings.model}: the training settings have changed. The new ones apply from here.")
