"""Samples the regions that the box and mask heads train on, and computes their targets."""

from typing import NamedTuple

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import matching, nms
from harness.models.mask_rcnn import roi_align
from harness.models.mask_rcnn.config import Params
from harness.models.mask_rcnn.inputs import MASK_BORDER
from harness.models.mask_rcnn.selecting import box_coder


class Regions(NamedTuple):
    """The regions that are sampled for training, of shape [batch, count], with foreground first.

    Class 0 is the background.
    """

    boxes: Tensor
    classes: Tensor
    # The ground-truth object with the highest IoU: its box, and its index in the image.
    nearest: Tensor
    numbers: Tensor


def sample_regions(
    proposals: Tensor, boxes: Tensor, classes: Tensor, params: Params, key: Tensor
) -> Regions:
    """Samples `batch_size_per_im` regions per image from the proposals and ground-truth boxes.

    Args:
        proposals: The RPN's boxes, of shape [batch, count, 4].
        boxes: The ground-truth boxes, of shape [batch, objects, 4], padded with -1.
        classes: The ground-truth classes, of shape [batch, objects], padded with -1.
        params: The model's hyperparameters.
        key: The seed of the stateless random op.
    """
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
    # If too few were sampled, the rest are empty boxes, like the padding of the proposals.
    sampled = tf.where_v2(rank[..., None] > 0, nms.take(candidates, order), 0.0)
    labels = tf.where_v2(rank > 1, nms.take(classes[..., None], numbers)[..., 0], 0)
    return Regions(sampled, labels, nms.take(boxes, numbers), numbers)


def box_targets(regions: Regions, params: Params) -> Tensor:
    """Returns each region's box regression target, which is zero for background regions.

    `regions` holds the sampled regions, each with the ground-truth box that it overlaps most.
    `params` gives the weights of the box encoding.
    """
    is_object = regions.classes[..., None] > 0
    return tf.where_v2(is_object, box_coder(params).encode(regions.nearest, regions.boxes), 0.0)


def mask_targets(regions: Regions, images: Tensor, masks: Tensor, params: Params) -> Tensor:
    """Returns each region's binary target mask, at the mask head's resolution.

    Args:
        regions: The regions of the whole batch, flattened to one dimension.
        images: For each region, the index of its image in the batch.
        masks: The ground-truth masks, each cropped to its box, of shape [batch, objects, size,
            size].
        params: The model's hyperparameters.
    """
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
