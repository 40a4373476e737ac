"""PyTorch's calls as operations: written at one batch size, and run at others."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfstep
from tests.engine.convnets import Between, Odd, trained
from tests.formats.onnx.files import assert_near, run

UNARY = [
    "abs",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "neg",
    "reciprocal",
    "rsqrt",
    "sin",
    "sqrt",
    "square",
    "tanh",
]


def attention(x):
    """The batch leaves the first axis, and comes back."""
    batch, channels, height, width = x.shape
    qkv = torch.cat([x, x.sin(), x.cos()], 1).flatten(2).transpose(1, 2)
    qkv = qkv.reshape(batch, -1, 3, 2, channels // 2).permute(2, 0, 3, 1, 4)
    q, k, v = qkv.reshape(3, batch * 2, -1, channels // 2).chunk(3)
    mixed = torch.bmm((q[0] @ k[-1].transpose(-2, -1)).softmax(-1), v.squeeze(0))
    return mixed.view(batch, 2, height, width, -1).permute(0, 1, 4, 2, 3).reshape(x.shape)


def windows(x):
    """The samples share an axis with five windows each."""
    rows = x.view(len(x), 8, 5, 2, 12).permute(2, 0, 1, 3, 4).reshape(-1, 8, 24).log_softmax(2)
    return rows.view(5, -1, 8, 2, 12).permute(1, 2, 0, 3, 4).flatten(2, 3)


def weights_from_the_input(x):
    kernel = x.mean(0)[:, None, :3, :3]
    return F.linear(F.conv2d(x, kernel, groups=8), x.amax((0, 1))[:4, :10], x.mean((0, 1, 3))[:4])


CALLS = {
    "unary": lambda x: sum(getattr(torch, name)(x.sigmoid() + 1) for name in UNARY),
    "activations": lambda x: (
        F.hardswish(x) + F.hardsigmoid(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.selu(x)
    ),
    "activations with settings": lambda x: (
        F.elu(x, 0.3) + F.softplus(x, 2) + F.leaky_relu(x.tanh(), 0.3) + F.hardtanh(x, -0.2, 0.4)
    ),
    "slopes": nn.Sequential(nn.PReLU(8), nn.PReLU()),
    "arithmetic": lambda x: torch.add(2 - x, x**2, alpha=3).maximum(x / 3).minimum(x - x.sin()),
    "reductions": lambda x: x.sum(1) + x.amin((1, -1))[..., None] + x.mean() + x.mean(0)[0],
    "attention": attention,
    "windows": windows,
    "stacks": lambda x: torch.stack([x, -x]).amax(0) + torch.stack([x, x.sin()], -1).sum(-1),
    "two copies of the batch": lambda x: torch.cat([x, x.sin()]).view(2, -1, 8, 10, 12).sum(0),
    "pieces": lambda x: torch.cat(x.split([3, 5], 1)[::-1], 1)[:, :, 1:-1:2, -5:],
    "expansion": lambda x: x.amax(2, True).expand(-1, -1, 3, -1) + x.mean(0).expand_as(x)[:, :, :3],
    "a vector": lambda x: x @ torch.linspace(0, 1, 12),
    "products of samples": lambda x: x.flatten(1) @ x.flatten(1).transpose(0, 1),
    "paddings": lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "replicate"), (0, 1, -1, 2, 1, 0), value=2),
    "rolls and steps": lambda x: (
        x.roll((3, -2), (2, 3)).narrow(3, -5, 4) + x.unbind(3)[-1][..., None]
    ),
    "spreads": lambda x: F.normalize(x) + x.std((2, 3), keepdim=True) + x.max(1, True).values,
    "one-axis convolutions": nn.Sequential(
        nn.Flatten(2), nn.Conv1d(8, 6, 4, padding="same"), nn.ConvTranspose1d(6, 4, 3, 2)
    ),
    "masked attention": lambda x: F.scaled_dot_product_attention(x, x.sin(), -x, is_causal=True),
    "a product added": lambda x: torch.addcmul(x, x.sin(), torch.arange(12.0), value=2),
    "sizes alone": lambda x: x + torch.ones_like(x).cumsum(2) * x.new_full((12,), 2),
    "pixels into channels": nn.Sequential(nn.ChannelShuffle(2), nn.PixelUnshuffle(2)),
    "pixel shuffle": nn.PixelShuffle(2),
    "resizing": nn.Sequential(
        nn.Upsample((7, 15)), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    ),
    "transposed convolution": nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2),
    "weights from the input": weights_from_the_input,
    "pools": nn.Sequential(nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2)),
    "adaptive pools": nn.Sequential(nn.AdaptiveAvgPool2d((3, 5)), nn.AdaptiveMaxPool2d(1)),
    "norms": nn.Sequential(
        *(nn.GroupNorm(2, 8), nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True)),
        *(nn.LayerNorm(12), nn.LayerNorm((10, 12), elementwise_affine=False)),
    ),
}


def written(model, path):
    engine = halfstep.compile(model, "fp32")
    engine(torch.rand(1, 3, 10, 12))
    engine.save(path)
    return path


MIXING = {"reductions", "expansion", "products of samples", "weights from the input"}


@pytest.mark.filterwarnings("error::halfstep.HalfstepWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*CALLS, "odd"])
def test_the_file_serves_any_batch(name, tmp_path):
    model = trained(Between(CALLS[name]) if name in CALLS else Odd())
    with (
        pytest.warns(halfstep.HalfstepWarning, match="in FP32") if name in MIXING else nullcontext()
    ):
        path = written(model, tmp_path / "model.onnx")
    for x in (torch.rand(2, 3, 10, 12), torch.rand(7, 3, 10, 12)):
        expected = model(x) if name == "odd" else [model(x)]
        assert_near(run(path, x).values(), [each.float() for each in expected])
