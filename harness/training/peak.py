"""Measures how fast this rank's device multiplies matrices."""

import contextlib
import functools
import timeit

from harness.compat import tf

_SIDES = (256, 512, 1024, 2048, 4096, 8192)
# A product that takes this long fills the device, so no larger one is tried.
_ENOUGH_SECONDS = 0.01
_REPEATS = 4


def flops_per_second(config: tf.ConfigProto, precision: str) -> float:
    """The better of float32 and the run's own type, which a processor may only emulate."""
    return max(_best_rate(config, tf.as_dtype(name)) for name in {"float32", precision})


def _best_rate(config: tf.ConfigProto, dtype: tf.DType) -> float:
    best = 0.0
    # The model may have left too little memory for the larger ones.
    with contextlib.suppress(tf.errors.ResourceExhaustedError):
        for side in _SIDES:
            seconds = _time_product(config, dtype, side)
            best = max(best, 2 * side**3 / seconds)
            if seconds > _ENOUGH_SECONDS:
                break
    return best


def _time_product(config: tf.ConfigProto, dtype: tf.DType, side: int) -> float:
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        # A variable, because a product of constants would be folded away.
        matrix = tf.Variable(tf.ones([side, side], dtype), use_resource=True)
        multiply = functools.partial(session.run, tf.matmul(matrix, matrix).op)
        session.run(matrix.initializer)
        return min(timeit.repeat(multiply, number=1, repeat=_REPEATS))
