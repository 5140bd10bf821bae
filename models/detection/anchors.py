"""Generates anchor boxes, ordered like a detection head's outputs: by row, column, then shape."""

from typing import Any

import numpy as np


def tile(image_size: tuple[int, int], level: int, shapes: Any) -> Any:
    """Returns one pyramid level's anchors in pixels, as a float32 array of shape [anchors, 4].

    Each of `shapes` is centred on every cell of the level's grid. A box is (ymin, xmin, ymax,
    xmax).

    Args:
        image_size: The image's height and width.
        level: The pyramid level. Its stride is 2 to this power.
        shapes: The height and width of each anchor of a cell, of shape [count, 2].
    """
    stride = 1 << level
    # If the stride does not divide the height or width, the originals centre the first anchor at 0.
    axes = [
        np.arange(0, size, stride) + (0 if size % stride else stride / 2) for size in image_size
    ]
    centres = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 1, 2)
    halves = np.asarray(shapes) / 2
    centres = centres.astype(halves.dtype)
    return (
        np.concatenate([centres - halves, centres + halves], -1).reshape(-1, 4).astype(np.float32)
    )
