"""How the tokens of a batch become the rows of a matrix."""

from harness.compat import Tensor, tf
from harness.nn.compute import Compute
from harness.nn.packing import Packing, outside_xla, round_up, take_rows

_TOKEN_COUNTS = 16
_TOKEN_COUNTS_COMPILED = 8
_LENGTHS = 4


def first_positions(values: Tensor) -> Tensor:
    """[batch, 1] zeros: where [CLS] stands."""
    return tf.zeros_like(values[:, :1])


class PaddedLayout:
    """A row for every position, in plain ops that any converter accepts."""

    def __init__(self, mask: Tensor) -> None:
        # [batch, length]: the grid that attention works on.
        self.mask = mask
        self.length = mask.shape[1]

    def rows_of(self, values: Tensor) -> Tensor:
        """[batch, max length] to [rows]."""
        return tf.reshape(values, [-1])

    def lookup(self, table: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(table, indices)

    def to_grid(self, x: Tensor) -> Tensor:
        """[rows, width] to [batch * length, width]."""
        return x

    def from_grid(self, x: Tensor) -> Tensor:
        return x

    def at(self, x: Tensor, positions: Tensor) -> Tensor:
        """The rows for [batch, count] positions, as [batch * count, width]."""
        return self.lookup(x, self._cells(positions))

    def _cells(self, positions: Tensor) -> Tensor:
        starts = tf.range(tf.shape(positions)[0]) * self.length
        return tf.reshape(positions + starts[:, None], [-1])


class PackedLayout(PaddedLayout):
    """Rows only for real tokens and for the positions in `wanted` [batch, count].

    The others reach no result: as keys their attention weight underflows to exactly 0.
    """

    @outside_xla()
    def __init__(self, mask: Tensor, wanted: Tensor, compute: Compute) -> None:
        max_length = mask.shape[1]
        real = mask > 0
        asked = tf.reduce_any(tf.equal(wanted[:, :, None], tf.range(max_length)), 1)
        # A sequence with no real token attends to all its padding alike.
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
