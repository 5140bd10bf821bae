"""Op determinism, which the TF1 API lacks."""

import time
from typing import Any


def enable_op_determinism() -> None:
    import tensorflow as tf

    tf.config.experimental.enable_op_determinism()


def timestamp() -> Any:
    """Seconds as a tensor. TensorFlow's own op refuses to run under op determinism."""
    import tensorflow as tf
    from tensorflow.python.framework import config

    if config.is_op_determinism_enabled():
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()
