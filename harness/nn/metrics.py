"""Evaluation metrics whose state is a sum, so that the ranks' parts add up to the whole."""

from harness.compat import Tensor, tf


def mean(values: Tensor, weights: Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Like `tf.metrics.mean`, but in float64, so that the order of batches does not show."""
    values = tf.cast(values, tf.float64)
    weights = tf.broadcast_to(tf.cast(weights, tf.float64), tf.shape(values))
    sums = tf.Variable(
        tf.zeros([2], tf.float64),
        trainable=False,
        collections=[tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.METRIC_VARIABLES],
        name="mean",
        use_resource=True,
    )
    update = sums.assign_add(
        [tf.reduce_sum(values * weights), tf.reduce_sum(weights)], read_value=False
    )
    total, weight = tf.unstack(sums.value())
    return tf.math.divide_no_nan(total, weight), update
