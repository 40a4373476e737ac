"""One layer is too large for FP16. torch.amp gives NaN; Halfstep names the layer and goes on."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import halfstep

STEPS = 40
torch.manual_seed(0)
x = torch.randn(128, 16)
y = (x[:, 0] * x[:, 1] > 0).long()


def planted() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(1)
    layers = OrderedDict(stem=nn.Linear(16, 32), relu=nn.ReLU(), hot=nn.Linear(32, 32))
    layers.update(norm=nn.BatchNorm1d(32), tanh=nn.Tanh(), head=nn.Linear(32, 2))
    model = nn.Sequential(layers)
    # The norm that follows undoes this, so in FP32 the model trains as usual.
    model.hot.weight.data *= 2e5
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def with_amp() -> float:
    model, optimizer = planted()
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


def with_halfstep(precision: str) -> float:
    model, optimizer = planted()
    stepper = halfstep.prepare(model, optimizer, precision)
    for _ in range(STEPS):
        result = stepper.step(lambda: F.cross_entropy(model(x), y))  # A repair prints a warning.
    return result.loss


losses = {"torch.amp": with_amp(), "fp16": with_halfstep("fp16"), "fp32": with_halfstep("fp32")}
for name, loss in losses.items():
    print(f"{name}: loss {loss:.4f}")
