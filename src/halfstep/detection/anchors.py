"""Anchors that suit a set of boxes."""

import numpy as np
from numpy.typing import NDArray

from halfstep.detection.boxes import shape_overlap

_ROUNDS = 1000


def cluster(sizes: NDArray[np.float64], count: int, seed: int) -> tuple[NDArray[np.float64], float]:
    """`count` anchors by rising area, and the mean IoU of each (width, height) with its best one.

    This is k-means with 1 - IoU as the distance. It needs `count` different sizes to start from.
    """
    random = np.random.default_rng(seed)

    def fits(anchors: NDArray[np.float64]) -> NDArray[np.float64]:
        return shape_overlap("iou", sizes[:, None], anchors)

    # Starting from boxes far apart, as k-means++ does, leaves no rare size without an anchor.
    anchors = sizes[random.integers(len(sizes), size=1)]
    while len(anchors) < count:
        chance = (1 - fits(anchors).max(1)) ** 2
        anchors = np.vstack([anchors, sizes[random.choice(len(sizes), p=chance / chance.sum())]])

    owners = np.full(len(sizes), -1)
    for _ in range(_ROUNDS):
        previous, owners = owners, fits(anchors).argmax(1)
        if np.array_equal(owners, previous):
            break
        for index in np.unique(owners):
            anchors[index] = sizes[owners == index].mean(0)
    return anchors[np.argsort(anchors.prod(1))], float(fits(anchors).max(1).mean())
