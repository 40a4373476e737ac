from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from halfstep import HalfstepError, Policy, Rule
from halfstep.policy import MATHS, PRESETS, TYPES, as_policy, inference_policy

FIXTURE = Path(__file__).parent / "fixtures" / "policy-v1.toml"
EXPECTED = Policy(
    "fp16",
    [
        Rule(match="conv4_*", forward_type="fp32"),
        Rule(kind="BatchNorm", backward_type="bf16", backward_math="fp32"),
    ],
    loss_scale=128,
)

rules = st.builds(
    Rule,
    match=st.text(st.characters(exclude_categories=["Cs", "Cc"])),
    kind=st.none() | st.just("Conv*"),
    forward_type=st.sampled_from(TYPES),
    backward_math=st.none() | st.sampled_from(MATHS),
)
scales = st.sampled_from(["auto", "off", "dynamic"]) | st.floats(1e-9, 1e20)


@pytest.mark.parametrize(
    ("spelling", "base"),
    [
        ("float32", "fp32"),
        ("BFloat16", "bf16"),
        ("pure_float16", "pure-fp16"),
        (torch.half, "fp16"),
    ],
)
def test_spellings(spelling, base):
    assert as_policy(spelling) == Policy(base)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "POLICY.TOML"
    path.write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert as_policy(str(path)) == as_policy(FIXTURE) == EXPECTED


@given(st.builds(Policy, st.sampled_from(list(PRESETS)), st.lists(rules, max_size=3), scales))
def test_the_text_form_parses_back(tmp_path_factory, policy):
    path = tmp_path_factory.getbasetemp() / "policy.toml"
    path.write_text(policy.as_toml(), "utf-8")
    assert inference_policy(path) == policy


@given(st.data())
def test_a_damaged_file_is_read_or_refused_with_its_name(tmp_path_factory, data):
    text, path = FIXTURE.read_text(), tmp_path_factory.getbasetemp() / "damaged.toml"
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(st.text('[]="\n1a.{}', max_size=3))
    path.write_text(text[:start] + patch + text[start + data.draw(st.integers(0, 12)) :])
    try:
        outcome = as_policy(path).base
    except HalfstepError as error:
        outcome = str(error)
    assert outcome in PRESETS or outcome.startswith(str(path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", r":1: .*version 2.*Upgrade"),
        ('"float16"', "float16", r":2: this is not TOML"),
        ('"float16"', '"half"', r":2: base 'half' is unknown. Use auto, fp32"),
        ('"bf16"', '"int8"', r":11: backward_type 'int8' is only a forward_type"),
        ("128", "0", r":3: loss_scale is 0"),
        ("128", "nan", r":3: loss_scale is nan"),
        ('"conv4_*"', "4", r':6: .*Write match = "4"'),
        ('match = "conv4_*"', "", r":5: a rule names no layers"),
        ('forward_type = "fp32"', "", r":5: .*sets nothing"),
        ('"BatchNorm"', '""', r":9: a rule names no layers"),
        (FIXTURE.read_text(), "# nothing", r": the policy file is empty"),
        ('"bf16"', '"int16"', r":11: backward_type 'int16'"),
        ("backward_math", "math", r":12: the key 'math' means nothing"),
        ("[[layer]]", "[[layers]]", r":5: the key 'layers'"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    path = tmp_path / "policy.toml"
    path.write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(HalfstepError, match=r"policy\.toml" + message):
        as_policy(path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("int8", "needs calibration"), ("fp17", "or a .toml policy"), ("absent.toml", "cannot read")],
)
def test_what_is_not_a_precision(spec, message):
    with pytest.raises(HalfstepError, match=message):
        as_policy(spec)
