"""A click model with one large embedding, as plain Estimator code for either TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

BATCH, FIELDS, WIDTH = 1024, 8, 16


def input_fn(params: Any) -> Any:
    """Returns endless batches of ids, drawn evenly from `params["rows"]` rows, with labels."""

    def batch(number: Any) -> tuple[dict[str, Any], Any]:
        seed = tf.stack([number, 0])
        ids = tf.random.stateless_uniform([BATCH, FIELDS], seed, 0, params["rows"], tf.int64)
        return {"ids": ids}, tf.cast(ids[:, :1] % 2, tf.float32)

    return tf.data.Dataset.range(2**40).map(batch).prefetch(2)


def model_fn(features: Any, labels: Any, mode: str, params: Any) -> Any:
    """Embeds the ids, predicts a click with three dense layers, and trains with Adagrad."""
    table = tf.get_variable("table", [params["rows"], WIDTH])
    x = tf.reshape(tf.nn.embedding_lookup(table, features["ids"]), [-1, FIELDS * WIDTH])
    for units in (256, 128):
        x = tf.layers.dense(x, units, tf.nn.relu)
    logits = tf.layers.dense(x, 1)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, tf.sigmoid(logits))
    loss = tf.losses.sigmoid_cross_entropy(labels, logits)
    train_op = tf.train.AdagradOptimizer(0.05).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
