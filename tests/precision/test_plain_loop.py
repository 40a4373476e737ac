"""A prepared model in a loop that calls `backward` itself, against the same model unprepared."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import HalfstepError, HalfstepWarning, prepare
from halfstep.precision import loss_scale, runtime
from halfstep.precision.capabilities import Capabilities
from halfstep.precision.gpu import Gpu

pytestmark = pytest.mark.usefixtures("int16_kernels")
GPU = "auto on a GPU"
PRECISIONS = ["auto", "fp16", "int16", GPU]
IMAGES = (4, 8, 16, 16)


class Net(nn.Module):
    """Smooth throughout, so that no gradient jumps when a value is rounded."""

    def __init__(self, code=None):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32)
        self.act, self.second = nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)
        self.last, self.mix = nn.Conv2d(32, 4, 1), nn.Parameter(torch.randn(16, 16) / 4)
        self.code, self.passes = code, 0

    def forward(self, x, *, gain: float = 1.0):
        self.passes += 1
        y = self.act(self.norm(self.first(x)))
        return self.code(self, y) if self.code else self.last(F.silu(self.second(y))) * gain


@pytest.fixture
def pair(monkeypatch):
    def make(precision, model=None):
        if precision == GPU:
            gpu = Capabilities(Gpu("H100", (9, 0)))
            monkeypatch.setattr(runtime, "capabilities_of", lambda device: gpu)
        model = Net() if model is None else model
        return prepare(copy.deepcopy(model), precision.split()[0]), model

    with warnings.catch_warnings(action="error", category=HalfstepWarning):
        yield make


def assert_near(found, expected, tolerance=5e-3):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def assert_same(pair, use, tolerance=5e-3):
    """`use` gets the same random numbers for both models, and returns tensors to compare."""
    results = []
    for model in pair:
        torch.manual_seed(1)
        results.append([*(use(model) or ()), *gradients(model)])
    assert results[1]
    assert_near(*results, tolerance)


def loss_of(output):
    return F.cross_entropy(output, torch.randint(4, (len(output), *output.shape[2:])))


@pytest.mark.parametrize("factor", [1e-20, 1e-6, 1, 1e4, 1e15])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_accumulated_gradients_of_weights_inputs_and_leaves_have_their_size(
    pair, precision, factor
):
    def use(model):
        x, leaf = torch.randn(IMAGES).requires_grad_(), torch.ones((), requires_grad=True)
        for _ in range(2):
            (output := model(x)).retain_grad()
            (loss_of(output * leaf) * factor).backward()
        assert x.grad.is_contiguous()
        return output, output.grad, x.grad, leaf.grad

    models = pair(precision)
    assert_same(models, use)
    assert not torch.equal(models[0].second.weight.grad, models[1].second.weight.grad)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_shows_the_same_true_sizes(pair, precision):
    def use(model):
        x, leaf = torch.randn(IMAGES).requires_grad_(), torch.ones((), requires_grad=True)
        late, seen = nn.Conv2d(4, 4, 1), {}
        model.first.weight.register_hook(lambda grad: seen.update(weight=grad.clone()))

        def closure():
            seen["output"] = output = model(x) * leaf
            output.retain_grad()
            return loss_of(late(output)) * 1e-9

        if model is models[0]:
            stepper = prepare(model, torch.optim.SGD(model.parameters(), 0), precision.split()[0])
            stepper.step(lambda: model(x.detach()).mean() / 100)
            stepper.step(closure)
        else:
            closure().backward()
        return seen["output"].grad, seen["weight"], x.grad, leaf.grad, late.weight.grad

    assert_same(models := pair(precision), use)


@pytest.mark.parametrize("wrt", ["input", "weights"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_derivatives_of_the_first_three_orders(pair, precision, wrt):
    def use(model):
        x = torch.randn(IMAGES).requires_grad_(wrt == "input")
        value, target, found = (
            loss_of(model(x)) * 1e-6,
            x if wrt == "input" else model.first.weight,
            [],
        )
        for _ in range(3):
            found += torch.autograd.grad(value, target, create_graph=True)
            value = found[-1].view(-1) @ torch.randn(target.numel())
        return found

    assert_same(pair(precision), use, 1e-2)


@pytest.mark.parametrize("layer", ["first", "norm", "act", "second"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_hooked_features_are_fp32_contiguous_and_in_the_graph(pair, precision, layer):
    def use(model):
        kept = []
        model.get_submodule(layer).register_forward_hook(lambda *call: kept.append(call[2]))
        loss = loss_of(model(torch.randn(IMAGES))) + kept[0].view(4, -1).square().mean()
        (slope,) = torch.autograd.grad(loss * 1e-6, kept, retain_graph=True)
        (loss * 1e-6).backward()
        return *kept, slope

    assert_same(pair(precision), use)


def kept_as_attribute(model, y):
    model.features = y
    return model.last(y)


@pytest.mark.parametrize(
    ("code", "features"),
    [
        (kept_as_attribute, lambda model, output: (output, model.features)),
        (lambda m, y: (m.last(y), y), lambda model, output: output),
        (lambda m, y: SimpleNamespace(a=m.last(y), b=y), lambda model, x: (x.a, x.b)),
    ],
)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_features_that_the_model_hands_out_get_the_whole_gradient(pair, precision, code, features):
    def use(model):
        output, y = features(model, model(torch.randn(IMAGES)))
        y.retain_grad()
        ((loss_of(output) + y.square().mean()) * 1e-6).backward()
        assert model.passes == model.norm.num_batches_tracked == 1
        return y, y.grad

    assert_same(pair(precision, Net(code)), use)


@pytest.mark.parametrize("when", ["held", "hooked late", "edited through data"])
def test_the_value_between_a_norm_and_its_activation_is_not_bypassed(pair, when):
    class Between(Net):
        def forward(self, x):
            y = self.norm(self.first(x))
            if when == "edited through data":
                y.data.neg_()
            result = self.last(F.silu(y))
            if when == "held":
                self.y = y
            elif when == "hooked late":
                y.register_hook(lambda grad: grad * 3)
            return result

    def use(model):
        loss = loss_of(model(torch.randn(IMAGES)))
        found = torch.autograd.grad(loss, model.y, retain_graph=True) if when == "held" else ()
        loss.backward()
        return found

    assert_same(pair("auto", Between()), use)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-5, 1e-5)


def gated(model, y):
    y = model.second(y) * y.mean((2, 3), keepdim=True).sigmoid() @ model.mix
    return F.silu(y.view(4, -1).view_as(y))


def in_fp32(model, y):
    with torch.autocast("cpu", enabled=False):
        return model.second(y.float() * 1e6) @ model.mix / 1e6


def written_through_views(model, y):
    y = model.second(y)
    y.view(4, -1)[:, ::3] = 0
    y = model.second(y)
    y[1].view(-1)[::2] = 1
    return model.last(y)


CODES = {
    "checkpoint": lambda m, y: m.last(checkpoint(gated, m, y, use_reentrant=False)),
    "reentrant checkpoint": lambda m, y: m.last(checkpoint(gated, m, y, use_reentrant=True)),
    "own fp32 region": lambda m, y: m.last(in_fp32(m, y)),
    "checkpointed region": lambda m, y: m.last(checkpoint(in_fp32, m, y, use_reentrant=False)),
    "own backward": lambda m, y: m.last(Clipped.apply(y)),
    "own gradient hook": lambda m, y: (y.register_hook(lambda g: g.clamp(-1e-5, 1e-5)), m.last(y))[
        1
    ],
    "views": written_through_views,
}


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_models_own_code_means_what_it_did(pair, precision, name):
    def use(model):
        for _ in range(3):
            loss_of(model(torch.randn(IMAGES))).backward()
        return (model.norm.running_var,)

    assert_same(pair(precision, Net(CODES[name])), use, 1e-2)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_inside_a_checkpoint_or_called_twice_or_in_parts(pair, precision):
    def use(model):
        x = torch.randn(IMAGES)
        twice = model(model(x).repeat(1, 2, 1, 1))
        outputs = twice, checkpoint(model, x, use_reentrant=False), model.last(model.first(x))
        (sum(map(loss_of, outputs)) * 1e-6).backward()

    assert_same(pair(precision), use, 1e-2)


@pytest.mark.parametrize("precision", ["auto", "fp16", "bf16"])
def test_changes_to_the_model_after_prepare_are_followed(pair, precision):
    def use(model):
        model(x := torch.randn(IMAGES))
        model.second.dilation, model.second.padding, model.first.stride = 2, [2, 2], (2, 1)
        model.second.weight = nn.Parameter(torch.randn(16, 32, 3, 3) / 16)
        model.second.bias, model.last = None, nn.Conv2d(16, 4, 1)
        (loss_of(output := model(x)) * 1e-6).backward()
        return (output,)

    assert_same(pair(precision), use, 3e-2 if precision == "bf16" else 5e-3)


def loaded(folder):
    conv = "[convolutional]\nfilters=32\nsize=3\npad=1\n"
    (folder / "net.cfg").write_text(
        "[net]\nwidth=16\nheight=16\nchannels=8\n"
        f"{conv}batch_normalize=1\nactivation=swish\n{conv}activation=linear\n"
    )
    return halfstep.load(folder / "net.cfg").train()


def first_output(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(
    "data",
    [
        lambda x: x * 2 + 1000,
        lambda x: x * 1e-7,
        lambda x: x * 1e5,
        lambda x: x * torch.logspace(-4, 0, 8)[:, None, None],
    ],
    ids=["offset", "tiny", "huge", "uneven"],
)
@pytest.mark.parametrize("kind", ["module", "loaded", GPU])
def test_raw_inputs_after_a_warm_up_on_others(pair, tmp_path, kind, data):
    model = loaded(tmp_path) if kind == "loaded" else Net()
    conv = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    conv.padding = (0, 0)
    warnings.filterwarnings("ignore", "forward overflow")
    conv.weight.data /= data(torch.randn(IMAGES)).std((0, 2, 3), keepdim=True).clamp(max=1).sqrt()
    conv.weight.data /= data(torch.randn(IMAGES)).std((0, 2, 3), keepdim=True).clamp(1e-4, 1).sqrt()

    def use(model):
        for _ in range(1 if kind == GPU else 5):
            model(torch.randn(IMAGES) * 1e-2)
        loss_of(output := first_output(model(data(torch.randn(IMAGES))))).backward()
        return (output,)

    assert_same(pair(GPU if kind == GPU else "auto", model), use, 2e-2)


@pytest.mark.parametrize("kind", ["module", "loaded", GPU])
def test_an_output_on_a_large_offset_keeps_its_detail(pair, tmp_path, kind):
    model = loaded(tmp_path) if kind == "loaded" else Net()
    [*(each for each in model.modules() if isinstance(each, nn.Conv2d))][-1].bias.data += 1013

    def use(model):
        (error := first_output(model(torch.randn(IMAGES))) - 1013).square().mean().backward()
        return (error,)

    assert_same(pair(GPU if kind == GPU else "auto", model), use)


def test_channels_far_apart_between_two_layers_keep_their_gradients(pair):
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(3)))
    model[1].weight.data[:4] *= 1e-5
    model[2].weight.data[:, :4] *= 1e5
    assert_same(pair("auto", model), lambda m: loss_of(m(torch.randn(IMAGES))).backward())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("ratio", [3e2, 1e3, 1e5, 1e8])
@pytest.mark.parametrize("part", ["one sample", "half of each", "hot pixel"])
def test_pixels_far_apart_in_one_batch_keep_their_gradients(pair, part, ratio, stride):
    """What follows the convolution undoes the sizes, so the small values count as much."""

    def normalized(model, y):
        return model.last(y.tanh() if part == "hot pixel" else F.normalize(y, eps=1e-20))

    model = Net(normalized)
    model.norm, model.act, model.first.stride = nn.Identity(), nn.Identity(), stride
    sizes = torch.ones(IMAGES)
    if part == "hot pixel":
        sizes[1, 2, 5, 5] = ratio
    else:
        sizes[(1,) if part == "one sample" else (..., slice(8), slice(None))] = 1 / ratio

    def use(model):
        for each in (1, 1, 1, 1, 1, sizes):
            model.zero_grad()
            loss_of(model(torch.randn(IMAGES) * each)).backward()

    assert_same(pair("auto", model), use, 1e-2)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_loaded_network_keeps_16_bits_until_something_looks(pair, tmp_path, trace, hooked):
    models, kept = pair("auto", loaded(tmp_path)), []
    if hooked:
        next(models[0].children()).register_forward_hook(lambda *call: kept.append(call[2]))
    with trace:
        assert_same(models, lambda m: (loss_of(m(torch.randn(IMAGES))[0]) * 1e-6).backward())
    read = trace.operands("halfstep.conv2d")[-1][0].dtype
    assert {read, *(each.dtype for each in kept)} == {torch.float32 if hooked else torch.float16}
    assert ("has a hook" in runtime.runtime_of(models[0]).plan.summary()) == hooked


@pytest.mark.parametrize("dummy", [torch.zeros(1, 8, 2, 2), torch.zeros(IMAGES)])
def test_the_plan_follows_the_inputs_that_train(dummy):
    model = Net()
    stepper = prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    model(dummy)
    assert stepper.plan["first"].kernel == "fp32"
    model(torch.randn(IMAGES))
    with torch.no_grad():
        model(dummy)
    assert {layer.kernel for layer in stepper.plan.layers} == {"int16", ""}


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_forward_overflow_is_repaired_and_counts_once(pair, precision):
    model = Net()
    model.first.weight.data *= 1e5

    def use(model):
        loss_of(model(torch.randn(IMAGES))).backward()
        assert model.passes == 1
        return (model.norm.running_var,)

    with pytest.warns(HalfstepWarning, match="forward overflow: layer"):
        assert_same(models := pair(precision, model), use)
    models[0](torch.randn(IMAGES))


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_gradient_that_overflows_inside_is_computed_again(pair, precision):
    model = Net()
    model.norm.eps = 1e-12
    model.first.weight.data *= 1e-2
    model.last.weight.data *= 1e4
    models = pair(precision, model)
    assert_same(models, lambda m: m(torch.randn(IMAGES)).mean().backward())
    assert runtime.runtime_of(models[0]).scale.norm < loss_scale.FIRST_NORM


@pytest.mark.parametrize("code", [None, lambda m, y: m.last(y).argmax(1).float()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_an_overflow_in_validation_gives_fp32s_result(pair, precision, mode, code):
    (ours, plain), x = pair(precision, Net(code).eval()), torch.randn(IMAGES) * 1e6
    before = runtime.runtime_of(ours).plan
    with mode(), pytest.warns(HalfstepWarning, match="redone in FP32"):
        assert_near([ours(x)], [plain(x)], 1e-5)
    assert runtime.runtime_of(ours).plan == before
    ours(x / 1e6).sum()


@pytest.mark.parametrize("spoiled", ["input", "loss"])
@pytest.mark.parametrize("precision", [*PRECISIONS, "bf16"])
def test_bad_data_reaches_no_weight_and_no_statistic(pair, snapshot, precision, spoiled):
    model, x = pair(precision)[0], torch.randn(IMAGES)
    optimizer = torch.optim.Adam(model.parameters())

    def step(in_input, in_loss):
        optimizer.zero_grad()
        (loss_of(model(x * in_input)) * in_loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    step(1, 1)
    before = snapshot(model.first, model.last, optimizer)
    with pytest.warns(HalfstepWarning, match="finite"):
        step(*((torch.nan, 1) if spoiled == "input" else (1, torch.inf)))
    assert snapshot(model.first, model.last, optimizer) == before
    step(1, 1)
    assert all(each.isfinite().all() for each in model.state_dict().values())
    assert snapshot(model.first, model.last, optimizer) != before


@pytest.mark.parametrize("in_step", [False, True])
def test_a_gradient_that_goes_around_the_boundary_is_refused_and_right_afterwards(pair, in_step):
    kept, x = [], torch.randn(IMAGES)

    def loss(model):
        return (model(x).mean() + kept.pop().float().square().mean()) * 1e-6

    ours, plain = pair("fp16", Net(lambda m, y: (kept.append(y), m.last(y))[1]))
    if in_step:
        prepare(ours, torch.optim.SGD(ours.parameters(), 0), "fp16").step(lambda: loss(ours))
        assert ours.passes == 1
    else:
        with pytest.raises(HalfstepError, match="16-bit tensor that the model stored"):
            loss(ours).backward()
        ours.zero_grad()
        loss(ours).backward()
    loss(plain).backward()
    assert_near(gradients(ours), gradients(plain))


NOISE = {
    "dropout": lambda m, y: m.last(m.drop(y)),
    "function": lambda m, y: m.last(F.dropout(m.second(y), inplace=True)),
    "slice": lambda m, y: m.drop(y[:, :4]),
    "randn_like": lambda m, y: m.last(y + torch.randn_like(y)),
    "own layout": lambda m, y: m.last(m.drop(m.second(tokens(y).permute(0, 3, 1, 2)))),
    "checkpoint": lambda m, y: m.last(checkpoint(F.dropout, y, use_reentrant=False)),
}


def tokens(y):
    return y.permute(0, 2, 3, 1).contiguous()


@pytest.mark.parametrize("name", NOISE)
@pytest.mark.parametrize("precision", ["auto", "int16"])
def test_a_seed_draws_the_plain_models_noise(pair, precision, name):
    model = Net(NOISE[name])
    model.drop = nn.Dropout()
    assert_same(pair(precision, model), lambda m: loss_of(m(torch.randn(IMAGES))).backward())


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_function_transforms_and_batched_gradients(pair, precision):
    def use(model):
        x = torch.randn(IMAGES)
        summary = lambda x: model(x).mean((0, 2, 3))  # noqa: E731
        jacobian = torch.autograd.functional.jacobian(summary, x, vectorize=True)
        return jacobian, torch.func.grad(lambda x: summary(x).sum())(x)

    assert_same(pair(precision, Net().eval()), use)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_compiled_model_has_true_gradients_too(pair, precision):
    def use(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        (loss_of(compiled(torch.randn(IMAGES))) * 1e-6).backward()

    torch.compiler.reset()
    assert_same(pair(precision, Net(lambda m, y: m.last(in_fp32(m, m.second(y))))), use)


def test_what_needs_a_stepper_says_so():
    for options in ({"precision": "pure-fp16"}, {"clip_norm": 1}, {"loss_scale": 128}):
        with pytest.raises(HalfstepError, match="needs a stepper"):
            prepare(Net(), **options)
    model, x = Net(), torch.randn(IMAGES)
    prepare(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), "pure-fp16")
    with pytest.raises(HalfstepError, match="too small for pure-fp16"):
        (loss_of(model(x)) * 1e-6).backward()
    with pytest.raises(HalfstepError, match=r"Use stepper\.step"):
        optimizer.step()
