"""The demo: one detector trained in each precision, their report, and what they find."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import multiprocessing

from halfstep.bench.memory import peak_bytes, saved_bytes
from halfstep.bench.random_data import random_batch
from halfstep.console import note, plain_warnings, progress
from halfstep.data.darknet_data import DataFile
from halfstep.data.images import read_image, write_image
from halfstep.data.synthetic import draw_dataset
from halfstep.devices import select_device
from halfstep.engine.compiler import compile
from halfstep.errors import HalfstepError, counted
from halfstep.network.loading import load
from halfstep.report.page import write_report
from halfstep.report.verdict import RunComparison, compare
from halfstep.signals import Interrupted
from halfstep.tasks.drawing import draw
from halfstep.training.callbacks import Callback, StepMetrics
from halfstep.training.run import open_run
from halfstep.training.run_folder import default_folder
from halfstep.training.trainer import Trainer

MODEL = Path(__file__).with_name("demo.cfg")
_SCORE_EVERY = 150
"""By then every image has been loaded. The memory is read before scoring takes its own."""
_PRECISIONS = ("fp32", "auto")
_TRAINING_IMAGES, _TEST_IMAGES = 512, 512
"""With fewer to score on, luck alone would often part the two runs by a point."""
_SHOWN_IMAGES = 3
_ZOOM, _MARGIN, _CAPTION = 4, 8, 40


def _train_in_subprocess(
    folder: Path, settings: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """In a fresh process, whose peak memory is that of the training alone."""
    results = multiprocessing.get_context("spawn").SimpleQueue()
    job = results, torch.get_num_threads(), folder, settings, device
    try:
        multiprocessing.start_processes(_child, job, daemon=True)
    except multiprocessing.ProcessExitedException as error:
        raise HalfstepError(
            f"{folder}: the training process ended early, with status {error.exit_code}. "
            "Check that the machine has 2 GB of memory free."
        ) from None
    if isinstance(result := results.get(), BaseException):
        raise result
    return result


def _child(
    _: int, results: Any, threads: int, folder: Path, settings: dict[str, Any], device: torch.device
) -> None:
    try:
        with plain_warnings():
            results.put(_train(folder, settings, select_device(str(device), threads)))
    except (HalfstepError, Interrupted, KeyboardInterrupt) as error:
        results.put(error if isinstance(error, HalfstepError) else KeyboardInterrupt())


def _train(folder: Path, settings: dict[str, Any], device: torch.device) -> dict[str, Any]:
    class Watch(Callback):
        def on_step(self, trainer: Trainer, step: StepMetrics) -> None:
            bar(step.iteration)
            if step.iteration <= _SCORE_EVERY:
                peaks.append(peak_bytes(device))

    settings = {"model": str(MODEL), "evaluate_every": _SCORE_EVERY, **settings}
    with open_run(folder, settings, device) as run, progress(folder.name, run.last) as bar:
        peaks = [peak_bytes(device)]
        run.train([Watch()])
        _, score = run.finish().headline
    before, after, network = peaks[0], peaks[-1], run.trainer.network.train()
    (shape,) = network.graph.inputs.values()
    images = random_batch(network.graph, shape, run.trainer.recipe.batch, device).images
    saved = saved_bytes(
        lambda: torch.stack([x.mean() for x in network(images)]).sum().backward(), network
    )
    return {
        "precision": settings["precision"],
        "plan": run.trainer.stepper.plan.summary(),
        "weights": str(run.folder.model),
        "iterations": run.trainer.iteration,
        "seconds": run.trainer.total.seconds,  # Of all steps, data loading included.
        "images_per_second": run.trainer.total.images_per_second,
        "memory": None if after is None or before is None else after - before,  # The peak's rise.
        "saved": saved,  # What a step keeps for its backward pass.
        "map50": score,
    }


def run_demo(
    out: Path | None, iterations: int | None, device: torch.device, seed: int = 0
) -> tuple[dict[str, Any], RunComparison]:
    """Returns what `--json` prints, and the verdict on the two runs."""
    out = out or default_folder("demo", resume=False).path
    if out.is_file() or any(out.glob("*")):
        raise HalfstepError(f"{out}: it is not an empty folder. Choose another --out.")
    data = draw_dataset(out / "data", _TRAINING_IMAGES, _TEST_IMAGES, seed=seed, hard=True)
    where = counted(torch.get_num_threads(), "CPU thread") if device.type == "cpu" else device
    note(
        f"Drew a synthetic set of faint shapes: {_TRAINING_IMAGES} images to train on, "
        f"{_TEST_IMAGES} to score on.\nTraining the same detector from the same random weights "
        f"twice, on {where}."
    )

    results, settings = [], {"data": str(data), "seed": seed, "iterations": iterations}
    for precision in _PRECISIONS:
        results.append(
            _train_in_subprocess(out / precision, settings | {"precision": precision}, device)
        )
        note(f"{precision}: {results[-1]['plan']}")
    picture = out / "detections.png"
    _draw(picture, results, data, device)
    page, _, histories = write_report([out / each for each in _PRECISIONS], out / "report.html")
    found = {"data": data, "synthetic": True, "runs": results}
    return found | {"picture": picture, "report": page}, compare(histories)[0]


def _draw(path: Path, results: list[dict[str, Any]], data: Path, device: torch.device) -> None:
    """One row of the same test images for each precision."""
    files = DataFile.read(data).images("valid")[:_SHOWN_IMAGES]
    rows = []
    for result in results:
        engine = compile(load(result["weights"]), result["precision"], device=device)
        tiles = [
            draw(read_image(file), found, _ZOOM)
            for file, found in zip(files, engine.predict(files), strict=True)
        ]
        margins = ((_CAPTION, _MARGIN), (_MARGIN, _MARGIN), (0, 0))
        row = np.hstack([np.pad(tile, margins, constant_values=255) for tile in tiles])
        caption = f"{result['precision']}: mAP@0.5 {result['map50']:.3f} on synthetic test images"
        origin = (_MARGIN, _CAPTION - 12)
        cv2.putText(row, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.7, (0, 0, 0), 1, cv2.LINE_AA)
        rows.append(row)
    write_image(path, np.vstack(rows))
