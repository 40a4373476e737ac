"""The boxes that the cells of an anchor-free head predict. On arrays or tensors."""

from halfstep.detection.arrays import Values, library
from halfstep.ir.heads import AnchorFree


def boxes_at(offsets: Values, cells: Values, grids: Values) -> Values:
    """Centres and sizes as fractions of the input, for (..., 4) `offsets`.

    `cells` are columns and rows, and `grids` the widths and heights of their maps.
    """
    xp = library(offsets)
    centres = cells + 0.5 + offsets[..., :2]
    sizes = AnchorFree.PRIOR * xp.exp(offsets[..., 2:].clip(max=AnchorFree.LARGEST))
    return xp.concatenate([centres / grids, sizes / grids], -1)
