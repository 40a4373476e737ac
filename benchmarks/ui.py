"""How long the pages of `halfstep ui` take in Chromium, in a folder of many runs and images.

    python -m benchmarks.ui [--runs N] [--images N] [--folder DIR]

The folder holds the images in each format of `benchmarks.datasets`. Every run is a copy of one
detector's log, stretched to 5,000 iterations. Times are from the request to the `load` event, on a
new server. A first visit may show that work goes on behind it, and is also timed until it is whole.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import halfstep
from benchmarks.datasets import Writer
from benchmarks.records import RESULTS, table, write_record
from halfstep.bench.demo import MODEL
from halfstep.data.synthetic import draw_dataset
from halfstep.report.log import NAME, LogReader

if TYPE_CHECKING:
    from playwright.sync_api import Page

_ITERATIONS, _VISITS = 5000, 5
_PAGES = {
    "The list of runs": ("", "#list:not(:has(.state-reading))"),
    "A run": ("run?run=runs/0", "#report"),
    "Four runs compared": ("compare?run=runs/1&run=runs/2&run=runs/3&run=runs/4", "#report"),
    "The list of data sets": ("datasets", "#list"),
    "A YOLO data set": ("dataset?data=data/data.yaml", "#pictures"),
    "Class folders": ("dataset?data=data/sorted", "#pictures"),
    "The form": ("new", "#equal code"),
}
"""Each page's address, and what it has once it is whole."""


def write_runs(folder: Path, count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_dataset(Path(scratch, "shapes"), train=64, test=16)
        halfstep.train(MODEL, data, iterations=4, out=Path(scratch, "run"))
        records = list(LogReader(Path(scratch, "run", NAME)))
    steps = [record for record in records if record["event"] == "step"]
    head, tail = records[: records.index(steps[0])], records[records.index(steps[0]) :]
    stretched = [
        *(each | {"iterations": _ITERATIONS} if each is head[0] else each for each in head),
        *(steps[at % len(steps)] | {"iteration": at + 1} for at in range(_ITERATIONS)),
        *(each | {"iteration": _ITERATIONS} for each in tail if each["event"] != "step"),
    ]
    text = "".join(json.dumps(record) + "\n" for record in stretched)
    for index in range(count):
        (run := folder / str(index)).mkdir(parents=True)
        (run / NAME).write_text(text)


def measure(page: "Page", address: str, whole: str) -> dict[str, float]:
    def visit() -> float:
        page.goto("about:blank")
        page.goto(address)
        return page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart") / 1000

    first = visit()
    page.locator(whole).wait_for(timeout=600_000)
    until_whole = page.evaluate("performance.now()") / 1000
    return {"first": first, "whole": until_whole, "again": median(visit() for _ in range(_VISITS))}


def markdown(record: Mapping[str, Any]) -> str:
    rows = [
        [name, *(f"{times[key]:.2f}" for key in ("first", "whole", "again"))]
        for name, times in record["pages"].items()
    ]
    title = f"Seconds in Chromium, with {record['runs']} runs and {record['images']:,} images"
    return table(title, ["Page", "First visit", "Until filled in", "Later visits"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--images", type=int, default=50_000)
    parser.add_argument("--folder", type=Path, help="keeps the files for the next time")
    arguments = parser.parse_args()
    from benchmarks.chromium import new_page

    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.folder or Path(scratch)) / f"{arguments.runs}-{arguments.images}"
        if not root.exists():
            Writer(root / "data", arguments.images).write()
            write_runs(root / "runs", arguments.runs)
            time.sleep(2)  # The server lists a folder that has just changed again and again.
        line = [sys.executable, "-m", "halfstep", "ui", str(root), "--port", "0", "--no-browser"]
        with new_page() as page, subprocess.Popen(line, stdout=subprocess.PIPE) as server:
            try:
                base, token = re.split(r"\?", server.stdout.readline().decode().strip())
                page.goto(f"{base}static/icon.svg?{token}")
                pages = {
                    name: measure(page, base + path, whole)
                    for name, (path, whole) in _PAGES.items()
                }
            finally:
                server.terminate()
    record = {"runs": arguments.runs, "images": arguments.images, "pages": pages}
    write_record(RESULTS / "ui.json", **record, load_average=os.getloadavg()[0])
    print(markdown(record))


if __name__ == "__main__":
    main()
