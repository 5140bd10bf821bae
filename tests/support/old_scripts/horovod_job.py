"""A linear model under Horovod, written as in 2019. Each rank prints the weights it ends with."""

import importlib
import json
import time

import numpy as np
import tensorflow as tf

tf.flags.DEFINE_string("model_dir", None, "Rank 0's checkpoints.")
tf.flags.DEFINE_string("data", None, "An .npz file of x and y, with one batch for each rank.")
tf.flags.DEFINE_string("library", "horovod.tensorflow", "Or a module with the same calls.")
tf.flags.DEFINE_integer("last_step", 5, "Where training ends.")
tf.flags.DEFINE_float("pause", 0, "Seconds to sleep in each step.")
FLAGS = tf.flags.FLAGS


class Reporter(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("stepped", flush=True)
        time.sleep(FLAGS.pause)

    def end(self, session):
        print("weights", json.dumps(session.run("dense/kernel:0").ravel().tolist()), flush=True)


def main(_):
    hvd = importlib.import_module(FLAGS.library)
    hvd.init()
    data = np.load(FLAGS.data)

    def input_fn():
        batch = ({"x": data["x"][hvd.rank()]}, data["y"][hvd.rank()])
        return tf.data.Dataset.from_tensors(batch).repeat()

    def model_fn(features, labels, mode):
        # The ranks start apart, so that only the broadcast brings them together.
        start = tf.constant_initializer(hvd.rank() + 1)
        guess = tf.layers.dense(features.pop("x"), 1, use_bias=False, kernel_initializer=start)
        loss = tf.losses.mean_squared_error(labels, guess)
        optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.01 * hvd.size(), 0.9))
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    session_config = tf.ConfigProto()
    session_config.gpu_options.allow_growth = True
    session_config.gpu_options.visible_device_list = str(hvd.local_rank())
    estimator = tf.estimator.Estimator(
        model_fn,
        model_dir=FLAGS.model_dir if hvd.rank() == 0 else None,
        config=tf.estimator.RunConfig(session_config=session_config),
    )
    hooks = [hvd.BroadcastGlobalVariablesHook(0), Reporter()]
    estimator.train(input_fn, hooks, max_steps=FLAGS.last_step)
    print("finished")


if __name__ == "__main__":
    tf.app.run()
