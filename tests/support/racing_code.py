"""Train ops that read the global step while they increment it, with the race rigged.

Each adds what it reads to the variable `total`. As a script, it trains a session and an Estimator.
"""

import json
import time

import numpy as np
import tensorflow.compat.v1 as tf

STEPS = 3
# Without two threads there is no race.
CONFIG = tf.ConfigProto(inter_op_parallelism_threads=4)


def late_zero():
    """It reads a variable, or TensorFlow would compute it once and for all."""

    def wait(zero):
        time.sleep(0.02)
        return zero

    zero = tf.Variable(np.int64(0), trainable=False)
    return tf.reshape(tf.py_func(wait, [zero], tf.int64, stateful=False), [])


def read_late(step, zero):
    """The read waits for `zero`, so an increment that does not wait comes first."""
    with tf.control_dependencies([zero]):
        return tf.cast(step, tf.float32)


def train_op(step, value, increment="assign"):
    total = tf.get_variable("total", initializer=0.0)
    write = step.assign(step + 1) if increment == "assign" else step.assign_add(1)
    return tf.group(total.assign_add(value), write), total


def input_fn():
    return tf.data.Dataset.from_tensors({"x": [1.0]}).repeat()


def model_fn(features, mode):
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, features)
    step = tf.train.get_global_step()
    # Because it depends on the batch, only the train op shows that the increment may wait for it.
    zero = late_zero() * tf.cast(features["x"][0], tf.int64)
    update, _ = train_op(step, read_late(step, zero))
    return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=update)


def main():
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        update, total = train_op(step, read_late(step, late_zero()))
        with tf.train.MonitoredSession(tf.train.ChiefSessionCreator(config=CONFIG)) as session:
            for _ in range(STEPS):
                session.run(update)
            totals = {"session": float(session.run(total))}
    model = tf.estimator.Estimator(model_fn, "model", tf.estimator.RunConfig(session_config=CONFIG))
    totals["estimator"] = float(model.train(input_fn, steps=STEPS).get_variable_value("total"))
    print("totals", json.dumps(totals))


if __name__ == "__main__":
    main()
