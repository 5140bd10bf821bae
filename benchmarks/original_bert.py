"""Times Google's program of the name given first. Runs on Python 3.7, with TensorFlow 1.15."""

from __future__ import annotations

import importlib
import json
import sys
import time
from typing import Any

import tensorflow as tf


class StepTimer(tf.train.SessionRunHook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_run(self, context: Any) -> None:
        self._began = time.perf_counter()

    def after_run(self, context: Any, values: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


if __name__ == "__main__":
    timer, program = StepTimer(), importlib.import_module(f"bert.{sys.argv.pop(1)}")
    train = tf.contrib.tpu.TPUEstimator.train
    tf.contrib.tpu.TPUEstimator.train = lambda self, **kw: train(self, hooks=[timer], **kw)

    def main(arguments: list[str]) -> None:
        program.main(arguments)
        print("STEP_SECONDS", json.dumps(timer.seconds), flush=True)

    tf.app.run(main)
