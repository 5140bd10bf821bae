"""Works around what TensorFlow's op determinism forbids: unseeded random ops and timestamps."""

import time
from typing import Any


def side_graph() -> Any:
    """Returns a new, empty `tf.Graph`, in which a user's code can be built for inspection.

    Under op determinism the graph has the seed 0, because TensorFlow then refuses unseeded random
    ops.
    """
    import tensorflow as tf
    from tensorflow.python.framework import config

    graph = tf.Graph()
    graph.seed = 0 if config.is_op_determinism_enabled() else None
    return graph


def timestamp() -> Any:
    """Returns a tensor of the current time in seconds, like `tf.timestamp`.

    Unlike that op, it also runs under op determinism.
    """
    import tensorflow as tf
    from tensorflow.python.framework import config

    if config.is_op_determinism_enabled():
        return tf.numpy_function(time.time, [], tf.float64)
    return tf.timestamp()
