"""Times Google's pretraining program. Runs on Python 3.7, with TensorFlow 1.15."""

from __future__ import annotations

import json
import time
from typing import Any

import tensorflow as tf
from bert import run_pretraining


class StepTimer(tf.train.SessionRunHook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_run(self, context: Any) -> None:
        self._began = time.perf_counter()

    def after_run(self, context: Any, values: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


if __name__ == "__main__":
    timer = StepTimer()
    train = tf.contrib.tpu.TPUEstimator.train
    tf.contrib.tpu.TPUEstimator.train = lambda self, **kw: train(self, hooks=[timer], **kw)

    def main(arguments: list[str]) -> None:
        run_pretraining.main(arguments)
        print("STEP_SECONDS", json.dumps(timer.seconds), flush=True)

    tf.app.run(main)
