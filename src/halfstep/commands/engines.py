"""A command's model in an engine, which needs PyTorch."""

import torch

from halfstep.backends.exporter import Exporter
from halfstep.commands.model_options import ModelOptions
from halfstep.console import progress
from halfstep.engine.compiler import build_engine, compile
from halfstep.engine.engine import Engine
from halfstep.engine.snapshot import snapshot
from halfstep.errors import HalfstepError, warn
from halfstep.formats.model import Definition, Weights
from halfstep.formats.onnx import libraries
from halfstep.network.network import Network
from halfstep.policy import Policy
from halfstep.quantize.calibration_table import check_normalization


def policy_for(model: ModelOptions, net: Network, precision: str | Policy | None) -> Policy:
    """`precision` as a policy for `net`, calibrated if that was asked for."""
    policy = net.definition.inference_precision(precision or ("int8" if model.calibrate else None))
    if model.calibrate is None and model.ranges:
        raise HalfstepError("--ranges says how to calibrate. Give --calibrate DATA with it.")
    if model.calibrate is None:
        check_normalization(net.definition.preprocessing, policy)
        return policy
    libraries.onnx()
    exporter = Exporter(snapshot(net, torch.device("cpu")))
    with progress("Calibrating") as bar:
        return exporter.calibrated(policy, model.calibrate, model.ranges or "least-error", bar)


def compile_model(
    model: ModelOptions,
    definition: Definition,
    weights: Weights | None,
    device: torch.device,
    scoring: bool = False,
) -> Engine:
    """For `scoring`, INT8 runs as its file would: no input is handed to FP32."""
    if weights is None:
        warn("the model's weights are random, so its results mean nothing. Give --weights.")
    net = Network(definition, weights).eval()
    policy = policy_for(model, net, model.precision)
    if scoring and policy.uses_int8:
        return build_engine(net, policy, device, model.threads)
    return compile(net, policy, threads=model.threads, device=device)
