"""TensorFlow ops on batches of images: decoding, augmentation, L2 loss and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.compat import Tensor, tf
from harness.models.images.datasets import Layout
from harness.nn import metrics
from harness.nn.compute import Compute


def unpack(features: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
    """Returns a batch of raw pixel features as NHWC float32 images from 0 to 255, and labels.

    Args:
        features: A batch of parsed records, with flattened pixels and a `label` of shape
            [batch, 1].
        layout: The pixel feature's name, and the images' size, channel order and value range.
    """
    images = tf.cast(features[layout.feature], tf.float32)
    if layout.channels_first:
        planes = tf.reshape(images, [-1, layout.channels, layout.height, layout.width])
        images = tf.transpose(planes, [0, 2, 3, 1])
    return tf.reshape(images, [-1, *layout.shape]) * (255 / layout.white), features["label"][:, 0]


def shift_and_mirror(images: Tensor, margin: int, compute: Compute) -> Tensor:
    """Returns NHWC images that are randomly shifted, and mirrored with probability 0.5.

    Each image is padded with `margin` black pixels, then cropped back to its size at a random
    offset. `compute` supplies the seeds of the stateless random ops.
    """
    shape, count = images.shape, tf.shape(images)[0]

    def random_ints(below: int) -> Tensor:
        return tf.random.stateless_uniform([count, 1], compute.random_key(), 0, below, tf.int32)

    rows = random_ints(2 * margin + 1) + tf.range(shape[1])
    columns = random_ints(2 * margin + 1) + tf.range(shape[2])
    columns = tf.where_v2(tf.equal(random_ints(2), 1), columns[:, ::-1], columns)
    images = tf.pad(images, [[0, 0], [margin, margin], [margin, margin], [0, 0]])
    images = tf.gather(images, rows, axis=1, batch_dims=1)
    return tf.ensure_shape(tf.gather(images, columns, axis=2, batch_dims=1), shape)


def mixup(images: Tensor, targets: Tensor, alpha: float, compute: Compute) -> tuple[Tensor, Tensor]:
    """Applies mixup, and returns the blended NHWC images and the blended one-hot targets.

    Example i is blended with example i of the reversed batch, in a ratio that is sampled from
    Beta(alpha, alpha). `compute` supplies the seeds of the stateless random ops.
    """
    shape = [2, tf.shape(images)[0]]
    # Work with logarithms, because Gamma(alpha) samples underflow when alpha is small.
    logs = tf.log(tf.random.stateless_gamma(shape, compute.random_key(), alpha + 1))
    logs += tf.log1p(-tf.random.stateless_uniform(shape, compute.random_key())) / alpha
    share = tf.sigmoid(logs[0] - logs[1])

    def blend(values: Tensor, share: Tensor) -> Tensor:
        return share * values + (1 - share) * tf.reverse(values, [0])

    return blend(images, share[:, None, None, None]), blend(targets, share[:, None])


def half_square_sum(weights: Sequence[Tensor], single_op: bool = False) -> Tensor:
    """Returns the sum of `tf.nn.l2_loss` over `weights`.

    With `single_op`, the weights are concatenated first, so that one op computes it.
    """
    if single_op:
        return tf.nn.l2_loss(tf.concat([tf.reshape(weight, [-1]) for weight in weights], 0))
    return tf.reduce_sum([tf.nn.l2_loss(weight) for weight in weights])


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns, for each example, whether the class with the highest logit is its label."""
    return tf.equal(tf.argmax(logits, 1, output_type=tf.int32), labels)


def scores(logits: Tensor, labels: Tensor, **hits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Returns an evaluation batch's mean cross-entropy, and its `eval_metric_ops`.

    The metrics average over images, so a smaller last batch does not skew them.

    They are `loss`, `images` (the number of images), and an accuracy for each of `hits`.

    Args:
        logits: Shape [batch, classes].
        labels: Class indices, of shape [batch].
        **hits: For each accuracy metric, by name, whether each image was classified correctly.
    """
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    shares = {name: metrics.mean(hit) for name, hit in hits.items()}
    totals = {"loss": metrics.mean(losses), "images": metrics.count(labels)}
    return tf.reduce_mean(losses), {**shares, **totals}


def decode_rgb(encoded: Tensor, **jpeg_settings: Any) -> Tensor:
    """Decodes one JPEG, PNG, BMP or GIF to a uint8 tensor of shape [height, width, 3].

    `jpeg_settings` are passed to `tf.io.decode_jpeg`, and do not affect the other formats.
    """
    image = tf.cond(
        tf.io.is_jpeg(encoded),
        lambda: tf.io.decode_jpeg(encoded, 3, **jpeg_settings),
        lambda: tf.io.decode_image(encoded, 3, expand_animations=False),
    )
    return tf.ensure_shape(image, [None, None, 3])
