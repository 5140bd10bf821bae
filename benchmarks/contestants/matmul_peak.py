"""Finds the best float32 matmul rate that TensorFlow or NumPy reaches on this machine.

Run as a program, it is a contestant that computes one of its matmuls in each step.
"""

import functools
import itertools
import timeit
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.peers import turns
from harness.host import heap, process

_SHAPES = ((1024, 768, 3072), (2048, 2048, 2048))
# Each matmul is repeated, so that the other library's threads have stopped spinning by the last.
_REPEATS = 4
# The FLOPs of each matmul in a turn, in order.
FLOPS = [2 * m * k * n for m, k, n in _SHAPES * 2 for _ in range(_REPEATS)]


def best_rate(seconds: Iterable[float]) -> float:
    """Returns the best rate in GFLOP/s, given the seconds of each matmul in `FLOPS`."""
    return max(flops / time / 1e9 for flops, time in zip(FLOPS, seconds, strict=True))


def measure_alone() -> float:
    """Returns the best rate in GFLOP/s, outside a contest. Call it in a process of its own."""
    return best_rate(min(timeit.repeat(each, number=1, repeat=4)) for each in _matmuls())


def _matmuls() -> list[Callable[[], object]]:
    process.prepare()
    heap.keep_freed_memory()
    from harness.compat import tf

    matmuls: list[Callable[[], object]] = []
    for convert, multiply in ((tf.constant, tf.matmul), (np.asarray, np.matmul)):
        for m, k, n in _SHAPES:
            a, b = (convert(np.random.rand(*s).astype(np.float32)) for s in ((m, k), (k, n)))
            matmuls += [functools.partial(multiply, a, b)] * _REPEATS
    return matmuls


if __name__ == "__main__":
    in_turn = itertools.cycle(_matmuls())
    turns.repeat(lambda: next(in_turn)())
