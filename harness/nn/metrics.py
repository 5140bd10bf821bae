"""Streaming evaluation metrics, which return (value, update op) like those of `tf.metrics`.

Their variables hold only sums, so adding up the variables of all ranks gives the overall metric.
"""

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
    """Returns a metric that counts the elements of `values`, as (value, update op)."""
    sums, update = _sums([tf.cast(tf.size(values), tf.float64)])
    return sums[0], update


def mean(values: Tensor, weights: Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Returns a weighted mean as (value, update op), like `tf.metrics.mean`.

    It sums in float64, so that the order of the batches does not show in the result.
    """
    values = tf.cast(values, tf.float64)
    weights = tf.broadcast_to(tf.cast(weights, tf.float64), tf.shape(values))
    sums, update = _sums([tf.reduce_sum(values * weights), tf.reduce_sum(weights)])
    return tf.math.divide_no_nan(sums[0], sums[1]), update


def _moments(x: Tensor, y: Tensor, weights: Tensor) -> tuple[list[Tensor], Tensor]:
    """Returns the running weighted sums of 1, x, y, x * x, y * y and x * y, and their update op."""
    x, y, weights = (tf.cast(values, tf.float64) for values in (x, y, weights))
    terms = (tf.ones_like(x), x, y, x * x, y * y, x * y)
    sums, update = _sums([tf.reduce_sum(weights * term) for term in terms])
    return tf.unstack(sums), update


def correlation(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the Pearson correlation of `x` and `y` as a metric: (value, update op).

    For zeros and ones it equals the Matthews correlation. It is 0 if `x` or `y` is constant.
    """
    (n, sx, sy, sxx, syy, sxy), update = _moments(x, y, weights)
    spread = tf.sqrt(tf.nn.relu(n * sxx - sx * sx) * tf.nn.relu(n * syy - sy * sy))
    return tf.math.divide_no_nan(n * sxy - sx * sy, spread), update


def f1(predicted: Tensor, actual: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the F1 score of labels that are 0 or 1 as a metric: (value, update op)."""
    (_, claimed, present, _, _, found), update = _moments(predicted, actual, weights)
    return tf.math.divide_no_nan(2 * found, claimed + present), update
