import pytest
import torch

from benchmarks.architectures import ARCHITECTURES, cfg_text, network
from halfstep.formats.reading import read


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_generated_graph_is_that_of_darknets_cfg(name, shared, tmp_path):
    path = tmp_path / "generated.cfg"
    path.write_text(cfg_text(name))
    ours, _ = read(path, None, None)
    theirs, _ = read(shared / "data/darknet/cfg" / f"{name}.cfg", None, None)
    assert ours.graph == theirs.graph


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_random_weights_neither_fade_nor_grow_on_the_way_to_the_heads(name):
    net = network(name, size=64, narrow=8)
    first, second = (net(torch.rand(1, 3, 64, 64)) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert 0.1 < one.std() < 10
        assert (one - other).std() > 0.01 * one.std()
