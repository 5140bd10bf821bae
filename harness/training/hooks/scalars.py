"""Fetches many scalars as one tensor. A session spends about 20 microseconds on each fetch."""

from typing import Any

from harness.compat import tf


class Scalars:
    """Packs a nest of scalar tensors into one fetch, to save the session's overhead for each.

    A hook fetches `fetches`, and passes the result to `unpack`. On a GPU they are not packed, which
    would add an op on the host to the step.
    """

    def __init__(self, nest: Any, device: str) -> None:
        self._nest, self.fetches, flat = nest, nest, tf.nest.flatten(nest)
        self._types = [x.dtype.as_numpy_dtype for x in flat]
        if device == "cpu":
            with tf.name_scope("scalars"):
                self.fetches = tf.stack([tf.reshape(tf.cast(x, tf.float64), []) for x in flat])

    def unpack(self, values: Any) -> Any:
        """Returns the fetched values in the structure and types of the original nest."""
        if self.fetches is self._nest:
            return values
        typed = [kind(x) for kind, x in zip(self._types, values.tolist(), strict=True)]
        return tf.nest.pack_sequence_as(self._nest, typed)
