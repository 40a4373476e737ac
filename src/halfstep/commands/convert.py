"""Writing a model's files in another format or precision."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from halfstep.commands.engines import policy_for
from halfstep.commands.model_options import ModelOptions
from halfstep.errors import HalfstepError, counted, warn
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.writer import Options, Outputs
from halfstep.formats.reading import weight_files
from halfstep.formats.writing import checked_suffix
from halfstep.network.export import save_onnx
from halfstep.network.network import Network
from halfstep.network.onnx_check import Comparison
from halfstep.policy import Policy, inference_policy
from halfstep.quantize.calibration_data import at_calibration_depth, calibration_inputs
from halfstep.replaced_files import Keeper

_FOR_ONNX = ("calibrate", "ranges", "outputs", "threshold", "nms", "symmetric")
_COMPARED = 4
"""Calibration images on which the file is compared with its source."""


def convert_model(
    given: Collection[str],
    *,
    out: Path,
    outputs: Outputs,
    threshold: float,
    nms: float | None,
    symmetric: bool,
    **flags: Any,
) -> tuple[dict[str, Any], Comparison | None]:
    """Takes the command's parameters, and the names of those that the user gave.

    Returns the report that `--json` prints, and how an ONNX file compares with its source.
    """
    suffix, model = checked_suffix(out), ModelOptions(**flags)
    _check_flags(suffix, outputs, given)
    onnx = Options(outputs=outputs, threshold=threshold, overlap=nms, symmetric=symmetric)
    for source in (model.model, *weight_files(model.model, model.weights)):
        if source and os.path.exists(source) and out.exists() and out.samefile(source):
            raise HalfstepError(f"{out}: that is the file being converted. Choose another name.")
    if suffix == ".onnx":
        libraries.onnx()
    model.select_device()
    policy = inference_policy(model.precision or ("int8" if model.calibrate else "fp32"))
    if onnx.symmetric and not policy.uses_int8:
        raise HalfstepError("--symmetric is for int8. Ask for that, or leave it out.")
    definition, weights = model.read()
    if suffix in (".onnx", ".safetensors"):
        definition = model.with_preprocessing(definition)
    definition = definition.with_bit_depth(model.bit_depth)
    if model.calibrate and policy.uses_int8:
        definition = at_calibration_depth(model.calibrate, definition)
    net, found, compared = Network(definition, weights).eval(), None, None
    if suffix == ".onnx":
        policy = policy_for(model, net, policy)
        found, compared = _write_onnx(net, out, policy, onnx, model.calibrate)
    else:
        with Keeper().keeping(out):
            net.save(out, policy)
        if weights is None and suffix != ".cfg" and definition.graph.tensors():
            warn("the model's weights are random, and so are the file's. Give --weights.")
    report = {"file": out, "precision": str(policy), "bytes": out.stat().st_size}
    return report | (found or {}), compared


def _check_flags(suffix: str, outputs: str, given: Collection[str]) -> None:
    needs = dict.fromkeys(_FOR_ONNX if suffix != ".onnx" else (), "an .onnx file")
    if suffix == ".onnx" and outputs != "nms":
        needs = dict.fromkeys(("threshold", "nms"), "--outputs nms")
    if suffix not in (".onnx", ".safetensors"):
        needs |= dict.fromkeys(("mean", "scale", "channel_order"), "an .onnx or .safetensors file")
    if suffix not in (".onnx", ".safetensors", ".cfg"):
        needs["bit_depth"] = "an .onnx, .safetensors or .cfg file"
    for name, what in needs.items():
        if name in given:
            flag = name.replace("_", "-")
            raise HalfstepError(f"--{flag} is for {what}. Ask for that, or leave it out.")


def _write_onnx(
    net: Network, out: Path, policy: Policy, settings: Options, data: str | None
) -> tuple[dict[str, Any], Comparison | None]:
    """Returns what the JSON says of an ONNX file, and how the file compares with its source."""
    images, on = None, "noise"
    if data:
        x = torch.cat(calibration_inputs(data, net.definition)[:_COMPARED])
        images, on = dict.fromkeys(net.graph.inputs, x), counted(len(x), "calibration image")
    export, compared = save_onnx(net, out, policy, settings, images)
    graph, macs = export.definition.graph, export.definition.graph.macs()
    used = (node.name for node in graph.needed_for(graph.outputs))
    products = Counter(export.types[name].name for name in used if name in macs)
    return {
        "products": dict(products.most_common()),
        "difference": compared and compared.differences,
        "on": on,
        "verdict": compared.verdict if compared else "unknown",
    }, compared
