"""The models that are trained, each with a batch and its loss.

`requirements/zoo.txt` has the libraries. Weights are random, but for Yolo-Fastest's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import halfstep
from benchmarks import architectures
from halfstep.bench.random_data import random_batch, random_images
from halfstep.network.network import Network
from halfstep.tasks.losses import loss_of

ROWS = {
    "resnet-18": ("torchvision/resnet18", 8, 224),
    "unet-resnet-18": ("smp/resnet18", 4, 192),
    "yolo11n": ("ultralytics/yolo11n", 4, 320),
    "mobilenetv3-large": ("timm/mobilenetv3_large_100", 8, 224),
    "efficientnet-b0": ("timm/efficientnet_b0", 8, 224),
    "convnext-tiny": ("timm/convnext_tiny", 4, 224),
    "vit-tiny": ("timm/vit_tiny_patch16_224", 4, 224),
    "yolo-fastest": ("darknet/yolo-fastest-1.1", 4, 320),
    "mobilenetv3-small": ("torchvision/mobilenet_v3_small", 4, 96),
    "yolov3": ("darknet/yolov3", 4, 416),
}
"""The model, the batch size and the side of an image."""

_OBJECTS, _MASK_CLASSES = 6, 5
_OF_FIXED_SIZE = ("vit_", "deit", "mixer_", "resmlp_", "gmlp_", "swin", "pit_", "cait_")


@dataclass(frozen=True)
class Task:
    model: nn.Module
    images: Tensor
    loss: Callable[[nn.Module, Tensor], Tensor]
    """Runs `model`, or a copy of it, on the images."""


def task(model: str, batch: int, size: int, data: Path | None = None) -> Task:
    """`model` is LIBRARY/NAME. It is in train mode and channels-last, as the images are."""
    library, _, name = model.partition("/")
    torch.manual_seed(0)
    images = random_images((3, size, size), batch, torch.device("cpu"))
    images = images.contiguous(memory_format=torch.channels_last)
    match library:
        case "darknet":
            made = _darknet(name, images, data)
        case "ultralytics":
            made = _ultralytics(name, images)
        case "smp":
            make = import_module("segmentation_models_pytorch").Unet
            options = {"classes": _MASK_CLASSES, "decoder_interpolation": "bilinear"}
            made = Task(make(name, encoder_weights=None, **options), images, _cross_entropy)
        case "timm":
            options = {"img_size": size} if name.startswith(_OF_FIXED_SIZE) else {}
            made = Task(import_module("timm").create_model(name, **options), images, _cross_entropy)
        case "torchvision":
            models = import_module("torchvision.models")
            segments = name in models.list_models(models.segmentation)
            options = {"weights_backbone": None} if segments else {}
            made = Task(models.get_model(name, **options), images, _cross_entropy)
        case "mlp":
            hidden = (nn.Linear(images[0].numel(), 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
            made = Task(
                nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10)), images, _cross_entropy
            )
        case _:
            raise ValueError(f"{model} is not from a known library. Name one like timm/resnet18.")
    made.model.train().to(memory_format=torch.channels_last)
    return made


def _cross_entropy(model: nn.Module, images: Tensor) -> Tensor:
    """With a label for each image, or for each pixel of a segmenter's output."""
    output = model(images)
    logits = output["out"] if isinstance(output, dict) else output
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(logits.shape[1], logits[:, 0].shape, generator=generator)
    return F.cross_entropy(logits, labels)


def _darknet(name: str, images: Tensor, data: Path | None) -> Task:
    net: Network
    if name in architectures.ARCHITECTURES:
        net = architectures.network(name, images.shape[-1])
    else:
        stem = data / "darknet/pretrained" / name / name
        net = halfstep.load(f"{stem}.cfg", f"{stem}.weights")
    shape, objective = tuple(images.shape[1:]), loss_of(net.graph)
    targets = random_batch(net.graph, shape, len(images), images.device).targets

    def loss(model: nn.Module, images: Tensor) -> Tensor:
        heads = model(images)
        with torch.autocast("cpu", enabled=False):
            return objective(heads, targets, shape[1:], 1 << 20).loss / len(images)

    return Task(net, images, loss)


def _ultralytics(name: str, images: Tensor) -> Task:
    net = import_module("ultralytics.nn.tasks").DetectionModel(f"{name}.yaml", verbose=False)
    net.args = import_module("ultralytics.cfg").get_cfg()
    centres, sides = torch.rand(2, len(images) * _OBJECTS, 2)
    targets = {
        "batch_idx": torch.arange(len(images)).repeat_interleave(_OBJECTS),
        "cls": torch.randint(net.yaml["nc"], (len(centres), 1)).float(),
        "bboxes": torch.cat([0.25 + centres / 2, 0.05 + sides * 0.4], 1),
    }

    def loss(model: nn.Module, images: Tensor) -> Tensor:
        """As Ultralytics' trainer, which keeps the loss outside a compiled model."""
        batch, compiled = {"img": images, **targets}, type(model) is not type(net)
        return (model.loss(batch, model(images)) if compiled else model(batch))[0].sum()

    return Task(net, images, loss)
