"""What a Horovod script sets up in its main(): hooks, a seed, and a scaled learning rate."""

import os
import tempfile

import tensorflow.compat.v1 as tf

from tests.support.estimator_code import X, Y


def shuffled(params):
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    return rows.shuffle(len(X)).repeat().batch(params["batch_size"])


def in_order(params):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(params["batch_size"]).repeat()


def model_fn(features, labels, mode, params, config):
    hidden = tf.tanh(tf.matmul(features, tf.get_variable("first", [4, 8])))
    if mode == tf.estimator.ModeKeys.TRAIN and params.get("dropout"):
        hidden = tf.nn.dropout(hidden, rate=0.3)
        hidden += tf.random.normal([8], seed=config.tf_random_seed)
    y = tf.matmul(hidden, tf.get_variable("second", [8, 1]))[:, 0]
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, y)
    factor = tf.placeholder_with_default(1.0, [], "factor")
    loss = factor * tf.reduce_mean(tf.square(y - labels))
    optimizer = tf.train.MomentumOptimizer(params["learning_rate"], 0.9)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def estimator(directory=None, seed=42, **params):
    directory = directory or os.path.join(tempfile.gettempdir(), "never_made")
    config = tf.estimator.RunConfig(str(directory), tf_random_seed=seed)
    params = {"learning_rate": 0.02, "batch_size": 8, **params}
    return tf.estimator.Estimator(model_fn, config=config, params=params)


PLAIN, NOISY = estimator(), estimator(dropout=True)
HALVE = tf.train.FeedFnHook(lambda: {"factor:0": 0.5})
LISTENER = tf.train.CheckpointSaverListener()


def hooks(config):
    return [
        tf.train.StopAtStepHook(last_step=5),
        tf.train.CheckpointSaverHook(config.model_dir, save_steps=2),
    ]


def no_hooks():
    return None


def too_large(pairs):
    """A gradient callback, which only harness.train calls."""
    return [(1.01 * gradient, variable) for gradient, variable in pairs]
