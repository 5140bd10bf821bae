"""Measures how fast this rank's device multiplies matrices."""

import contextlib
import functools
import timeit

from harness.compat import tf

_SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A matmul that takes this long saturates the device, so no larger one is tried.
_ENOUGH_SECONDS = 0.01
_REPEATS = 4


def flops_per_second(config: tf.ConfigProto, precision: str) -> float:
    """Measures the peak matmul rate of the device that the session `config` selects, in FLOP/s.

    It times float32 and `precision`, a dtype's name, and returns the faster rate, since a processor
    may only emulate the latter.
    """
    return max(_best_rate(config, tf.as_dtype(name)) for name in {"float32", precision})


def _best_rate(config: tf.ConfigProto, dtype: tf.DType) -> float:
    best = 0.0
    # The model may have left too little memory for the larger matrices.
    with contextlib.suppress(tf.errors.ResourceExhaustedError):
        for size in _SIZES:
            seconds = _time_matmul(config, dtype, size)
            best = max(best, 2 * size**3 / seconds)
            if seconds > _ENOUGH_SECONDS:
                break
    return best


def _time_matmul(config: tf.ConfigProto, dtype: tf.DType, size: int) -> float:
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        # A variable, because a matmul of constants would be folded away.
        matrix = tf.Variable(tf.ones([size, size], dtype), use_resource=True)
        multiply = functools.partial(session.run, tf.matmul(matrix, matrix).op)
        session.run(matrix.initializer)
        return min(timeit.repeat(multiply, number=1, repeat=_REPEATS))
