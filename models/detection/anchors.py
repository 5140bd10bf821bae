"""Anchors, in the order of a head's outputs: row, column, and then shape."""

from typing import Any

import numpy as np


def grid_size(image_size: tuple[int, int], level: int) -> tuple[int, int]:
    return -(-image_size[0] >> level), -(-image_size[1] >> level)


def tile(image_size: tuple[int, int], level: int, shapes: Any) -> Any:
    """float32 [anchors, 4] in pixels, for `shapes` [count, 2] of heights and widths."""
    stride = 1 << level
    # On a side that the stride does not divide, the originals start at the very edge.
    axes = [
        np.arange(count) * stride + (0 if side % stride else stride / 2)
        for side, count in zip(image_size, grid_size(image_size, level), strict=True)
    ]
    centres = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 1, 2)
    halves = np.asarray(shapes) / 2
    centres = centres.astype(halves.dtype)
    return (
        np.concatenate([centres - halves, centres + halves], -1).reshape(-1, 4).astype(np.float32)
    )
