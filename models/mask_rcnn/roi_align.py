"""RoIAlign: crops regions from feature maps, with one sample per bin and no half-pixel shift."""

import itertools
import math
from collections.abc import Mapping

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.nn.packing import take_rows

# A region of 224x224 pixels is cropped from level 4, as in the FPN paper.
_USUAL_SIDE, _USUAL_LEVEL = 224, 4


class Pyramid:
    """A feature pyramid from which RoIAlign crops regions.

    The cells of all levels are stored as the rows of one matrix, so that a single gather serves all
    regions.

    Args:
        levels: The NHWC feature maps, keyed by consecutive pyramid levels in ascending order.
        is_trained: Whether gradients will flow back into the feature maps, which selects the gather
            op.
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
        """Returns crops [regions, size, size, channels], each from the level that suits its area.

        Args:
            boxes: The regions in pixels, of shape [regions, 4].
            images: For each region, the index of its image in the batch.
            size: The height and width of a crop.
        """
        side = tf.sqrt(tf.maximum(geometry.area(boxes), 1e-12))
        level = tf.floor(tf.log(side / _USUAL_SIDE) / math.log(2)) + _USUAL_LEVEL
        # The second clip keeps the index valid if the level was NaN before the cast.
        place = tf.cast(tf.clip_by_value(level, self._first, self._last), tf.int32) - self._first
        place = tf.clip_by_value(place, 0, self._last - self._first)
        strides = tf.gather([2.0**x for x in range(self._first, self._last + 1)], place)
        starts = images * self._cells + tf.gather(self._starts, place)
        sizes = tf.gather(self._sizes, place)
        return sample(self._table, starts, sizes, boxes / strides[:, None], size, self._is_trained)


def sample(
    table: Tensor, starts: Tensor, sizes: Tensor, boxes: Tensor, size: int, is_trained: bool
) -> Tensor:
    """Bilinearly samples a grid from each box, and returns [boxes, size, size, channels].

    Args:
        table: Feature maps, flattened to one row per cell, of shape [cells, channels].
        starts: For each box, the row of `table` at which its feature map begins.
        sizes: For each box, the height and width of its feature map.
        boxes: The boxes in cell coordinates, of shape [boxes, 4].
        size: The height and width of the grid.
        is_trained: Whether gradients flow back into `table`.
    """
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
    cells, weights = (tf.stack(part, 1) for part in zip(*corners, strict=True))
    values = take_rows(table, cells) if is_trained else tf.gather(table, cells)
    return tf.reduce_sum(values * weights[..., None], 1)


def image_numbers(boxes: Tensor) -> Tensor:
    """Returns the image index of each box in [batch, count, 4], flattened to [batch * count]."""
    return tf.range(tf.shape(boxes)[0] * boxes.shape[1]) // boxes.shape[1]
