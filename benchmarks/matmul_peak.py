"""Prints the best float32 matrix-multiply rate that TensorFlow or NumPy reaches, in GFLOP/s.

As a contestant, it takes the products in turn, one a step.
"""

import functools
import itertools
import os
import timeit
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks import turns
from harness.host import heap, process

_SHAPES = ((1024, 768, 3072), (2048, 2048, 2048))
# In a row, so that the other library's threads have stopped spinning by the last.
_REPEATS = 4
# Of each product of a turn, in their order.
FLOPS = [2 * m * k * n for m, k, n in _SHAPES * 2 for _ in range(_REPEATS)]


def best_rate(seconds: Iterable[float]) -> float:
    return max(flops / time / 1e9 for flops, time in zip(FLOPS, seconds, strict=True))


def _products() -> list[Callable[[], object]]:
    from harness.compat import tf

    products: list[Callable[[], object]] = []
    for convert, multiply in ((tf.constant, tf.matmul), (np.asarray, np.matmul)):
        for m, k, n in _SHAPES:
            a, b = (convert(np.random.rand(*s).astype(np.float32)) for s in ((m, k), (k, n)))
            products += [functools.partial(multiply, a, b)] * _REPEATS
    return products


def main() -> None:
    process.prepare()
    heap.keep_freed_memory()
    products = _products()
    if turns.SOCKET_VARIABLE in os.environ:
        in_turn = itertools.cycle(products)
        turns.repeat(lambda: next(in_turn)())
    else:
        print(best_rate(min(timeit.repeat(each, number=1, repeat=4)) for each in products))


if __name__ == "__main__":
    main()
