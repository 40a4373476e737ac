"""A model's files and the options for running it, from which the commands open it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from halfstep.console import note
from halfstep.data.holdout import recorded_beside
from halfstep.data.model_names import read_named
from halfstep.errors import HalfstepError
from halfstep.files import StrPath
from halfstep.formats.caffe.data_layers import DEPLOY, read_mean
from halfstep.formats.model import Definition, Weights
from halfstep.formats.onnx.reading.file import is_onnx
from halfstep.formats.random_weights import plausible_weights
from halfstep.policy import inference_policy
from halfstep.recipe import Preprocessing
from halfstep.runtime.images import ImageRunner
from halfstep.runtime.models import Opened, as_onnx, open_model
from halfstep.runtime.plans import suits_a_session
from halfstep.runtime.session import Session
from halfstep.tasks.pipeline import Runner

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ModelOptions:
    """The fields are the command line's options of the same names."""

    model: str
    weights: StrPath | None = None
    names: StrPath | Sequence[str] | None = None
    mean: str | None = None
    scale: str | None = None
    channel_order: Any = None
    bit_depth: int | None = None
    precision: str | None = None
    calibrate: str | None = None
    ranges: Any = None
    device: str | None = None
    threads: int | None = None
    seed: int = 0

    def select_device(self) -> "torch.device":
        from halfstep.devices import select_device

        return select_device(self.device, self.threads, self.seed)

    def read(self) -> tuple[Definition, Weights | None]:
        definition, weights = read_named(self.model, self.weights, self.names)
        if self.weights and not definition.holdout:
            definition = replace(definition, holdout=recorded_beside(self.weights))
        return definition, weights

    def in_session(self, precisions: Sequence[str] = ()) -> bool:
        """For an ONNX file or without PyTorch, unless something is asked that a session lacks."""
        asked = precisions or [self.precision or "auto"]
        return (
            (is_onnx(self.model) or find_spec("torch") is None)
            and not (self.calibrate or self.ranges)
            and self.device in (None, "cpu")
            and all(suits_a_session(inference_policy(x)) for x in asked)
        )

    def for_session(self) -> tuple[Opened, Weights | None]:
        """With random weights in place of any that it lacks, and the weights that it has."""
        if is_onnx(self.model):
            return open_model(self.model, self.weights, self.names), None
        definition, stored = self.read()
        tensors = stored.tensors if stored else {}
        if not tensors.keys() >= definition.graph.tensors().keys():
            tensors = plausible_weights(definition.graph, self.seed).tensors | tensors
        return Opened(as_onnx(definition, tensors, self.model), definition), stored

    def for_images(self, scoring: bool = False) -> tuple[Definition, Callable[[], Runner]]:
        """How it is fed and read, and a function that makes its engine."""
        if not self.in_session():
            from halfstep.commands.engines import compile_model

            device, (definition, weights) = self.select_device(), self.read()
            if is_onnx(self.model):
                _ = open_model(self.model).task  # Refuses one that has no metadata.
            definition = self.with_preprocessing(definition)
            return definition, partial(compile_model, self, definition, weights, device, scoring)
        opened = open_model(self.model, self.weights, self.names)
        model = Opened(opened.file, self.with_preprocessing(opened.task))
        session = partial(Session, model, precision=self.precision, threads=self.threads)
        return model.task, lambda: ImageRunner(session().run, model)

    def with_preprocessing(self, definition: Definition) -> Definition:
        """With the mean, scale, channel order and bit depth that were given."""
        mean, scale, order = self.mean, self.scale, self.channel_order
        settings = definition.with_bit_depth(self.bit_depth).preprocessing
        if settings == DEPLOY and not (mean or scale or order):
            note(
                "The net has no transform_param, so it gets BGR levels from 0 to 255. If it was "
                "trained on others, give --mean, --scale or --channel-order."
            )
        if definition.traced and settings == Preprocessing() and not (mean or scale or order):
            note(
                "The model does not say how its images are prepared, so it gets RGB from 0 to 1. "
                "If it was trained on others, give --mean, --scale or --channel-order."
            )
        if mean is not None and os.path.isfile(mean):
            settings = replace(settings, mean=(), mean_image=read_mean(mean))
        elif mean is not None:
            levels = tuple(_number("--mean", word) for word in mean.split(","))
            settings = replace(settings, mean=levels, mean_image=None)
        if scale is not None:
            settings = replace(settings, scale=_number("--scale", scale))
            if not settings.scale:
                raise HalfstepError("--scale is 0, which leaves nothing of an image. Correct it.")
        return replace(definition, preprocessing=replace(settings, order=order or settings.order))


def _number(option: str, word: str) -> float:
    try:
        top, _, bottom = word.partition("/")
        if math.isfinite(value := float(top) / float(bottom or 1)):
            return value
    except (ValueError, ZeroDivisionError):
        pass
    wanted = (
        "numbers such as 104,117,123, or an existing file" if option == "--mean" else "a number"
    )
    raise HalfstepError(f"{option} has {word!r}. Give {wanted}.")
