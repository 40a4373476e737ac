"""Times a whole CPU training step against PyTorch's FP32, torch.autocast and torch.compile.

    python -m benchmarks.training --data FOLDER [--avx2] [--models ...] [--contenders ...]
    python -m benchmarks.training --data FOLDER [--avx2] [--models ...] --warm

Each model has one process, in which FP32 and the contenders take turns. A run replaces only the
chosen cells of the record, and each cell holds the ratios of its own run. Needs Linux, the packages
in `requirements/zoo.txt` and an idle machine. `--warm` does not need it idle: it times nothing, and
leaves in Inductor's cache what would otherwise take minutes a model.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import Failure
from benchmarks.records import RESULTS, earlier_rows, write_record
from benchmarks.training.contenders import HALFSTEP, RIVALS
from benchmarks.training.models import ROWS
from benchmarks.training.report import markdown
from benchmarks.training.worker import Cells, new_worker


def measure(model: str, batch: int, size: int, options: argparse.Namespace) -> Cells:
    chosen = set(options.contenders)
    needed = chosen | {"loop"} if chosen & set(RIVALS) else chosen
    names = [name for name in (*HALFSTEP, *RIVALS) if name in needed]
    with new_worker(options.threads, options.avx2, options.data) as worker:
        cells = worker.ask("race", model, batch, size, names, options.seconds, limit=options.limit)
        if chosen & set(HALFSTEP):
            for name, saved in worker.ask("saved").items():
                cells[name] |= saved
    return {name: cell for name, cell in cells.items() if name in chosen}


def warm(options: argparse.Namespace) -> int:
    failed = False
    for name in options.models:
        model, batch, size = ROWS[name]
        try:
            with new_worker(options.threads, options.avx2, options.data) as worker:
                cell = worker.ask("warm", model, batch, options.size or size)
        except Failure as failure:
            cell, failed = {"failed": str(failure)}, True
        outcome = cell.get("failed") or f"compiled in {cell['start_s']:.0f} s"
        print(f"{name}: {outcome}", file=sys.stderr)
    return int(failed)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a model failed."""
    options = _parser().parse_args(argv)
    if options.warm:
        return warm(options)
    output = options.output or RESULTS / f"training{'-avx2' if options.avx2 else ''}.json"
    settings = {key: getattr(options, key) for key in ("avx2", "threads", "size")}
    rows, failed = earlier_rows(output, settings), False
    for name in options.models:
        model, batch, size = ROWS[name]
        shape = {"model": model, "batch": batch, "size": options.size or size}
        began = time.perf_counter()
        try:
            cells = measure(*shape.values(), options)
        except Failure as failure:
            cells, failed = {each: {"failed": str(failure)} for each in options.contenders}, True
        figures = (
            f"{each} {cell.get('failed') or format(cell['speedup'], '.2f')}"
            for each, cell in cells.items()
        )
        took = time.perf_counter() - began
        print(f"{name}: {', '.join(figures)}; took {took:.0f} s", file=sys.stderr)
        earlier = rows.get(name, {})
        rows[name] = (earlier if shape.items() <= earlier.items() else shape) | cells
        write_record(output, settings=settings, models={k: rows[k] for k in ROWS if k in rows})
    print(markdown({name: rows[name] for name in options.models}))
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.training", description=__doc__.partition("\n")[0]
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds darknet/pretrained/yolo-fastest-1.1")
    add("--models", nargs="+", choices=ROWS, default=list(ROWS))
    add("--contenders", nargs="+", choices=HALFSTEP + RIVALS, default=HALFSTEP + RIVALS)
    add("--warm", action="store_true", help="only compile, into Inductor's cache")
    add("--avx2", action="store_true", help="hold every contender to AVX2")
    add("--threads", type=int, default=2)
    add("--seconds", type=float, default=10, help="of timing for each model; at least 3 rounds")
    add("--limit", type=float, default=600, help="seconds for a model, compiling included")
    add("--size", type=int, default=0, help="an input size in place of the models' own")
    add("--output", type=Path)
    return parser


if __name__ == "__main__":
    sys.exit(main())
