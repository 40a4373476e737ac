"""A ResNet that trains in milliseconds, in plain PyTorch and under timm's names."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        shortcut = nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
        for stage, sizes in enumerate([(16, 16, 1), (16, 16, 2), (16, 16, 2), (16, 32, 2)], 1):
            self.add_module(f"layer{stage}", nn.Sequential(Block(*sizes)))
        self.fc = nn.Linear(32, 10)

    def forward(self, x):
        """The maps at strides 8, 16 and 32."""
        x = self.layer1(F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1))
        return [x := layer(x) for layer in (self.layer2, self.layer3, self.layer4)]


def write_resnet(path):
    torch.manual_seed(0)
    model = ResNet()
    model(torch.randn(2, 3, 64, 64))  # Moves the running statistics.
    save_file(model.state_dict(), path)
    return model.eval()
