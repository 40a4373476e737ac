"""What a whole training step asks of a GPU. On the CPU, an H100's plan is traced."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import halfstep
from benchmarks.architectures import network
from halfstep.bench.random_data import random_batch, steady_recipe
from halfstep.formats.model import Definition
from halfstep.ir import ops
from halfstep.ir.graph import Graph, Node
from halfstep.ir.losses import CrossEntropy
from halfstep.network.network import Network
from halfstep.precision import runtime
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.gpu import gpu_of
from halfstep.precision.ranks import Ranks
from halfstep.recipe import Recipe
from halfstep.tasks.losses import loss_of
from halfstep.training.trainer import Trainer
from tests.cuda.gpus import H100
from tests.cuda.tape import reads_values, waits_in
from tests.engine.graphs import conv, graph_of, network_of

MODELS = ["yolov3", "yolo-voc.2.0", "cnn"]


def model(name):
    return halfstep.load(name) if name == "cnn" else network(name, size=64, narrow=16)


def settled(name, device, graph=False):
    """A trainer whose loss scale has found its level, and its batch as a loader hands it over."""
    net = model(name)
    batch = random_batch(net.graph, net.graph.inputs["input"], 4, torch.device("cpu"))
    if device == "cuda":
        batch = type(batch)(batch.images.pin_memory(), batch.targets.pin_memory(), batch.sources)
    recipe = steady_recipe(net.definition.recipe, 4, 2)
    trainer = Trainer(net, recipe, "fp16", torch.device(device), graph=graph)
    for _ in range(2):
        trainer.step(batch)
    return trainer, batch


class Trace(TorchDispatchMode):
    """Takes whatever derives from the weights for a device tensor, and counts reads of those."""

    def __init__(self, net):
        super().__init__()
        self.on_device = {each.untyped_storage().data_ptr(): each for each in net.parameters()}
        self.waits, self.calls = [], []

    def is_on_device(self, *values):
        tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
        return any(each.untyped_storage().data_ptr() in self.on_device for each in tensors)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator.overloadpacket.__name__, args))
        if self.is_on_device(args, kwargs):
            if reads_values(operator, args):
                self.waits.append(str(operator))
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor) and each.numel():
                    self.on_device[each.untyped_storage().data_ptr()] = each
        return result


def traced_step(name, monkeypatch):
    monkeypatch.setattr(runtime, "capabilities_of", lambda _: Capabilities(H100))
    trainer, batch = settled(name, "cpu")
    trace = Trace(trainer.network)

    def watch(method):
        original = getattr(torch.Tensor, method)

        def counted(tensor, *args, **options):
            if trace.is_on_device(tensor):
                trace.waits.append(method)
            return original(tensor, *args, **options)

        monkeypatch.setattr(torch.Tensor, method, counted)

    # These reach no operator on a CPU.
    for method in ("tolist", "numpy", "cpu"):
        watch(method)
    with trace:
        result = trainer.step(batch).result
    assert (result.applied, len(result.repairs)) == (True, 0)
    return trace


@pytest.mark.parametrize("name", MODELS[:2])
def test_a_step_is_16_bit_between_layers_with_one_wait_and_a_fused_update(name, monkeypatch):
    trace = traced_step(name, monkeypatch)
    assert len(trace.waits) == 1, trace.waits
    counts = Counter(operator for operator, _ in trace.calls)
    assert counts["_fused_sgd_"] == 2  # With decay, and without.
    assert counts["convolution"] == counts["convolution_backward"] > 0
    assert counts["native_batch_norm"] == counts["native_batch_norm_backward"] > 0
    for operator, args in trace.calls:
        if operator.startswith(("convolution", "native_batch_norm", "leaky_relu", "max_pool")):
            assert args[0].dtype == torch.float16, operator
        if operator in ("convolution", "native_batch_norm"):
            assert args[0].is_contiguous(memory_format=torch.channels_last), operator
        if operator == "native_batch_norm":
            assert {each.dtype for each in args[1:5]} == {torch.float32}


@pytest.mark.parametrize("name", MODELS[:2])
def test_the_loss_mixes_no_devices_and_reads_nothing_back(name):
    # A meta tensor has no values to read, and refuses to meet a CPU tensor.
    net = model(name)
    objective, shapes = loss_of(net.graph), net.graph.shapes()
    raws = [torch.empty(4, *shapes[n], device="meta", requires_grad=True) for n in objective.nodes]
    targets = random_batch(net.graph, (3, 64, 64), 4, torch.device("cpu")).targets
    objective(raws, targets, (64, 64), 4).loss.backward()
    assert [raw.grad.shape for raw in raws] == [raw.shape for raw in raws]


@pytest.mark.cuda
@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(MODELS[0], marks=pytest.mark.real_gpu("it takes long")), *MODELS[1:]]
)
def test_a_step_waits_for_the_gpu_once(name, graph):
    (trainer, batch), metrics = settled(name, "cuda", graph), []
    waits = waits_in(lambda: metrics.append(trainer.step(batch)))
    assert (metrics[0].result.applied, len(metrics[0].result.repairs)) == (True, 0)
    assert len(waits) == 1, waits


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_maps_are_channels_last_only_on_tensor_cores(precision):
    net, seen = network_of(graph_of(conv(8), conv(8), ops.GlobalPool(), ops.Softmax())), []
    gpu = gpu_of(torch.device("cuda"))
    net.get_submodule("1").conv.register_forward_hook(lambda _, __, y: seen.append(y))
    trainer = Trainer(net, steady_recipe(Recipe(), 2, 1), precision, torch.device("cuda"))
    trainer.step(random_batch(net.graph, (3, 16, 16), 2, torch.device("cpu")))
    last = gpu.tensor_cores and {"fp32": False, "tf32": gpu.tf32, "fp16": True}[precision]
    layout = torch.channels_last if last else torch.contiguous_format
    assert seen[-1].is_contiguous(memory_format=layout)


@pytest.mark.cuda
def test_a_bad_image_on_the_gpu_is_named_though_its_targets_are_on_the_host():
    trainer, _ = settled("cnn", "cuda")
    graph = trainer.network.graph
    batch = random_batch(graph, graph.inputs["input"], 4, trainer.device)
    batch.images[2] = torch.nan
    with pytest.warns(halfstep.HalfstepWarning):
        assert trainer.step(replace(batch, sources=tuple("abcd"))).skipped == ("c",)


@pytest.mark.cuda
@pytest.mark.parametrize("labels", [[1, 0], torch.tensor([1, 0])])
def test_labels_from_the_host_reach_a_loss_on_the_gpu(labels):
    nodes = (Node("loss", CrossEntropy(), ("scores", "labels")),)
    net = Network(Definition(Graph({"scores": (3,), "labels": ()}, nodes, ("loss",))))
    scores = torch.randn(2, 3)
    (loss,) = net({"scores": scores.cuda(), "labels": labels})
    torch.testing.assert_close(loss.cpu(), F.cross_entropy(scores, torch.as_tensor(labels)))


@pytest.mark.cuda
def test_ranks_gather_objects_on_the_models_gpu_whichever_is_current(monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def all_gather_object(values, value, group):
        values[0] = torch.cuda.current_device()

    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather_object)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 1)
    wrapper = SimpleNamespace(device=torch.device("cuda", 1), process_group=None)
    assert (Ranks(wrapper).gather(None), torch.cuda.current_device()) == ([1], 0)
