"""The record as Markdown."""

from typing import Any

from benchmarks.records import table


def markdown(record: dict[str, Any]) -> str:
    files = [
        [
            name,
            *(f"{row[runtime]['ms']:.2f}" for runtime in ("auto", "onnxruntime", "openvino")),
            f"{min(row['onnxruntime']['ms'], row['openvino']['ms']) / row['auto']['ms']:.2f}x",
            *(f"{row[precision]['error']:.0e}" for precision in ("auto", "fp32")),
            str(row["auto"]["in_onnx_runtime"]),
            " / ".join(f"{row[runtime]['held_mb']:.0f}" for runtime in ("auto", "onnxruntime")),
        ]
        for name, row in record["files"].items()
    ]
    header = ["File", "`auto`, ms", "ONNX Runtime", "OpenVINO", "Over the faster", "Error"]
    header += ["In `fp32`", "Layers in ONNX Runtime", "MiB held, ours / its"]
    busy = [[k, f"{x['auto']:.2f}x", f"{x['onnxruntime']:.2f}x"] for k, x in record["busy"].items()]
    tables = (
        table("One image on two threads", header, files),
        start(record),
        table("The slowdown beside a busy process", ["File", "Halfstep", "ONNX Runtime"], busy),
    )
    return "\n\n".join(filter(None, tables))


def start(record: dict[str, Any]) -> str:
    rows = [[k, f"{x['seconds']:.2f}", f"{x['peak_mb']:.0f}"] for k, x in record["start"].items()]
    title = "From the start of Python to Yolo-Fastest-xl's boxes"
    return table(title, ["With", "s", "Peak MiB"], rows)
