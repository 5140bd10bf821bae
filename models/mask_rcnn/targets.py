"""The regions that the box head and the mask head train on, and what they are to say."""

from typing import NamedTuple

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import matching, nms
from harness.models.mask_rcnn import roi_align
from harness.models.mask_rcnn.config import Params
from harness.models.mask_rcnn.inputs import MASK_BORDER
from harness.models.mask_rcnn.selecting import box_coder


class Regions(NamedTuple):
    """The regions sampled for training, as [batch, count] with the objects first.

    Class 0 is the background.
    """

    boxes: Tensor
    classes: Tensor
    # Each one's nearest object: its box, and its number in the image.
    nearest: Tensor
    numbers: Tensor


def draw_regions(
    proposals: Tensor, boxes: Tensor, classes: Tensor, params: Params, key: Tensor
) -> Regions:
    """`boxes` and `classes` are the objects', padded with -1."""
    candidates, is_real = tf.concat([proposals, boxes], 1), classes >= 0
    overlaps = geometry.iou(candidates, boxes) * tf.cast(is_real[:, None], tf.float32)
    best, numbers = tf.reduce_max(overlaps, 2), tf.argmax(overlaps, 2, output_type=tf.int32)
    exists = tf.pad(is_real, [[0, 0], [proposals.shape[1], 0]], constant_values=True)
    is_clear = (best >= params.bg_thresh_lo) & (best < params.bg_thresh_hi)
    is_object = exists & (best > params.fg_thresh)
    is_object, is_background = matching.balanced(
        is_object,
        exists & is_clear & ~is_object,
        params.most_foreground,
        params.batch_size_per_im,
        key,
    )
    rank = 2 * tf.cast(is_object, tf.int32) + tf.cast(is_background, tf.int32)
    rank, order = tf.nn.top_k(rank, params.batch_size_per_im)
    numbers = nms.take(numbers[..., None], order)[..., 0]
    # If too few were drawn, the rest are empty boxes, like the padding of the proposals.
    drawn = tf.where_v2(rank[..., None] > 0, nms.take(candidates, order), 0.0)
    labels = tf.where_v2(rank > 1, nms.take(classes[..., None], numbers)[..., 0], 0)
    return Regions(drawn, labels, nms.take(boxes, numbers), numbers)


def box_targets(regions: Regions, params: Params) -> Tensor:
    return tf.where_v2(
        regions.classes[..., None] > 0,
        box_coder(params).encode(regions.nearest, regions.boxes),
        0.0,
    )


def mask_targets(regions: Regions, images: Tensor, masks: Tensor, params: Params) -> Tensor:
    """For a flat list of regions. `masks` is [batch, objects, side, side], each cut to its box."""
    objects, side = int(masks.shape[1]), int(masks.shape[2])
    origin, extent = (
        tf.tile(x, [1, 2]) for x in (regions.nearest[:, :2], geometry.sides(regions.nearest))
    )
    inside = (regions.boxes - origin) * params.gt_mask_size / (extent + 1e-8) + MASK_BORDER
    starts = (images * objects + regions.numbers) * side * side
    sizes = tf.fill([tf.size(starts), 2], side)
    values = roi_align.sample(
        tf.reshape(masks, [-1, 1]), starts, sizes, inside, params.mrcnn_resolution, False
    )
    return tf.cast(values[..., 0] >= 0.5, tf.float32)
