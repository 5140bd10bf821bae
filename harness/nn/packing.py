"""Leaves padding out of row-wise work."""

import contextlib
from collections.abc import Iterator

from harness.compat import Tensor, tf


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
    """For arithmetic that turns a batch's values into a shape. It runs on the host.

    Inside a cluster, those values would be part of XLA's cache key, and every batch would be new.
    """
    scope = contextlib.nullcontext if tf.executing_eagerly() else tf.xla.experimental.jit_scope
    with tf.device("/cpu:0"), scope(False):
        yield


def round_up(count: Tensor, most: Tensor, sizes: int) -> Tensor:
    """Rounds to one of `sizes` values, because XLA and oneDNN compile for each shape."""
    if sizes == 1:
        return most
    stride = (most + sizes - 1) // sizes
    return tf.minimum(tf.maximum((count + stride - 1) // stride, 1) * stride, most)


class Packing:
    """Selects the rows marked in `needed` [rows], and enough others to round the count up.

    The count is one of `sizes` values up to `most`, unless there are not that many rows.
    """

    def __init__(self, needed: Tensor, most: Tensor, sizes: int) -> None:
        with outside_xla() if sizes > 1 else contextlib.nullcontext():
            marks = tf.cast(needed, tf.int32)
            count = tf.reduce_sum(marks)
            # Needed rows go first, in order, and the others after them.
            slots = tf.where_v2(needed, tf.cumsum(marks) - 1, count + tf.cumsum(1 - marks) - 1)
            packed_rows = tf.minimum(round_up(count, most, sizes), tf.size(needed))
            self.selected = slots < packed_rows
            # For each packed row, the row that it came from; and the reverse.
            self.rows = tf.math.invert_permutation(slots)[:packed_rows]
            self.slots = tf.where_v2(self.selected, slots, 0)

    def pack(self, x: Tensor) -> Tensor:
        """[rows, width] to [packed rows, width]."""

        @tf.custom_gradient
        def pack(x: Tensor) -> Tensor:
            selected = tf.cast(self.selected, x.dtype)[:, None]
            return tf.gather(x, self.rows), lambda dy: tf.gather(dy, self.slots) * selected

        return pack(x)

    def unpack(self, x: Tensor) -> Tensor:
        """The reverse. Rows that were left out hold filler, on which no result may depend."""

        @tf.custom_gradient
        def unpack(x: Tensor) -> Tensor:
            return tf.gather(x, self.slots), lambda dy: tf.gather(dy, self.rows)

        return unpack(x)


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """A gather whose gradient is dense, which is cheaper to add to the table's other ones."""

    @tf.custom_gradient
    def take(table: Tensor) -> Tensor:
        def gradient(dy: Tensor) -> Tensor:
            summed = tf.math.unsorted_segment_sum(dy, indices, tf.shape(table)[0])
            summed.set_shape(table.shape)
            return summed

        return tf.gather(table, indices), gradient

    return take(table)
