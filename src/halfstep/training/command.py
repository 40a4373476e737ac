"""`halfstep train` and `halfstep.train`, from their options to a finished run."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from halfstep.console import note, progress
from halfstep.data.names import read_names
from halfstep.devices import select_rank_device
from halfstep.distributed.job import run_on_all_ranks
from halfstep.distributed.process_group import ProcessGroup
from halfstep.signals import Interrupted
from halfstep.training.callbacks import EvalResult
from halfstep.training.display import Display, introduce
from halfstep.training.run import Run, open_run
from halfstep.training.user_module import UserModule


def train(
    options: Mapping[str, Any],
    timeout: float,
    conclude: Callable[[Run, EvalResult], None],
    rerun: Callable[[], int] = int,
    module: UserModule | None = None,
) -> None:
    """`options` are only those that the user gave, so that a resumed run keeps the others.

    Each rank calls `conclude` at the end. `rerun` is what the processes of `nproc` call.
    """
    given = dict(options)
    out, resume, graph, nproc, device, threads, _ = (
        given.pop(name, None)
        for name in ("out", "resume", "graph", "nproc", "device", "threads", "timeout")
    )
    if isinstance(given.get("names"), os.PathLike):
        given["names"] = tuple(read_names(given["names"]))
    given = {k: os.fspath(x) if isinstance(x, os.PathLike) else x for k, x in given.items()}

    def work(group: ProcessGroup) -> None:
        chosen, resumes = select_rank_device(group, device, threads), bool(resume)
        with open_run(
            out, given, chosen, resume=resumes, graph=bool(graph), group=group, module=module
        ) as run:
            introduce(run, resumes or group.restarted)
            try:
                with progress("training", run.last, done=run.trainer.iteration) as bar:
                    run.train([Display(run, bar)])
            except Interrupted:
                note(f"Saved a checkpoint. To go on from it, add --out {run.folder.path} --resume.")
                raise
            with progress("evaluating") as bar:
                evaluation = run.finish(bar)
        conclude(run, evaluation)

    hint = "--resume goes on from the last checkpoint."
    run_on_all_ranks(work, rerun, nproc, timeout, flag="--nproc", hint=hint, resumes=True)
