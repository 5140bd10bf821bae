"""Matches anchors to objects by their overlap."""

from dataclasses import dataclass

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry

NEGATIVE, IGNORED = -1, -2
_ORDINARY_BOX = [[0.0, 0.0, 1.0, 1.0]]


@dataclass(frozen=True)
class Matcher:
    """The IoU thresholds at which an anchor is an object, background, or ignored."""

    positive_from: float
    negative_below: float
    # Whether each object also claims its best anchor, however poor.
    forces: bool = True

    def match(self, boxes: Tensor, anchors: Tensor, may_claim: Tensor | None = None) -> Tensor:
        """For each anchor of one image: its box's number, NEGATIVE or IGNORED."""
        count, overlaps = tf.shape(boxes)[0], geometry.iou(boxes, anchors)
        # A last row, worse than any box, lets an image have none.
        padded = tf.pad(overlaps, [[0, 1], [0, 0]], constant_values=-1.0)
        best = tf.reduce_max(padded, 0)
        matches = tf.where_v2(
            best < self.positive_from, IGNORED, tf.argmax(padded, 0, output_type=tf.int32)
        )
        matches = tf.where_v2(best < self.negative_below, NEGATIVE, matches)
        if not self.forces:
            return matches
        claimed = tf.argmax(padded, 1, output_type=tf.int32)[:-1]
        numbers = (
            tf.range(count) if may_claim is None else tf.where_v2(may_claim, tf.range(count), count)
        )
        claimant = tf.math.unsorted_segment_min(numbers, claimed, anchors.shape[0])
        return tf.where_v2(claimant < count, claimant, matches)


def pick(values: Tensor, matches: Tensor, otherwise: Tensor) -> Tensor:
    """Each anchor's entry of `values`, or the one entry of `otherwise` if it has no box."""
    return tf.gather(tf.concat([otherwise, values], 0), tf.maximum(matches + 1, 0))


def box_targets(boxes: Tensor, anchors: Tensor, matches: Tensor, coder: geometry.Coder) -> Tensor:
    """Zeros for anchors without a box."""
    codes = coder.encode(pick(boxes, matches, _ORDINARY_BOX), anchors)
    return tf.where_v2(matches[:, None] >= 0, codes, 0.0)


def balanced(
    is_object: Tensor, is_background: Tensor, most_objects: int, total: int, key: Tensor
) -> tuple[Tensor, Tensor]:
    """Draws up to `most_objects` of each row's objects, and fills up to `total` with background."""
    # The two sets have no entry in common, so one lot an entry serves both.
    lots = tf.random.stateless_uniform(tf.shape(is_object), key)
    objects = _draw(is_object, most_objects, total, lots)
    room = total - tf.reduce_sum(tf.cast(objects, tf.int32), -1)
    return objects, _draw(is_background, room, total, lots)


def _draw(candidates: Tensor, count: Tensor, most: int, lots: Tensor) -> Tensor:
    """Keeps `count` of the true entries of each row, at random. `most` bounds `count`."""
    lots = tf.where_v2(candidates, lots, -1.0)
    size = int(candidates.shape[-1])
    winners = tf.nn.top_k(tf.reshape(lots, [-1, size]), min(most, size)).indices
    rows = tf.shape(winners)[0]
    is_in = tf.range(min(most, size)) < tf.reshape(count + tf.zeros([rows], tf.int32), [-1, 1])
    places = winners + tf.range(rows)[:, None] * size
    marks = tf.math.unsorted_segment_sum(tf.cast(is_in, tf.int32), places, rows * size)
    return tf.ensure_shape(
        candidates & (tf.reshape(marks, tf.shape(candidates)) > 0), candidates.shape
    )
