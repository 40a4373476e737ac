"""ONNX export of a network: folds batch norm, quantises, writes the file and checks it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halfstep.errors import HalfstepError, some_of, warn
from halfstep.files import StrPath, write_atomically
from halfstep.formats.arrays import check_finite
from halfstep.formats.model import Definition
from halfstep.formats.onnx.libraries import has_onnxruntime
from halfstep.formats.onnx.writer import Options, is_own, to_bytes
from halfstep.ir.folding import fold_batchnorm
from halfstep.ir.graph import Shape
from halfstep.ir.precision import NodePrecision
from halfstep.network import onnx_check
from halfstep.network.network import Network, check_random, random_layers
from halfstep.network.onnx_check import Comparison, Inputs, Source
from halfstep.network.onnx_session import Session
from halfstep.network.tensors import to_arrays, to_tensors
from halfstep.policy import Policy
from halfstep.precision.layers import find_layers
from halfstep.precision.planner import asked_settings
from halfstep.quantize.annotate import assign_types, quantize
from halfstep.quantize.calibration_table import Calibration, calibration_of, check_normalization
from halfstep.replaced_files import Keeper


@dataclass(frozen=True)
class Export:
    """A model with batch norm folded, and what is asked of it."""

    definition: Definition
    tensors: Mapping[str, Tensor]
    """FP32, on the CPU."""
    asked: Mapping[str, str]
    """Each node's `forward_type`."""
    calibration: Calibration | None
    layers: Mapping[str, Sequence[str | None]]
    """For each node, the layers of the plan whose work it does."""
    finish: Callable[[Sequence[Tensor]], Any]
    """From the raw outputs of the file to what the model returns."""
    untrained: bool = False

    @cached_property
    def types(self) -> dict[str, NodePrecision]:
        return assign_types(self.definition.graph, self.tensors, self.asked)

    def network(self) -> Network:
        return Network(self.definition, self.tensors).eval().requires_grad_(False)

    def report_fallbacks(self) -> None:
        types = self.types
        if unfit := [name for name in types if "do not fit" in types[name].reason]:
            warn(f"these layers stay in FP32, since their weights need it: {some_of(unfit)}.")
        if any(each.name == "bf16" for each in types.values()):
            warn("few runtimes multiply BF16, so the file stores it and computes in FP32.")

    def serialized(self, options: Options) -> bytes:
        """Runs the INT8 pass, and then the writer."""
        graph, tensors, types = self.definition.graph, self.tensors, self.types
        if any(each.name == "int8" for each in types.values()):
            assert self.calibration is not None
            tensors, types = quantize(graph, tensors, types, self.calibration, options.symmetric)
        return to_bytes(self.definition, to_arrays(tensors), types, options, self.untrained)


def export_of(net: Network, policy: Policy, sample: Shape | None = None) -> Export:
    """`sample` is the shape of one input. None: as the model declares it."""
    graph, arrays = fold_batchnorm(net.graph, to_arrays(net.state_dict()))
    if sample:
        graph = replace(graph, inputs={**graph.inputs, next(iter(graph.inputs)): sample})
    settings = asked_settings(find_layers(net), policy)
    places = list(map(list(dict.fromkeys(graph.outputs)).index, graph.outputs))
    return Export(
        replace(net.definition, graph=graph),
        to_tensors(arrays),
        {name: each.forward_type for name, each in settings.items()}
        | dict.fromkeys(net.definition.postprocessing(), "fp32"),
        calibration_of(policy),
        {node.name: [node.name] for node in graph.nodes},
        lambda outputs: tuple(outputs[place] for place in places),
    )


def save_onnx(
    net: Network,
    path: StrPath,
    policy: Policy,
    options: Options,
    images: Inputs | None = None,
    source: Source | None = None,
) -> tuple[Export, Comparison | None]:
    """`Network.save`, with what `convert` tells of the file. `source` defaults to the network."""
    weights, random = net.weights(), random_layers(net)
    check_finite(weights.tensors, path)
    check_normalization(net.definition.preprocessing, policy)
    check_random(path, random)
    # The network itself may be in training, on a GPU or under a plan.
    plain = Network(net.definition, to_tensors(weights.tensors)).eval()
    export = replace(export_of(plain, policy), untrained=bool(random))
    return export, write_onnx(path, export, options, source or plain, images)


def write_onnx(
    path: StrPath,
    export: Export,
    options: Options,
    source: Source,
    images: Inputs | None = None,
    model: bytes | None = None,
) -> Comparison | None:
    """Runs the file first, on `images` or on noise. None if that cannot be done.

    `model` is the file, if something else has made it.
    """
    types = {name: each.name for name, each in export.types.items()}
    if options.symmetric and "int8" not in export.asked.values():
        raise HalfstepError("symmetric is for int8. Ask for that, or leave it out.")
    model = checked = model or export.serialized(options)
    inputs = images or onnx_check.noise_for(export.definition)
    export.report_fallbacks()
    found, doubt = None, ""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if halves := [name for name, kind in types.items() if kind == "fp16"]:
                onnx_check.warn_of_overflow(export.network(), inputs, halves)
            if not has_onnxruntime():
                raise HalfstepError("ONNX Runtime is not installed.")
            if options.outputs == "nms":  # Which boxes are kept says little about the numbers.
                Session(model)(inputs)
                checked = export.serialized(replace(options, outputs="decoded"))
            errors = onnx_check.differences(source, export.definition.graph, checked, inputs)
        found = Comparison(errors, frozenset(types.values()), on_noise=not images)
        doubt = str(found) if found.verdict == "differs" else ""
    except Exception as error:  # ONNX Runtime's have no other base. Another runtime may do better.
        doubt = f"The file was not checked: {error}"
    may_be_better = (doubt and has_onnxruntime()) or not is_own(path)
    with Keeper().keeping(path) if may_be_better else nullcontext():
        write_atomically(path, model)
    if export.untrained:
        warn(f"{path}: the model's weights are random, and so are the file's. Load its own (-w).")
    if doubt:
        warn(f"{path}: {doubt}")
    return found
