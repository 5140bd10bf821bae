"""Seeded shuffling that is built on one integer hash function.

Saved data positions refer to these orders, so they must never change. That rules out NumPy's
generators, whose streams may differ between its releases.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 8


def hash_of(*parts: Any) -> NDArray[np.uint64]:
    """Returns an array of 64-bit hashes of the non-negative integers `parts`, taken together.

    It serves as a stateless random number generator, as in `hash_of(seed, epoch)[0]`. Any of
    `parts` may be an array. They are broadcast together, giving one hash for each element, or an
    array of one hash if all are scalars. The hash is SplitMix64's finalizer.
    """
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
        state ^= state >> np.uint64(31)
    return state


def permutation_slice(size: int, key: int, start: int, stop: int) -> NDArray[np.int64]:
    """Returns entries [start, stop) of the permutation of range(size) that the seed `key` gives.

    The other entries are not computed, so `size` may be very large.
    """
    bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    values = np.arange(start, stop, dtype=np.uint64)
    pending = np.ones(len(values), bool)
    # A Feistel network permutes a power of four. Repeating it brings each value back in range.
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for round_number in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (hash_of(key, round_number, right) & mask)
        values[pending] = (left << bits) | right
        pending = values >= size
    return values.astype(np.int64)
