"""A traced module does what its Python would do, or is not traced."""

import copy
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from halfstep.precision.runtime import runtime_of
from tests.tracing.compare import (
    Around,
    assert_close,
    is_traced_whole,
    needs_kernels,
    passed,
    prepared,
)

pytestmark = needs_kernels
GAIN = 1.0


def stores(m, y):
    m.latest = y.detach()
    return y


def counts(m, y):
    m.state["calls"] += 1
    return y * m.state["calls"]


def appends(m, y):
    m.history.append(len(m.history))
    return y * len(m.history)


def clamps(m, y):
    with torch.no_grad():
        m.last.weight.mul_(0.9)
    return y


def writes_a_view(m, y):
    y[:, :4].mul_(2)
    return y


def stores_unnamed(m, y):
    m.__dict__["gain"] = m.gain + 1
    return y * m.gain


def reads_an_earlier_view(m, y):
    view = m.shift.view(1, 1)
    m.shift.add_(1)
    return y + view


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Reversed(nn.Module):
    forward = staticmethod(Reversal.apply)


def catches(m, y):
    try:
        return y * random.random()
    except BaseException:
        return y


IMPURE = {
    "an attribute": stores,
    "the table of attributes": stores_unnamed,
    "a buffer under its view": reads_an_earlier_view,
    "a backward pass of its own": lambda m, y: m.reversed(y),
    "sizes from the data": lambda m, y: y + y.tensor_split(y[0, :, 0, 0].argmax()[None])[0].sum(),
    "a dictionary": counts,
    "a list": appends,
    "Python's dice": lambda m, y: y * random.random(),
    "NumPy's dice": lambda m, y: y * np.random.rand(),
    "a caught refusal": catches,
    "a branch on the data": lambda m, y: y * 2 if y[0, 0, 0, 0] > 0 else y,
    "a number from the data": lambda m, y: y / y.std().item(),
    "a mask": lambda m, y: y + y[y > 1].mean(),
    "a view": writes_a_view,
    "a weight": clamps,
    "a weight's data": lambda m, y: y + m.last.weight.data.mul_(0.9).sum(),
    "a plain tensor": lambda m, y: y * m.tally.add_(1),
}


def twins(code, **parts):
    plain = Around(code, **parts)
    return prepared(plain), plain


def assert_same_pass(ours, plain, seed=0):
    torch.manual_seed(seed)
    x, found = torch.randn(3, 8, 12, 10), []
    for model in (ours, plain):
        random.seed(seed), np.random.seed(seed)
        found.append(passed(model, x, seed))
    assert_close(*found, 4e-3)


@pytest.mark.parametrize("name", IMPURE)
def test_code_with_an_effect_or_a_choice_runs_once_in_every_pass(name):
    parts = {"state": {"calls": 0}, "history": [], "tally": torch.ones(()), "gain": 1.0}
    ours, plain = twins(IMPURE[name], shift=nn.Buffer(torch.ones(1)), reversed=Reversed(), **parts)
    for seed in range(4):
        assert_same_pass(ours, plain, seed)
    assert (ours.state, ours.history) == (plain.state, plain.history)
    assert not is_traced_whole(ours)
    assert "is not traced, since" in str(runtime_of(ours).plan)


def test_a_print_appears_once_in_every_pass(capsys):
    ours, _ = twins(lambda m, y: print("here") or y)
    for _ in range(3):
        passed(ours, torch.randn(3, 8, 12, 10))
    assert capsys.readouterr().out == "here\n" * 3


def test_a_bound_method_of_a_list_is_called_once_in_every_pass():
    ours, log = prepared(Around(lambda m, y: m.note("here") or y)), []
    ours.note = log.append
    for _ in range(3):
        passed(ours, torch.randn(3, 8, 12, 10))
    assert log == ["here"] * 3


def reads(m, y):
    y = y * getattr(m.settings, m.key) * m.factor.weight
    y = m.extra(y) * m.gain * m.settings.gain * m.table["gain"] * m.gains[-1] * GAIN
    return y * m.factor * (2 if m.training else 3)


CHANGES = {
    "a number": lambda m: setattr(m, "gain", 2.0),
    "an object's attribute": lambda m: setattr(m.settings, "gain", 2.0),
    "one that a string names": lambda m: setattr(m.settings, "chosen", 2.0),
    "a tensor's attribute": lambda m: setattr(m.factor, "weight", 2.0),
    "an item": lambda m: m.table.update(gain=2.0),
    "a longer list": lambda m: m.gains.append(2.0),
    "a buffer's values": lambda m: m.factor.fill_(2.0),
    "another buffer": lambda m: setattr(m, "factor", weighted(2.0)),
    "the mode": lambda m: m.eval(),
    "a stride": lambda m: setattr(m.last, "stride", (2, 2)),
    "a layer": lambda m: setattr(m, "extra", nn.Tanh()),
    "an added layer": lambda m: m.extra.append(nn.Tanh()),
    "a patched forward": lambda m: setattr(m.extra, "forward", torch.tanh),
    "a frozen weight": lambda m: m.first.weight.requires_grad_(False),
    "new data": lambda m: setattr(m.first.weight, "data", m.first.weight.data.flip(0)),
    "another layout": lambda m: m.to(memory_format=torch.channels_last),
    "no bias": lambda m: setattr(m.first, "bias", None),
    "a hook": lambda m: m.first.register_forward_hook(lambda _, __, y: y * 2),
    "a hook on a weight": lambda m: m.first.weight.register_hook(lambda grad: grad * 2),
}


def weighted(number):
    x = torch.tensor(number)
    x.weight = 1.0
    return x


def reader():
    settings = SimpleNamespace(gain=1.0, chosen=1.0)
    parts = {"settings": settings, "key": "chosen", "table": {"gain": 1.0}, "gains": [1.0]}
    plain = Around(reads, gain=1.0, extra=nn.Sequential(nn.Identity()), **parts)
    plain.register_buffer("factor", weighted(1.0))
    ours = prepared(plain)
    assert_same_pass(ours, plain)
    assert is_traced_whole(ours)
    return ours, plain


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_pass_follows_a_change(name):
    ours, plain = reader()
    for model in (ours, plain):
        CHANGES[name](model)
    assert_same_pass(ours, plain)


def test_the_next_pass_follows_a_global(monkeypatch):
    ours, plain = reader()
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_same_pass(ours, plain)


def test_a_value_that_changes_in_every_pass_is_not_traced_each_time():
    ours, plain = reader()
    for step in range(12):
        ours.gain = plain.gain = 1 + step / 10
        assert_same_pass(ours, plain)
    assert len(runtime_of(ours).traces[ours].found) < 8


def test_the_children_of_an_impure_module_are_traced():
    block = Around(lambda m, y: m.norm(y).tanh(), norm=nn.BatchNorm2d(16))
    ours, plain = twins(lambda m, y: m.block(y) * random.random(), channels=8, last=12, block=block)
    assert_same_pass(ours, plain)
    assert runtime_of(ours).traces[ours.block].noted


def test_a_buffer_that_the_code_changes_is_changed_once_in_every_pass():
    def averages(m, y):
        m.mean.mul_(0.9).add_(y.detach().mean())
        return y + m.mean

    plain = Around(averages)
    plain.register_buffer("mean", torch.ones(()))
    ours = prepared(plain)
    for seed in range(3):
        assert_same_pass(ours, plain, seed)
    assert is_traced_whole(ours)


def test_a_buffer_may_change_after_a_sum_has_read_it():
    def centres(m, y):
        centred = y - m.centre.view(16, 1, 1) + m.centre
        m.centre.mul_(0.5).add_(y.detach().mean())
        m.steps.add_(1, alpha=2)
        return centred

    parts = {"centre": nn.Buffer(torch.ones(16, 1, 1)), "steps": nn.Buffer(torch.tensor(0))}
    ours, plain = twins(centres, **parts)
    for seed in range(2):
        assert_same_pass(ours, plain, seed)
    assert is_traced_whole(ours)


Pair = namedtuple("Pair", "left right")
FORMS = {
    "a named tuple": lambda m, y: torch.cat(Pair(y[:, 8:], y[:, :8].tanh()), 1),
    "one of PyTorch's": lambda m, y: y * torch.cat(y.detach().aminmax(dim=0, keepdim=True)).sum(0),
    "a view by keyword": lambda m, y: y.view(size=(3, 16, 120)).view_as(y),
    "complex numbers": lambda m, y: torch.view_as_complex(y.view(3, 16, 12, 5, 2)).abs(),
    "padded channels": lambda m, y: nn.functional.pad(y, (0, 0, 0, 0, 1, -1), "reflect"),
    "noise in a map's layout": lambda m, y: nn.functional.alpha_dropout(y, 0.3, True),
}


@pytest.mark.parametrize("name", FORMS)
def test_unusual_forms_of_a_call(name):
    ours, plain = twins(FORMS[name])
    for seed in range(2):
        assert_same_pass(ours, plain, seed)
    assert is_traced_whole(ours)


def test_a_copy_of_a_traced_model_trains_by_itself():
    ours, plain = reader()
    twin = copy.deepcopy(ours)
    nn.init.zeros_(ours.first.weight)
    assert_same_pass(twin, plain)
