"""Looks for a model and size at which a training step is slower under `auto` than in FP32.

    python -m benchmarks.training.sweep [--models timm/NAME torchvision/NAME ...] [--sizes 4x96 ...]

Prints each speed-up and gradient error. A run replaces only the chosen cells of the record. Needs
Linux, the packages in `requirements/zoo.txt` and an idle machine.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import Failure
from benchmarks.records import RESULTS, earlier_rows, write_record
from benchmarks.training.contenders import HALFSTEP
from benchmarks.training.report import sweep_markdown, sweep_summary
from benchmarks.training.worker import new_worker

_TORCHVISION = """
    resnet18 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 mnasnet0_5 regnet_x_400mf
    densenet121 squeezenet1_1 efficientnet_b0 swin_t lraspp_mobilenet_v3_large
"""
_TIMM = """
    mobilenetv3_small_100 mobilevit_xxs regnety_002 ghostnet_050 lcnet_050 tf_efficientnet_lite0
    convnext_atto edgenext_xx_small poolformer_s12 vit_tiny_patch16_224 mixer_s32_224
"""
MODELS = [
    *(f"torchvision/{name}" for name in _TORCHVISION.split()),
    *(f"timm/{name}" for name in _TIMM.split()),
    "mlp",
]
SIZES = ["2x64", "4x96", "8x128"]


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a model failed."""
    options = _parser().parse_args(argv)
    output = options.output or RESULTS / f"training-sweep{'-avx2' if options.avx2 else ''}.json"
    settings = {"avx2": options.avx2, "threads": options.threads}
    rows, failed, names = earlier_rows(output, settings), False, options.contenders
    seconds = options.seconds, 3 * options.seconds
    began = time.perf_counter()
    with ExitStack() as processes:
        worker = processes.enter_context(new_worker(options.threads, options.avx2))
        for model in options.models:
            for size in options.sizes:
                batch, side = map(int, size.split("x"))
                try:
                    cells = worker.ask("race", model, batch, side, names, *seconds)
                    for name, errors in worker.ask("errors").items():
                        cells[name] |= errors
                except Failure as failure:
                    cells, failed = {name: {"failed": str(failure)} for name in names}, True
                    print(f"{model} at {size}: {failure}", file=sys.stderr)
                    worker = processes.enter_context(new_worker(options.threads, options.avx2))
                rows.setdefault(model, {}).setdefault(size, {}).update(cells)
            print(f"timed {model}; {time.perf_counter() - began:.0f} s so far", file=sys.stderr)
            write_record(output, settings=settings, models=rows)
    chosen = {model: rows[model] for model in options.models}
    print(sweep_markdown(chosen), sweep_summary(chosen), sep="\n\n")
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.training.sweep", description=__doc__.partition("\n")[0]
    )
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="any of timm's or torchvision's")
    add("--sizes", nargs="+", default=SIZES, metavar="BATCHxSIDE")
    add("--contenders", nargs="+", choices=HALFSTEP, default=["loop"])
    add("--avx2", action="store_true", help="hold every contender to AVX2")
    add("--threads", type=int, default=2)
    add("--seconds", type=float, default=1, help="of timing for each size; tripled if close")
    add("--output", type=Path)
    return parser


if __name__ == "__main__":
    sys.exit(main())
