"""An engine's model, from a file or from PyTorch, made ready for calibration and for saving."""

import copy
import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from halfstep.backends.accuracy import maps_over_batch
from halfstep.backends.arguments import (
    Arguments,
    Call,
    batch_of,
    call,
    first_sample,
    map_tensors,
    shapes_of,
    tensors_of,
    unpacked,
)
from halfstep.backends.concurrency import setting_up
from halfstep.backends.reference import TorchReference
from halfstep.errors import HalfstepError, warn
from halfstep.fast_path import relative_error
from halfstep.files import StrPath
from halfstep.formats.model import Definition
from halfstep.formats.onnx import libraries
from halfstep.formats.onnx.writer import BATCH, Options
from halfstep.formats.pytorch.program import ExportError
from halfstep.formats.pytorch.reader import Reading, read
from halfstep.formats.pytorch.whole_graph import foreign_call, whole_graph
from halfstep.ir.folding import fold_batchnorm
from halfstep.ir.graph import Shape
from halfstep.ir.passes import PASSES
from halfstep.network.export import Export, export_of, save_onnx, write_onnx
from halfstep.network.network import Network
from halfstep.network.onnx_check import Inputs, Source
from halfstep.network.tensors import to_tensors
from halfstep.policy import PRESETS, Policy
from halfstep.precision.layers import find_layers
from halfstep.precision.planner import asked_settings
from halfstep.precision.tf32 import tf32
from halfstep.quantize import migration
from halfstep.quantize.calibrate import Method, Progress, calibrate
from halfstep.quantize.calibration_table import calibration_of, normalization_flags
from halfstep.torch_compat import tree_unflatten

if TYPE_CHECKING:
    from halfstep.quantize.calibration_data import Data


class Exporter:
    def __init__(self, reference: nn.Module) -> None:
        """`reference` is a snapshot."""
        self._reference = reference
        self._network = reference if type(reference) is Network else None

    def __call__(self, policy: Policy, sample: Shape | None = None) -> Export:
        """`sample` is the shape of one input. None: as the model declares it."""
        if self._network:
            return export_of(self._network, policy, sample)
        example = Arguments.of([torch.empty(1, *sample or (), device="meta")], {})
        export, obstacle = _export_module(self._on_cpu(), policy, example)
        if obstacle:
            raise HalfstepError(f"{obstacle}, so it cannot run in INT8. Use auto.")
        return export

    def save(self, path: StrPath, policy: Policy, latest: Call | None, options: Options) -> None:
        """With the checks of `halfstep convert`. A module needs its `latest` arguments."""
        model = self._on_cpu()
        if self._network:
            save_onnx(self._network, path, policy, options, source=model)
            return
        assert latest is not None
        args, kwargs = latest
        example = Arguments.of(args, {key: kwargs[key] for key in sorted(kwargs)})
        lone = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        example = Arguments.of([first_sample(args[0])], {}) if lone else first_sample(example)
        as_onnx = Path(path).suffix.lower() == ".onnx"
        export, obstacle = _export_module(model, policy if as_onnx else Policy("fp32"), example)
        flat, inputs = _Flat(model, example), export.definition.graph.inputs

        def noise(count: int) -> Inputs:
            pairs = zip(inputs.items(), _noise(example, count).tensors, strict=True)
            return {name: x.float().reshape(-1, *shape) for (name, shape), x in pairs}

        def source(given: Inputs) -> list[Tensor]:
            return flat(*given.values())

        if not as_onnx:
            _write_model(path, export, obstacle, policy, options, source, noise(1))
        elif not obstacle:
            write_onnx(path, export, options, source, None if policy.uses_int8 else noise(1))
        else:
            written = _by_pytorch(flat, noise(2), obstacle)
            export = replace(export, asked=dict.fromkeys(export.asked, "fp32"))
            warn(f"{path}: {obstacle}, so torch.onnx.export has written the file, in FP32.")
            write_onnx(path, export, replace(options, symmetric=False), source, noise(3), written)

    def calibrated(
        self,
        policy: Policy,
        data: "Data",
        method: Method = "least-error",
        progress: Progress = lambda *_: None,
    ) -> Policy:
        from halfstep.quantize.calibration_data import calibration_inputs  # It loads OpenCV.

        if not policy.uses_int8:
            raise HalfstepError(
                f"only int8 is calibrated, and the precision is {policy}. Ask for int8, or leave "
                "the calibration data out."
            )
        net = self._network
        inputs = calibration_inputs(data, net.definition if net else None)
        if len(shapes := {tuple(x.shape[1:]) for x in inputs}) > 1:
            raise HalfstepError("the calibration inputs differ in shape. Resize them to one.")
        if net:
            net.checked_inputs({next(iter(net.graph.inputs)): inputs[0]})
        export = self(Policy("fp32"), shapes.pop())
        with torch.inference_mode(False):
            found = calibrate(export.network(), [x.clone() for x in inputs], method, progress)
        if net:
            found = replace(found, levels=normalization_flags(net.definition.preprocessing))
        return replace(policy, calibration=found.as_text())

    def _on_cpu(self) -> nn.Module:
        model = self._reference
        on_card = any(each.is_cuda for each in (*model.parameters(), *model.buffers()))
        return copy.deepcopy(model).cpu() if on_card else model


def _export_module(model: nn.Module, policy: Policy, example: Arguments) -> tuple[Export, str]:
    """Also says why, if its graph cannot stand for the module."""
    calibration, settings = calibration_of(policy), asked_settings(find_layers(model), policy)
    old = calibration is not None and migration.is_numbered(calibration)
    try:
        with setting_up(), tf32(False):  # `torch.export` reads the older TF32 flags.
            x, passes = unpacked(_noise(example, 1)), migration.PASSES if old else PASSES
            reading = read(model, *x, list(settings), batch=1, passes=passes)
    except ExportError as error:
        raise HalfstepError(
            f"{type(model).__name__} cannot be exported for inputs of {shapes_of(example)} "
            f"({error}). INT8 and saving need code that torch.export can trace."
        ) from None
    if foreign := foreign_call(reading):
        obstacle = f"Halfstep has no operation for the model's call of {foreign}"
    else:
        obstacle = "the model mixes the samples of a batch" * _mixes(model, reading, example)
    graph, arrays = fold_batchnorm(*whole_graph(reading))
    definition = Definition(graph, traced=True)
    asked = dict.fromkeys(definition.postprocessing(), "fp32")
    for node in graph.needed_for(graph.macs()):
        first, *_ = reading.layers[node.name]
        asked[node.name] = (PRESETS[policy.base] if first is None else settings[first]).forward_type
    if calibration and old:
        calibration, asked = migration.migrated(calibration, graph, reading.calls, asked)

    def finish(outputs: Sequence[Tensor]) -> Any:
        given = iter(outputs)
        leaves = [next(given) if isinstance(x, fx.Node) else x for x in reading.tail.outputs]
        return tree_unflatten(leaves, reading.structure)

    layers = dict.fromkeys(asked, ()) | {**reading.layers}
    return Export(definition, to_tensors(arrays), asked, calibration, layers, finish), obstacle


def _noise(example: Arguments, count: int) -> Arguments:
    """`count` samples, which differ in size too. A tensor without a batch axis stays one."""
    generator = torch.Generator().manual_seed(0)

    def like(x: Tensor) -> Tensor:
        level = 255 if x.dtype == torch.uint8 else 1 if x.is_floating_point() else 2
        rows = range(count if x.shape[:1] == (1,) else 1)
        parts = [torch.rand(x.shape, generator=generator) * level / 3**row for row in rows]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(x.dtype)

    return map_tensors(like, example)


class _Flat(nn.Module):
    """A module as its file is called: it takes and gives only tensors, and takes them in FP32."""

    def __init__(self, model: nn.Module, example: Arguments) -> None:
        super().__init__()
        self.model, self._example = model, replace(example, given=None)

    @torch.no_grad()
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(inputs, self._example.tensors, strict=True)
        tensors = (
            (x if x.dim() == y.dim() else x.reshape(y.shape)).to(y.dtype, copy=True)
            for x, y in pairs
        )
        return list(tensors_of(call(self.model, replace(self._example, tensors=tuple(tensors)))))


def _mixes(model: nn.Module, reading: Reading, example: Arguments) -> bool:
    """Whether the samples of a batch affect each other."""
    outputs = [x for x in reading.tail.outputs if isinstance(x, fx.Node)]

    class Varying(_Flat):
        def forward(self, *inputs: Tensor) -> list[Tensor]:
            pairs = zip(outputs, super().forward(*inputs), strict=True)
            return [y.float().nan_to_num() for x, y in pairs if x not in reading.tail.constants]

    x = Arguments.of(_noise(example, 2).tensors, {})
    if batch_of(x) != 2:
        return False
    try:
        return not maps_over_batch(TorchReference(Varying(model, example), torch.device("cpu")), x)
    except Exception:  # Its code takes one sample at a time.
        return False


def _write_model(
    path: StrPath,
    export: Export,
    obstacle: str,
    policy: Policy,
    options: Options,
    source: Source,
    inputs: Inputs,
) -> None:
    if obstacle:
        raise HalfstepError(
            f"{path}: {obstacle}, so it cannot run without its code. Save it as ONNX."
        )
    net = export.network()
    pairs = zip(net(inputs), source(inputs), strict=True)
    error = max(relative_error(x.nan_to_num(), y.float().nan_to_num()) for x, y in pairs)
    net.save(path, policy, outputs=options.outputs, symmetric=options.symmetric)
    if error > 1e-3:
        warn(
            f"{path}: on noise it differs from the module by {error:.2g}. Check it on your images."
        )


def _by_pytorch(model: _Flat, inputs: Inputs, obstacle: str) -> bytes:
    file, count, onnx = io.BytesIO(), len(model(*inputs.values())), libraries.onnx()
    names = [f"output{number}" for number in range(count)] if count > 1 else ["output"]
    try:
        with setting_up(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                *(model.eval(), tuple(inputs.values()), file),  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=names,
                dynamic_axes={name: {0: BATCH} for name in inputs},
                opset_version=18,
                dynamo=False,
            )
    except Exception as error:  # The model's own code runs here, and may raise anything.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise HalfstepError(
            f"{obstacle}, and torch.onnx.export fails too ({reason}). Write that part another way."
        ) from None
    proto = onnx.load_from_string(file.getvalue())
    proto.producer_name = "halfstep"
    return bytes(proto.SerializeToString())
