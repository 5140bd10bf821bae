"""Made-up inputs for a graph whose inputs' meaning is unknown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.compat import tf

# What a sample takes for a side that the graph leaves open.
_OPEN_SIZE = 64


def noise(kind: Any, shape: Sequence[int | None], batch: int, random: np.random.Generator) -> Any:
    size = [batch, *(side or _OPEN_SIZE for side in shape[1:])]
    if kind.is_floating:
        return random.random(size).astype(kind.as_numpy_dtype)
    # Integers other than pixels may be indices or masks.
    return random.integers(0, 256 if kind == tf.uint8 else 2, size).astype(kind.as_numpy_dtype)
