"""Images in, boxes or class scores out: reading, the network and NMS, overlapped and timed."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from halfstep.data.images import read_image, single_threaded_opencv
from halfstep.data.preprocess import boxes_to_image, preprocess, preprocess_batch, preprocessing_for
from halfstep.data.samples import DataSet, Image, Size
from halfstep.detection.arrays import Device, Values
from halfstep.detection.decode import Detections, HeadInputs, decode
from halfstep.detection.nms import in_darknet_order, select, suppress
from halfstep.errors import HalfstepError, counted
from halfstep.fast_path import to_numpy
from halfstep.files import StrPath
from halfstep.formats.arrays import Array
from halfstep.formats.model import Definition
from halfstep.ir.classes import class_count, class_output
from halfstep.ir.decoded import DecodedBoxes
from halfstep.ir.heads import heads_of
from halfstep.ir.ssd import Ssd
from halfstep.tasks.background import ahead, in_background

_OVERLAP = 0.45
"""For NMS, if neither the user nor the model gives one."""
_BATCH_PIXELS = {"cpu": 1 << 18, "accelerator": 1 << 22}
"""Enough input to hide the cost of a call. More only pushes a CPU's activations out of cache."""
_BATCH_BYTES = 1 << 26
"""Decoded images after which a batch is closed early: photographs dwarf a network's input."""


class Runner(Protocol):
    """What is needed of an engine."""

    @property
    def definition(self) -> Definition | None: ...

    @property
    def device(self) -> Device:
        """None for one that takes and gives NumPy arrays, not tensors."""

    def __call__(self, x: Values) -> tuple[Values, ...]: ...


@dataclass(frozen=True, eq=False)
class Frame:
    source: str
    image: Image
    number: int | None = None
    """In its video, from 0."""
    rate: float | None = None
    """The video's frames a second."""
    network_seconds: float = 0.0
    """Its share of the time that its batch took, once it has been through."""

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]


Job = Callable[[], Frame | None]
"""Reads one frame, or passes over it. Several jobs run at once."""


@dataclass(frozen=True, kw_only=True)
class Search:
    """Which boxes to keep."""

    threshold: float = 0.25
    overlap: float | None = None
    """NMS drops a box that overlaps a better one of its class by more. None: as the model says."""
    darknet_order: bool = False
    """Whether to list them as Darknet stores them, instead of best first."""

    def __post_init__(self) -> None:
        for name, value in (("threshold", self.threshold), ("overlap", self.overlap)):
            if value is not None and not 0 <= value <= 1:
                raise HalfstepError(f"{name} is {value!r}. Give a number from 0 to 1.")


@dataclass
class Times:
    """Seconds spent so far. The stages run at once, so their sum can exceed `total`."""

    images: int = 0
    reading: float = 0.0
    network: float = 0.0
    decoding: float = 0.0
    nms: float = 0.0
    total: float = 0.0

    def summary(self) -> str:
        """Empty if no image has been run."""
        if not self.images:
            return ""
        stages = {"reading": self.reading, "network": self.network}
        if self.decoding:
            stages["decoding and NMS"] = self.decoding + self.nms
        each = ", ".join(f"{name} {1e3 * x / self.images:.2f}" for name, x in stages.items())
        images = counted(self.images, "image")
        return f"{images} in {self.total:.2f} s. Milliseconds an image, overlapped: {each}."


class Pipeline:
    """One engine fed with images. `batch` overrides the size chosen for its device."""

    def __init__(
        self, engine: Runner, batch: int | None = None, dataset: DataSet | None = None
    ) -> None:
        if engine.definition is None:
            raise HalfstepError(
                "a plain PyTorch module does not say how its images are prepared or its outputs "
                "read. Call the engine on a tensor, or compile a model from halfstep.load."
            )
        self._engine, self.definition = engine, engine.definition
        if dataset is not None:
            preprocessing = preprocessing_for(dataset, self.definition.preprocessing)
            self.definition = replace(self.definition, preprocessing=preprocessing)
        graph, self.bit_depth = self.definition.graph, self.definition.preprocessing.bit_depth
        shape = next(iter(graph.inputs.values()))
        if len(shape) != 3:
            raise HalfstepError(
                f"the model's input has the shape {shape}, which is not an image's channels, "
                "height and width. Call the model on a tensor in Python."
            )
        self.channels, self._size = shape[0], (shape[1], shape[2])
        self.heads = [head for _, head in heads_of(graph)]
        self._head_inputs = HeadInputs(graph)
        self.classes = class_count(graph)
        self._scores = graph.outputs.index(class_output(graph))
        self._on_cpu = engine.device is None or engine.device.type == "cpu"
        pixels = _BATCH_PIXELS["cpu" if self._on_cpu else "accelerator"]
        self.batch = batch or max(1, pixels // prod(self._size))
        self.times = Times()

    def file_job(self, path: StrPath, name: str = "") -> Callable[[], Frame]:
        name = name or os.fspath(path)
        return lambda: Frame(name, read_image(path, self.channels, self.bit_depth))

    def name(self, label: int) -> str:
        """A class's name, or its number if the model has none for it."""
        names = self.definition.names
        return names[label] if label < len(names) else str(label)

    def detect(
        self, jobs: Iterable[Job], search: Search
    ) -> Generator[tuple[Frame, Detections], None, None]:
        """Each frame with its boxes, as fractions of the frame."""

        def decoded() -> Iterator[list[tuple[Frame, Detections]]]:
            for frames, values in outputs:
                start = time.perf_counter()
                named = dict(zip(self.definition.graph.outputs, values, strict=True))
                raws = self._head_inputs(named, self._size)
                found = decode(self.heads, raws, self._size, search.threshold)
                self.times.decoding += time.perf_counter() - start
                yield list(zip(frames, found, strict=True))

        def finish(batch: list[tuple[Frame, Detections]]) -> list[tuple[Frame, Detections]]:
            start = time.perf_counter()
            batch = [(frame, self._keep(frame, found, search)) for frame, found in batch]
            self.times.nms += time.perf_counter() - start
            return batch

        with closing(self._outputs(jobs)) as outputs:
            for batch in in_background(finish, decoded()):
                yield from batch

    def classify(
        self, jobs: Iterable[Job]
    ) -> Generator[tuple[Frame, NDArray[np.float32]], None, None]:
        """Each frame with a score for every class."""
        with closing(self._outputs(jobs)) as outputs:
            for frames, values in outputs:
                yield from zip(frames, self._class_scores(values), strict=True)

    def classify_pixels(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """As `classify`, for one batch that is in memory: threads would cost more than the work."""
        start = time.perf_counter()
        x = preprocess_batch(images, (self.channels, *self._size), self.definition.preprocessing)
        self.times.reading += time.perf_counter() - start
        scores = self._class_scores(self._run(x))
        self.times.total += time.perf_counter() - start
        return scores

    def _class_scores(self, outputs: tuple[Values, ...]) -> NDArray[np.float32]:
        scores = outputs[self._scores]
        return to_numpy(scores).reshape(len(scores), -1)

    def _run(self, x: Array) -> tuple[Values, ...]:
        start = time.perf_counter()
        outputs = self._engine(x) if self._engine.device is None else _on_tensors(self._engine, x)
        self.times.network += time.perf_counter() - start
        self.times.images += len(x)
        return outputs

    def _keep(self, frame: Frame, found: Detections, search: Search) -> Detections:
        # Back to the image first, as in Darknet: DIoU changes when one axis is stretched.
        boxes = boxes_to_image(found.boxes, frame.size, self._size, self.definition.preprocessing)
        found = replace(found, boxes=boxes)
        head, overlap = self.heads[-1], search.overlap
        if isinstance(head, Ssd | DecodedBoxes):
            rule = head.selection
            kept = select(found, rule if overlap is None else replace(rule, overlap=overlap))
        else:
            kept = suppress(found, _OVERLAP if overlap is None else overlap, head.nms_beta)
        return in_darknet_order(kept, found) if search.darknet_order else kept

    def _outputs(
        self, jobs: Iterable[Job]
    ) -> Generator[tuple[list[Frame], tuple[Values, ...]], None, None]:
        start = time.perf_counter() - self.times.total
        # Beside PyTorch's spinning threads, starting another can take as long as a small network.
        lone = isinstance(jobs, Sized) and len(jobs) == 1
        batches = self._batches(jobs) if lone else ahead(self._batches(jobs))
        with single_threaded_opencv(), closing(batches):
            for frames, x in batches:
                before = self.times.network
                outputs = self._run(x)
                share = (self.times.network - before) / len(frames)
                yield [replace(frame, network_seconds=share) for frame in frames], outputs
                self.times.total = time.perf_counter() - start

    def _batches(self, jobs: Iterable[Job]) -> Generator[tuple[list[Frame], Array], None, None]:
        # On a CPU the network needs the cores; an accelerator leaves them all to the readers.
        cores = os.cpu_count() or 1
        readers = min(8, max(1, cores // 4 if self._on_cpu else cores - 1))
        frames: list[Frame] = []
        inputs: list[Array] = []
        for frame, x, seconds in in_background(self._read, self._timed(jobs), readers):
            self.times.reading += seconds
            if frame is None or x is None:
                continue
            frames.append(frame)
            inputs.append(x)
            # Closing early only at powers of two keeps down the shapes that a GPU must plan for.
            heavy = len(frames).bit_count() == 1 and (
                sum(frame.image.nbytes for frame in frames) > _BATCH_BYTES
            )
            if heavy or len(frames) == self.batch:
                yield frames, _stacked(inputs)
                frames, inputs = [], []
        if frames:
            yield frames, _stacked(inputs)

    def _timed(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """A video is decoded in order, as its jobs are made, and that is reading too."""
        start = time.perf_counter()
        for job in jobs:
            self.times.reading += time.perf_counter() - start
            yield job
            start = time.perf_counter()

    def _read(self, job: Job) -> tuple[Frame | None, Array | None, float]:
        start = time.perf_counter()
        frame = job()
        x = (
            None
            if frame is None
            else preprocess(frame.image, self._size, self.definition.preprocessing)
        )
        return frame, x, time.perf_counter() - start


def _stacked(inputs: list[Array]) -> Array:
    """Keeps them channels-last."""
    return np.stack([x.transpose(1, 2, 0) for x in inputs]).transpose(0, 3, 1, 2)


def _on_tensors(engine: Runner, x: Array) -> tuple[Values, ...]:
    import torch

    with torch.no_grad():
        outputs = engine(torch.from_numpy(x))
    if engine.device and engine.device.type == "cuda":
        torch.cuda.current_stream(engine.device).synchronize()
    return outputs
