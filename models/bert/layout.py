"""Maps the tokens of a batch to the rows of the [rows, width] matrices that BERT's layers use.

`PaddedLayout` gives every position a row. `PackedLayout` leaves out padding, to save computation.
"""

from harness.compat import Tensor, tf
from harness.nn.compute import Compute
from harness.nn.packing import Packing, outside_xla, round_up, take_rows

_TOKEN_COUNTS = 16
_TOKEN_COUNTS_COMPILED = 8
_LENGTHS = 4


def first_positions(values: Tensor) -> Tensor:
    """Returns the position of [CLS] in each sequence, as zeros of shape [batch, 1].

    `values` is any [batch, length] tensor, and gives only the batch size and dtype.
    """
    return tf.zeros_like(values[:, :1])


class PaddedLayout:
    """Maps a batch's tokens to the rows of BERT's activations, with padding included.

    Exports use this class, because it needs only standard ops that every converter supports. Its
    subclass `PackedLayout` leaves out the padding. `mask` is the [batch, length] `input_mask`.
    """

    def __init__(self, mask: Tensor) -> None:
        # [batch, length]: the padded shape that attention works on, called the grid below.
        self.mask = mask
        self.length = mask.shape[1]

    def rows_of(self, values: Tensor) -> Tensor:
        """Flattens per-token values from [batch, max length] to [rows]."""
        return tf.reshape(values, [-1])

    def lookup(self, table: Tensor, indices: Tensor) -> Tensor:
        """Returns the rows of `table` at `indices`, as in an embedding lookup."""
        return tf.gather(table, indices)

    def to_grid(self, x: Tensor) -> Tensor:
        """Converts `x`, with a row per computed token, to the [batch * length, width] of attention.

        This class already has a row for every position, so it returns `x`. `PackedLayout` overrides
        it to put the padding back.
        """
        return x

    def from_grid(self, x: Tensor) -> Tensor:
        """Converts attention's padded [batch * length, width] back to a row per computed token.

        This class computes every position, so it returns `x`. `PackedLayout` overrides it to drop
        the padding.
        """
        return x

    def at(self, x: Tensor, positions: Tensor) -> Tensor:
        """Gathers the hidden states of some tokens from `x`, which has a row per computed token.

        `positions` is [batch, count], and holds indices within each sequence. The result is
        [batch * count, width].
        """
        return self.lookup(x, self._cells(positions))

    def _cells(self, positions: Tensor) -> Tensor:
        starts = tf.range(tf.shape(positions)[0]) * self.length
        return tf.reshape(positions + starts[:, None], [-1])


class PackedLayout(PaddedLayout):
    """Maps a batch's tokens to the rows of BERT's activations, leaving out padding to save time.

    The results for real tokens do not change, because the attention weight of a padded key
    underflows to exactly 0. The number of rows is rounded up to one of a few sizes.

    Args:
        mask: The [batch, length] `input_mask`, with 0 for padding.
        wanted: [batch, count] positions that the caller will read. They get a row even if they are
            padding.
        compute: Tells whether XLA compiles the whole step, in which case fewer sizes are used.
    """

    @outside_xla()
    def __init__(self, mask: Tensor, wanted: Tensor, compute: Compute) -> None:
        max_length = mask.shape[1]
        real = mask > 0
        asked = tf.reduce_any(tf.equal(wanted[:, :, None], tf.range(max_length)), 1)
        # A sequence that is all padding attends to every position, so it needs all of them.
        needed = real | asked | ~tf.reduce_any(real, 1, keepdims=True)
        longest = tf.reduce_max(tf.cast(needed, tf.int32) * tf.range(1, max_length + 1))
        few_shapes = compute.whole_graph_compiled
        self.length = round_up(longest, max_length, 1 if few_shapes else _LENGTHS)
        self.mask = mask[:, : self.length]
        sizes = _TOKEN_COUNTS_COMPILED if few_shapes else _TOKEN_COUNTS
        self._packing = Packing(tf.reshape(needed[:, : self.length], [-1]), tf.size(mask), sizes)

    def rows_of(self, values: Tensor) -> Tensor:
        return tf.gather(tf.reshape(values[:, : self.length], [-1]), self._packing.rows)

    def lookup(self, table: Tensor, indices: Tensor) -> Tensor:
        return take_rows(table, indices)

    def to_grid(self, x: Tensor) -> Tensor:
        return self._packing.unpack(x)

    def from_grid(self, x: Tensor) -> Tensor:
        return self._packing.pack(x)

    def at(self, x: Tensor, positions: Tensor) -> Tensor:
        return take_rows(x, tf.gather(self._packing.slots, self._cells(positions)))
