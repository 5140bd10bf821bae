"""Runs one of Google's BERT programs as a contestant, on TensorFlow 1.15.

original_bert.py PROGRAM FLAGS...
"""

import importlib
import sys
from typing import Any

import tensorflow as tf
import turns  # type: ignore[import-not-found]  # It lies beside this script.


class Pacer(tf.train.SessionRunHook):
    """Holds each training step back until the benchmark asks for it."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._turns = turns.Turns()

    def before_run(self, context: Any) -> None:
        self._turns.next_order()


def main(arguments: Any) -> None:
    if name == "create_pretraining_data":  # Its whole work is one step.
        turns.repeat(lambda: program.main(arguments))
    else:
        train = tf.contrib.tpu.TPUEstimator.train
        tf.contrib.tpu.TPUEstimator.train = lambda self, **kw: train(self, hooks=[Pacer()], **kw)
        program.main(arguments)


if __name__ == "__main__":
    name = sys.argv.pop(1)
    program = importlib.import_module(f"bert.{name}")
    tf.app.run(main)
