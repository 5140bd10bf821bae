"""Evaluation metrics whose state is a sum, so that the ranks' parts add up to the whole."""

from harness.compat import Tensor, tf


def _sums(values: list[Tensor]) -> tuple[Tensor, Tensor]:
    sums = tf.Variable(
        tf.zeros([len(values)], tf.float64),
        trainable=False,
        collections=[tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.METRIC_VARIABLES],
        name="sums",
        use_resource=True,
    )
    return sums.value(), sums.assign_add(values, read_value=False)


def count(values: Tensor) -> tuple[Tensor, Tensor]:
    sums, update = _sums([tf.cast(tf.size(values), tf.float64)])
    return sums[0], update


def mean(values: Tensor, weights: Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Like `tf.metrics.mean`, but in float64, so that the order of batches does not show."""
    values = tf.cast(values, tf.float64)
    weights = tf.broadcast_to(tf.cast(weights, tf.float64), tf.shape(values))
    sums, update = _sums([tf.reduce_sum(values * weights), tf.reduce_sum(weights)])
    return tf.math.divide_no_nan(sums[0], sums[1]), update
