"""Fetches many scalars as one tensor. A session spends about 20 microseconds on each fetch."""

from typing import Any

from harness.compat import tf


class Scalars:
    """Packs a nest of scalar tensors into one fetch, to save the session's overhead for each.

    A hook fetches `fetches`, and passes the result to `unpack`. `device` is "cpu" or "gpu". On a
    GPU the scalars are not packed, since packing would add an op on the host to each step.
    """

    def __init__(self, nest: Any, device: str) -> None:
        self._nest, self.fetches, flat = nest, nest, tf.nest.flatten(nest)
        self._types = [x.dtype.as_numpy_dtype for x in flat]
        if device == "cpu":
            with tf.name_scope("scalars"):
                self.fetches = tf.stack([tf.reshape(tf.cast(x, tf.float64), []) for x in flat])

    def unpack(self, values: Any) -> Any:
        """Returns `values`, the result of `fetches`, in the original structure and dtypes."""
        if self.fetches is self._nest:
            return values
        typed = [kind(x) for kind, x in zip(self._types, values.tolist(), strict=True)]
        return tf.nest.pack_sequence_as(self._nest, typed)
