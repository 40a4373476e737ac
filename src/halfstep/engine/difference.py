"""How far an ONNX file, run in ONNX Runtime, is from the network that it was written of."""

import numpy as np
import torch
from torch import Tensor

from halfstep.data.fitting import fit_batch
from halfstep.detection.boxes import corners
from halfstep.detection.decode import decode
from halfstep.detection.head_inputs import HeadInputs
from halfstep.engine.check import relative_error
from halfstep.formats.model import Definition
from halfstep.formats.onnx.session import Session
from halfstep.graph.heads import heads_of
from halfstep.network.network import Network

_BOXES = 100
"""The best-scoring boxes of an image are compared. No one sees the size of the others."""


def noise_for(definition: Definition) -> dict[str, Tensor]:
    """One sample of each input. The first is a picture of coarse noise, prepared as any other."""
    random = np.random.default_rng(0)
    inputs: dict[str, Tensor] = {}
    for name, shape in definition.graph.inputs.items():
        if len(shape) == 3 and shape[0] in (1, 3) and not inputs:
            pixels = random.integers(0, 256, (1, 32, 32, shape[0]), np.uint8)
            inputs[name] = fit_batch(pixels, (shape[0], *shape[1:3]), definition.preprocessing)
        else:
            inputs[name] = torch.from_numpy(random.random((1, *shape), np.float32))
    return inputs


@torch.no_grad()
def differences(net: Network, model: bytes, inputs: dict[str, Tensor]) -> dict[str, float]:
    """By relative norm, for each output of a file whose outputs are raw or decoded."""
    session, graph = Session(model), net.graph
    found, expected = session(inputs), dict(zip(graph.outputs, net(inputs), strict=True))
    heads = [head for _, head in heads_of(graph)]
    if not heads or session.outputs != ["boxes", "scores"]:
        errors = map(relative_error, found, expected.values())
        return dict(zip(session.outputs, errors, strict=True))

    height, width = next(iter(inputs.values())).shape[2:]
    raws = HeadInputs(graph)(expected, (height, width))
    ours: dict[str, list[Tensor]] = {"boxes": [], "scores": []}
    theirs = []
    for boxes, scores, every in zip(*found, decode(heads, raws, (height, width), -1), strict=True):
        best = every.by_score()[:_BOXES]
        ours["boxes"].append(torch.from_numpy(corners(best.boxes)))
        ours["scores"].append(torch.from_numpy(best.scores))
        theirs.append((boxes[best.slots], scores[best.slots, best.classes]))
    return {
        name: relative_error(torch.cat(parts), torch.cat(ours[name]))
        for name, parts in zip(ours, zip(*theirs, strict=True), strict=True)
    }
