import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from halfstep.kernels import cpu
from halfstep.precision import audit, runtime
from halfstep.precision.capabilities import Capabilities


@pytest.fixture(autouse=True)
def cpu_without_16_bit_units(monkeypatch):
    """The same plans on every machine."""
    for module in (runtime, audit):
        monkeypatch.setattr(module, "capabilities_of", lambda device: Capabilities())


@pytest.fixture
def int16_kernels():
    if cpu.status().isa is None:
        pytest.skip(cpu.status().reason)


@pytest.fixture
def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 16, 3, stride=2), nn.Tanh(), nn.Flatten()),
        *(nn.Dropout(0.1), nn.Linear(144, 4)),
    )


@pytest.fixture
def batch():
    return torch.randn(8, 3, 8, 8), torch.arange(8) % 4


@pytest.fixture
def snapshot():
    """Copies of some objects' state, which compare equal only if every bit is the same."""

    def take(*objects):
        leaves, shape = tree_flatten(copy.deepcopy([each.state_dict() for each in objects]))
        return str(shape), [
            (x.dtype, x.contiguous().reshape(-1).view(torch.uint8).tolist())
            if isinstance(x, torch.Tensor)
            else x
            for x in leaves
        ]

    return take


class Trace(TorchDispatchMode):
    """Each operation's name and tensor operands. It shares no code with the audit."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x.detach().clone() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        self.calls.append((str(func).rpartition(".")[0], tensors))
        return func(*args, **(kwargs or {}))

    def operands(self, name):
        return [tensors for called, tensors in self.calls if called == name]


@pytest.fixture
def trace():
    return Trace()
