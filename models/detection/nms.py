"""Non-maximum suppression (NMS) on batches of boxes, for SSD and Mask R-CNN.

On a CPU, and so in exports, it uses an op that TensorFlow 1.15 has and that converts to ONNX.
"""

from typing import NamedTuple

from harness.compat import Tensor, tf
from harness.models.detection import tiled_nms
from harness.nn.compute import Compute


class Detections(NamedTuple):
    """A batch's detections. Each image's are sorted by descending score, and padded with zeros."""

    boxes: Tensor
    scores: Tensor
    # Class ids from 1, as float32. The padding has class 0.
    classes: Tensor

    @property
    def number(self) -> Tensor:
        """The number of detections in each image, without the padding, as float32."""
        return tf.reduce_sum(tf.cast(self.classes > 0, tf.float32), 1)

    def best(self, count: int, keep: Tensor | None = None) -> "Detections":
        """Returns each image's `count` highest-scoring detections, padded with zeros if too few.

        If the boolean mask `keep` is given, only the detections that it marks are considered.
        """
        is_real = self.classes > 0 if keep is None else keep & (self.classes > 0)
        rows = int(self.scores.shape[1])
        ranking = tf.where_v2(is_real, self.scores, -1e30)
        order = tf.nn.top_k(ranking, min(count, rows)).indices
        table = tf.concat([self.boxes, self.scores[..., None], self.classes[..., None]], -1)
        table = take(tf.where_v2(is_real[..., None], table, 0.0), order)
        if count > rows:
            table = tf.pad(table, [[0, 0], [0, count - rows], [0, 0]])
        return Detections(table[..., :4], table[..., 4], table[..., 5])


def take(values: Tensor, places: Tensor) -> Tensor:
    """Gathers rows of `values` [batch, rows, width] at the indices `places` [batch, count].

    It equals `tf.gather(values, places, batch_dims=1)`, but uses only ops that every converter
    accepts.
    """
    starts = tf.range(tf.shape(places)[0])[:, None] * values.shape[1]
    return tf.gather(tf.reshape(values, [-1, values.shape[2]]), places + starts)


def suppress(
    boxes: Tensor, scores: Tensor, per_class: int, total: int, overlap: float, min_score: float
) -> Detections:
    """Runs NMS for each class with `tf.image.combined_non_max_suppression`.

    Args:
        boxes: Boxes that all classes share, of shape [batch, rows, 4].
        scores: Shape [batch, rows, classes].
        per_class: The largest number of boxes to keep per class.
        total: The largest number of boxes to keep per image.
        overlap: The IoU above which the lower-scoring box is removed.
        min_score: The score that a box must exceed.
    """
    per_class = min(per_class, int(scores.shape[1]))
    total = min(total, per_class * int(scores.shape[2]))
    kept, best, classes, count = tf.image.combined_non_max_suppression(
        boxes[:, :, None], scores, per_class, total, overlap, min_score, clip_boxes=False
    )
    is_real = tf.cast(tf.range(total) < count[:, None], tf.float32)
    kept, best = tf.reshape(kept, [-1, total, 4]), tf.reshape(best, [-1, total])
    return Detections(kept, best, (tf.reshape(classes, [-1, total]) + 1) * is_real)


def _suppress_in_order(
    boxes: Tensor, scores: Tensor, most: int, overlap: float, min_score: float
) -> Detections:
    """Runs single-class NMS so that, of overlapping boxes with equal scores, the first is kept.

    Each runtime's NMS op breaks ties differently, so the op is given sort positions in place of
    scores. The returned detections have the real scores.

    Args:
        boxes: Shape [batch, rows, 4].
        scores: Shape [batch, rows].
        most: The largest number of boxes to keep per image.
        overlap: The IoU above which the lower-scoring box is removed.
        min_score: The score that a box must exceed.
    """
    rows = int(scores.shape[1])
    scores, order = tf.nn.top_k(scores, rows)
    ranks = tf.cast(scores > min_score, tf.float32) * tf.range(rows, 0, -1, tf.float32)
    found = suppress(take(boxes, order), ranks[..., None], most, most, overlap, 0.0)
    places = tf.minimum(rows - tf.cast(found.scores, tf.int32), rows - 1)
    return found._replace(scores=take(scores[..., None], places)[..., 0] * found.classes)


def suppress_one_class(
    boxes: Tensor, scores: Tensor, most: int, overlap: float, min_score: float, compute: Compute
) -> Detections:
    """Runs NMS for a single class, on the device that computed the scores.

    Flat areas of an image give equal scores. The first of such boxes is kept, except in training on
    a CPU, where TensorFlow's op decides.

    Args:
        boxes: Shape [batch, rows, 4].
        scores: Shape [batch, rows].
        most: The largest number of boxes to keep per image.
        overlap: The IoU above which the lower-scoring box is removed.
        min_score: The score that a box must exceed.
        compute: Says whether this is training, and whether it runs on a GPU or under XLA.
    """
    if compute.training and not compute.on_gpu:
        return suppress(boxes, scores[..., None], most, most, overlap, min_score)
    if not compute.on_gpu:
        return _suppress_in_order(boxes, scores, most, overlap, min_score)
    rows = int(scores.shape[1])
    scores, order = tf.nn.top_k(tf.stop_gradient(scores), rows)
    boxes = take(tf.stop_gradient(boxes), order)
    # XLA compiles a while loop only if it is inside a function that is compiled as a whole.
    choose = tf.function(
        tiled_nms.survivors, jit_compile=compute.whole_graph_compiled or None, autograph=False
    )
    places = choose(boxes, scores > min_score, most=min(most, rows), overlap=overlap)
    table = tf.concat([boxes, scores[..., None], tf.ones_like(scores)[..., None]], -1)
    table = take(tf.pad(table, [[0, 0], [0, 1], [0, 0]]), places)
    return Detections(table[..., :4], table[..., 4], table[..., 5])


def suppress_each_class(
    boxes: Tensor, scores: Tensor, most: int, overlap: float, min_score: float, compute: Compute
) -> Detections:
    """Runs NMS per class on class-specific boxes, and returns the best `most` of each image.

    ONNX's NMS has no class-specific boxes, so the classes are moved into the batch dimension.

    Args:
        boxes: Shape [batch, rows, classes, 4].
        scores: Shape [batch, rows, classes], without the background class.
        most: The largest number of detections per image.
        overlap: The IoU above which the lower-scoring box of a class is removed.
        min_score: The score that a box must exceed.
        compute: Says whether this is training, and whether it runs on a GPU or under XLA.
    """
    _, rows, classes = scores.shape
    boxes = tf.reshape(tf.transpose(boxes, [0, 2, 1, 3]), [-1, rows, 4])
    scores = tf.reshape(tf.transpose(scores, [0, 2, 1]), [-1, rows])
    found = suppress_one_class(boxes, scores, most, overlap, min_score, compute)
    kept = int(found.scores.shape[1])
    labels = [float(label) for label in range(1, classes + 1) for _ in range(kept)]
    joined = Detections(*(tf.reshape(x, [-1, classes * kept, *x.shape[2:]]) for x in found))
    return joined._replace(classes=joined.classes * labels).best(most)
