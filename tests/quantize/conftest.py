import pytest
import torch
import torch.nn.functional as F

import halfstep
from halfstep.data.sources import open_dataset
from halfstep.quantize.calibration_data import inputs_of
from tests.cli.conftest import cli
from tests.training.tiny import digits

__all__ = ["cli"]

CLASSIFIER = """
[net] width=28 height=28 channels=1
[convolutional] filters=8 size=3 stride=2 pad=1 activation=leaky
[convolutional] filters=8 size=3 pad=1 activation=leaky
[convolutional] filters=8 size=3 pad=1 activation=hardtan
[convolutional] filters=8 size=3 stride=2 pad=1 activation=leaky
[connected] output=32 activation=relu
[connected] output=10 activation=linear
[softmax]
"""


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return digits(tmp_path_factory.mktemp("data") / "digits", count=100)


@pytest.fixture(scope="session")
def model(tmp_path_factory, data):
    """The file of a classifier that gets `data` right."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "net.cfg").write_text("\n".join(CLASSIFIER.split()))
    torch.manual_seed(0)
    net, dataset = halfstep.load(folder / "net.cfg"), open_dataset(data, "train")
    x, optimizer = (
        torch.cat(inputs_of(dataset, net.definition)),
        torch.optim.Adam(net.parameters(), 5e-3),
    )
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(net(x, ["5"])[0].flatten(1), torch.from_numpy(dataset.labels)).backward()
        optimizer.step()
    net.save(folder / "net.safetensors")
    return folder / "net.safetensors"


@pytest.fixture(scope="session")
def planted(model):
    """Nearly the same function, with a layer 3 whose weights INT8 rounds to nothing.

    Layer 2's first two channels are one constant, and layer 3 takes their difference with weights
    that dwarf the others. No range or equalisation helps, and floats do not mind.
    """
    net = halfstep.load(model)
    tensors = net.state_dict()
    tensors["2.conv.weight"][:2], tensors["2.conv.bias"][:2] = 0, 1
    tensors["3.conv.weight"][:, :2] = 0
    tensors["3.conv.weight"][:, :2, 1, 1] = torch.tensor([256.0, -256.0])
    net.save(model.with_name("planted.safetensors"))
    return model.with_name("planted.safetensors")
