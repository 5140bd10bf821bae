"""Packs the rows of real tokens together, so that row-wise layers do not compute on padding."""

import contextlib
from collections.abc import Iterator

from harness.compat import Tensor, tf


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
    """Places the block's ops on the CPU and outside XLA, for shapes computed from a batch's values.

    Inside an XLA cluster those values would be part of the cache key, so each batch would recompile
    it.
    """
    scope = contextlib.nullcontext if tf.executing_eagerly() else tf.xla.experimental.jit_scope
    with tf.device("/cpu:0"), scope(False):
        yield


def round_up(count: Tensor, most: Tensor, sizes: int) -> Tensor:
    """Rounds `count` up to a multiple of `ceil(most / sizes)`, but not to 0 or beyond `most`.

    The result is used as a dimension. XLA and oneDNN compile a kernel for each shape, and this
    leaves at most `sizes` different ones.
    """
    if sizes == 1:
        return most
    stride = (most + sizes - 1) // sizes
    return tf.minimum(tf.maximum((count + stride - 1) // stride, 1) * stride, most)


class Packing:
    """Gathers the needed rows of a matrix into a smaller matrix (`pack`), and back (`unpack`).

    Row-wise layers can then skip rows such as those of padding tokens. Some unneeded rows are
    included, to round the count up to one of a few sizes, since kernels compile for each shape.

    Args:
        needed: A boolean for each row.
        most: An upper bound on the number of needed rows.
        sizes: How many different numbers of rows the packed matrix may have.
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
        """Returns the needed rows of `x` [rows, width], in order, as [packed rows, width].

        Some unneeded rows may follow them, to round up the count.
        """

        @tf.custom_gradient
        def pack(x: Tensor) -> Tensor:
            selected = tf.cast(self.selected, x.dtype)[:, None]
            return tf.gather(x, self.rows), lambda dy: tf.gather(dy, self.slots) * selected

        return pack(x)

    def unpack(self, x: Tensor) -> Tensor:
        """Moves the rows of `x` [packed rows, width] back to where `pack` took them from.

        The result is [rows, width]. The rows that `pack` left out hold arbitrary values, on which
        no result may depend.
        """

        @tf.custom_gradient
        def unpack(x: Tensor) -> Tensor:
            return tf.gather(x, self.slots), lambda dy: tf.gather(dy, self.rows)

        return unpack(x)


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Gathers rows of `table` like `tf.gather`, but with a dense gradient.

    That is cheaper to add to the table's other, dense gradients.
    """

    @tf.custom_gradient
    def take(table: Tensor) -> Tensor:
        def gradient(dy: Tensor) -> Tensor:
            summed = tf.math.unsorted_segment_sum(dy, indices, tf.shape(table)[0])
            summed.set_shape(table.shape)
            return summed

        return tf.gather(table, indices), gradient

    return take(table)
