"""Fetches many scalars as one tensor. A session spends about 20 microseconds on each fetch."""

from typing import Any

from harness.compat import tf


class Scalars:
    """A nest of scalar tensors. A hook fetches `tensor`, and gives the result to `unpack`."""

    def __init__(self, nest: Any) -> None:
        self._nest, flat = nest, tf.nest.flatten(nest)
        self._types = [x.dtype.as_numpy_dtype for x in flat]
        with tf.name_scope("scalars"), tf.device("/cpu:0"):
            self.tensor = tf.stack([tf.reshape(tf.cast(x, tf.float64), []) for x in flat])

    def unpack(self, values: Any) -> Any:
        typed = [kind(x) for kind, x in zip(self._types, values.tolist(), strict=True)]
        return tf.nest.pack_sequence_as(self._nest, typed)
