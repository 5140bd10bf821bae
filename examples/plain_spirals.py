"""A classifier of two spirals, as ordinary Estimator code that imports nothing from harness."""

from typing import Any

import tensorflow.compat.v1 as tf

LAYOUT = {"point": tf.FixedLenFeature([2], tf.float32), "arm": tf.FixedLenFeature([], tf.int64)}


def parse(records: Any) -> tuple[dict[str, Any], Any]:
    """Parses a batch of serialized examples into features and labels."""
    features = tf.parse_example(records, LAYOUT)
    return {"point": features["point"]}, features["arm"]


def train_input(params: Any) -> Any:
    """Returns shuffled training batches, repeated without end."""
    records = tf.data.TFRecordDataset(f"{params['data']}/train").shuffle(4096).repeat()
    return records.batch(params.get("batch_size", 64), drop_remainder=True).map(parse)


def eval_input(params: Any) -> Any:
    """Returns one pass over the test set."""
    return tf.data.TFRecordDataset(f"{params['data']}/test").batch(100).map(parse)


def model_fn(features: Any, labels: Any, mode: str) -> Any:
    """Builds a three-layer network, and returns its `EstimatorSpec` for `mode`."""
    x = features["point"]
    for layer, units in enumerate((64, 64, 2)):
        kernel = tf.get_variable(f"layer_{layer}/kernel", [x.shape[-1], units])
        bias = tf.get_variable(f"layer_{layer}/bias", [units], initializer=tf.zeros_initializer())
        x = tf.matmul(tf.nn.relu(x) if layer else x, kernel) + bias
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"scores": tf.nn.softmax(x)})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, x)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(x, 1))}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    train_op = tf.train.AdamOptimizer(0.01).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
