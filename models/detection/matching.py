"""Assigns ground-truth boxes to anchors by IoU, and samples the anchors or regions to train on."""

from dataclasses import dataclass

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry

NEGATIVE, IGNORED = -1, -2
_ORDINARY_BOX = [[0.0, 0.0, 1.0, 1.0]]


@dataclass(frozen=True)
class Matcher:
    """Matches anchors to ground-truth boxes, given the IoU thresholds for positives and negatives.

    An anchor whose best IoU lies between the two thresholds is ignored.
    """

    positive_from: float
    negative_below: float
    # Whether each box is also matched to its best anchor, however low their IoU.
    forces: bool = True

    def match(self, boxes: Tensor, anchors: Tensor, may_claim: Tensor | None = None) -> Tensor:
        """Returns, for each anchor of one image, the index of its box, or NEGATIVE or IGNORED.

        Args:
            boxes: The ground-truth boxes, of shape [boxes, 4].
            anchors: The anchors, of shape [anchors, 4].
            may_claim: For each box, whether it may be force-matched to its best anchor. Default:
                all may.
        """
        count, overlaps = tf.shape(boxes)[0], geometry.iou(boxes, anchors)
        # The extra row of -1 keeps argmax defined for an image with no boxes.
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
    """Returns, for each anchor, the row of `values` that belongs to its matched box.

    Args:
        values: One row for each ground-truth box, such as its class or its coordinates.
        matches: For each anchor, the index of its box, or a negative number if it has none.
        otherwise: A tensor with a single row, which the anchors with no box get.
    """
    return tf.gather(tf.concat([otherwise, values], 0), tf.maximum(matches + 1, 0))


def box_targets(boxes: Tensor, anchors: Tensor, matches: Tensor, coder: geometry.Coder) -> Tensor:
    """Returns each anchor's box regression target, which is zero if the anchor is unmatched.

    Args:
        boxes: One image's ground-truth boxes, of shape [boxes, 4].
        anchors: The anchors, of shape [anchors, 4].
        matches: For each anchor, the index of its box, or a negative number if it has none.
        coder: Encodes a box relative to an anchor.
    """
    codes = coder.encode(pick(boxes, matches, _ORDINARY_BOX), anchors)
    return tf.where_v2(matches[:, None] >= 0, codes, 0.0)


def balanced(
    is_object: Tensor, is_background: Tensor, most_objects: int, total: int, key: Tensor
) -> tuple[Tensor, Tensor]:
    """Randomly samples foreground and background candidates from each row.

    Args:
        is_object: A boolean mask of the foreground candidates, of shape [..., candidates].
        is_background: A boolean mask of the background candidates.
        most_objects: The largest number of foreground samples per row.
        total: The number of samples per row, which background fills up as far as it can.
        key: The seed of the stateless random op.

    Returns:
        Boolean masks of the sampled foreground and the sampled background.
    """
    # No candidate is in both masks, so both can use the same random values.
    noise = tf.random.stateless_uniform(tf.shape(is_object), key)
    objects = _sample(is_object, most_objects, total, noise)
    room = total - tf.reduce_sum(tf.cast(objects, tf.int32), -1)
    return objects, _sample(is_background, room, total, noise)


def _sample(candidates: Tensor, count: Tensor, most: int, noise: Tensor) -> Tensor:
    """Returns a boolean mask of up to `count` randomly chosen candidates in each row.

    Args:
        candidates: A boolean mask of the entries to choose from, of shape [..., size].
        count: How many to choose, as a scalar or for each row.
        most: A static upper bound on `count`.
        noise: Uniform random values, one per entry. The candidates with the highest are chosen.
    """
    noise = tf.where_v2(candidates, noise, -1.0)
    size = int(candidates.shape[-1])
    winners = tf.nn.top_k(tf.reshape(noise, [-1, size]), min(most, size)).indices
    rows = tf.shape(winners)[0]
    is_in = tf.range(min(most, size)) < tf.reshape(count + tf.zeros([rows], tf.int32), [-1, 1])
    places = winners + tf.range(rows)[:, None] * size
    marks = tf.math.unsorted_segment_sum(tf.cast(is_in, tf.int32), places, rows * size)
    return tf.ensure_shape(
        candidates & (tf.reshape(marks, tf.shape(candidates)) > 0), candidates.shape
    )
