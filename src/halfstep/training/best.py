"""Which of a run's evaluations was the best, kept in its folder so that resuming knows."""

import json
from collections.abc import Callable
from contextlib import nullcontext, suppress

from halfstep.data.samples import DataSet
from halfstep.files import write_atomically
from halfstep.replaced_files import Keeper
from halfstep.training.callbacks import EvalResult
from halfstep.training.datasets import checksum_of
from halfstep.training.run_folder import RunFolder


class BestModel:
    def __init__(self, folder: RunFolder, held_out: DataSet) -> None:
        self._folder, self._data = folder, checksum_of(held_out)
        self.iteration: int | None = None
        self.score: float | None = None
        """None also if the file was scored on other images."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(folder.best_record.read_bytes())
            if record["held_out"] == self._data and folder.best.exists():
                self.iteration, self.score = int(record["iteration"]), float(record["score"])

    def offer(self, evaluation: EvalResult, save: Callable[[], object]) -> None:
        """Calls `save` unless an earlier score is higher. A tie goes to the later weights."""
        (measure, score), folder = evaluation.headline, self._folder
        if self.score is not None and score < self.score:
            return
        with Keeper().keeping(folder.best) if self.score is None else nullcontext():
            self.iteration, self.score = evaluation.iteration, score
            record = {"iteration": self.iteration, "measure": measure, "score": score}
            # First, so that after a kill between the two, worse weights cannot take its place.
            write_atomically(folder.best_record, json.dumps(record | {"held_out": self._data}))
            save()
