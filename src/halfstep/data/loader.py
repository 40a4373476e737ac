"""The training data loader. A batch depends only on seed and iteration, so runs resume exactly."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.augment.classifier import ClassifierAugmenter, is_identity, smooth_labels
from halfstep.data.augment.detector import DetectorAugmenter
from halfstep.data.augment.ssd import SsdAugmenter
from halfstep.data.augment.zoom import ZoomAugmenter, shrunk
from halfstep.data.images import DEFAULT_BUDGET, ImageCache, single_threaded_opencv, with_channels
from halfstep.data.preprocess import (
    normalize,
    normalize_unit_range,
    preprocess_batch,
    preprocessing_for,
    without_normalization,
)
from halfstep.data.samples import ClassificationSet, DataSet, DetectionSet, Image, Size
from halfstep.data.sampling import indices_at, size_at
from halfstep.errors import HalfstepError, warn
from halfstep.kernels.cpu.threads import on_all_threads
from halfstep.recipe import Augmentation, Preprocessing

_MOST_WORKERS = 8
_Map = Callable[..., Iterable[NDArray[np.float32]]]


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """(batch, channels, height, width), preprocessed and channels-last."""
    targets: Tensor
    """(batch, boxes, 5) rows of x, y, w, h and class, zero-padded; or (batch, classes)."""
    sources: tuple[str, ...]
    """What each image was made from, for messages."""
    unreadable: tuple[str, ...] = ()
    """The errors of unreadable images, which were replaced by others."""


@dataclass
class _Slot:
    """The sample index, generator and sources of one image of a batch."""

    index: int
    random: Random
    progress: float
    """The share of the run that is over."""
    sources: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


class Loader:
    """Augments a data set into batches for inputs of `shape`: channels, height and width.

    `iterations` is the length of the whole run. `workers` threads make batches ahead of time:
    by default one for each core that PyTorch leaves free. With none, a stream makes each batch
    between two steps, on all of PyTorch's cores. Neither changes any result.

    A rank makes only its `rows` of each batch, and shares the cores with `local_ranks` - 1 others.
    """

    def __init__(
        self,
        dataset: DataSet,
        shape: tuple[int, int, int],
        batch: int,
        *,
        augmentation: Augmentation,
        preprocessing: Preprocessing,
        seed: int,
        iterations: int,
        workers: int | None = None,
        pin_memory: bool = False,
        cache_bytes: int = DEFAULT_BUDGET,
        rows: range | None = None,
        local_ranks: int = 1,
    ) -> None:
        if dataset.unscaled and augmentation.windowing:
            windowing = replace(augmentation.windowing, fit="none", canvas=None)
            augmentation = replace(augmentation, windowing=windowing)
        self._dataset = dataset
        self._shape = shape
        self._batch, self._rows, self._local_ranks = batch, rows or range(batch), local_ranks
        self._augmentation = augmentation
        self._preprocessing = preprocessing_for(dataset, preprocessing)
        self._seed = seed
        self.iterations = iterations
        self._gpu = torch.cuda.current_device() if pin_memory else None
        shrink = partial(shrunk, shape[1:], preprocessing) if augmentation.zoom else None
        self._cache = ImageCache(shape[0], cache_bytes, self._preprocessing.bit_depth, shrink)
        self._gathers = (
            isinstance(dataset, ClassificationSet)
            and isinstance(dataset.images, np.ndarray)
            and is_identity(augmentation)
        )
        self._workers = self._default_workers() if workers is None else workers
        self._reported: set[str] = set()
        self.waited = 0.0
        """Seconds spent waiting for batches."""

    def batch(self, iteration: int) -> Batch:
        """The batch of an iteration, counted from 0."""
        return self._reporting(self._make(iteration))

    @contextmanager
    def stream(self, start: int, stop: int, stride: int = 1) -> Iterator[Iterator[Batch]]:
        """The batches from `start` up to `stop`. Leaving the block ends the workers."""
        pool = ThreadPoolExecutor(max(self._workers, 1), "halfstep-loader", self._start_worker)
        with single_threaded_opencv():
            try:
                iterations = iter(range(start, stop, stride))
                if self._workers:
                    made = self._ahead(pool, iterations)
                else:
                    made = (self._make(iteration, on_all_threads) for iteration in iterations)
                yield self._timed(made)
            finally:
                pool.shutdown(cancel_futures=True)

    def _default_workers(self) -> int:
        if self._gathers:
            return 0  # The batch takes less time than handing it over from a thread.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # With no core free, a worker would stall PyTorch's threads at each barrier, which
        # costs more than making the batch between steps.
        busy = torch.get_num_threads() if self._gpu is None else 1
        return min(max((cores or 1) // self._local_ranks - busy, 0), _MOST_WORKERS)

    def _start_worker(self) -> None:
        # A new thread would pin its memory through GPU 0, and leave a context there.
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def _ahead(self, pool: ThreadPoolExecutor, iterations: Iterator[int]) -> Iterator[Batch]:
        pending: deque[Future[Batch]] = deque()
        while True:
            for iteration in islice(iterations, self._workers + 1 - len(pending)):
                pending.append(pool.submit(self._make, iteration))
            if not pending:
                return
            yield pending.popleft().result()

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self.waited += time.perf_counter() - asked
            yield self._reporting(batch)
            asked = time.perf_counter()

    def _reporting(self, batch: Batch) -> Batch:
        for problem in batch.unreadable:
            if problem not in self._reported:
                self._reported.add(problem)
                warn(f"{problem} Training skips it.")
        return batch

    def _make(self, iteration: int, spread: _Map = map) -> Batch:
        dataset = self._dataset
        indices = indices_at(
            iteration, self._batch, len(dataset), self._seed, dataset.in_order, self._rows
        )
        if self._gathers and isinstance(dataset, ClassificationSet):
            return self._gather(dataset, indices)
        # Each image has a generator of its own, so none depends on how the others were made.
        places = (divmod(row, self._batch) for row in self._rows)
        progress = iteration / max(self.iterations, 1)
        slots = [
            _Slot(index, Random(f"image {self._seed} {iteration + later} {position}"), progress)
            for (later, position), index in zip(places, indices.tolist(), strict=True)
        ]
        size = self._shape[1:]
        if isinstance(dataset, DetectionSet):
            size = size_at(iteration, self.iterations, size, self._augmentation, self._seed)
        images = self._allocate(size)
        found = list(spread(self._fill, slots, images.numpy()))
        if isinstance(dataset, DetectionSet):
            targets = np.zeros((len(slots), max(1, *map(len, found)), 5), np.float32)
            for target, rows in zip(targets, found, strict=True):
                target[: len(rows)] = rows
        else:
            targets = smooth_labels(np.stack(found), self._augmentation.label_smoothing)
        return Batch(
            images.permute(0, 3, 1, 2),
            self._pinned(torch.from_numpy(targets)),
            sources=tuple(" + ".join(slot.sources) for slot in slots),
            unreadable=tuple(chain.from_iterable(slot.unreadable for slot in slots)),
        )

    def _gather(self, dataset: ClassificationSet, indices: NDArray[np.int64]) -> Batch:
        pixels = np.asarray(dataset.images)[indices]
        images = torch.from_numpy(preprocess_batch(pixels, self._shape, self._preprocessing))
        targets = np.zeros((len(indices), len(dataset.names)), np.float32)
        targets[np.arange(len(indices)), dataset.labels[indices]] = 1
        targets = smooth_labels(targets, self._augmentation.label_smoothing)
        sources = tuple(f"image {index}" for index in indices.tolist())
        return Batch(self._pinned(images), self._pinned(torch.from_numpy(targets)), sources)

    def _fill(self, slot: _Slot, out: NDArray[np.float32]) -> NDArray[np.float32]:
        """Writes one augmented image into `out`, and returns its target."""
        dataset, settings, preprocessing = self._dataset, self._augmentation, self._preprocessing
        size, own, random = (out.shape[0], out.shape[1]), settings.windowing, slot.random
        ssd = own and SsdAugmenter(own, settings.flip, preprocessing, random)
        zoom = settings.zoom and ZoomAugmenter(size, settings, settings.zoom, preprocessing, random)
        if isinstance(dataset, DetectionSet):
            samples = ((image, dataset.samples[index]) for image, index in self._draws(slot))
            if ssd:
                return ssd.draw(out, *next(samples))
            if zoom:
                pixels, rows = zoom.detection(samples, slot.progress)
            else:
                letterbox = preprocessing.fit == "letterbox"
                pixels, rows = DetectorAugmenter(size, settings, letterbox, random).draw(samples)
            normalize(pixels, out, preprocessing)
            return rows
        target = np.zeros(len(dataset.names), np.float32)
        labelled = ((image, int(dataset.labels[index])) for image, index in self._draws(slot))
        if ssd:
            image, label = next(labelled)
            ssd.draw(out, image)
            target[label] = 1
        elif zoom:
            image, label = next(labelled)
            normalize(zoom.classification(image), out, preprocessing)
            target[label] = 1
        else:
            plain = without_normalization(preprocessing)
            ClassifierAugmenter(size, settings, plain, random).draw(labelled, out, target)
            normalize_unit_range(out, preprocessing)
        return target

    def _draws(self, slot: _Slot) -> Iterator[tuple[Image, int]]:
        """The slot's own sample, then random ones for as long as a mixture wants more."""
        yield self._readable_from(slot.index, slot)
        while True:
            yield self._readable_from(slot.random.randrange(len(self._dataset)), slot)

    def _readable_from(self, start: int, slot: _Slot) -> tuple[Image, int]:
        """That sample, or the next whose image can be read."""
        for index in chain(range(start, len(self._dataset)), range(start)):
            try:
                image, source = self._read(index)
            except HalfstepError as error:
                slot.unreadable.append(str(error))
            else:
                slot.sources.append(source)
                return image, index
        raise HalfstepError(f"No training image can be read. {slot.unreadable[0]}")

    def _read(self, index: int) -> tuple[Image, str]:
        dataset = self._dataset
        if isinstance(dataset, DetectionSet):
            path = dataset.samples[index].path
        elif isinstance(dataset.images, np.ndarray):
            return with_channels(dataset.images[index], self._shape[0]), f"image {index}"
        else:
            path = dataset.images[index]
        return self._cache.get(path), str(path)

    def _allocate(self, size: Size) -> Tensor:
        shape = (len(self._rows), *size, self._shape[0])
        if self._gpu is not None:
            return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
        # NumPy asks for huge pages. First touching PyTorch's small ones costs more than loading.
        return torch.from_numpy(np.empty(shape, np.float32))

    def _pinned(self, tensor: Tensor) -> Tensor:
        return tensor if self._gpu is None else tensor.pin_memory()
