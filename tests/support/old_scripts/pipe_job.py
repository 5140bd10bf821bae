"""Trains from a SageMaker pipe, and logs as NVIDIA's scripts do: `pipe_job.py DIRECTORY`."""

import os
import sys

import dllogger
import tensorflow as tf
from dllogger import JSONStreamBackend, StdOutBackend, Verbosity
from sagemaker_tensorflow import PipeModeDataset

root = sys.argv[1]


def parse(record):
    layout = {"x": tf.FixedLenFeature([2], tf.float32), "y": tf.FixedLenFeature([], tf.int64)}
    features = tf.parse_single_example(record, layout)
    return features, features.pop("y")


def read(channel, passes):
    records = PipeModeDataset(channel, "TFRecord", os.path.join(root, "state"), root, root)
    batches = records.repeat(passes).apply(tf.contrib.data.map_and_batch(parse, 8))
    return batches.prefetch(2).make_one_shot_iterator().get_next()


class LossHook(tf.train.SessionRunHook):
    step = 0

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(tf.get_collection(tf.GraphKeys.LOSSES)[0])

    def after_run(self, run_context, run_values):
        self.step += 1
        dllogger.log((self.step,), {"loss": float(run_values.results)}, Verbosity.VERBOSE)


dllogger.init(
    [
        JSONStreamBackend(Verbosity.VERBOSE, os.path.join(root, "dllog.json")),
        StdOutBackend(Verbosity.DEFAULT, step_format=lambda step: "Final"),
    ]
)
dllogger.metadata("accuracy", {"format": ":.2f", "unit": "of 1"})
columns = [tf.feature_column.numeric_column("x", [2])]
estimator = tf.estimator.LinearClassifier(columns, os.path.join(root, "model"))
estimator.train(lambda: read("train", 3), [LossHook()])
results = estimator.evaluate(lambda: read("validation", 1))
dllogger.log(step=(), data={"accuracy": float(results["accuracy"])})
dllogger.flush()
