"""Finds the runs, data sets, models and weights in a workspace, by the names of their files."""

import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.data.images import is_image
from halfstep.data.splits import SPLIT_NAMES, TRAINING
from halfstep.formats.paths import suffix_of
from halfstep.report.log import FORMAT, NAME
from halfstep.ui.runs import JOB
from halfstep.ui.workspace import Workspace

RUNS = "runs"

_DEPTH = 8
_PATIENCE = 0.3
"""Seconds that a page waits for a search. A slower one goes on behind it."""
_SETTLED_NS = 2 * 10**9
"""A folder that changed more recently could change again and keep its time stamp."""
_SKIPPED = {"__MACOSX", "__pycache__", "node_modules", "site-packages"}
_PARTS = {*SPLIT_NAMES, "testing", "images", "labels", "annotations", "jpegimages", "imagesets"}
_PART = re.compile(rf"({'|'.join(_PARTS)})\d*", re.IGNORECASE)
_WEIGHTS = re.compile(r".*\.(weights|conv\.\d+|caffemodel|safetensors)")
_CLASS_LIST = re.compile(r"classes\.txt|.*\.names")
_IDX = re.compile(r".*images[-.]idx3-ubyte(\.gz)?")
_HEADS = {
    ".cfg": ("Darknet", rb"(?m)^\W{0,9}\[net(work)?\]"),
    ".prototxt": ("Caffe solver", rb"(?m)^[^#\n]*\bbase_lr\s*:"),
    ".data": ("Darknet", rb"(?mi)^\W{0,9}(train|valid|test)\s*="),
    ".yaml": ("YOLO", rb"(?msi)\A(?=.*^\W{0,3}(names|nc) *:).*^\W{0,3}(train|val) *:"),
    ".csv": ("CSV of boxes", rb"(?i)\A[^\n]*x_?min"),
    ".jsonl": ("run", re.escape(FORMAT.encode())),
}
"""For each suffix, the kind of file and what its beginning must hold to be one."""
_HEADS |= {".yml": _HEADS[".yaml"], ".dataset": _HEADS[".data"]}


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    preset: str = ""
    """For a data set, the built-in model that suits it, if its layout tells."""


@dataclass
class Contents:
    runs: list[Path] = field(default_factory=list)
    datasets: list[Entry] = field(default_factory=list)
    models: list[Entry] = field(default_factory=list)
    weights: list[Path] = field(default_factory=list)
    links_outside: list[Path] = field(default_factory=list)
    is_complete: bool = False


@dataclass
class _Listing:
    """A folder's entries, with its images and label files only noted."""

    version: int | None
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    links_outside: list[str] = field(default_factory=list)
    has_images: bool = False
    has_xml: bool = False


class Catalog:
    """Lists only the folders that have changed since the last search."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._lock = workspace, threading.Lock()
        self._listings: dict[Path, _Listing] = {}
        self._kinds: dict[Path, tuple[int, str]] = {}
        self.latest, self._rest_until = Contents(), 0.0
        self._search: threading.Thread | None = None

    def contents(self) -> Contents:
        """Up to date if a search is quick, and otherwise those of the last one."""
        with self._lock:
            is_idle = self._search is None or not self._search.is_alive()
            if self._search is None or (is_idle and time.monotonic() >= self._rest_until):
                self._search = threading.Thread(target=self._refresh, daemon=True)
                self._search.start()
            search = self._search
        search.join(_PATIENCE)
        return self.latest

    def runs(self) -> list[Path]:
        """Those of the last search, and every job in `runs/` at this moment."""
        jobs = (job.parent for job in (self._workspace.root / RUNS).glob(f"*/{JOB}"))
        new = (path for path in set(jobs) - set(self.latest.runs) if not path.is_symlink())
        return [*self.latest.runs, *filter(self._workspace.holds, new)]

    def _refresh(self) -> None:
        began, found = time.monotonic(), Contents(is_complete=True)
        self._visit(self._workspace.root, 0, found)
        seconds = time.monotonic() - began
        if seconds > _PATIENCE and self.latest.is_complete:
            self._rest_until = began + 10 * seconds
        self.latest = found

    def _visit(self, folder: Path, depth: int, found: Contents) -> None:
        listing = self._listing(folder)
        found.links_outside += (folder / name for name in listing.links_outside)
        found.weights += (folder / name for name in listing.files if _WEIGHTS.fullmatch(name))
        if JOB in listing.files or (NAME in listing.files and self._kind(folder / NAME)):
            found.runs.append(folder)
            return
        described, before = [], len(found.datasets)
        for path in (folder / name for name in listing.files):
            suffix = suffix_of(path)
            if suffix in (".cfg", ".prototxt") and (kind := self._kind(path)):
                found.models.append(Entry(path, kind))
            elif suffix in (".data", ".dataset", ".yaml", ".yml") and (kind := self._kind(path)):
                described.append(Entry(path, kind, "detector" * (kind == "YOLO")))
        inner = {name: folder / name for name in listing.folders if depth < _DEPTH}
        for path in inner.values():
            self._visit(path, depth + 1, found)
        holds_others = len(found.datasets) > before
        if not described and (entry := self._dataset_in(folder, inner, holds_others)):
            described.append(entry)
        found.datasets[before:before] = described

    def _dataset_in(self, folder: Path, inner: dict[str, Path], holds_others: bool) -> Entry | None:
        """Only a guess from the layout. The data set's readers have the last word."""
        own = self._listings[folder]
        parts = {name.lower(): self._listings[path] for name, path in inner.items()}
        training = next((path for name, path in inner.items() if name.lower() in TRAINING), None)
        near = [folder, *(path for name, path in inner.items() if _PART.fullmatch(name))]
        files = [path / name for path in near for name in self._listings[path].files]
        is_part = folder != self._workspace.root and _PART.fullmatch(folder.name)
        if any(map(_IDX.fullmatch, own.files)):
            return Entry(folder, "IDX", "classifier")
        if "data.mdb" in own.files and not re.search("val|test", folder.name):
            return Entry(folder, "LMDB")
        if not is_part:
            annotated = "annotations" in parts and parts["annotations"].has_xml
            if annotated or (own.has_images and own.has_xml):
                return Entry(folder, "PASCAL VOC", "detector")
            for file in files:
                if file.suffix == ".json" and file.parent != folder and _is_coco(file):
                    return Entry(folder, "COCO", "detector")
                if file.suffix == ".csv" and self._kind(file):
                    return Entry(folder, "CSV of boxes", "detector")
            if (own.has_images or "images" in parts) and any(map(_CLASS_LIST.fullmatch, own.files)):
                return Entry(folder, "Images and label files", "detector")
        if holds_others or (is_part and folder.name.lower() != "images"):
            return None
        if self._has_class_folders(training or folder):
            return Entry(folder, "Class folders", "classifier")
        if "train.txt" in own.files and _head(folder / "train.txt", rb"\A.*\.\w+ \d+\s"):
            return Entry(folder / "train.txt", "List of images", "classifier")
        return None

    def _has_class_folders(self, folder: Path) -> bool:
        names = [name for name in self._listings[folder].folders if not _PART.fullmatch(name)]
        listings = (self._listings.get(folder / name) for name in names)
        return sum(bool(each and each.has_images) for each in listings) >= max(len(names) / 2, 2)

    def _listing(self, folder: Path) -> _Listing:
        listing = _Listing(None)
        with suppress(OSError):
            version = folder.stat().st_mtime_ns
            if (known := self._listings.get(folder)) and known.version == version:
                return known
            listing.version = version if time.time_ns() - version > _SETTLED_NS else None
            with os.scandir(folder) as entries:
                for entry in entries:
                    self._note(entry, listing)
        listing.folders.sort()
        listing.files.sort()
        self._listings[folder] = listing
        return listing

    def _note(self, entry: os.DirEntry[str], listing: _Listing) -> None:
        name = entry.name
        if name.startswith(".") or name in _SKIPPED:
            return
        if entry.is_dir(follow_symlinks=False):
            listing.folders.append(name)
        elif is_image(name):
            listing.has_images = True
        elif name.lower().endswith(".xml"):
            listing.has_xml = True
        elif name.endswith(".txt") and name.count(".") == 1:
            if name in ("classes.txt", "train.txt") and self._is_file(entry):
                listing.files.append(name)
        elif self._is_file(entry):
            listing.files.append(name)
        elif not self._workspace.holds(entry):
            listing.links_outside.append(name)

    def _is_file(self, entry: os.DirEntry[str]) -> bool:
        return os.path.isfile(entry) and (not entry.is_symlink() or self._workspace.holds(entry))

    def _kind(self, path: Path) -> str:
        """Empty if the file does not begin as its suffix promises."""
        kind, pattern = _HEADS[suffix_of(path)]
        try:
            version = path.stat().st_mtime_ns
        except OSError:
            return ""
        if path not in self._kinds or self._kinds[path][0] != version:
            self._kinds[path] = version, kind if _head(path, pattern) else ""
        return self._kinds[path][1]


def _is_coco(file: Path) -> bool:
    return file.parent.name.lower() == "annotations" or "coco" in file.name


def _head(path: Path, pattern: bytes) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        # Without its zeros, UTF-16 reads as ASCII.
        return bool(re.search(pattern, file.read(1 << 15).replace(b"\0", b"")))
    return False
