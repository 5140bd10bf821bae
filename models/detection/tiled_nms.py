"""Greedy non-maximum suppression in dense ops of fixed shapes, for a GPU.

TensorFlow's batched op runs only on the CPU, and the GPU would wait for it in mid-step.
"""

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry

# A tile is compared with itself. Where few boxes are wanted, a small one mostly holds them all.
_MIN_TILE, _MAX_TILE = 128, 1024


def survivors(boxes: Tensor, is_candidate: Tensor, *, most: int, overlap: float) -> Tensor:
    """The places [batch, most] of the boxes that stay, in order, padded with the number of rows.

    `boxes` is [batch, rows, 4], best first. The candidates come before all others.
    """
    rows = int(boxes.shape[1])
    tile = min(rows, max(most, _MIN_TILE), _MAX_TILE)
    # At least one row of padding, for the padded places to point at.
    margin = [0, tile - rows % tile]
    corners = boxes[..., :2], boxes[..., 2:]
    boxes = tf.concat([tf.minimum(*corners), tf.maximum(*corners)], -1)
    boxes = tf.pad(boxes, [[0, 0], margin, [0, 0]])
    is_candidate = tf.pad(is_candidate, [[0, 0], margin])

    def has_room(start: Tensor, kept: Tensor) -> Tensor:
        has_more = tf.gather(is_candidate, tf.minimum(start, rows), axis=1)
        return tf.reduce_any(has_more & tf.equal(kept[:, -1], rows))

    def add_tile(start: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        places = start + tf.range(tile)
        new, old = tf.gather(boxes, places, axis=1), tf.gather(boxes, kept, batch_dims=1)
        is_beaten = tf.reduce_any(geometry.iou(old, new) > overlap, 1)
        stays = _among_themselves(
            new, tf.gather(is_candidate, places, axis=1) & ~is_beaten, overlap
        )
        joined = tf.concat([kept, tf.where_v2(stays, places, rows)], 1)
        return start + tile, tf.ensure_shape(tf.sort(joined)[:, :most], kept.shape)

    none = tf.ensure_shape(tf.fill([tf.shape(boxes)[0], most], rows), [boxes.shape[0], most])
    return tf.while_loop(has_room, add_tile, (tf.constant(0), none))[1]


def _among_themselves(boxes: Tensor, is_candidate: Tensor, overlap: float) -> Tensor:
    """A box stays unless a better one that stays overlaps it. Each round settles one more link."""
    places = tf.range(boxes.shape[1])
    beats = (geometry.iou(boxes, boxes) > overlap) & (places[:, None] < places)

    def revise(stays: Tensor, changed: Tensor) -> tuple[Tensor, Tensor]:
        revised = is_candidate & ~tf.reduce_any(beats & stays[:, :, None], 1)
        return revised, tf.reduce_any(tf.not_equal(revised, stays))

    return tf.while_loop(lambda stays, changed: changed, revise, (is_candidate, True))[0]
