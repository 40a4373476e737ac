"""A run's records as Markdown."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from benchmarks.peers.contest import LARGE
from benchmarks.peers.runtimes import PEERS
from benchmarks.records import table

Record = Mapping[str, Any]
Records = Mapping[str, Record]
"""One model's, by peer."""

_BASELINES = ("onnxruntime", "openvino")


def speedups(records: Records) -> dict[str, float]:
    """Over the faster of ONNX Runtime and OpenVINO in FP32. Nothing unless both were timed."""
    times = {
        peer: record["median_ms"]
        for peer, record in records.items()
        if "median_ms" in record and record.get("error") is not None
    }
    if not set(_BASELINES) <= set(times):
        return {}
    return {peer: min(map(times.get, _BASELINES)) / time for peer, time in times.items()}


def markdown(models: Mapping[str, Records]) -> str:
    peers = [peer for peer in PEERS if any(peer in records for records in models.values())]
    ours = [peer for peer in peers if peer == "halfstep"]

    def by_peer(title: str, cell: Callable[[Record], str], shown: Sequence[str] = peers) -> str:
        rows = ([name, *(_cell(of[peer], cell) for peer in shown)] for name, of in models.items())
        return table(title, ["Model", *(PEERS[peer].title for peer in shown)], rows)

    tables = [
        by_peer(
            "Median milliseconds, and the speed-up over the faster of ONNX Runtime and OpenVINO "
            "in FP32",
            _time,
        ),
        by_peer("Error against FP32, by relative norm", _error),
        by_peer(
            "Megabytes that loading and running add: at the peak, and held afterwards",
            "{peak_mb:.0f}, {held_mb:.0f}".format_map,
        ),
        by_peer(
            "Seconds to compile with no cached choices, and the share of the int16 peak",
            lambda r: f"{r['compile_seconds']:.1f} s, {r.get('share_of_peak', 0):.0%}",
            ours,
        ),
        table(
            "Halfstep from a JPEG file to boxes, and on a larger input",
            ["Model", "JPEG to boxes", "Over the network", "Pixels", "Time", "Peak memory"],
            ([name, *_details(of)] for name, of in models.items() if _has_details(of)),
        ),
    ]
    notes = [
        f"- {name}, {peer}: {note}"
        for name, records in models.items()
        for peer, record in records.items()
        for note in filter(None, [record.get("failed"), *record.get("warnings", ())])
    ]
    return "\n\n".join(filter(None, [*tables, "\n".join(notes)]))


def _cell(record: Record, cell: Callable[[Record], str]) -> str:
    return "failed" if "failed" in record else cell(record)


def _time(record: Record) -> str:
    ratio = f" ({record['speedup']:.2f}x)" if "speedup" in record else ""
    return f"{record['median_ms']:.1f}{ratio}"


def _error(record: Record) -> str:
    return "not finite" if record["error"] is None else f"{record['error']:.1e}"


def _has_details(records: Records) -> bool:
    return LARGE in records and not any("failed" in records[each] for each in ("halfstep", LARGE))


def _details(records: Records) -> list[str]:
    usual, large = records["halfstep"], records[LARGE]
    boxes = usual["jpeg_to_boxes"]
    growth = [prod(large["input"]) / prod(usual["input"])]
    growth += [large[key] / usual[key] for key in ("median_ms", "peak_mb")]
    times = [f"{boxes[key]:.1f} ms" for key in ("median_ms", "over_network_ms")]
    return [*times, *(f"{factor:.1f}x" for factor in growth)]
