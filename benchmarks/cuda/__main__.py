"""Runs the CUDA tests, then times Halfstep. It needs no network and installs nothing.

The parts, in order:
  tests      every test marked `cuda`
  inference  yolov3, yolo-voc.2.0 and tiny-yolo-voc at 416x416 with random weights, on one image
  training   the same models, on 64 images in 4 passes, without and with --graph
  loop       a plain `backward` loop on ResNet-50, on 64 images of 224x224
  demo       the whole run of `halfstep demo`, with both scores
  cpu        yolov3 on the CPU kernels beside ONNX Runtime's FP32, on 1 to 16 threads
  compile    the detectors under `torch.compile`, while time remains

Inputs are on the GPU already, and all contenders share one loss and use cuDNN's benchmarking.
`contenders.py` defines them, and `report.py` has the floors and targets. Each test file and job
has its own process, empty compiler caches and a time limit. One that fails is recorded as such.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.cuda import needs

PARTS = ("tests", "inference", "training", "loop", "demo", "cpu", "compile")
BUDGET = 540.0
"""Seconds for all steps, which leaves the whole command under ten minutes."""


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cuda",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/cuda.json")
    parser.add_argument("--budget", type=float, default=BUDGET, help="seconds in all")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes on the pretend GPU: no measurement"
    )
    options = parser.parse_args(argv)
    if missing := needs.missing():
        return _refuse(f"these packages, which {sys.executable} lacks: {' '.join(missing)}")

    import torch

    from benchmarks.cuda import check, jobs
    from halfstep.bench.doctor import why_no_gpu

    if not options.rehearse and (problem := why_no_gpu()):
        return _refuse(f"an NVIDIA GPU that PyTorch {torch.__version__} can use. {problem[:-1]}")
    settings = jobs.REHEARSAL if options.rehearse else jobs.Settings()
    usual = "build/cuda-rehearsal.json" if options.rehearse else "benchmarks/results/cuda.json"
    chosen = [job for job in jobs.all_jobs(settings) if job.part in options.only]
    tests = check.cuda_test_files() if "tests" in options.only else []
    output = options.output or check.ROOT / usual
    return 0 if check.check(settings, chosen, tests, output, options.budget) else 1


def _refuse(need: str) -> int:
    print(f"gpu-check needs {need}. Nothing was tested or measured.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
