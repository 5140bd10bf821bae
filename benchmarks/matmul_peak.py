"""Prints the best float32 matrix-multiply rate that TensorFlow or NumPy reaches, in GFLOP/s."""

import functools
import timeit

import numpy as np

from harness.training import host

_SHAPES = ((1024, 768, 3072), (2048, 2048, 2048))


def main() -> None:
    host.prepare_process()
    host.keep_freed_memory()
    from harness.compat import tf

    rates = []
    for convert, multiply in ((tf.constant, tf.matmul), (np.asarray, np.matmul)):
        for m, k, n in _SHAPES:
            a, b = (convert(np.random.rand(*s).astype(np.float32)) for s in ((m, k), (k, n)))
            best = min(timeit.repeat(functools.partial(multiply, a, b), number=1, repeat=15))
            rates.append(2 * m * k * n / best / 1e9)
    print(max(rates))


if __name__ == "__main__":
    main()
