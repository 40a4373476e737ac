"""How well gradients near 1e5 and 1e-9 are averaged, against float64. Needs root.

python -m benchmarks.distributed.extremes
"""

import argparse
from pathlib import Path

from benchmarks.distributed.link import on_machines
from benchmarks.distributed.namespaces import why_unavailable
from benchmarks.records import RESULTS, table, write_record


def cells(row: dict) -> list[str]:
    error = "not finite" if row["error"] is None else f"{row['error']:.3%}"
    setting = [str(row["ranks"]), f"{row['magnitude']:g}", row["contender"]]
    return [*setting, error, "yes" if row["identical"] else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=RESULTS / "distributed-extremes.json")
    options = parser.parse_args()
    if reason := why_unavailable():
        parser.exit(2, f"{reason}\n")
    rows = [row for ranks in (2, 3, 4) for row in on_machines(ranks, None, "extremes")]
    write_record(options.out, rows=rows)
    header = ["ranks", "gradients", "hook", "error", "identical on all ranks"]
    print(table("Error by norm", header, map(cells, rows)))


if __name__ == "__main__":
    main()
