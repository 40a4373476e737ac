from dataclasses import replace

import numpy as np
import pytest

from halfstep.data.images import write_image
from halfstep.data.sources import open_dataset
from halfstep.files import write_atomically
from halfstep.presets.fitting import for_detection
from halfstep.presets.models import preset_for
from tests.presets.tiny import write_resnet


def boxes_of(folder, share, size=(900, 1200)):
    write_image(folder / "images/a.png", np.zeros((*size, 3), np.uint8))
    write_atomically(folder / "labels/a.txt", f"0 0.5 0.5 {share} {share}\n")
    write_atomically(folder / "data.yaml", "train: images\nnames: [thing]\n")
    return open_dataset(folder / "data.yaml", "train")


@pytest.mark.parametrize(
    ("share", "size", "expected"),
    [
        (0.6, (900, 1200), (224, 288)),
        (0.6, (1200, 900), (288, 224)),
        (0.05, (900, 900), (480, 480)),
        (0.001, (900, 900), (640, 640)),
        (0.001, (320, 320), (320, 320)),
    ],
)
def test_the_input_has_the_images_shape_and_grows_for_small_objects(
    tmp_path, share, size, expected
):
    assert for_detection(boxes_of(tmp_path, share, size)).size == expected


def test_a_larger_set_trains_for_longer_but_fewer_passes(tmp_path):
    dataset = boxes_of(tmp_path, 0.5, (32, 32))
    small, large = (
        for_detection(replace(dataset, samples=dataset.samples * copies)).images
        for copies in (200, 2000)
    )
    assert small < large < 10 * small


@pytest.mark.parametrize(("copies", "factor"), [(100, 2), (2000, 1)])
def test_a_small_set_of_large_objects_trains_twice_as_long(tmp_path, copies, factor):
    sets = (boxes_of(tmp_path / str(share), share, (32, 32)) for share in (0.2, 0.6))
    usual, large = (for_detection(replace(x, samples=x.samples * copies)).images for x in sets)
    assert large == factor * usual


def test_only_pretrained_layers_before_the_first_level_are_frozen(tmp_path):
    write_resnet(path := tmp_path / "resnet.safetensors")
    dataset = boxes_of(tmp_path, 0.5, (32, 32))
    layers = preset_for("detector", dataset, str(path))[0].recipe.layers
    frozen = [name.removeprefix("backbone_") for name, layer in layers.items() if layer.frozen]
    assert sorted(frozen) == ["conv1", "layer1_0_conv1", "layer1_0_conv2"]
    assert not preset_for("detector", dataset, "random")[0].recipe.layers
