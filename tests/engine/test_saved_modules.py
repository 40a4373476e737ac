"""PyTorch modules as model files, which run without the modules' code."""

import copy

import pytest
import torch
from torch import nn

import halfstep
from halfstep import HalfstepError
from halfstep.backends.arguments import tensors_of
from tests.engine.convnets import Between, Mixed, Odd, ResNet, UNet, trained
from tests.formats.onnx.files import assert_near, run
from tests.formats.pytorch.test_reader import Pair

pytestmark = pytest.mark.filterwarnings("error::halfstep.HalfstepWarning")


class Transformer(nn.Module):
    """With a class token and positions, and coordinates that FP16 cannot hold."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 4)
        self.token, self.places = (nn.Parameter(torch.randn(1, n, 16)) for n in (1, 5))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.block(x + self.places)).sigmoid() + 4000


def saved(model, path, *args, precision=None, **kwargs):
    engine = halfstep.compile(model, "fp32")
    engine(*args, **kwargs)
    copy.deepcopy(engine).save(path, precision)
    return path


@pytest.mark.parametrize("kind", [ResNet, UNet, Mixed, Odd, Transformer])
def test_the_file_gives_the_modules_tensors_for_any_batch(kind, tmp_path):
    model, x = trained(kind()), torch.rand(5, 3, 8, 8)
    net = halfstep.load(saved(model, tmp_path / "model.safetensors", x[:3]))
    expected = [each.float() for each in tensors_of(model(x))]
    assert_near(net(x), expected)
    assert_near(halfstep.compile(net)(x), expected, 5e-3)
    net.save(tmp_path / "model.onnx")
    assert_near(run(tmp_path / "model.onnx", x).values(), expected)


def test_it_runs_natively_and_what_follows_the_last_weights_stays_in_fp32(tmp_path):
    model, x = trained(Transformer()), torch.rand(2, 3, 8, 8)
    net = halfstep.load(saved(model, tmp_path / "model.safetensors", x))
    (found,) = (engine := halfstep.compile(net))(x)
    assert (found - model(x)).abs().max() < 0.01
    assert "native" in repr(engine) or halfstep.kernels.cpu.status().isa is None


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_several_tensors_are_several_inputs(suffix, tmp_path):
    model, queries = Pair().eval(), torch.rand(3, 5, 8)
    images = [torch.rand(3, 3, 4, 6), torch.randint(256, (3, 3, 4, 6), dtype=torch.uint8)]
    path = saved(model, tmp_path / f"model.{suffix}", images, queries=queries, gain=2.0)
    inputs = {f"input{k}": x.float() for k, x in enumerate([*images, queries])}
    found = run(path, inputs).values() if suffix == "onnx" else halfstep.load(path)(inputs)
    assert_near(found, tensors_of(model(images, queries=queries, gain=2.0)))


def test_another_size_is_refused_even_where_the_shapes_would_fit(tmp_path):
    model = trained(Between(lambda x: x * x.shape[3]))
    engine = halfstep.compile(model, "fp32")
    engine(torch.rand(1, 3, 72, 80))
    engine.save(tmp_path / "model.safetensors", "fp16")
    net = halfstep.load(tmp_path / "model.safetensors")
    for each in (net, halfstep.compile(net)):
        with pytest.raises(HalfstepError, match="saved for 3x72x80"):
            each(torch.rand(1, 3, 80, 72))


@pytest.mark.parametrize(
    ("function", "name", "precision", "message"),
    [
        (torch.lgamma, "m.safetensors", None, "call of lgamma, so it cannot run without its code"),
        (lambda x: x / x.amax(), "m.safetensors", None, "mixes the samples"),
        (torch.relu, "m.safetensors", "int16", "cannot store weights as integers"),
        (torch.relu, "m.weights", None, "Use .onnx or .safetensors"),
    ],
)
def test_what_no_file_can_hold_is_refused(function, name, precision, message, tmp_path):
    engine = halfstep.compile(Between(function).eval(), "fp32")
    engine(torch.rand(1, 3, 8, 8))
    with pytest.raises(HalfstepError, match=message):
        engine.save(tmp_path / name, precision)
    assert not list(tmp_path.iterdir())
