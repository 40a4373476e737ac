"""Modules that train as native programs keep every promise of those that run their own code."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.bench.memory import saved_bytes
from halfstep.precision.runtime import runtime_of
from halfstep.tracing.program import Program
from tests.precision.resnet import resnet18
from tests.tracing.compare import (
    Around,
    assert_close,
    is_traced_whole,
    needs_kernels,
    passed,
    prepared,
)

pytestmark = needs_kernels


def block(code=lambda m, y: F.silu(m.norm(y))):
    return Around(code, norm=nn.BatchNorm2d(16))


def maps(seed=0):
    return torch.randn(3, 8, 12, 10, generator=torch.Generator().manual_seed(seed))


def assert_as_plain(plain, run, tolerance=4e-3):
    ours = prepared(plain)
    for _ in range(2):
        found, expected = (dict(enumerate(run(model))) for model in (ours, plain))
        assert_close(*({str(k): v for k, v in x.items()} for x in (found, expected)), tolerance)
    return ours


def weights(model):
    return [model.first.weight, model.norm.weight, model.last.weight]


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_a_loss_of_any_size_needs_no_scale(factor):
    def run(model):
        return torch.autograd.grad(model(maps()).square().sum() * factor, weights(model))

    assert is_traced_whole(assert_as_plain(block(), run))


@pytest.mark.parametrize("factor", [1e-7, 1e6])
def test_values_outside_fp16s_range_keep_their_precision(factor):
    plain = Around(lambda m, y: y + y)
    plain.first.bias = plain.last.bias = None
    ours = prepared(plain)
    for x in (maps(), maps() * factor, maps(1) * factor, maps()):
        assert_close(passed(ours, x), passed(plain, x), 4e-3)


def test_an_overflow_between_two_examinations_gives_fp32s_result():
    plain = block()
    ours = prepared(plain)
    for gain in (1, 1, 1e6, 1):
        for model in (ours, plain):
            model.first.weight.data.mul_(gain)
        assert_close(passed(ours, maps()), passed(plain, maps()), 4e-3)


def test_a_large_mean_before_a_norm_does_not_blur_it():
    plain = block()
    nn.init.constant_(plain.first.bias, 3000.0)
    assert_close(passed(prepared(plain), maps()), passed(plain.double(), maps()), 4e-3)


def test_a_batch_with_nan_leaves_the_statistics_and_gives_no_gradients():
    ours = prepared(block())
    before, x = passed(ours, maps()), maps()
    x[0, 0, 0, 0] = torch.nan
    with pytest.warns(halfstep.HalfstepWarning):
        after = passed(ours, x)
    assert after["first.weight"] is None
    assert torch.equal(after["norm.running_var"], before["norm.running_var"])


def test_a_gradient_penalty():
    def run(model):
        x = maps().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weights(model))

    assert is_traced_whole(assert_as_plain(block(), run))


def test_two_forward_passes_and_two_backward_passes_through_one():
    def run(model):
        first, second = model(maps()).square().sum(), model(maps(1)).sin().sum()
        once = torch.autograd.grad(first, weights(model), retain_graph=True)
        model(maps(2))  # It must not take the memory that they still need.
        return *once, *torch.autograd.grad(first + second, weights(model))

    assert_as_plain(block(), run)


class WithFeatures(Around):
    def forward(self, x):
        features = F.silu(self.norm(self.first(x)))
        return {"features": features, "scores": self.last(features), "classes": 12}


def test_the_gradient_at_a_returned_feature_map_includes_the_layers_after_it():
    def run(model):
        result = model(maps())
        assert result["classes"] == 12
        return torch.autograd.grad(result["scores"].square().sum(), result["features"])

    assert is_traced_whole(assert_as_plain(WithFeatures(None, norm=nn.BatchNorm2d(16)), run))


class TwoHeads(Around):
    def forward(self, x):
        y = self.first(x)
        return self.last(y), self.norm(y)


def test_each_output_may_have_its_own_backward_pass():
    def run(model):
        model.zero_grad()
        model.first.requires_grad_(False)
        for each in model(maps()):
            each.mul_(2).sin().sum().backward()
        return model.norm.weight.grad, model.last.weight.grad

    assert is_traced_whole(assert_as_plain(TwoHeads(None, norm=nn.BatchNorm2d(16)), run))


def test_a_kept_loss_keeps_no_activations_for_an_output_that_was_dropped():
    ours, x = prepared(TwoHeads(None, norm=nn.BatchNorm2d(16))), maps()
    loss, held = ours(x)[0].sum(), weakref.ref(x)
    del x
    assert held() is not None
    loss.backward()
    assert held() is None
    assert is_traced_whole(ours)


def test_a_map_of_one_row_gets_its_gradient_from_pytorchs_batch_norm():
    class Outer(nn.Module):
        def forward(self, x):
            self.latest = self.wrapped(x.view(3, 8, 1, 120))
            return F.batch_norm(self.latest, None, None, training=True)

    plain = Outer()
    plain.wrapped = block()
    ours = prepared(plain)
    assert_close(passed(ours, maps()), passed(plain, maps()), 4e-3)
    assert runtime_of(ours).traces[ours.wrapped].noted


@pytest.mark.parametrize("hooked", [False, True])
def test_a_group_norm_after_frozen_layers(hooked):
    plain = Around(lambda m, y: m.group(F.elu(y)).sin(), group=nn.GroupNorm(4, 16))
    plain.first.requires_grad_(False)
    if hooked:
        plain.last.register_forward_hook(lambda *_: None)
    ours = assert_as_plain(plain, lambda m: torch.autograd.grad(m(maps()).sum(), m.group.weight))
    assert is_traced_whole(ours) != hooked


def test_statistics_with_gaps_between_them():
    plain = block()
    ours = prepared(plain)
    for model in (ours, plain):
        model.norm.running_mean.data = torch.ones(32)[::2]
    assert_close(passed(ours, maps()), passed(plain, maps()), 4e-3)


def test_an_input_whose_negation_pytorch_has_put_off():
    def run(model):
        x = torch.complex(maps(), maps(1))
        return model(x.imag).detach(), model(x.conj().imag).detach()

    assert is_traced_whole(assert_as_plain(block(), run))


def test_a_gradient_of_zeros_that_has_no_memory():
    ours = prepared(nn.Sequential(nn.Linear(256, 256), nn.Tanh()))
    ours(torch.randn(4, 256)).sgn().sum().backward()
    assert not ours[0].weight.grad.any()
    assert is_traced_whole(ours)


def test_computed_tensors_in_place_of_the_weights():
    def run(model):
        doubled = {name: 2 * each for name, each in model.named_parameters()}
        loss = torch.func.functional_call(model, doubled, maps()).square().sum()
        return torch.autograd.grad(loss, weights(model))

    assert_as_plain(block(), run)


@pytest.mark.parametrize("fault", ["an error", "a wrong result"])
def test_a_faulty_program_gives_way_to_the_modules_own_code(fault, monkeypatch):
    forward, runs = Program.forward, []

    def faulty(program, inputs):
        runs.append(program)
        if fault == "an error":
            raise RuntimeError("no kernel")
        outputs, saved, finite = forward(program, inputs)
        return [-each for each in outputs], saved, finite

    monkeypatch.setattr(Program, "forward", faulty)
    plain = block(lambda m, y: m.norm(F.dropout(y)))
    ours = prepared(plain)
    for seed in range(6):
        assert_close(passed(ours, maps(), seed), passed(plain, maps(), seed), 4e-3)
    assert 0 < len(runs) <= 3
    assert "is not traced, since" in str(runtime_of(ours).plan)


class WithLoss(Around):
    def forward(self, x):
        return self.loss(x) if isinstance(x, dict) else super().forward(x)

    def loss(self, batch):
        self.seen += 1
        return self.forward(batch["images"]).square().mean()


def test_a_module_that_calls_itself_to_add_a_loss():
    plain = WithLoss(lambda m, y: F.silu(m.norm(y)), norm=nn.BatchNorm2d(16), seen=0)
    ours = assert_as_plain(plain, lambda m: torch.autograd.grad(m({"images": maps()}), weights(m)))
    before = ours.norm.running_var.clone()
    with pytest.warns(halfstep.HalfstepWarning):
        ours({"images": maps() * torch.nan})
    assert torch.equal(ours.norm.running_var, before)
    assert ours.seen == 3
    assert is_traced_whole(ours)


def test_an_output_has_the_plain_models_layout_and_may_be_changed_in_place():
    def run(model):
        y = model(maps())
        assert y.is_contiguous()
        return torch.autograd.grad(y.mul_(2).view(-1).square().sum(), weights(model))

    assert_as_plain(block(), run)


def test_a_weight_that_changes_before_the_backward_pass_is_pytorchs_error():
    ours = prepared(block())
    loss = ours(maps()).sum()
    with torch.no_grad():
        ours.last.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dropout", [nn.Dropout(0.3), nn.Dropout(0.3, True), nn.Dropout2d(0.5)])
def test_dropout_draws_what_pytorch_draws(dropout):
    plain = Around(lambda m, y: m.dropout(y), dropout=dropout)
    ours = prepared(plain)
    for seed in range(3):
        found, state = passed(ours, maps(), seed), torch.get_rng_state()
        assert_close(found, passed(plain, maps(), seed), 4e-3)
        assert torch.equal(state, torch.get_rng_state())
    assert is_traced_whole(ours)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def run(model):
        model.zero_grad()
        x = maps().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad, *(each.grad for each in weights(model))

    assert_as_plain(block(), run)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("padding", [0, (1, 2)])
def test_a_thin_strided_shortcut_in_fp32_survives_channels_last_maps(hooked, padding):
    shortcut = nn.Conv2d(8, 16, 1, 2, padding, bias=False)
    plain = Around(lambda m, y: m.shortcut(y), 8, 16, shortcut=shortcut)
    if hooked:
        plain.first.register_forward_hook(lambda *_: None)
    rule = halfstep.Rule(match="shortcut", forward_type="fp32", backward_type="fp32")
    ours = halfstep.prepare(copy.deepcopy(plain), precision=halfstep.Policy("auto", [rule]))
    x = torch.randn(2, 8, 56, 56)
    for _ in range(10):
        found = passed(ours, x.contiguous(memory_format=torch.channels_last))
    assert_close(found, passed(plain, x), 4e-3)


def test_a_layer_with_a_rule_for_fp32_is_left_out():
    model = block()
    policy = halfstep.Policy(
        "auto", rules=[halfstep.Rule(match="last", forward_type="fp32", backward_type="fp32")]
    )
    halfstep.prepare(model, precision=policy)
    passed(model, maps())
    plan = runtime_of(model).plan
    assert (plan["first"].kernel, plan["last"].kernel) == ("int16", "fp32")
    assert not plan["last"].fused


def trained(model, steps, state=None):
    stepper = halfstep.prepare(model, torch.optim.SGD(model.parameters(), 0.01, 0.9))
    if state:
        stepper.load_state_dict(state)
    for step in steps:
        stepper.step(lambda step=step: model(maps(step)).square().mean())
    return stepper.state_dict()


def test_a_resumed_run_repeats_an_unbroken_one_bit_for_bit(snapshot):
    start = block()
    nn.init.constant_(start.first.bias, 3000.0)  # So that there are findings to carry over.
    whole, first, second = (copy.deepcopy(start) for _ in range(3))
    trained(whole, range(40))
    state = trained(first, range(20))
    second.load_state_dict(first.state_dict())
    trained(second, range(20, 40), state)
    assert state["findings"][""]["wide"]
    assert snapshot(second) == snapshot(whole)


def test_the_plan_follows_a_hook_that_comes_and_goes():
    ours = prepared(block())

    def summary():
        passed(ours, maps())
        return runtime_of(ours).plan.summary()

    before = summary()
    with ours.first.register_forward_hook(lambda *_: None):
        hooked = summary()
    assert "in native programs" in before
    assert "in native programs" not in hooked
    assert hooked.endswith("is not traced, since a layer in it has a hook")
    assert summary() == before


def test_the_audit_reports_the_program_and_changes_nothing():
    ours = prepared(block())
    passed(ours, maps())
    before = copy.deepcopy(runtime_of(ours).findings)
    report = halfstep.audit(ours, maps(), strict=True)
    assert (report["first"].forward.type, report["first"].backward.type) == ("fp32", "fp32")
    assert report["last"].forward.kernels[0].startswith("int16")
    assert report["norm"].reason == "in a native program"
    assert runtime_of(ours).findings == before


def test_resnet_18_is_one_program_and_keeps_two_fifths_of_the_memory():
    plain, x = resnet18(), torch.randn(4, 3, 128, 128)
    ours = prepared(plain)
    with warnings.catch_warnings(action="error"):
        sizes = [saved_bytes(lambda m=m: m(x).sum().backward(), m) for m in (ours, plain)]
    assert len(runtime_of(ours).traces[ours].noted.segments) == 1
    assert sizes[0] < 0.4 * sizes[1]
