"""Greedy non-maximum suppression for a GPU, built from dense ops with static shapes.

TensorFlow's batched NMS op runs only on the CPU, so the GPU would wait for it during each step.
"""

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry

# Boxes are processed in tiles, with all pairs in a tile compared. If few boxes are wanted, one
# small tile usually yields enough.
_MIN_TILE, _MAX_TILE = 128, 1024


def survivors(boxes: Tensor, is_candidate: Tensor, *, most: int, overlap: float) -> Tensor:
    """Returns the indices of the boxes that greedy non-maximum suppression keeps.

    Args:
        boxes: Shape [batch, rows, 4], sorted by descending score.
        is_candidate: A boolean mask [batch, rows] of the boxes to consider. They must come first.
        most: The largest number of boxes to keep per image.
        overlap: The IoU above which the later box is removed.

    Returns:
        Ascending indices of shape [batch, most], padded with the value `rows`.
    """
    rows = int(boxes.shape[1])
    tile = min(rows, max(most, _MIN_TILE), _MAX_TILE)
    # Add at least one row of padding, for the padding indices to point at.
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
    """Runs greedy NMS within one tile of boxes, and returns a boolean mask of those that are kept.

    A candidate is kept unless an earlier, kept box overlaps it. Removing one box can restore
    another, so the mask is updated until it stops changing.

    Args:
        boxes: Shape [batch, tile, 4], sorted by descending score.
        is_candidate: A boolean mask [batch, tile] of the boxes to consider.
        overlap: The IoU above which the later box is removed.
    """
    places = tf.range(boxes.shape[1])
    beats = (geometry.iou(boxes, boxes) > overlap) & (places[:, None] < places)

    def revise(stays: Tensor, changed: Tensor) -> tuple[Tensor, Tensor]:
        revised = is_candidate & ~tf.reduce_any(beats & stays[:, :, None], 1)
        return revised, tf.reduce_any(tf.not_equal(revised, stays))

    return tf.while_loop(lambda stays, changed: changed, revise, (is_candidate, True))[0]
