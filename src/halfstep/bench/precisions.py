"""One model in several precisions, timed in turns and compared with FP32."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfstep.bench.layer_times import inference_by_layer, training_by_layer
from halfstep.bench.random_data import random_batch, random_images, steady_recipe
from halfstep.bench.results import PrecisionResult
from halfstep.commands.engines import policy_for
from halfstep.commands.model_options import ModelOptions
from halfstep.console import note, progress
from halfstep.engine.compiler import build_engine
from halfstep.errors import HalfstepError
from halfstep.fast_path import relative_error
from halfstep.ir.graph import Shape
from halfstep.ir.losses import targets_of
from halfstep.network.network import Network
from halfstep.policy import Policy, as_policy, inference_policy
from halfstep.precision.plan import Plan
from halfstep.quantize.calibration_table import calibration_of
from halfstep.timing import Work, interleave
from halfstep.training.trainer import Trainer


@dataclass(frozen=True)
class BenchOptions:
    device: torch.device
    batch: int = 1
    train: bool = False
    graph: bool = False
    seconds: float = 1.0
    """Of timing, for each precision."""
    by_layer: bool = False


@dataclass(frozen=True)
class _Contender:
    work: Work
    first: Sequence[Tensor]
    plan: Callable[[], Plan]
    by_layer: Callable[[], dict[str, float]]


def usual_precisions(device: torch.device) -> tuple[str, ...]:
    special = "tf32" if device.type == "cuda" else "int16"
    return ("fp32", special, "fp16", "bf16", "auto")


def compare(
    net: Network,
    policies: Mapping[str, Policy],
    task: BenchOptions,
    label: str = "Benchmark",
) -> list[PrecisionResult]:
    """A row for FP32, and one for each other policy."""
    shapes = [
        shape for name, shape in net.graph.inputs.items() if name not in targets_of(net.graph)
    ]
    if len(shapes) != 1:
        raise HalfstepError(
            f"the model has {len(shapes)} inputs, and only one can be made up for "
            "it. Time it from Python, with inputs of your own."
        )
    policies = {"fp32": Policy("fp32"), **policies}
    contenders, prepare = {}, _training if task.train else _inference
    with progress(label, 100) as bar:
        for done, name in enumerate(policies):
            bar(50 * done // len(policies), status=f"preparing {name}")
            contenders[name] = prepare(net, policies[name], shapes[0], task)
        timings = interleave(
            {name: each.work for name, each in contenders.items()},
            seconds=task.seconds * len(policies),
            warm_up=1,
            device=task.device,
            progress=lambda share: bar(int(50 + 50 * share), status="timing"),
        )
    rows = []
    for name, each in contenders.items():
        layers = each.plan().layers
        emulated = any(layer.emulated for layer in layers)
        speedup = None if emulated else timings["fp32"].median / timings[name].median
        error = max(map(relative_error, each.first, contenders["fp32"].first))
        kernels = Counter(layer.kernel for layer in layers if layer.kernel)
        row = PrecisionResult(name, timings[name], speedup, error, dict(kernels.most_common()))
        rows.append(replace(row, layers=each.by_layer()) if task.by_layer else row)
    return rows


def _inference(net: Network, policy: Policy, shape: Shape, task: BenchOptions) -> _Contender:
    engine = build_engine(net, policy, task.device)
    x = random_images(shape, task.batch, task.device)
    return _Contender(
        lambda: engine(x), engine(x), lambda: engine.plan, lambda: inference_by_layer(engine, x)
    )


def _training(net: Network, policy: Policy, shape: Shape, task: BenchOptions) -> _Contender:
    recipe = steady_recipe(net.definition.recipe, task.batch, subdivisions=1)
    twin = Network(net.definition, net.weights())
    trainer = Trainer(twin, recipe, policy, task.device, graph=task.graph)
    batch = random_batch(net.graph, shape, task.batch, task.device)
    return _Contender(
        lambda: trainer.step(batch),
        [torch.tensor(trainer.step(batch).result.loss)],
        lambda: trainer.stepper.plan,
        lambda: training_by_layer(trainer, batch),
    )


def bench(
    model: ModelOptions,
    precisions: Sequence[str] = (),
    *,
    train: bool = False,
    graph: bool = False,
    batch: int | None = None,
    seconds: float = 1.0,
    by_layer: bool = False,
) -> tuple[Network, BenchOptions, list[PrecisionResult]]:
    """The model's network, what was timed, and a row for FP32 and each of `precisions`."""
    if graph and (by_layer or not train):
        raise HalfstepError(
            "--graph replays a training pass as a whole. Use it with --train and without --layers."
        )
    device = model.select_device()
    asked = precisions or (*usual_precisions(device), *["int8"] * bool(model.calibrate))
    policies = {name: (as_policy if train else inference_policy)(name) for name in asked}
    integer = [name for name, policy in policies.items() if policy.uses_int8]
    definition, weights = model.read()
    if integer or model.mean or model.scale or model.channel_order or model.bit_depth:
        definition = model.with_preprocessing(definition)
    net, recipe = Network(definition, weights).eval(), definition.recipe
    for name in integer or asked[:1]:
        policies[name] = policy_for(model, net, policies[name])
        calibration_of(policies[name])  # A mistake is reported before anything is timed.
    if integer:
        policies.setdefault("auto", Policy())
    # Batch norm on a 1x1 map cannot train on one image.
    batch = batch or (max(2, recipe.batch // recipe.subdivisions) if train else 1)
    task = BenchOptions(device, batch, train, graph, seconds, by_layer)
    rows = compare(net, policies, task)
    medians = {row.precision: row.timing.median for row in rows}
    for name in integer:
        if (ratio := medians[name] / medians["auto"]) > 1:
            note(f"{name} is slower than auto on this machine: it takes {ratio:.2f} times as long.")
    return net, task, rows
