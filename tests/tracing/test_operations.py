"""Each operation of a native program, forward and backward, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.tracing.compare import Around, assert_native_and_right, needs_kernels, prepared

pytestmark = [needs_kernels, pytest.mark.usefixtures("isa")]
KINKED = 0.04
"""Rounding moves a few values across a ReLU's corner, or past another in a maximum."""
some = settings(max_examples=12)


def maps(batch=3, height=12, width=10):
    return torch.randn(batch, 8, height, width)


def with_random_weights(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.5, 0.7)
    return module


SMOOTH = [F.silu, F.mish, F.gelu, torch.sigmoid, torch.tanh, nn.GELU("tanh")]
WITH_CORNERS = [F.relu, F.relu6, F.hardswish, F.hardsigmoid, nn.LeakyReLU(0.2), nn.ReLU(True)]


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("function", SMOOTH + WITH_CORNERS, ids=lambda f: getattr(f, "__name__", f))
def test_activations(function, normed):
    norm = with_random_weights(nn.BatchNorm2d(16)) if normed else nn.Identity()
    model = Around(lambda m, y: m.function(m.norm(y * 4)), norm=norm, function=function)
    assert_native_and_right(model, maps(), 4e-3 if function in SMOOTH else KINKED)


CODES = {
    "residual": lambda m, y: y + m.norm(y.tanh()),
    "twice the same": lambda m, y: y * y + y,
    "gate": lambda m, y: y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid(),
    "pooled gate": lambda m, y: m.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid() * y,
    "map as gate": lambda m, y: y * y.mean(1, keepdim=True).sigmoid(),
    "layer scale": lambda m, y: y + m.scale * y.tanh(),
    "scale and shift": lambda m, y: m.bare(y) * m.scale + m.shift,
    "numbers": lambda m, y: (y * 3 + 1 - y.tanh()) / 2,
    "split": lambda m, y: torch.cat([(parts := y.chunk(2, 1))[1].tanh(), parts[0]], 1),
    "split and rejoined": lambda m, y: torch.cat([*(p := y.split([4, 12], 1)), p[0]], 1)[:, 2:18],
    "twice in a row": lambda m, y: torch.cat([(z := y[:, :8].tanh()), z], 1),
    "along the rows": lambda m, y: torch.cat([y, y.tanh()], 2),
    "along the batch": lambda m, y: torch.cat([y.tanh(), y], 0),
    "strided slice": lambda m, y: y[:, :, 1::2, ::3] + y[:, :, :6, :4],
    "shuffle": lambda m, y: y.view(3, 2, 8, 12, 10).transpose(1, 2).reshape(y.shape),
    "transposed map": lambda m, y: y.transpose(2, 3),
    "expanded": lambda m, y: y + y[:, :1].expand_as(y),
    "channels last": lambda m, y: m.mix(m.layer(y.permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
    "tokens": lambda m, y: m.mix(m.layer(y.flatten(2).transpose(1, 2))).transpose(1, 2).view_as(y),
    "softmax": lambda m, y: y.softmax(1) + F.softmax(y, -1),
    "attention by hand": lambda m, y: ((y @ y.transpose(2, 3)) * 0.3).softmax(-1) @ y,
    "group norm": lambda m, y: F.silu(m.group(y)),
    "frozen norm": lambda m, y: F.silu(m.frozen(y)),
    "norm used twice": lambda m, y: m.norm(m.norm(y).tanh()),
    "weights used twice": lambda m, y: m.gate(m.gate(y).tanh()),
    "mean pool": lambda m, y: F.avg_pool2d(y, 3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda m, y: F.adaptive_avg_pool2d(y, (7, 6)),
    "nearest": lambda m, y: F.interpolate(y, scale_factor=2),
    "bilinear": lambda m, y: F.interpolate(y, (17, 23), mode="bilinear"),
    "corners": lambda m, y: F.interpolate(y, scale_factor=2, mode="bilinear", align_corners=True),
    "bicubic": lambda m, y: F.interpolate(y, (9, 15), mode="bicubic"),
    "zero padding": lambda m, y: F.pad(y, (0, 1, 2, 0)),
    "reflection": lambda m, y: F.pad(y, (2, 1, 1, 2), "reflect"),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", CODES)
def test_blocks(name, layout):
    parts = {
        "norm": with_random_weights(nn.BatchNorm2d(16)),
        "bare": nn.BatchNorm2d(16, affine=False),
        "frozen": with_random_weights(nn.BatchNorm2d(16)).eval(),
        "group": with_random_weights(nn.GroupNorm(4, 16)),
        "layer": with_random_weights(nn.LayerNorm(16)),
        "gate": nn.Conv2d(16, 16, 1),
        "mix": nn.Linear(16, 16),
        "scale": nn.Parameter(torch.randn(16, 1, 1)),
        "shift": nn.Parameter(torch.randn(1, 16, 1, 1)),
    }
    model = Around(CODES[name], **parts).to(memory_format=layout)
    assert_native_and_right(model, maps().contiguous(memory_format=layout))


@pytest.mark.parametrize(
    "code",
    [
        lambda m, y: F.max_pool2d(y, 5, 1, 2),
        lambda m, y: F.max_pool2d(y, 3, 2, ceil_mode=True),
        lambda m, y: F.max_pool2d(m.norm(y).relu(), 3, 2, 1),
        lambda m, y: F.max_pool2d(F.silu(m.norm(y)), 2),
        lambda m, y: (m.norm(y) + y).relu(),
    ],
)
def test_maxima(code):
    model = Around(code, norm=with_random_weights(nn.BatchNorm2d(16)))
    # Values so far apart that rounding changes no choice.
    nn.init.dirac_(model.first.weight, 2)
    ranks = torch.stack([torch.randperm(120) for _ in range(24)]).view(3, 8, 12, 10)
    assert_native_and_right(model, ranks / 30 - 2, KINKED / 2)


@given(
    kind=st.sampled_from(["dense", "depthwise", "transposed", "grouped"]),
    channels=st.integers(2, 40),
    kernel=st.tuples(st.integers(1, 5), st.integers(1, 5)) | st.sampled_from([1, 3, 5, 7]),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    bias=st.booleans(),
    size=st.tuples(st.integers(1, 3), st.integers(13, 20), st.integers(13, 20)),
)
@settings(max_examples=30)
def test_convolutions(kind, channels, kernel, stride, dilation, bias, size):
    groups = {"depthwise": channels, "grouped": 2}.get(kind, 1)
    channels = 32 if kind == "grouped" else channels
    make = nn.ConvTranspose2d if kind == "transposed" else nn.Conv2d
    conv = make(channels, channels, kernel, stride, 1, dilation=dilation, groups=groups, bias=bias)
    model = Around(
        lambda m, y: m.conv(m.norm(y)),
        channels,
        conv=conv,
        norm=nn.GroupNorm(1, channels, affine=False),
    )
    assert_native_and_right(model, maps(*size))


@some
@given(st.integers(1, 5), st.integers(2, 9), st.booleans())
def test_norms_of_any_width(groups, width, by_batch):
    channels = groups * width
    norm = nn.BatchNorm2d(channels) if by_batch else nn.GroupNorm(groups, channels)
    model = Around(lambda m, y: F.gelu(m.norm(y)) + y, channels, norm=with_random_weights(norm))
    assert_native_and_right(model, maps(2, 19, 17))


@some
@given(st.integers(1, 63), st.integers(1, 70), st.integers(1, 70))
def test_linear_layers_on_a_few_samples_keep_fp32s_precision(samples, hidden, classes):
    sizes = (37, 900, hidden, classes)
    layers = [nn.Linear(*sizes[i : i + 2]) for i in range(3)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    assert_native_and_right(model, torch.randn(samples, 37), 3e-5)


class Transformer(nn.Module):
    def __init__(self, heads, depth):
        super().__init__()
        self.heads, width = heads, heads * depth
        self.embed, self.norm = nn.Linear(24, width), with_random_weights(nn.LayerNorm(width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        x = self.embed(x)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@some
@given(st.integers(1, 3), st.integers(5, 40), st.integers(66, 150))
def test_attention(heads, depth, tokens):
    assert_native_and_right(Transformer(heads, depth), torch.randn(2, tokens, 24))


STEPS = {
    "pointwise": lambda c: nn.Conv2d(c, c, 1),
    "dense": lambda c: nn.Conv2d(c, c, 3, padding=1, bias=False),
    "depthwise": lambda c: nn.Conv2d(c, c, 5, padding=2, groups=c),
    "norm": lambda c: with_random_weights(nn.BatchNorm2d(c)),
    "frozen": lambda c: with_random_weights(nn.BatchNorm2d(c)).eval(),
    "group": lambda c: nn.GroupNorm(2, c),
    "swish": lambda c: nn.SiLU(),
    "blur": lambda c: nn.AvgPool2d(3, 1, 1),
    "mix": lambda c: nn.Linear(c, c),
    "layer": lambda c: nn.LayerNorm(c),
    "join": lambda c: nn.Conv2d(2 * c, c, 1),
    **dict.fromkeys(["add", "gate", "halves"], lambda c: nn.Identity()),
}


class Wired(nn.Module):
    """Each step reads the latest value, and some an earlier one too."""

    def __init__(self, steps, channels):
        super().__init__()
        self.steps, self.first = steps, nn.Conv2d(8, channels, 3, padding=1)
        self.layers = nn.ModuleList(STEPS[kind](channels) for kind, _ in steps)
        self.last = nn.Sequential(*(STEPS[kind](channels) for kind in ["pointwise", "dense"] * 2))

    def forward(self, x):
        values = [self.first(x)]
        for (kind, back), layer in zip(self.steps, self.layers, strict=True):
            y, other = values[-1], values[-1 - back % len(values)]
            if kind in ("mix", "layer"):
                y = layer(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            elif kind == "halves":
                y = torch.cat([y.chunk(2, 1)[1], other.chunk(2, 1)[0]], 1)
            elif kind == "gate":
                y = y * other.mean((2, 3), keepdim=True).sigmoid()
            else:
                y = layer(torch.cat([y, other], 1) if kind == "join" else y)
            values.append(y + other if kind == "add" else y)
        return self.last(values[-1])


@settings(max_examples=50)
@given(
    steps=st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 3)), max_size=9),
    channels=st.sampled_from([12, 16, 34]),
    size=st.sampled_from([(2, 3, 4), (1, 7, 5), (3, 12, 13)]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_wiring(steps, channels, size, layout):
    model = Wired(steps, channels).to(memory_format=layout)
    assert_native_and_right(model, maps(*size).contiguous(memory_format=layout), 1e-2)


def test_other_operations_run_in_pytorch_between_two_programs():
    model = Around(lambda m, y: y.sin() + y.cumsum(2))
    assert_native_and_right(model, maps(), left=["sin", "cumsum", "add"])


class Heads(Around):
    def forward(self, x):
        y = self.first(x)
        rows = torch.cat([y.flatten(2), self.code(y).flatten(2)], 2)
        return rows, (y * 2).flatten(2).transpose(1, 2), self.last(y)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_strides_of_the_plain_model(layout):
    model = Heads(nn.Conv2d(16, 16, 3, 2)).to(memory_format=layout)
    x = maps().contiguous(memory_format=layout)
    assert_native_and_right(model, x)
    assert [y.stride() for y in prepared(model)(x)] == [y.stride() for y in model(x)]
