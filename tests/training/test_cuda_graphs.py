"""Recorded training against eager training. On the CPU, a tape stands in for CUDA graphs."""

import copy
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

import halfstep
from halfstep import HalfstepWarning
from halfstep.backends.cuda.capture import GraphRecorder
from halfstep.ir import maps, ops
from halfstep.training import cuda_graphs, fused_norms
from halfstep.training.cuda_graphs import GraphedPasses, graphed
from halfstep.training.fused_norms import FusedNorms
from tests.cuda.tape import TapeRecorder
from tests.engine.graphs import conv, graph_of, network_of, relative_error

pytestmark = pytest.mark.filterwarnings("error::halfstep.HalfstepWarning")
SWISH = ops.Activation("swish")


def small_graph():
    block = (conv(16, activation=SWISH), conv(16, activation=SWISH), (ops.Add(), 1, 0))
    return graph_of(*block, ops.Dropout(0.25), conv(8, 1, ops.LINEAR, None))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


class Trainer:
    def __init__(self, net, precision, device, recorded, norms=None):
        self.net = copy.deepcopy(net).to(device, memory_format=torch.channels_last).train()
        self.device, self.steps = device, 0
        optimizer = torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.9)
        self.stepper, self.forward = halfstep.prepare(self.net, optimizer, precision), self.net.run
        if recorded:
            self.recorder = TapeRecorder() if device.type == "cpu" else GraphRecorder(device)
            self.forward = GraphedPasses(self.net, self.stepper, self.recorder, norms)

    def step(self, side=16, gain=1.0):
        """An update of three passes, the same for every trainer at this step."""
        self.steps += 1
        torch.manual_seed(self.steps)
        passes = [(torch.rand(2, 3, side, side) * gain).to(self.device) for _ in range(3)]
        return self.stepper.step([lambda x=x: self.loss(x) for x in passes])

    def loss(self, x):
        x = x.contiguous(memory_format=torch.channels_last)
        (y,) = self.forward(x, self.net.graph.outputs)
        # A recording takes the gradient in the output's layout, which decides the order of sums.
        y.register_hook(lambda grad: torch.empty_like(y.detach()).copy_(grad))
        return (y - 1).square().mean()


def assert_same_training(recorded, eager, tolerance=None):
    if tolerance is None:
        tolerance = (
            0 if recorded.device.type == "cpu" else 5e-3
        )  # cuDNN's sums have no fixed order.
    ours, theirs = (list(each.net.state_dict().values()) for each in (recorded, eager))
    assert relative_error(ours, theirs) <= tolerance


def pair(precision, device, graph=None, norms=None):
    net = network_of(graph or small_graph())
    return Trainer(net, precision, device, True, norms), Trainer(net, precision, device, False)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "pure-bf16"])
def test_accumulation_dropout_and_changing_sizes(device, precision):
    recorded, eager = pair(precision, device)
    sides = [16, 16, 24, 16, 8, 24]
    for side in sides:
        assert recorded.step(side).loss == pytest.approx(eager.step(side).loss, rel=1e-2)
    assert_same_training(
        recorded, eager, 2e-2 if device.type == "cuda" and "bf" in precision else None
    )
    assert recorded.forward.replays >= 3 * (len(sides) - 1)
    if device.type == "cpu":
        assert recorded.recorder.recordings == 2 * len(set(sides))


def test_a_repair_is_followed_by_new_recordings(device):
    recorded, eager = pair("fp16", device)
    for trainer in (recorded, eager):
        trainer.step(), trainer.step()
        for_layer = trainer.net.get_submodule("1").conv.weight
        for_layer.detach().mul_(1e5)
        with pytest.warns(HalfstepWarning, match="1"):
            result = trainer.step()
        assert (result.applied, result.repairs[0].layer) == (True, "1")
    replays = recorded.forward.replays
    for trainer in (recorded, eager):
        assert trainer.step().applied
        assert trainer.step(24).applied
    assert recorded.forward.replays >= replays + 6
    assert_same_training(recorded, eager)


def test_the_recordings_give_up_their_memory_before_a_repair_runs_the_layers(device):
    recorded, _ = pair("fp16", device)
    replays, record, alive = weakref.WeakSet(), recorded.recorder.record, []

    def watched(work):
        replay, result = record(work)
        replays.add(replay := partial(replay))
        return replay, result

    recorded.recorder.record = watched
    recorded.step(), recorded.step(), recorded.step(24)
    assert len(replays) == 4
    recorded.net.get_submodule("0").register_forward_hook(lambda *_: alive.append(len(replays)))
    with pytest.warns(HalfstepWarning, match="overflow"):
        assert recorded.step(gain=1e6).applied
    assert set(alive) == {0}


def test_a_recorded_backward_pass_that_is_wrong_is_not_used(device):
    recorded, eager = pair("fp16", device)
    record = recorded.recorder.record

    def loses_a_gradient(work):
        replay, result = record(work)
        if result is not None:
            return replay, result
        return lambda: (replay(), recorded.forward._grads["1.conv.weight"].zero_()), None

    recorded.recorder.record = loses_a_gradient
    with pytest.warns(HalfstepWarning, match="gives layer 1 other gradients"):
        [recorded.step() for _ in range(3)]
    [eager.step() for _ in range(3)]
    assert_same_training(recorded, eager)


def test_a_bad_batch_changes_nothing_even_at_a_new_size(device):
    recorded, _ = pair("fp16", device)
    recorded.step(), recorded.step()
    before = copy.deepcopy(recorded.net.state_dict())
    for side in (16, 24):
        with pytest.warns(HalfstepWarning):
            assert not recorded.step(side, gain=torch.nan).applied
    torch.testing.assert_close(recorded.net.state_dict(), before, rtol=0, atol=0)
    replays = recorded.forward.replays
    assert recorded.step(24).applied
    assert recorded.forward.replays >= replays + 3


def test_shared_and_frozen_and_unused_weights(device):
    graph = graph_of(conv(8), conv(8), conv(8), conv(8), outputs=[2])
    nodes = tuple(replace(node, shares="1") if node.name == "2" else node for node in graph.nodes)
    recorded, eager = pair("fp32", device, replace(graph, nodes=nodes))
    for trainer in (recorded, eager):
        trainer.step(), trainer.step()
        trainer.net.get_submodule("0").requires_grad_(False)
        trainer.step(), trainer.step()
    assert_same_training(recorded, eager)


def test_old_sizes_are_dropped_and_come_back(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_RECORDINGS", 2)
    recorded, eager = pair("fp32", device)
    for side in (8, 8, 12, 16, 8):
        recorded.step(side), eager.step(side)
    assert_same_training(recorded, eager)
    if device.type == "cpu":
        assert recorded.recorder.recordings == 2 * 4


def test_a_layer_that_waits_for_the_device_ends_graph_mode_and_not_the_run():
    recorded, eager = pair("fp32", torch.device("cpu"))
    recorded.net.get_submodule("1").register_forward_hook(lambda _, __, y: y + 0 * y.sum().item())
    with pytest.warns(HalfstepWarning, match="could not record.*Training goes on"):
        [recorded.step() for _ in range(3)]
    [eager.step() for _ in range(3)]
    assert_same_training(recorded, eager)


def test_a_random_crop_is_not_frozen_into_a_graph():
    with pytest.warns(HalfstepWarning, match="layer 0 draws its random crop on the host"):
        pair("fp32", torch.device("cpu"), graph_of(maps.Crop((8, 8)), conv(4)))


def test_two_passes_before_one_backward_are_refused():
    recorded, _ = pair("fp32", torch.device("cpu"))
    recorded.step()
    first, _ = (recorded.loss(torch.rand(2, 3, 8, 8)) for _ in range(2))
    with pytest.raises(RuntimeError, match="before the next one"):
        first.backward()


def test_on_a_cpu_it_says_that_it_does_nothing():
    trainer = Trainer(network_of(small_graph()), "fp32", torch.device("cpu"), False)
    with pytest.warns(HalfstepWarning, match="needs a CUDA device"):
        assert graphed(trainer.net, trainer.stepper) == trainer.net.run


def counting_stand_in(monkeypatch, gain):
    calls = []

    def stand_in(sums, norm, activation):
        calls.append(sums.shape)
        return fused_norms.activate(norm(sums), activation) * gain

    pytest.importorskip("triton")
    monkeypatch.setattr(fused_norms, "_fused", stand_in)
    return calls


def test_fused_norms_are_checked_once_and_then_recorded(monkeypatch):
    calls = counting_stand_in(monkeypatch, gain=1)
    recorded, eager = pair("fp16", torch.device("cpu"), norms=FusedNorms())
    for _ in range(3):
        recorded.step(), eager.step()
    assert len(calls) == 1 + 2 + 2  # The check; two layers in the warm-up and in the recording.
    assert_same_training(recorded, eager, 1e-3)


def test_a_fused_norm_that_is_wrong_is_named_and_not_used(monkeypatch):
    calls = counting_stand_in(monkeypatch, gain=1.1)
    recorded, eager = pair("fp16", torch.device("cpu"), norms=FusedNorms())
    with pytest.warns(HalfstepWarning, match="layer 0: the fused batch norm failed"):
        [recorded.step() for _ in range(3)]
    [eager.step() for _ in range(3)]
    assert len(calls) == 1
    assert_same_training(recorded, eager)


@pytest.mark.cuda
def test_auto_is_recorded_even_in_a_pass_whose_data_is_due_to_be_examined(monkeypatch):
    monkeypatch.setattr("halfstep.precision.choice._ROUND", 1)
    recorded, eager = pair("auto", torch.device("cuda"))
    for _ in range(3):
        recorded.step(), eager.step()
    assert recorded.forward.replays >= 6
    assert_same_training(recorded, eager)


@pytest.mark.cuda
@pytest.mark.triton
def test_cuda_graphs_with_fused_norms_trains_as_eager_mode_does():
    recorded, eager = pair("fp16", torch.device("cuda"))
    recorded.forward = graphed(recorded.net, recorded.stepper)
    for side in (8, 8, 4, 8):
        assert recorded.step(side).loss == pytest.approx(eager.step(side).loss, rel=1e-2)
    assert recorded.forward.replays >= 9
    assert_same_training(recorded, eager, 1e-2)
