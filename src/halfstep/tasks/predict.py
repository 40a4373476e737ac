"""Prediction: reading images, videos, cameras and arrays, and what a model finds in them."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.bit_depth import bit_depth_of
from halfstep.data.images import entries_of, is_image, read_image, supported, with_channels
from halfstep.data.output_marker import write_drawing
from halfstep.data.samples import Image
from halfstep.data.video import VideoReader, is_video
from halfstep.detection.boxes import corners
from halfstep.detection.decode import Detections
from halfstep.errors import HalfstepError, warn
from halfstep.files import StrPath
from halfstep.replaced_files import Keeper
from halfstep.tasks.drawing import draw
from halfstep.tasks.labels import Detection, Label
from halfstep.tasks.pipeline import Frame, Job, Pipeline, Runner, Search

Source = StrPath | NDArray[Any]
Sources = Source | Iterable[Source] | int
"""A number is a camera's index."""

CAMERAS = range(100)


@dataclass(frozen=True)
class Prediction:
    """For one image or one frame of a video."""

    source: str
    frame: int | None = None
    """In its video, from 0."""
    detections: tuple[Detection, ...] = ()
    """From a detector, best first."""
    classes: tuple[Label, ...] = ()
    """From a classifier, best first."""
    _image: Image | Callable[[], Image] | None = field(default=None, repr=False, compare=False)
    _bgr: bool = field(default=False, repr=False, compare=False)

    def draw(self, path: StrPath | None = None) -> Image:
        """A copy of the image with the boxes or classes on it. It is also saved to `path`.

        It is RGB, or BGR if the prediction was made with `bgr=True`.
        """
        if self._image is None:
            raise HalfstepError(
                f"{self.source}: `predict` does not keep a video's frames, which could fill the "
                "memory. To draw them, loop over `stream` in its place."
            )
        picture = draw(self._image() if callable(self._image) else self._image, self)
        if path is not None:
            if Path(path).suffix.lower() not in (".jpg", ".jpeg", ".png"):
                raise HalfstepError(f"{path}: a drawing is a JPEG or a PNG. Use .jpg or .png.")
            write_drawing(path, picture, Keeper())
        return np.ascontiguousarray(picture[..., ::-1]) if self._bgr else picture

    def as_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {"source": self.source}
        if self.frame is not None:
            result["frame"] = self.frame
        result["detections"] = [
            asdict(found) | {"box": list(found.box)} for found in self.detections
        ]
        if self.classes:
            result["classes"] = [asdict(label) for label in self.classes]
        return result


def predict(
    engine: Runner, sources: Sources, search: Search, top: int, bgr: bool
) -> list[Prediction]:
    pipeline, inputs = Pipeline(engine), inputs_of(sources, bgr)
    if isinstance(sources, int):
        with closing(_drawable(pipeline, inputs, search, top, bgr)) as frames:
            return [next(frames)]
    found = _drawable(pipeline, inputs, search, top, bgr)
    return [each if each.frame is None else replace(each, _image=None) for each in found]


def stream(
    engine: Runner, sources: Sources, search: Search, top: int, bgr: bool
) -> Generator[Prediction, None, None]:
    if not isinstance(sources, Iterator):
        return _drawable(Pipeline(engine), inputs_of(sources, bgr), search, top, bgr)
    return (
        prediction
        for index, source in enumerate(sources)
        for prediction in _drawable(
            Pipeline(engine), _inputs_in(source, index, bgr, copy=True), search, top, bgr
        )
    )


def _drawable(
    pipeline: Pipeline, inputs: "Sequence[Input]", search: Search, top: int, bgr: bool
) -> Generator[Prediction, None, None]:
    """A still that came from a file is read again to be drawn, so that a list of them is small."""
    arrays = {source.name: source.pixels for source in inputs if source.pixels is not None}
    with closing(predictions_of(pipeline, inputs, search, top)) as results:
        for frame, prediction in results:
            image: Image | Callable[[], Image] = arrays.get(frame.source, frame.image)
            if frame.number is None and frame.source not in arrays:
                image = partial(read_image, os.path.abspath(frame.source), 3, pipeline.bit_depth)
            yield replace(prediction, _image=image, _bgr=bgr)


def predictions_of(
    pipeline: Pipeline,
    inputs: "Sequence[Input]",
    search: Search,
    top: int,
    failures: list[HalfstepError] | None = None,
) -> Generator[tuple[Frame, Prediction], None, None]:
    """With `failures`, a source that cannot be read is noted there and ends the stream."""
    with closing(jobs_of(inputs, pipeline)) as every:
        jobs = every if failures is None else until_failure(every, failures)
        if len(inputs) == 1 and (inputs[0].camera is not None or not inputs[0].is_video):
            # Batches and reading ahead would hold a camera's frame back until later ones had come.
            for job in jobs:
                yield from [*predictions(pipeline, [job], search, top)]
        else:
            yield from predictions(pipeline, jobs, search, top)


def predictions(
    pipeline: Pipeline, jobs: Iterable[Job], search: Search, top: int
) -> Generator[tuple[Frame, Prediction], None, None]:
    """Each prediction with the pixels that it is about."""
    if top < 1:
        raise HalfstepError(f"top is {top}. Ask for one class or more.")
    if pipeline.heads:
        with closing(pipeline.detect(jobs, search)) as boxes:
            yield from ((frame, describe_boxes(pipeline, frame, found)) for frame, found in boxes)
    else:
        with closing(pipeline.classify(jobs)) as scores:
            yield from ((frame, _best(pipeline, frame, row, top)) for frame, row in scores)


def describe_boxes(pipeline: Pipeline, frame: Frame, found: Detections) -> Prediction:
    height, width = frame.size
    found = found.by_score()
    boxes = corners(found.boxes).clip(0, 1) * [width, height, width, height]
    rows = zip(found.classes.tolist(), found.scores.tolist(), boxes.tolist(), strict=True)
    detections = (
        Detection(label, pipeline.name(label), score, tuple(box)) for label, score, box in rows
    )
    return Prediction(frame.source, frame.number, tuple(detections))


def _best(pipeline: Pipeline, frame: Frame, scores: NDArray[np.float32], top: int) -> Prediction:
    best = np.argsort(-scores, kind="stable")[:top].tolist()
    classes = tuple(Label(label, pipeline.name(label), float(scores[label])) for label in best)
    return Prediction(frame.source, frame.number, classes=classes)


@dataclass(frozen=True, eq=False)
class Input:
    """One image, video or camera."""

    name: str
    pixels: NDArray[np.uint8] | None = None
    """None for a file."""
    named: bool = True
    """False for a file that was only found in a folder, and may be passed over if damaged."""
    camera: int | None = None

    @property
    def is_video(self) -> bool:
        return self.camera is not None or (self.pixels is None and is_video(self.name))


def inputs_of(sources: Sources, bgr: bool = False) -> list[Input]:
    """Opens folders, and finds every mistake that shows without decoding a file."""
    if isinstance(sources, int):
        if isinstance(sources, bool) or sources not in CAMERAS:
            raise HalfstepError(f"{sources} is not a camera's index. The first one is 0.")
        return [Input(f"camera {sources}", camera=sources)]
    listed: Iterable[object] = [sources]
    # An array is a list of images only if it has an axis to spare.
    if isinstance(sources, Iterable) and not isinstance(sources, str | bytes):
        listed = sources if getattr(sources, "ndim", 4) == 4 else listed
    copy = isinstance(sources, Iterator)
    return [x for index, source in enumerate(listed) for x in _inputs_in(source, index, bgr, copy)]


def _inputs_in(source: object, index: int, bgr: bool, copy: bool) -> list[Input]:
    """`copy` is for a generator, which may fill one array again and again."""
    if isinstance(source, str | os.PathLike):
        return _files(os.fspath(source))
    pixels = _pixels(name := f"array {index}", source)
    pixels = pixels[..., ::-1] if bgr else pixels
    return [Input(name, pixels.copy() if copy else np.ascontiguousarray(pixels))]


def jobs_of(inputs: Sequence[Input], pipeline: Pipeline) -> Generator[Job, None, None]:
    files = [source.name for source in inputs if source.pixels is None and not source.is_video]
    channels, pipeline.bit_depth = pipeline.channels, pipeline.bit_depth or bit_depth_of(files)
    for source in inputs:
        if source.pixels is not None:
            yield partial(Frame, source.name, with_channels(source.pixels, channels))
        elif source.camera is not None:
            yield from video_jobs(source.camera, channels)
            warn(f"{source.name}: it gives no more frames. It may have been disconnected.")
        elif source.is_video:
            try:
                yield from video_jobs(source.name, channels)
            except HalfstepError as error:
                if source.named:
                    raise
                _leave_out(error)
        else:
            job = pipeline.file_job(source.name)
            yield job if source.named else forgiving(job)


def count_frames(inputs: Iterable[Input]) -> int | None:
    """None if a video does not say how long it is."""
    counts = [_length(source) if source.is_video else 1 for source in inputs]
    return None if None in counts else sum(filter(None, counts))


def _length(video: Input) -> int | None:
    if video.camera is not None:
        return None
    try:
        with VideoReader(video.name) as reader:
            return reader.frames
    except HalfstepError:  # It is reported when its turn comes.
        return 0


def _leave_out(error: HalfstepError) -> None:
    warn(f"{error} It is left out.")


def forgiving(job: Job, report: Callable[[HalfstepError], None] = _leave_out) -> Job:
    """The same job, which reports and passes over an image that it cannot read."""

    def attempt() -> Frame | None:
        try:
            return job()
        except HalfstepError as error:
            report(error)
            return None

    return attempt


def until_failure(jobs: Iterable[Job], failures: list[HalfstepError]) -> Iterator[Job]:
    """Ends at a source that cannot be read, and notes why. Raising would cost its whole batch."""
    try:
        yield from (
            forgiving(job, failures.append) for job in takewhile(lambda _: not failures, jobs)
        )
    except HalfstepError as error:
        failures.append(error)


def video_jobs(source: str | int, channels: int) -> Generator[Job, None, None]:
    """The frames of a file, or of the camera with that number."""
    name = source if isinstance(source, str) else f"camera {source}"
    with VideoReader(source, channels) as video:
        for number, image in enumerate(video):
            yield partial(Frame, name, image, number, video.fps)


def refuse_address(name: str) -> None:
    if "://" in name:
        raise HalfstepError(
            f"{name}: Halfstep does not read from the network. Save it as a file and give its path."
        )


def _files(name: str) -> list[Input]:
    refuse_address(name)
    path = Path(name)
    if not name or not path.exists():
        raise HalfstepError(f"{name}: no such image, video or folder. Check the path.")
    if not path.is_dir():
        return [Input(name)]
    if files := [
        file for file in supported(entries_of(path), name) if is_image(file) or is_video(file)
    ]:
        return [Input(str(file), named=False) for file in files]
    raise HalfstepError(
        f"{name}: the folder holds no images or videos that can be read. Subfolders are not "
        "searched, so name them."
    )


def _pixels(name: str, source: object) -> NDArray[np.uint8]:
    wanted = "Give uint8 values from 0 to 255 as (height, width, 3) RGB or (height, width) grey"
    if not isinstance(source, np.ndarray):
        raise HalfstepError(
            f"{name} is a {type(source).__name__}, not a path or a NumPy array. {wanted}, or call "
            "the engine itself on a prepared tensor."
        )
    image = source[..., None] if source.ndim == 2 else source
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] > 4 or not image.size:
        raise HalfstepError(f"{name} is {source.dtype} of shape {source.shape}. {wanted}.")
    return image[..., : 3 if image.shape[2] >= 3 else 1]
