import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from halfstep.data.preprocess import preprocess
from halfstep.errors import HalfstepError
from halfstep.formats.model import Definition, Weights
from halfstep.ir.graph import Graph
from halfstep.network.network import Network
from halfstep.presets.backbones import load_backbone
from halfstep.recipe import Preprocessing
from tests.presets.tiny import write_resnet

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def standardized(mean=MEAN, std=STD):
    return torch.tensor((IMAGE / 255 - mean) / std).float().permute(2, 0, 1)[None]


@torch.no_grad()
def features(source):
    """At strides 8, 16 and 32, and before the classifier's pooling."""
    body = load_backbone(str(source))
    graph = Graph({"input": (3, 64, 96)}, body.nodes, (*body.levels, body.top))
    x = preprocess(IMAGE, (64, 96), Preprocessing(mean=body.mean, scale=body.scale))
    return Network(Definition(graph), Weights(body.tensors)).eval()(torch.from_numpy(x)[None])


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_resnet_gives_plain_pytorchs_features_under_its_own_mean_and_std(tmp_path):
    model = write_resnet(tmp_path / "model.safetensors")
    assert_same(features(tmp_path / "model.safetensors")[:3], model(standardized()))
    settings = {"mean": [0.2, 0.5, 0.7], "std": [0.1, 0.5, 0.9]}
    config = {"architecture": "resnet10", "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(features(tmp_path)[:3], model(standardized(**settings)))


def test_random_weights_are_for_a_resnet_18():
    body = load_backbone("random")
    shapes = Graph({"input": (3, 64, 64)}, body.nodes, ()).tensors()
    learned = sum(np.prod(shape) for key, shape in shapes.items() if "running" not in key)
    assert (learned, body.tensors) == (11_689_512 - 513_000, {})  # Without its classifier


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"conv1.weight": None}, "it has no tensor conv1.weight"),
        ({"layer1.0.se.fc1.weight": torch.ones(2)}, "it has a tensor layer1.0.se.fc1.weight"),
        ({"bn1.running_var": None}, "its tensor bn1.running_var is missing"),
        ({"layer2.0.conv2.weight": torch.ones(16, 40, 3, 3)}, "its tensors do not fit"),
    ],
)
def test_another_architecture_is_refused_by_name(tmp_path, change, problem):
    write_resnet(path := tmp_path / "other.safetensors")
    tensors = {key: each.clone() for key, each in load_file(path).items()} | change
    save_file({key: each for key, each in tensors.items() if each is not None}, path)
    with pytest.raises(HalfstepError, match=f"other.safetensors: .*{problem}.*Give a ResNet"):
        load_backbone(str(path))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur18", "mean": MEAN, "std": STD}, "it is a resnetblur18"),
        ({"architecture": "resnet18", "mean": MEAN, "std": [0, 1, 1]}, "config.json: .* std"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, config, message):
    write_resnet(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HalfstepError, match=message):
        load_backbone(str(tmp_path))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(HalfstepError, match=r"resnet\.safetensors: there is no such file"):
        load_backbone("weights/resnet.safetensors")


def test_offline_one_message_names_the_download_and_the_way_without_it(tmp_path):
    code = (
        "from halfstep.presets.hub import HalfstepError, read_pretrained\n"
        "try: read_pretrained('timm/resnet18.a1_in1k')\n"
        "except HalfstepError as error: print(error)"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    assert (done.stderr, done.stdout.count("\n")) == ("", 1)
    assert "timm/resnet18.a1_in1k/resolve/main/model.safetensors" in done.stdout
    assert "--backbone random" in done.stdout


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name",
    [
        *("resnet18.a1_in1k", "resnet50.a1_in1k"),
        *("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k"),
        *("mobilenetv3_small_100", "efficientnet_b1", "resnext50_32x4d"),
    ],
)
@torch.no_grad()
def test_the_features_are_timms(name, tmp_path):
    import timm

    model, source = timm.create_model(name, pretrained="." in name), f"timm/{name}"
    if "." not in name:
        for each in model.modules():
            if isinstance(each, torch.nn.BatchNorm2d):
                each.momentum, each.weight[:] = 1.0, 1.0
        model(torch.randn(4, 3, 64, 64))
        save_file(model.state_dict(), source := tmp_path / "model.safetensors")
    top, levels = model.eval().forward_intermediates(standardized())
    assert_same(features(source), [*levels[-3:], top])


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_lite0", "resnet18d"])
def test_their_relatives_are_refused_without_a_config_too(name, tmp_path):
    import timm

    save_file(timm.create_model(name).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(HalfstepError, match="not a backbone that Halfstep builds"):
        load_backbone(str(tmp_path))
