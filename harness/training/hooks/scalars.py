"""Fetches many scalars as one tensor. A session spends about 20 microseconds on each fetch."""

from typing import Any

from harness.compat import tf


class Scalars:
    """A nest of scalar tensors. A hook fetches `fetches`, and gives the result to `unpack`.

    On a GPU they stay apart, so that its step has no op on the host.
    """

    def __init__(self, nest: Any, device: str) -> None:
        self._nest, self.fetches, flat = nest, nest, tf.nest.flatten(nest)
        self._types = [x.dtype.as_numpy_dtype for x in flat]
        if device == "cpu":
            with tf.name_scope("scalars"):
                self.fetches = tf.stack([tf.reshape(tf.cast(x, tf.float64), []) for x in flat])

    def unpack(self, values: Any) -> Any:
        if self.fetches is self._nest:
            return values
        typed = [kind(x) for kind, x in zip(self._types, values.tolist(), strict=True)]
        return tf.nest.pack_sequence_as(self._nest, typed)
