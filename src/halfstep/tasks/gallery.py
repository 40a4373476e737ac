"""A folder of drawn predictions."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

from halfstep.data.output_marker import is_users_file, write_drawing
from halfstep.data.samples import Image
from halfstep.data.video import writing_video
from halfstep.replaced_files import Keeper
from halfstep.tasks.background import in_background
from halfstep.tasks.drawing import draw
from halfstep.tasks.pipeline import Frame
from halfstep.tasks.predict import Prediction

_LEGIBLE = 320
"""A smaller image is enlarged until its long side has this many pixels, to make room for text."""


class Gallery:
    """Names each picture after its source, but never like an input, another or a user's file."""

    def __init__(self, folder: Path, inputs: Iterable[str]) -> None:
        self._folder, self._keeper = folder, Keeper()
        self._taken = {_identity(name) for name in inputs}
        self._open = ExitStack()
        self._write: Callable[[Image], None] | None = None
        self.written: list[Path] = []

    def save(
        self, results: Iterable[tuple[Frame, Prediction]]
    ) -> Generator[tuple[Prediction, Path | None], None, None]:
        """Each prediction with its file. Drawing and encoding run beside whatever makes them."""
        with self._open, closing(in_background(self._add, results)) as saved:
            yield from saved

    def _add(self, result: tuple[Frame, Prediction]) -> tuple[Prediction, Path]:
        frame, prediction = result
        picture = draw(frame.image, prediction, -(-_LEGIBLE // max(frame.image.shape[:2])))
        source = Path(frame.source)
        if not frame.number:  # Any video before it is complete.
            self._open.close()
        if frame.rate is None:
            suffix = source.suffix if source.suffix.lower() in (".jpg", ".jpeg") else ".png"
            write_drawing(self._claim(source.stem, suffix), picture, self._keeper)
            return prediction, self.written[-1]
        if self._write is None or frame.number == 0:
            path = self._claim(source.stem, ".avi" if source.suffix.lower() == ".avi" else ".mp4")
            video = writing_video(path, frame.rate, picture.shape[:2])
            self._write = self._open.enter_context(video)
        self._write(picture)
        return prediction, self.written[-1]

    def _claim(self, stem: str, suffix: str) -> Path:
        paths = (self._folder / f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        path = next(x for x in paths if _identity(x) not in self._taken and not is_users_file(x))
        self._taken.add(_identity(path))
        self.written.append(path)
        return path


def _identity(path: str | Path) -> str:
    """Equal for two names of one file, also where the file system ignores case."""
    return os.path.realpath(path).casefold()
