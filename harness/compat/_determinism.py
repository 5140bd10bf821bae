"""Op determinism, which the TF1 API lacks."""

import time
from typing import Any


def enable_op_determinism() -> None:
    import tensorflow as tf

    tf.config.experimental.enable_op_determinism()


def side_graph() -> Any:
    """A graph for looking at a user's model. Under op determinism, its random ops need a seed."""
    import tensorflow as tf
    from tensorflow.python.framework import config

    graph = tf.Graph()
    graph.seed = 0 if config.is_op_determinism_enabled() else None
    return graph


def timestamp() -> Any:
    """Seconds as a tensor. TensorFlow's own op refuses to run under op determinism."""
    import tensorflow as tf
    from tensorflow.python.framework import config

    if config.is_op_determinism_enabled():
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()
