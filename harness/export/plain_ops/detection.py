"""Builds batched, multi-class non-max suppression as a loop over NonMaxSuppressionV4."""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node, setting


def combined_suppression(node: Node, boxes: Tensor, scores: Tensor, *limits: Tensor) -> Any:
    """Builds the outputs of a CombinedNonMaxSuppression node from ops that TFLite has.

    `limits` are the node's other inputs: the most detections per class and per image, the IoU
    threshold and the score threshold. Raises `ValueError` if the first two are not constants, or
    the node uses `pad_per_class`.
    """
    per_class, total = (int(tf.get_static_value(x) or 0) for x in limits[:2])
    if not (per_class and total) or setting(node, "pad_per_class").b:
        raise ValueError(
            "it uses pad_per_class, or its maximum number of detections is not a constant"
        )
    boxes, *rest = _suppress(boxes, scores, per_class, total, *limits[2:])
    return [tf.clip_by_value(boxes, 0, 1) if setting(node, "clip_boxes").b else boxes, *rest]


def post_process(node: Node, codes: Tensor, scores: Tensor, anchors: Tensor) -> Any:
    """Builds the outputs of a TFLite_Detection_PostProcess node from TensorFlow ops.

    That op ends the graphs of the Object Detection API's `export_tflite_ssd_graph`. It decodes
    `codes`, the predicted box offsets from `anchors`, and suppresses overlapping boxes. The outputs
    are the boxes, classes (numbered from 0), scores and number of detections.
    """
    attr = node.attr
    if attr["max_classes_per_detection"].i > 1:
        raise ValueError("its max_classes_per_detection is more than 1")
    codes = codes[..., :4] / [attr[f"{axis}_scale"].f for axis in "yxhw"]
    centres = codes[..., :2] * anchors[:, 2:] + anchors[:, :2]
    halves = tf.exp(codes[..., 2:]) * anchors[:, 2:] / 2
    boxes = tf.concat([centres - halves, centres + halves], -1)[:, :, None]
    scores, total = scores[..., -attr["num_classes"].i :], attr["max_detections"].i
    limits = attr["nms_iou_threshold"].f, attr["nms_score_threshold"].f
    if attr["use_regular_nms"].b:
        per_class = attr["detections_per_class"].i or 100
        boxes, scores, classes, count = _suppress(boxes, scores, per_class, total, *limits)
    else:
        # Append each box's best class as a fifth coordinate, so that it survives the suppression.
        labels = tf.cast(tf.argmax(scores, -1, output_type=tf.int32), tf.float32)
        rows, best = tf.concat([boxes, labels[..., None, None]], -1), tf.reduce_max(scores, -1)
        rows, scores, _, count = _suppress(rows, best[..., None], total, total, *limits)
        boxes, classes = rows[..., :4], rows[..., 4]
    return [boxes, classes, scores, tf.cast(count, tf.float32)]


def _suppress(
    boxes: Tensor, scores: Tensor, per_class: int, total: int, overlap: Any, min_score: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Runs non-max suppression for each image and class, and keeps each image's best detections.

    Args:
        boxes: Of shape [batch, boxes, 1 or classes, 4 or more].
        scores: Of shape [batch, boxes, classes].
        per_class: The most detections to keep for one class.
        total: The most detections to keep for one image.
        overlap: The IoU threshold.
        min_score: The score threshold.

    Returns:
        The boxes, scores and classes, padded to `total`, and the number of valid detections.
    """
    (*_, sets, width), classes = boxes.shape.as_list(), scores.shape.as_list()[-1]
    if None in (sets, width, classes):
        raise ValueError("the graph does not record the number of classes in its input shapes")
    batch, rows = tf.shape(scores)[0], tf.shape(scores)[1]
    boxes = tf.reshape(tf.transpose(boxes, [0, 2, 1, 3]), [-1, rows, width])
    scores = tf.reshape(tf.transpose(scores, [0, 2, 1]), [-1, rows])

    def one(number: Tensor) -> Tensor:
        own, ranking = tf.gather(boxes, number * sets // classes), tf.gather(scores, number)
        places, count = tf.raw_ops.NonMaxSuppressionV4(
            boxes=own[:, :4],
            scores=ranking,
            max_output_size=per_class,
            iou_threshold=overlap,
            score_threshold=min_score,
            pad_to_max_output_size=True,
        )
        is_real = tf.cast(tf.range(per_class) < count, tf.float32)[:, None]
        label = tf.fill([per_class, 1], tf.cast(number % classes, tf.float32))
        parts = [tf.gather(own, places), tf.gather(ranking, places)[:, None], label, is_real]
        return tf.reshape(tf.concat(parts, 1) * is_real, [per_class, width + 3])

    table = tf.map_fn(one, tf.range(batch * classes), tf.float32)
    table = tf.reshape(table, [-1, classes * per_class, width + 3])
    held = max(total, classes * per_class)
    table = tf.pad(table, [[0, 0], [0, held - classes * per_class], [0, 0]])
    order = tf.nn.top_k(table[..., -3] + (table[..., -1] - 1) * 1e30, total).indices
    table = tf.gather(tf.reshape(table, [-1, width + 3]), order + tf.range(batch)[:, None] * held)
    count = tf.cast(tf.reduce_sum(table[..., -1], 1), tf.int32)
    return table[..., :width], table[..., -3], table[..., -2], count
