"""Decodes, crops and resizes images for ResNet, as NVIDIA's tf.data pipeline did."""

from collections.abc import Mapping

from harness.compat import Tensor, tf
from harness.models.images import batches
from harness.models.images.datasets import Layout
from harness.models.resnet.config import BOX_EDGES, IMAGE, LABEL, Form

_JPEG = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"}
_CROP_SHARE = 224 / 256


def decode_record(
    features: Mapping[str, Tensor], key: Tensor, *, size: int, training: bool, small: bool
) -> dict[str, Tensor]:
    """Returns one record's `image` (float32 RGB from 0 to 255) and its `label`, counted from 0.

    Args:
        features: The parsed features of a record in ImageNet's layout.
        key: The seed of the stateless random ops.
        size: The height and width of the result.
        training: Whether to crop and mirror at random.
        small: Whether to resize the whole image instead of cropping. Such images are augmented
            later, as a batch.
    """
    if training and not small:
        boxes = tf.stack([features[edge] for edge in BOX_EDGES], -1)
        image = _training_image(features[IMAGE][0], boxes, size, key)
    else:
        image = evaluation_image(features[IMAGE][0], size, small)
    return {"image": image, "label": features[LABEL][0] - 1}


def rgb_batch(features: Mapping[str, Tensor], form: Form, size: int) -> tuple[Tensor, Tensor]:
    """Returns a batch's RGB images, resized to `size` if they are raw pixels, and their labels.

    Args:
        features: A batch from the input pipeline.
        form: The `Layout` (size, channel order and range) of a small data set's raw pixels, or
            "decoded" if tf.data has already decoded and resized the images.
        size: The height and width of the network's input.
    """
    if not isinstance(form, Layout):
        return features["image"], features["label"]
    images, classes = batches.unpack(features, form)
    return tf.tile(_resize(images, [size, size]), [1, 1, 1, 3 // form.channels]), classes


def evaluation_image(encoded: Tensor, size: int, small: bool) -> Tensor:
    """Decodes an image to float32 RGB of shape [size, size, 3], with no augmentation.

    The shorter side is resized to 256/224 of `size`, and the centre is cropped. With `small`, the
    whole image is resized instead.
    """
    image = batches.decode_rgb(encoded, **_JPEG)
    if small:
        return _resize(image, [size, size])
    sides = tf.cast(tf.shape(image)[:2], tf.float32)
    scaled = tf.cast(sides * (round(size / _CROP_SHARE) / tf.reduce_min(sides)), tf.int32)
    scaled = tf.maximum(scaled, size)
    top, left = tf.unstack((scaled - size) // 2, 2)
    return tf.slice(_resize(image, scaled), [top, left, 0], [size, size, 3])


def _resize(images: Tensor, size: Tensor) -> Tensor:
    """Resizes with TF1's bilinear method, which has no half-pixel centres and no antialiasing."""
    resized = tf.image.resize_images(images, size, tf.image.ResizeMethod.BILINEAR)
    return tf.cast(resized, tf.float32)


def _training_image(encoded: Tensor, boxes: Tensor, size: int, key: Tensor) -> Tensor:
    crop_key, mirror_key = tf.unstack(tf.random.experimental.stateless_split(key), 2)

    def window(shape: Tensor) -> Tensor:
        begin, extent, _ = tf.raw_ops.StatelessSampleDistortedBoundingBox(
            image_size=shape,
            bounding_boxes=tf.clip_by_value(boxes, 0.0, 1.0)[None],
            min_object_covered=0.1,
            seed=crop_key,
            aspect_ratio_range=[0.75, 1.33],
            area_range=[0.05, 1.0],
            max_attempts=100,
            use_image_if_no_bounding_boxes=True,
        )
        return tf.concat([begin[:2], extent[:2]], 0)

    def decode_only_the_crop() -> Tensor:
        shape = tf.concat([tf.io.extract_jpeg_shape(encoded)[:2], [3]], 0)
        return tf.io.decode_and_crop_jpeg(encoded, window(shape), channels=3, **_JPEG)

    def decode_then_crop() -> Tensor:
        image = batches.decode_rgb(encoded, **_JPEG)
        top, left, height, width = tf.unstack(window(tf.shape(image)), 4)
        return image[top : top + height, left : left + width]

    image = tf.cond(tf.io.is_jpeg(encoded), decode_only_the_crop, decode_then_crop)
    mirrored = tf.random.stateless_uniform([], mirror_key) < 0.5
    image = tf.cond(mirrored, lambda: tf.reverse(image, [1]), lambda: image)
    return tf.ensure_shape(
        _resize(tf.ensure_shape(image, [None, None, 3]), [size, size]), [size, size, 3]
    )
