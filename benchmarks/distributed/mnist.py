"""`cnn` on MNIST under mpiexec, with gradients sent in FP16 and in FP32.

python -m benchmarks.distributed.mnist DATA [--ranks N] [--epochs N] [--mpiexec PROGRAM]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.records import RESULTS, table, write_record


def train(options: argparse.Namespace, compress: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.runs or scratch, compress)
        command = [options.mpiexec, "-n", options.ranks, sys.executable, "-m", "halfstep", "train"]
        command += ["cnn", options.data, "--epochs", options.epochs, "--compress", compress]
        command += ["--precision", options.precision, "--out", folder, "--resume", "--json"]
        result = json.loads(subprocess.check_output(list(map(str, command))))
    return {
        "compress": compress,
        "ranks": result["ranks"],
        "top1": result["metrics"]["top1"],
        "scored": result["metrics"]["images"],
        "iterations": result["iterations"],
        **{key: result["training"][key] for key in ("loss", "repairs", "skipped", "sent")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder of MNIST's IDX files, or `mnist`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--mpiexec", default=shutil.which("mpiexec.mpich") or "mpiexec")
    parser.add_argument("--runs", help="a folder to keep the runs in, and to resume them from")
    parser.add_argument("--out", type=Path, default=RESULTS / "distributed-mnist.json")
    options = parser.parse_args()
    version = subprocess.check_output([options.mpiexec, "--version"], text=True)
    runs = [train(options, compress) for compress in ("fp16", "none")]
    write_record(
        options.out,
        mpiexec=" ".join(" ".join(version.splitlines()[:2]).split()),
        epochs=options.epochs,
        precision=options.precision,
        runs=runs,
    )
    rows = [(run["compress"], f"{run['top1']:.2%}", f"{run['sent'] / 1e9:.2f}") for run in runs]
    print(table("MNIST", ["--compress", "top-1", "GB sent by rank 0"], rows))


if __name__ == "__main__":
    main()
