"""A user's own `nn.Module` in a run: its task, its recipe and its model file."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from halfstep.backends.exporter import Exporter
from halfstep.data.samples import DataSet, DetectionSet
from halfstep.data.sampling import iterations_for
from halfstep.engine.snapshot import snapshot
from halfstep.errors import HalfstepError, warn
from halfstep.files import write_atomically
from halfstep.formats.model import Definition
from halfstep.ir.classes import class_count
from halfstep.ir.graph import Shape, describe
from halfstep.network.network import Network
from halfstep.network.tensors import to_tensors
from halfstep.policy import Policy
from halfstep.recipe import Preprocessing, Recipe, Schedule, Update
from halfstep.tasks.task import Task, check_task
from halfstep.training.checkpoint import Checkpoint
from halfstep.training.datasets import sample_shape, with_bit_depth_of
from halfstep.training.forward import EvalMode, values_in
from halfstep.training.start_or_resume import TrainOptions, check_resumable, open_data

_PREPROCESSING = Preprocessing(interpolation="area")
_BATCH, _EPOCHS, _FEWEST_ITERATIONS, _RATE = 32, 10, 200, 1e-3
_LARGEST_SIDE = 224
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class UserModule:
    """A classifier from RGB or grey levels of 0 to 1 to logits, or a loaded network."""

    module: nn.Module
    size: tuple[int, int] | None = None
    """The height and width of its input."""

    def start(
        self, settings: TrainOptions, checkpoint: Checkpoint | None
    ) -> tuple[Task | None, DataSet, DataSet]:
        """Its task, which a loaded network brings along, and the images to train and score on."""
        module, saved = self.module, checkpoint.definition if checkpoint else None
        own = module.definition if isinstance(module, Network) else None
        names = saved.names if saved else settings.names or (own.names if own else None)
        training, held_out = open_data(settings, names or None, saved)
        task = None if own else self._task(training, saved)
        definition = task.definition if task else own
        assert definition is not None
        check_task(definition.graph, training)
        classes = class_count(own.graph) if own else self._outputs(definition)
        if classes != len(training.names):
            raise HalfstepError(
                f"{settings.model}: it gives {classes} scores for an image, and {settings.data} "
                f"has {len(training.names)} classes. Give its last layer one output for each."
            )
        recipe = settings.recipe(own.recipe if own else _recipe(settings, len(training)))
        definition = replace(
            definition, names=training.names, recipe=recipe, holdout=held_out.digests
        )
        definition = with_bit_depth_of(definition, (training, held_out), settings.bit_depth)
        if checkpoint:
            check_resumable(definition, len(training), settings, checkpoint)
            self._load(checkpoint.state.get("module") or to_tensors(checkpoint.weights.tensors))
        if isinstance(module, Network):
            module.definition, module.seen = (
                definition,
                checkpoint.weights.seen if checkpoint else 0,
            )
        return task and replace(task, definition=definition), training, held_out

    def _task(self, training: DataSet, saved: Definition | None) -> Task:
        if isinstance(training, DetectionSet):
            raise HalfstepError(
                "your own module is trained as a classifier, but the data set gives each image "
                'boxes. Give a folder of class folders, or train "detector".'
            )
        shape = saved.graph.inputs["input"] if saved else self._shape(training)
        return Task.classify(shape, len(training.names), _PREPROCESSING)

    def _shape(self, training: DataSet) -> Shape:
        """Without a `size`, that of the first image if it is small."""
        channels, *own = sample_shape(training)
        first = next((x for x in self.module.modules() if isinstance(x, nn.Conv2d)), None)
        if first is not None and first.in_channels in (1, 3):
            channels = first.in_channels
        size = own if max(own) <= _LARGEST_SIDE else (_LARGEST_SIDE, _LARGEST_SIDE)
        return channels, *(self.size or size)

    def _outputs(self, definition: Definition) -> int:
        shape, name = definition.graph.inputs["input"], type(self.module).__name__
        device = next((each.device for each in self.module.parameters()), _CPU)
        run = EvalMode(self.module, definition, device, torch.contiguous_format)
        try:
            with torch.no_grad():
                return run(torch.zeros(2, *shape))[0][0].numel()
        except Exception as error:  # The user's own code runs here, and may raise anything.
            reason = str(error).partition("\n")[0]
            raise HalfstepError(
                f"{name} does not give logits for images of {describe(shape)} ({reason}). Give "
                "their height and width as `size`."
            ) from error

    def _load(self, state: dict[str, Tensor]) -> None:
        ours, theirs = (
            {key: tuple(getattr(x, "shape", ())) for key, x in each.items()}
            for each in (self.module.state_dict(), state)
        )
        if ours != theirs:
            raise HalfstepError(
                f"{type(self.module).__name__} is not the module that the run was started with. "
                "Give that one, or start a new run."
            )
        self.module.load_state_dict(state)


def _recipe(settings: TrainOptions, images: int) -> Recipe:
    """Adam, which needs no tuning for the architecture, with a warm-up and a cosine decay."""
    batch = min(settings.batch or _BATCH, images)
    length = max(iterations_for(_EPOCHS, images, batch), _FEWEST_ITERATIONS)
    warm_up = min(length // 20, 100)
    schedule = Schedule(rate=_RATE, policy="sgdr", burn_in=warm_up, burn_in_power=1, min_rate=0)
    update = Update(rule="adam", decay=0)
    return Recipe(batch=batch, iterations=length, update=update, schedule=schedule)


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return values_in(self.model(x))[0].flatten(1).softmax(1)


def save_module(module: nn.Module, task: Definition, path: Path, precision: str) -> None:
    """As a model file that opens without the module's code, or else as its `state_dict`."""
    try:
        reference = _Probabilities(snapshot(module, _CPU)).eval()
        export = Exporter(reference)(Policy("fp32"), task.graph.inputs["input"])
    except HalfstepError:
        state = module.state_dict().items()
        write_atomically(path, save({k: x.cpu().contiguous().clone() for k, x in state}))
        warn(
            f"{path}: {type(module).__name__} cannot be stored as a graph, so the file holds only "
            "its state_dict. Read it with safetensors.torch.load_file."
        )
        return
    known = {key: getattr(task, key) for key in ("preprocessing", "names", "holdout")}
    Network(replace(export.definition, **known), export.tensors).save(path, precision)
