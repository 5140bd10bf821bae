"""Decodes Mask R-CNN's box predictions and applies NMS, for proposals and final detections."""

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import nms
from harness.models.detection.features import Levels
from harness.models.detection.nms import Detections
from harness.models.mask_rcnn.config import Params
from harness.nn.compute import Compute

# Without --use_batched_nms, only this many (region, class) pairs count, and only from this score.
_BEST_PAIRS, _MIN_SCORE = 1000, 0.05


def box_coder(params: Params) -> geometry.Coder:
    """Returns the `Coder` for the box head's regression targets."""
    return geometry.Coder(params.bbox_reg_weights, in_pixels=True)


def proposals(
    logits: Levels, codes: Levels, info: Tensor, params: Params, compute: Compute
) -> Detections:
    """Returns each image's region proposals, in pixels, by decoding the RPN's outputs and NMS.

    Args:
        logits: For each pyramid level, the objectness logits, of shape [batch, anchors].
        codes: For each level, the box regression values, of shape [batch, anchors, 4].
        info: The batch's `image_info`, which gives each image's scaled size, for clipping the
            boxes.
        params: The anchors, the NMS threshold, and the numbers of proposals to keep.
        compute: Says whether to use the settings for training, and whether NMS runs on a GPU.
    """
    before, after = params.test_rpn_pre_nms_topn, params.test_rpn_post_nms_topn
    overlap = params.test_rpn_nms_thresh
    if compute.training:
        before, after = params.train_rpn_pre_nms_topn, params.train_rpn_post_nms_topn
        overlap = params.train_rpn_nms_threshold
    by_level = []
    for level, anchors in params.anchors.items():
        scores, offsets = tf.sigmoid(logits[level]), codes[level]
        if not params.use_batched_nms:
            scores, best = tf.nn.top_k(scores, min(before, len(anchors)))
            offsets, anchors = nms.take(offsets, best), tf.gather(anchors, best)
        boxes = _clipped(
            geometry.Coder(in_pixels=True).decode(offsets, tf.convert_to_tensor(anchors)), info
        )
        if params.rpn_min_size > 0 or not params.use_batched_nms:
            scores *= tf.cast(_is_usable(boxes, info, params.rpn_min_size), tf.float32)
        by_level.append(nms.suppress_one_class(boxes, scores, after, overlap or 1.0, 0.0, compute))
    joined = (tf.stop_gradient(tf.concat(part, 1)) for part in zip(*by_level, strict=True))
    return Detections(*joined).best(after)


def detections(
    logits: Tensor, codes: Tensor, regions: Tensor, info: Tensor, params: Params, compute: Compute
) -> Detections:
    """Returns the final detections, in pixels of the scaled image, after NMS for each class.

    Args:
        logits: The box head's class logits, of shape [batch * count, classes].
        codes: The box head's regression values, of shape [batch * count, classes, 4].
        regions: The proposals that the box head ran on, of shape [batch, count, 4].
        info: The batch's `image_info`, which gives each image's scaled size, for clipping the
            boxes.
        params: The NMS threshold, and the number of detections to keep.
        compute: Says whether NMS runs on a GPU.
    """
    count, classes = int(regions.shape[1]), params.num_classes - 1
    most = params.test_detections_per_image
    scores = tf.reshape(tf.nn.softmax(logits)[:, 1:], [-1, count, classes])
    boxes = box_coder(params).decode(codes[:, 1:], tf.reshape(regions, [-1, 1, 4]))
    boxes = tf.reshape(
        _clipped(tf.reshape(boxes, [-1, count * classes, 4]), info), [-1, count, classes, 4]
    )
    min_score = 0.0
    if not params.use_batched_nms:
        flat = tf.reshape(scores, [-1, count * classes])
        lowest = tf.nn.top_k(flat, min(_BEST_PAIRS, count * classes)).values[:, -1, None, None]
        scores, min_score = scores * tf.cast(scores >= lowest, tf.float32), _MIN_SCORE
    return nms.suppress_each_class(boxes, scores, most, params.test_nms, min_score, compute)


def _clipped(boxes: Tensor, info: Tensor) -> Tensor:
    return geometry.clip(boxes, info[:, None, :2] - 1)


def _is_usable(boxes: Tensor, info: Tensor, min_size: float) -> Tensor:
    sides = geometry.sides(boxes) + 1
    is_large = sides >= max(min_size, 1.0) * info[:, None, 2:3]
    is_fit = is_large & (boxes[..., :2] + sides / 2 < info[:, None, :2])
    return is_fit[..., 0] & is_fit[..., 1]
