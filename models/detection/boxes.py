"""Geometry of boxes, which are (ymin, xmin, ymax, xmax) in the last dimension."""

import math
from dataclasses import dataclass

from harness.compat import Tensor, tf


def sides(boxes: Tensor) -> Tensor:
    """Returns the height and width of each box, with shape [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    """Returns the area of each box."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Returns the pairwise intersection areas [..., n, m] of boxes [..., n, 4] and [..., m, 4]."""

    def overlap(axis: int) -> Tensor:
        low = tf.maximum(first[..., :, None, axis], second[..., None, :, axis])
        high = tf.minimum(first[..., :, None, axis + 2], second[..., None, :, axis + 2])
        return tf.maximum(high - low, 0.0)

    return overlap(0) * overlap(1)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the pairwise IoU [..., n, m] of boxes [..., n, 4] and [..., m, 4].

    The float32 operations are in the same order as in the original SSD and Mask R-CNN code, because
    rounding decides ties between anchors.
    """
    shared = intersection(first, second)
    union = area(first)[..., :, None] + area(second)[..., None, :] - shared
    return tf.math.divide_no_nan(shared, union)


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Returns the boxes with their coordinates clipped to between 0 and `limits`, a (y, x) pair."""
    return tf.maximum(tf.minimum(boxes, tf.concat([limits, limits], -1)), 0.0)


def mirror(boxes: Tensor) -> Tensor:
    """Returns the boxes flipped left to right. Their coordinates must run from 0 to 1."""
    top, left, bottom, right = tf.unstack(boxes, 4, -1)
    return tf.stack([top, 1 - right, bottom, 1 - left], -1)


@dataclass(frozen=True)
class Coder:
    """Converts between boxes and the regression targets ("codes") that a detector predicts.

    A code is the offset of the box's centre from the anchor's, in anchor sizes, and the logarithm
    of the box's size relative to the anchor's. Each of the four is multiplied by its weight.
    """

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    # Whether coordinates are inclusive pixel indices, which adds 1 to each height and width.
    in_pixels: bool = False

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Returns the regression targets [..., 4] of `boxes` relative to `anchors`."""
        (centre, size), (origin, unit) = self._centred(boxes), self._centred(anchors)
        if not self.in_pixels:
            size, unit = size + 1e-8, unit + 1e-8
        return tf.concat([(centre - origin) / unit, tf.log(size / unit)], -1) * self.weights

    def decode(self, codes: Tensor, anchors: Tensor) -> Tensor:
        """Returns the boxes [..., 4] that predicted `codes` describe relative to `anchors`."""
        origin, unit = self._centred(anchors)
        offset, growth = tf.split(codes / self.weights, 2, -1)
        if self.in_pixels:
            growth = tf.minimum(growth, math.log(1000 / 16))
        centre, size = offset * unit + origin, tf.exp(growth) * unit
        return tf.concat([centre - size / 2, centre + size / 2 - float(self.in_pixels)], -1)

    def _centred(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        size = sides(boxes) + float(self.in_pixels)
        return boxes[..., :2] + size / 2, size


def huber(gaps: Tensor, delta: float) -> Tensor:
    """Returns the elementwise Huber (smooth L1) loss of errors `gaps`, quadratic up to `delta`."""
    size = tf.abs(gaps)
    near = tf.minimum(size, delta)
    return near * (size - near / 2)
