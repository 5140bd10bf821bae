"""Quantizes a weight array to int8."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Smaller tensors save too little to be worth their error.
MIN_VALUES = 64


class Codes(NamedTuple):
    """A weight array quantized to int8.

    The weights are `(codes - zero_point) * scale`, where `scale` broadcasts against `codes`.
    """

    codes: NDArray[Any]
    scale: NDArray[np.float32]
    zero_point: int = 0


def per_channel(weights: NDArray[np.float32], axis: int) -> Codes:
    """Quantizes weights to symmetric int8, with one scale for each index along `axis`."""
    others = tuple(n for n in range(weights.ndim) if n != axis % weights.ndim)
    largest = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    # A channel of near-zero weights would get a scale so small that its int32 bias overflows.
    scale = np.maximum(largest, max(float(largest.max()) * 1e-5, 1e-20)).astype(np.float32) / 127
    codes = weights / scale
    return Codes(np.rint(codes, out=codes).astype(np.int8), scale)


def of_grid(weights: NDArray[np.float32]) -> Codes | None:
    """Returns the exact int8 form of weights that lie on at most 256 evenly spaced levels.

    Quantization-aware training produces such weights. For any others, returns None.
    """
    if len(np.unique(weights.flat[:4096])) > 256 or len(levels := np.unique(weights)) > 256:
        return None
    if len(levels) < 2:
        return None
    widest = levels[np.abs(levels).argmax()]
    step = np.float32(abs(widest / np.rint(widest / np.diff(levels).min())))
    low, high = (int(np.rint(level / step)) for level in (min(levels[0], 0), max(levels[-1], 0)))
    if high - low > 255 or np.abs(levels / step - np.rint(levels / step)).max() > 0.01:
        return None
    zero_point = 0 if low >= -128 and high <= 127 else -128 - low
    codes = (np.rint(weights / step) + zero_point).astype(np.int8)
    return Codes(codes, np.array(step), zero_point)
