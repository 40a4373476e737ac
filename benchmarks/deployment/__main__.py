"""python -m benchmarks.deployment --data DIR [PART...]

Each part that is run replaces its own entry in benchmarks/results/deployment.json.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.deployment import exports, integers, tuner
from benchmarks.records import RESULTS, write_record

PARTS = {
    "export": exports.measure,
    **{f"int8-{name}": partial(integers.accuracy, name) for name in integers.SCORED},
    "speed": integers.speed,
    "tune": tuner.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--data", type=Path, required=True, help="the folder of models and images")
    parser.add_argument("--out", type=Path, default=RESULTS / "deployment.json")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            rows = PARTS[part](options.data.resolve(), Path(scratch))
        print(json.dumps({part: rows}, indent=1), flush=True)
        earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
        parts = earlier | {part: {"threads": torch.get_num_threads(), "results": rows}}
        write_record(options.out, **{name: parts[name] for name in PARTS if name in parts})


if __name__ == "__main__":
    main()
