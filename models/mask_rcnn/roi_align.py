"""RoIAlign: samples a grid of points from each region, one a bin and with no half-pixel shift."""

import itertools
import math
from collections.abc import Mapping

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.nn.packing import take_rows

# A region of this side reads this level.
_USUAL_SIDE, _USUAL_LEVEL = 224, 4


class Pyramid:
    """A feature pyramid to crop regions from.

    All cells of all levels as the rows of one table, so that one gather serves every region.
    """

    def __init__(self, levels: Mapping[int, Tensor], is_trained: bool) -> None:
        self._first, self._last, self._is_trained = min(levels), max(levels), is_trained
        self._sizes = [x.shape[1:3].as_list() for x in levels.values()]
        counts = [height * width for height, width in self._sizes]
        *self._starts, self._cells = itertools.accumulate(counts, initial=0)
        width = levels[self._first].shape[-1]
        rows = [
            tf.reshape(x, [-1, count, width])
            for x, count in zip(levels.values(), counts, strict=True)
        ]
        self._table = tf.reshape(tf.concat(rows, 1), [-1, width])

    def crop(self, boxes: Tensor, images: Tensor, size: int) -> Tensor:
        """[regions, size, size, channels], for boxes in pixels and their images' numbers."""
        side = tf.sqrt(tf.maximum(geometry.area(boxes), 1e-12))
        level = tf.floor(tf.log(side / _USUAL_SIDE) / math.log(2)) + _USUAL_LEVEL
        # The first clip bounds numbers, and the second whatever a NaN was cast to.
        place = tf.cast(tf.clip_by_value(level, self._first, self._last), tf.int32) - self._first
        place = tf.clip_by_value(place, 0, self._last - self._first)
        strides = tf.gather([2.0**x for x in range(self._first, self._last + 1)], place)
        starts = images * self._cells + tf.gather(self._starts, place)
        sizes = tf.gather(self._sizes, place)
        return sample(self._table, starts, sizes, boxes / strides[:, None], size, self._is_trained)


def sample(
    table: Tensor, starts: Tensor, sizes: Tensor, boxes: Tensor, size: int, is_trained: bool
) -> Tensor:
    """Each box lies on a grid of `sizes` rows and columns, in `table` from row `starts`."""
    steps = tf.constant([(step + 0.5) / size for step in range(size)])
    points = boxes[:, :2, None] + steps * geometry.sides(boxes)[:, :, None]
    before = tf.maximum(tf.floor(points), 0.0)
    beyond, last = tf.cast(points - before, table.dtype), (sizes - 1)[:, :, None]
    first = tf.maximum(tf.cast(before, tf.int32), 0)
    sides = [(tf.minimum(first, last), 1 - beyond), (tf.minimum(first + 1, last), beyond)]
    corners = []
    for (rows, down), (columns, across) in itertools.product(sides, sides):
        cells = (starts[:, None] + rows[:, 0] * sizes[:, 1:])[:, :, None] + columns[:, 1:]
        corners.append((cells, down[:, 0, :, None] * across[:, 1:]))
    cells, weights = (tf.stack(side, 1) for side in zip(*corners, strict=True))
    values = take_rows(table, cells) if is_trained else tf.gather(table, cells)
    return tf.reduce_sum(values * weights[..., None], 1)


def image_numbers(boxes: Tensor) -> Tensor:
    """For [batch, count, 4]: the image of each, as [batch * count]."""
    return tf.range(tf.shape(boxes)[0] * boxes.shape[1]) // boxes.shape[1]
