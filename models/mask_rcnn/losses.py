"""Mask R-CNN's five training losses. A loss with no examples to average over is 0."""

from harness.compat import Tensor, tf
from harness.models.detection.boxes import huber
from harness.models.detection.features import Levels


def of_proposals(
    logits: Levels, codes: Levels, labels: Tensor, targets: Tensor, samples_per_image: int
) -> tuple[Tensor, Tensor]:
    """Returns the region proposal network's objectness loss and box regression loss.

    Args:
        logits: For each level, the objectness logits, of shape [batch, anchors].
        codes: For each level, the box regression values, of shape [batch, anchors, 4].
        labels: For the anchors of all levels: 1 for foreground, 0 for background, or -1 to ignore.
        targets: The box regression targets of the anchors of all levels.
        samples_per_image: The number of sampled anchors per image, which normalises the objectness
            loss.
    """
    wanted = tf.cast(tf.maximum(labels, 0), tf.float32)
    each = tf.nn.sigmoid_cross_entropy_with_logits(
        labels=wanted, logits=tf.concat(list(logits.values()), 1)
    )
    sampled = tf.cast(tf.shape(labels)[0] * samples_per_image, tf.float32)
    by_level = tf.split(targets, [int(x.shape[1]) for x in codes.values()], 1)
    # As in the original: a mean for each level, over every target that is not exactly 0.
    of_boxes = [
        _mean(huber(found - target, 1 / 9), tf.not_equal(target, 0.0))
        for found, target in zip(codes.values(), by_level, strict=True)
    ]
    return tf.reduce_sum(tf.where_v2(labels >= 0, each, 0.0)) / sampled, tf.reduce_sum(of_boxes)


def of_boxes(
    logits: Tensor, codes: Tensor, classes: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the box head's classification loss and box regression loss.

    Args:
        logits: Shape [regions, classes].
        codes: The box regression values, of shape [regions, classes, 4].
        classes: Each region's true class. Background regions, of class 0, have no box loss.
        targets: The box regression targets, of shape [regions, 4].
    """
    own = tf.reduce_sum(codes * tf.one_hot(classes, codes.shape[1])[..., None], 1)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=classes, logits=logits)
    return tf.reduce_mean(each), _mean(tf.reduce_mean(huber(own - targets, 1.0), 1), classes > 0)


def of_masks(logits: Tensor, classes: Tensor, targets: Tensor) -> Tensor:
    """Returns the mean sigmoid cross-entropy of the masks of foreground regions (class above 0).

    `logits` and the binary `targets` have shape [regions, height, width], and `classes` holds each
    region's true class.
    """
    each = tf.nn.sigmoid_cross_entropy_with_logits(labels=targets, logits=logits)
    return _mean(tf.reduce_mean(each, [1, 2]), classes > 0)


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    total = tf.reduce_sum(tf.where_v2(counts, values, 0.0))
    return total / tf.maximum(tf.reduce_sum(tf.cast(counts, tf.float32)), 1.0)
