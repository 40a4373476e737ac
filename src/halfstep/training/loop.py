"""The training loop, for every format and every command."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from halfstep.data.cache import DEFAULT_BUDGET
from halfstep.data.loader import Batch, Loader
from halfstep.data.samples import DataSet, DetectionSet
from halfstep.errors import HalfstepError
from halfstep.graph.graph import Graph
from halfstep.graph.heads import heads_of
from halfstep.graph.ops import describe
from halfstep.training.interruption import Interrupted, StopRequest, deferred_signals
from halfstep.training.learner import Learner, Lesson
from halfstep.training.memory import is_out_of_memory


@dataclass(frozen=True)
class Step:
    iteration: int
    """Counted from 1."""
    lesson: Lesson
    seconds: float
    waited: float
    """The part of `seconds` spent waiting for the batch."""
    batch: Batch = field(repr=False)


def check_task(graph: Graph, dataset: DataSet) -> None:
    name, shape = next(iter(graph.inputs.items()))
    if len(shape) != 3:
        raise HalfstepError(
            f"the model's input {name!r} takes {describe(shape) or 1} values a sample, and a data "
            "set gives images. Give it channels, a height and a width, or feed it from Python."
        )
    detects = bool(heads_of(graph))
    if detects != isinstance(dataset, DetectionSet):
        model, labels = ("detector", "a class") if detects else ("classifier", "boxes")
        raise HalfstepError(
            f"the model is a {model}, but the data set gives each image {labels}. "
            f"Use a data set made for a {model}."
        )


@contextmanager
def training(
    learner: Learner, dataset: DataSet, last: int, cache_bytes: int = DEFAULT_BUDGET
) -> Iterator[Iterator[Step]]:
    """The steps from where the learner stands up to iteration `last`, each made when asked for.

    Between two steps the learner may be saved or evaluated. That is also where Ctrl-C and SIGTERM
    take effect, as `Interrupted`, and they are held off until the block has dealt with it.
    """
    definition, recipe = learner.network.definition, learner.recipe
    check_task(definition.graph, dataset)
    channels, height, width = next(iter(definition.graph.inputs.values()))
    loader = Loader(
        dataset,
        (channels, height, width),
        recipe.batch,
        augmentation=recipe.augmentation,
        preprocessing=definition.preprocessing,
        seed=learner.seed,
        iterations=recipe.iterations,
        pin_memory=learner.device.type == "cuda",
        cache_bytes=cache_bytes,
    )
    with deferred_signals() as stop, loader.stream(learner.iteration, last) as batches:
        yield _steps(learner, batches, stop)


def _steps(learner: Learner, batches: Iterator[Batch], stop: StopRequest) -> Iterator[Step]:
    asked = time.perf_counter()
    recipe = learner.recipe
    while True:
        batch = None
        try:
            if (batch := next(batches, None)) is None:
                return
            arrived = time.perf_counter()
            lesson = learner.learn(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            problem = (
                f"a batch of {recipe.batch} images does not fit the memory. Use a smaller batch, "
                "input or cache of images."
                if batch is None
                else f"a pass of {recipe.batch // recipe.subdivisions} images does not fit the "
                f"memory of {learner.device}. Use more subdivisions, or a smaller input."
            )
            raise HalfstepError(f"iteration {learner.iteration + 1}: {problem}") from None
        yield Step(learner.iteration, lesson, time.perf_counter() - asked, arrived - asked, batch)
        if stop.signal_number is not None:
            raise Interrupted(stop.signal_number, learner.iteration)
        asked = time.perf_counter()
