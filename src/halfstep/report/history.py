"""A run's metrics, scores, repairs, files and sample images, accumulated from its log."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from halfstep.errors import counted, warn
from halfstep.report.analysis import Illustrated
from halfstep.report.layers import LayerTable
from halfstep.report.log import LogReader, Record
from halfstep.report.meters import Downsampler, StepBucket
from halfstep.report.run_settings import RunSettings

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_INCIDENTS_KEPT = 1000
"""Of each of the kinds that can recur without end."""


@dataclass(frozen=True)
class EvalScore:
    iteration: int
    measure: str
    value: float
    split: str
    images: int


@dataclass(frozen=True)
class Incident:
    iteration: int
    cause: str
    action: str
    layer: str
    message: str


@dataclass(frozen=True)
class Snapshot:
    name: str
    iteration: int
    size: int
    stored: str


class History:
    def __init__(self, log: Path, name: str) -> None:
        self.name = name
        self.state: Literal["training", "stopped", "finished"] = "training"
        self.stop_reason = ""
        self.iteration = 0
        self.time = 0.0
        """Of the latest record, in Unix seconds. A step's is estimated."""
        self.seconds_left: float | None = None
        """As the run last estimated it."""
        self.settings = RunSettings()
        self.changes: set[str] = set()
        """The names of the settings that changed on resuming, the precision among them."""
        self.steps, self.layers, self.gallery = Downsampler(), LayerTable(), SampleImages()
        self.scores: list[EvalScore] = []
        self.mistakes: Illustrated | None = None
        self.snapshots: dict[str, Snapshot] = {}
        self.bytes_per_parameter: float | None = None
        self.counts: Counter[str] = Counter()
        """Of the records of each event."""
        self.incidents_left_out = 0
        self._incidents: dict[str, deque[Incident]] = {}
        self._seconds = defaultdict[str, float](float)
        self._reader = LogReader(log)

    def update(self, then: Callable[[Record], None] | None = None) -> None:
        """Reads the log's new records, and passes each valid one to `then`."""
        malformed = 0
        for record in self._reader:
            try:
                self._on_record(record)
            except (*_MALFORMED, msgspec.ValidationError):
                malformed += 1
                continue
            if then:
                then(record)
        if malformed:
            warn(f"{self._reader.path}: left out {counted(malformed, 'malformed record')}.")

    def _on_record(self, record: Record) -> None:
        event = record["event"]
        self._advance_clock(record)
        match event:
            case "step":
                self.steps.add(StepBucket.of(record))
                self.seconds_left = float(record["left"]) if "left" in record else None
                if "last" in record:
                    self.settings = replace(self.settings, iterations=int(record["last"]))
            case "start" | "resume":
                self._begin(record)
            case "plan":
                self._on_plan(record)
            case "audit":
                self.layers.on_audit(record)
            case "pictures":
                self.gallery.on_pictures(record)
            case "predictions":
                self.gallery.on_predictions(record)
            case "evaluation" if record["score"] is not None:
                self._on_evaluation(record)
            case "mistakes":
                self.mistakes = msgspec.convert(record, Illustrated)
            case "snapshot":
                self._on_snapshot(record)
            case "repair" | "skip" | "unreadable" | "left_out":
                self._on_incident(record)
            case "stop":
                self.state, self.stop_reason = "stopped", str(record["reason"])
                self._forget_checkpoints(record)
            case "end":
                self.state = "finished"
        self.iteration = record["iteration"]
        self.counts[event] += 1

    @property
    def precision(self) -> str:
        return self.layers.policy or self.settings.asked

    @property
    def best(self) -> EvalScore | None:
        """Of equal scores, the latest."""
        return max(reversed(self.scores), key=lambda score: score.value, default=None)

    @property
    def shares(self) -> dict[str, float]:
        return self.layers.shares(self.settings.multiply_adds)

    @property
    def incidents(self) -> list[Incident]:
        kept = (incident for kind in self._incidents.values() for incident in kind)
        return sorted(kept, key=lambda incident: incident.iteration)

    @property
    def caveats(self) -> list[str]:
        """Warnings about the last score, as sentences."""
        if not self.scores:
            return []
        return self.settings.eval_set.caveats(self.scores[-1].images, self.counts["left_out"] > 0)

    @property
    def cpu_wait_share(self) -> float:
        """The share of its time that the run waited for a core."""
        elapsed = self._seconds["elapsed"]
        return min(self._seconds["queued"] / elapsed, 1.0) if elapsed > 0 else 0.0

    def time_breakdown(self) -> dict[str, float]:
        """The run's wall-clock seconds by activity."""
        whole, seconds = self.steps.whole(), self._seconds
        parts = {
            "computing": whole.seconds - whole.waited - whole.network,
            "waiting for data": whole.waited,
            "waiting for the network": whole.network,
            "scoring": seconds["evaluation"],
            "saving": seconds["snapshot"],
            "this report": seconds["reporting"],
        }
        parts["other"] = seconds["elapsed"] - sum(parts.values())
        return {name: max(value, 0.0) for name, value in parts.items()}

    def _advance_clock(self, record: Record) -> None:
        event, seconds = record["event"], self._seconds
        now = self.time + record["seconds"] if event == "step" else float(record["time"])
        if event not in ("start", "resume"):
            seconds["elapsed"] += now - self.time
        self.time = now
        if event != "step":
            for name in ("reporting", "queued"):
                seconds[name] += record.get(name, 0)
        if event in ("evaluation", "snapshot"):
            seconds[event] += record["seconds"]

    def _begin(self, record: Record) -> None:
        before, self.settings, self.state = self.settings, RunSettings.of(record), "training"
        if self.steps.buckets and before.rows:
            # The `darknet` command resumes by naming a backup as its weights.
            self.settings.rows["starting weights"] = before.rows["starting weights"]
            self.changes.update(self.settings.differences(before))

    def _on_plan(self, record: Record) -> None:
        before = self.layers.policy
        self.layers.on_plan(record)
        self.bytes_per_parameter = float(record["bytes_per_parameter"])
        if before not in ("", self.layers.policy):
            self.changes.add("precision")

    def _on_evaluation(self, record: Record) -> None:
        measure, split = str(record["measure"]), str(record["split"])
        value, images = float(record["score"]), int(record["metrics"]["images"])
        if self.scores and self.scores[-1].iteration == record["iteration"]:
            self.scores.pop()
        self.scores.append(EvalScore(record["iteration"], measure, value, split, images))

    def _on_snapshot(self, record: Record) -> None:
        for name, size in record["files"].items():
            self.snapshots.pop(name, None)
            snapshot = Snapshot(name, record["iteration"], int(size), str(record["stored"]))
            self.snapshots[name] = snapshot
        self._forget_checkpoints(record)

    def _forget_checkpoints(self, record: Record) -> None:
        for name in set(self.snapshots) - set(record["checkpoints"]):
            if name.startswith("checkpoints/"):
                del self.snapshots[name]

    def _on_incident(self, record: Record) -> None:
        match record["event"]:
            case "repair":
                cause, action, layer = record["diagnosis"], record["action"], record["layer"]
                messages = [record["message"]]
            case "skip":
                cause, action, layer = "bad data", "skipped", None
                messages = [f"The batch was made from {', '.join(record['files'])}."]
            case "left_out":
                cause, action, layer = "unreadable image", "left out of the score", None
                messages = record["problems"]
            case _:
                cause, action, layer = "unreadable image", "passed over", None
                messages = record["problems"]
        kind = self._incidents.setdefault(str(action), deque(maxlen=_INCIDENTS_KEPT))
        for message in messages:
            self.incidents_left_out += len(kind) == kind.maxlen
            texts = map(str, (cause, action, layer or "", message))
            kind.append(Incident(record["iteration"], *texts))


@dataclass(frozen=True)
class Annotation:
    label: int
    score: float | None
    """None for a label of the data set."""
    box: tuple[float, ...] | None
    """Left, top, width and height as fractions, cut to the image. None for a classifier."""


@dataclass
class SampleImage:
    source: str
    height: int
    width: int
    jpeg: str
    truth: list[Annotation]
    found: list[Annotation] = field(default_factory=list)


class SampleImages:
    """With their labels and the latest predictions."""

    def __init__(self) -> None:
        self.pictures: dict[int, SampleImage] = {}
        self.split = ""
        self.iteration: int | None = None

    @property
    def has_boxes(self) -> bool:
        """A classifier's images each have one label without a box."""
        return all(mark.box for picture in self.pictures.values() for mark in picture.truth)

    def on_pictures(self, record: Record) -> None:
        self.split, self.pictures = str(record["split"]), {}
        for each in record["images"]:
            height, width = map(int, each["size"])
            truth = [Annotation(int(label), None, _box(box)) for label, *box in each["truth"]]
            picture = SampleImage(str(each["source"]), height, width, str(each["jpeg"]), truth)
            self.pictures[each["index"]] = picture

    def on_predictions(self, record: Record) -> None:
        self.iteration = record["iteration"]
        for each in record["images"]:
            if picture := self.pictures.get(each["index"]):
                picture.found = [
                    Annotation(int(label), float(score), _box(box))
                    for label, score, *box in each["found"]
                ]


def _box(corners: list[float]) -> tuple[float, ...] | None:
    if not corners:
        return None
    left, top, right, bottom = (min(max(float(each), 0.0), 1.0) for each in corners)
    return left, top, right - left, bottom - top
