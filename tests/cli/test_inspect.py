import pytest

import halfstep
from halfstep.network.network import Network
from tests.formats.cfgs import detector, parse, random_weights


@pytest.fixture
def cfg(tmp_path):
    (tmp_path / "net.cfg").write_text(detector())
    return tmp_path / "net.cfg"


def test_layers_shapes_and_cost_of_a_known_model(cli):
    report = cli("inspect", "cnn", "--json").json
    assert [(each["name"], each["kind"], each["shape"]) for each in report["layers"]] == [
        ("0", "Conv", [20, 24, 24]),
        ("1", "Pool", [20, 12, 12]),
        ("2", "Conv", [50, 8, 8]),
        ("3", "Pool", [50, 4, 4]),
        ("4", "Linear", [500, 1, 1]),
        ("5", "Linear", [10, 1, 1]),
        ("6", "Softmax", [10, 1, 1]),
    ]
    assert report["parameters"] == 26 * 20 + 501 * 50 + 801 * 500 + 501 * 10
    assert report["multiply_adds"] == 25 * 20 * 24**2 + 500 * 50 * 8**2 + 800 * 500 + 500 * 10
    assert report["stored"] == {}


def test_the_files_stored_types_are_shown(cli, tmp_path):
    definition = parse(detector())
    weights = random_weights(definition.graph)
    weights.tensors["1.norm.running_var"][0] = 1e6
    with pytest.warns(halfstep.HalfstepWarning):
        Network(definition, weights).save(tmp_path / "net.safetensors", "fp16")
    report = cli("inspect", tmp_path / "net.safetensors", "-p", "fp32", "--json").json
    assert report["stored"] == {"fp16": 18, "fp32": 1}
    assert [each["stored"] for each in report["layers"][:3]] == [["fp16"], ["fp16", "fp32"], []]


def test_the_plan_follows_a_policy_file_and_gives_its_reasons(cli, cfg, tmp_path):
    rule = 'base = "fp16"\n[[layer]]\nmatch = "1"\nforward_type = "fp32"\nforward_math = "fp32"'
    (tmp_path / "policy.toml").write_text(rule)
    words = ("inspect", cfg, "-p", tmp_path / "policy.toml", "--device", "cpu")
    first, second, *_ = cli(*words, "--json").json["layers"]
    assert (first["kernel"], second["kernel"]) == ("fp16 emulated", "fp32")
    text = cli(*words).out
    assert "Conv 3x3/2 norm leaky" in text
    assert f"[1] {first['reason']}" in text


def test_the_audit_tells_what_ran(cli, cfg):
    words = ("inspect", cfg, "-p", "fp16", "--device", "cpu", "--audit")
    layer = cli(*words, "--json").json["audit"]["layers"][1]
    assert (layer["forward"]["type"], layer["backward"]["type"]) == ("fp16", "fp16")
    assert layer["emulated"]
    assert 1e3 < layer["forward"]["headroom"] < 65504
    assert 0 <= layer["flushed"] < 0.1
    assert "flushed" in cli(*words).out


def test_a_mistake_is_one_message_with_its_line(cli, cfg):
    cfg.write_text(detector().replace("[maxpool]", "[maxpol]"))
    finished = cli("inspect", cfg, "--json")
    assert (finished.code, finished.out) == (2, "")
    assert "net.cfg:25: unknown layer [maxpol]" in finished.err
