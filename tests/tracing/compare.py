"""Running a module as native programs, and holding it to plain PyTorch in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import halfstep
from halfstep.kernels import cpu
from halfstep.precision.runtime import runtime_of
from halfstep.tracing.trace import Call

needs_kernels = pytest.mark.skipif(cpu.status().isa is None, reason=cpu.status().reason)


class Around(nn.Module):
    """`code` between two convolutions, so that it reads and writes FP16."""

    def __init__(self, code, channels=16, last=None, **parts):
        super().__init__()
        self.first, self.code = nn.Conv2d(8, channels, 3, padding=1), code
        self.last = nn.Conv2d(last or channels, 12, 3, padding=1)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def prepared(model):
    model = copy.deepcopy(model)
    halfstep.prepare(model)
    return model


def schedules(model):
    return [each.noted for each in runtime_of(model).traces.values() if each.noted]


def is_traced_whole(model):
    traces = runtime_of(model).traces.get(model)
    return bool(traces and traces.noted)


def left_to_pytorch(model):
    steps = (step for schedule in schedules(model) for step in schedule.steps)
    return [step.function.__name__ for step in steps if isinstance(step, Call)]


def passed(model, x, seed=1):
    """The outputs, the gradients of the input and the weights, and the buffers afterwards."""
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    model.zero_grad()
    torch.manual_seed(seed)
    outputs = tree_leaves(model(x))
    noise = torch.Generator().manual_seed(2)
    sum((each * torch.randn(each.shape, generator=noise)).sum() for each in outputs).backward()
    return {
        **{f"output {index}": each.detach() for index, each in enumerate(outputs)},
        "input": x.grad,
        **{name: each.grad for name, each in model.named_parameters()},
        **{name: each.clone() for name, each in model.named_buffers()},
    }


def assert_close(found, expected, tolerance):
    """A bias before a norm has no gradient but for rounding, and is measured by the others'."""
    assert found.keys() == expected.keys()
    sizes = [float(x.double().norm()) for x in expected.values() if x is not None]
    for name, exact in expected.items():
        assert (found[name] is None) == (exact is None), name
        if exact is not None:
            assert found[name].shape == exact.shape, name
            size = float(exact.double().norm())
            size = max(sizes) if size < 1e-5 * max(sizes) and name.endswith("bias") else size
            assert (found[name].double() - exact).norm() <= tolerance * size, name


def assert_native_and_right(model, x, tolerance=4e-3, left=()):
    ours, exact = prepared(model), copy.deepcopy(model).double()
    for _ in range(2):  # The first pass is examined, and the second is not.
        assert_close(passed(ours, x), passed(exact, x), tolerance)
    assert is_traced_whole(ours), runtime_of(ours).plan.untraced
    assert left_to_pytorch(ours) == list(left)
