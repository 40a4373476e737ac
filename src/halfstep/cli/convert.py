"""`halfstep convert`."""

from pathlib import Path
from typing import Any

import click

from halfstep.cli import options
from halfstep.console import note, show, show_json


@click.command("convert")
@options.model
@options.file(
    "--out",
    "-o",
    required=True,
    help="A .onnx, .safetensors, .caffemodel, .weights or .cfg. The suffix picks the format.",
)
@options.names
@options.policy(help="fp32, fp16, bf16, int8 or a policy.  [default: fp32; int8 with --calibrate]")
@options.calibration
@options.choice(
    "--outputs",
    of="decoded raw nms",
    default="decoded",
    help="What a detector's ONNX file gives: every box and score, the heads' maps, or the boxes "
    "that NMS keeps.",
)
@options.threshold(help="With --outputs nms, keep the boxes that score more.")
@options.nms
@options.switch("--symmetric", help="Write INT8 in the form that TensorRT needs.")
@options.preprocessing
@options.common
@click.pass_context
def command(context: click.Context, out: Path, as_json: bool, **flags: Any) -> None:
    """Write MODEL in another format or precision."""
    from halfstep.commands.convert import convert_model

    report, compared = convert_model(options.given(context), out=out, **flags)
    if as_json:
        show_json(report)
        return
    show(f"{out}: {report['bytes']:,} bytes, {report['precision']}", style="bold")
    if "products" in report:
        show(
            "Convolutions and linear layers: "
            + ", ".join(f"{n} in {kind}" for kind, n in report["products"].items())
        )
    if compared:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in compared.differences.items())
        show(f"Relative difference from the source in ONNX Runtime, on {report['on']}: {errors}")
        show(str(compared), style="bold")
    if "fp16" in report.get("products", ()):
        note("FP16 halves the file and is meant for GPUs. On a CPU it is no faster than FP32.")
    if flags["calibrate"]:
        note("What INT8 costs in accuracy is not measured here. `halfstep tune` measures it.")
