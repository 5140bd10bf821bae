"""Ops that need TensorFlow's private state."""

import time
from typing import Any


def timestamp() -> Any:
    """Seconds as a tensor. TensorFlow's own op refuses to run under op determinism."""
    import tensorflow as tf
    from tensorflow.python.framework import config

    if config.is_op_determinism_enabled():
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()
