"""Models and data sets that train in milliseconds."""

import struct

import numpy as np
import torch

from halfstep.data.synthetic import draw_dataset

DETECTOR = """\
[net]
batch=4
subdivisions=2
width=32
height=32
channels=3
learning_rate=0.002
burn_in=4
max_batches=20
policy=steps
steps=15
scales=.1
hue=.1
saturation=1.5
mosaic=1
resize_step=8

[convolutional]
batch_normalize=1
filters=32
size=3
stride=2
pad=1
activation=leaky

[convolutional]
batch_normalize=1
filters=32
size=3
pad=1
activation=leaky

[maxpool]
size=4
stride=4

[dropout]
probability=.2

[convolutional]
filters=9
size=1
activation=linear

[yolo]
anchors=6,6
classes=4
jitter=.2
random=1
"""


def detector(folder):
    """The paths of a .cfg that uses every source of randomness, and of its .data."""
    folder.mkdir(exist_ok=True)
    (folder / "tiny.cfg").write_text(DETECTOR)
    return folder / "tiny.cfg", draw_dataset(folder / "shapes", train=12, test=4, size=48)


def digits(folder, count=256):
    """A folder of IDX files, in which class k is noise with a brighter row 2k."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for part in ("train", "t10k"):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = random.integers(0, 100, (count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels] += 150
        for kind, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte").write_bytes(header + array.tobytes())
    return folder


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
