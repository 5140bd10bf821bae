"""Reduces large arrays to the few numbers that a comparison needs, and nudges weights.

Recordings hold these numbers, so changing how they are computed needs a new format version.
"""

import functools
from typing import Any, Dict, Iterator, Tuple

import numpy as np

# A prime, so that no layer's width lines up with it.
SKETCH_SIZE = 1021
_BLOCK = 64 * SKETCH_SIZE
# Two independent draws put this many values in the same order once in 2 * 10**13 times. That must
# be rare also among all the pairs of a thousand variables.
_ORDERED_VALUES = 16


def dtype_name(array: Any) -> str:
    """Returns TensorFlow's name for an array's type."""
    return "string" if array.dtype.kind in "OSU" else str(array.dtype.name)


@functools.lru_cache(maxsize=None)
def _sign_table() -> Any:
    return np.random.RandomState(0).randint(2, size=2 * _BLOCK).astype(np.int8) * 2 - 1


def _signed_blocks(flat: Any, key: int = 0) -> Iterator[Tuple[Any, Any]]:
    """Yields views of consecutive blocks of an array, each with random signs that `key` chooses."""
    for index, start in enumerate(range(0, flat.size, _BLOCK)):
        block, offset = flat[start : start + _BLOCK], (index * 40503 + key * 7919) % _BLOCK
        yield block, _sign_table()[offset : offset + block.size]


def sketch(array: Any, size: int = SKETCH_SIZE) -> Tuple[Any, int]:
    """Returns a vector that stands for an array, and the count of its values that are not finite.

    An array of up to `size` values is its own sketch. A larger one is summed into `size` buckets,
    with fixed random signs. That is linear and keeps lengths and angles, to within about
    `1 / sqrt(size)`. So the distance between two sketches measures that between their arrays, and
    every value counts in it. Values that are not finite count as 0.
    """
    flat = np.ravel(array)
    total, not_finite = np.zeros(min(flat.size, size)), 0
    for block, signs in _signed_blocks(flat):
        values = block.astype(np.float64)
        if not np.isfinite(values.sum()):
            is_bad = ~np.isfinite(values)
            not_finite += int(is_bad.sum())
            values[is_bad] = 0
        if flat.size > size:
            values *= signs
        whole = values.size - values.size % total.size
        total += values[:whole].reshape(-1, total.size).sum(0)
        total[: values.size - whole] += values[whole:]
    return total, not_finite


def nudged(array: Any, units: int, key: int) -> Any:
    """Returns a copy of a float array with each value moved by `units` in its last place.

    `key` chooses which values move up and which down, and negative `units` reverse that. Zeros stay
    as they are, since they have no rounding error and often mark pruned or padded entries.
    """
    result = np.array(array, order="C")
    bits = result.reshape(-1).view(f"i{result.itemsize}")
    magnitude = np.iinfo(bits.dtype).max
    largest = np.array(np.inf).astype(result.dtype).reshape(1).view(bits.dtype)[0] - abs(units)
    for block, signs in _signed_blocks(bits, key):
        size = block & magnitude
        block += signs * ((size > abs(units)) & (size < largest)) * bits.dtype.type(units)
    return result


def describe(array: Any) -> Dict[str, Any]:
    """Returns an array's shape and type and, for numbers, their range and moments."""
    found = {"shape": list(array.shape), "dtype": dtype_name(array)}
    if array.dtype.kind in "OSUc" or not array.size:
        return found
    flat = np.ravel(array)
    flat = flat.astype(np.float32) if flat.dtype.kind not in "fiu" else flat
    with np.errstate(all="ignore"):
        mean, second, fourth = flat.mean(dtype=np.float64), np.float64(0), np.float64(0)
        for block, _ in _signed_blocks(flat):
            squares = np.square(block.astype(np.float64) - mean)
            second, fourth = second + squares.sum(), fourth + np.square(squares).sum()
        moments = {
            "min": flat.min(),
            "max": flat.max(),
            "mean": mean,
            "std": np.sqrt(second / flat.size),
            "kurtosis": fourth * flat.size / second**2 if second else 0,
        }
    return {**found, **{name: float(value) for name, value in moments.items()}}


def draw_fingerprint(array: Any) -> int:
    """Returns a number that is equal for arrays which begin with the same draw, at any scale.

    It is 0 if the array has too few distinct values to tell.
    """
    first = np.ravel(array)[:_ORDERED_VALUES].astype(np.float64)
    if len(set(first.tolist())) < _ORDERED_VALUES:
        return 0
    return int("".join(f"{place:x}" for place in np.argsort(first)), 16)
