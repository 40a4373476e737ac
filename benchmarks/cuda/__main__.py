import argparse
import sys
from pathlib import Path

import torch

from benchmarks.cuda.check import BUDGET, ROOT, all_jobs, check, cuda_test_files
from benchmarks.cuda.contenders import Settings


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cuda", description="Run the CUDA tests, then time three detectors."
    )
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results/cuda.json")
    parser.add_argument("--budget", type=float, default=BUDGET, help="seconds in all")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print(
            f"gpu-check needs an NVIDIA GPU, and PyTorch {torch.__version__} sees none. "
            "Nothing was tested or measured.",
            file=sys.stderr,
        )
        return 1
    return (
        0 if check(Settings(), all_jobs(), cuda_test_files(), options.output, options.budget) else 1
    )


if __name__ == "__main__":
    sys.exit(main())
