"""One task of a `train_and_evaluate` job: `cluster_job.py MODEL_DIR LAST_STEP [STRATEGY]`."""

import json
import os
import sys
import time

import tensorflow as tf

MODEL_DIR, LAST_STEP, *STRATEGY = sys.argv[1:]
if seconds := os.environ.get("SECONDS_FOR_SERVERS"):
    sys.modules["harness.legacy.stopping"]._SECONDS_FOR_SERVERS = int(seconds)


class Pace(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("stepped", flush=True)
        time.sleep(0.05)


def input_fn():
    return tf.data.Dataset.from_tensors(([[1.0], [2.0]], [[3.0], [6.0]])).repeat()


def model_fn(features, labels, mode):
    weight = tf.get_variable("weight", [], initializer=tf.zeros_initializer())
    loss = tf.losses.mean_squared_error(labels, weight * features)
    update = tf.train.GradientDescentOptimizer(0.02).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)


class Done(tf.train.SessionRunHook):
    """The job ends when the test says so, by making this file."""

    def after_run(self, run_context, run_values):
        if os.path.exists(f"{MODEL_DIR}.stop"):
            run_context.request_stop()


strategy = getattr(tf.distribute.experimental, STRATEGY[0])() if STRATEGY else None
config = tf.estimator.RunConfig(MODEL_DIR, save_checkpoints_steps=20, train_distribute=strategy)
estimator = tf.estimator.Estimator(model_fn, config=config)
tf.logging.set_verbosity(tf.logging.INFO)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(input_fn, int(LAST_STEP), [Pace(), Done()]),
    tf.estimator.EvalSpec(input_fn, 1, start_delay_secs=0, throttle_secs=1),
)
print("finished", json.dumps(config.task_type), flush=True)
