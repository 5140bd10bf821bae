"""Mask R-CNN's tf.data preprocessing: scales and pads an image, and computes its targets."""

from collections.abc import Mapping

import numpy as np

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import matching, objects
from harness.models.detection.records import Layout
from harness.models.mask_rcnn.config import MAX_OBJECTS, Params

MASK_BORDER = 2


def for_training(
    features: Mapping[str, Tensor], key: Tensor, params: Params, layout: Layout
) -> dict[str, Tensor]:
    """Returns one record's scaled and padded image, its ground truth, and its RPN anchor targets.

    Boxes are in pixels of the scaled image, and the objects are padded with -1 to `MAX_OBJECTS`
    rows.

    Args:
        features: The record's parsed features.
        key: The stateless seed for the random mirroring and the sampling of anchors.
        params: The model's hyperparameters.
        layout: The valid classes and any label map, for reading the record's objects.
    """
    image, found = objects.decode(features, layout)
    found = (found.where(~found.is_crowd) if params.skip_crowd_during_training else found).first(
        MAX_OBJECTS
    )
    mirror_key, sample_key = objects.split_key(key, 2)
    is_mirrored = objects.with_chance(0.5 * params.augment_input_data, mirror_key)
    images, info = fitted(_mirrored(image, is_mirrored)[None], params)
    boxes = tf.where_v2(is_mirrored, geometry.mirror(found.boxes), found.boxes) * tf.tile(
        info[:2], [2]
    )
    labels, box_targets = anchor_targets(boxes, params)
    example = {
        "image": images[0],
        "image_info": info,
        "gt_boxes": _padded(boxes),
        "gt_classes": _padded(found.classes),
        "score_targets": _sampled(labels, params, sample_key),
        "box_targets": box_targets,
    }
    if params.include_mask:

        def crop(pair: tuple[Tensor, Tensor]) -> Tensor:
            mask = _mirrored(tf.io.decode_png(pair[0], 1), is_mirrored)
            return _cropped(mask, pair[1], info, params)

        side = params.gt_mask_size + 2 * MASK_BORDER
        masks = tf.map_fn(
            crop, (found.masks, boxes), fn_output_signature=tf.TensorSpec([side, side])
        )
        example["gt_masks"] = _padded(tf.reshape(masks, [-1, side, side]))
    return example


def for_evaluation(
    features: Mapping[str, Tensor], params: Params, layout: Layout
) -> dict[str, Tensor]:
    """Returns one record's scaled and padded image, its `image_info`, and its ground truth.

    Args:
        features: The record's parsed features.
        params: The model's hyperparameters, which give the image size.
        layout: The valid classes and any label map, for reading the record's objects.
    """
    image, found = objects.decode(features, layout)
    images, info = fitted(image[None], params)
    return {"image": images[0], "image_info": info, **objects.for_scoring(features, image, found)}


def fitted(images: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    """Scales NHWC images to fit `params.image_size`, and pads them to `params.padded_size`.

    The aspect ratio is kept, and zeros are added below and to the right. Returns the float32
    images, and one `image_info` vector for the whole batch: (scaled height, scaled width, 1 /
    scale, original height, original width).
    """
    size = tf.cast(tf.shape(images)[1:3], tf.float32)
    scale = tf.reduce_min(tf.constant(params.image_size, tf.float32) / size)
    scaled = tf.maximum(tf.floor(size * scale), 1.0)
    images = tf.image.resize_bilinear(
        tf.cast(images, tf.float32),
        tf.cast(scaled, tf.int32),
        half_pixel_centers=params.half_pixel_centers,
    )
    return _to_padded_size(images, params), tf.concat([scaled, [1 / scale], size], 0)


def anchor_targets(boxes: Tensor, params: Params) -> tuple[Tensor, Tensor]:
    """Returns each anchor's RPN label and box regression target, for one image's `boxes`.

    A label is 1 for foreground, 0 for background, and -1 for an anchor that the loss ignores.
    """
    anchors = tf.constant(np.concatenate(list(params.anchors.values())))
    matcher = matching.Matcher(params.rpn_positive_overlap, params.rpn_negative_overlap)
    matches = tf.ensure_shape(matcher.match(boxes, anchors), anchors.shape[:1])
    return tf.minimum(matches + 1, 1), matching.box_targets(
        boxes, anchors, matches, geometry.Coder()
    )


def _sampled(labels: Tensor, params: Params, key: Tensor) -> Tensor:
    total = params.rpn_batch_size_per_im
    is_object, is_background = matching.balanced(
        tf.equal(labels, 1), tf.equal(labels, 0), int(total * params.rpn_fg_fraction), total, key
    )
    return tf.where_v2(is_object | is_background, labels, -1)


def _cropped(mask: Tensor, box: Tensor, info: Tensor, params: Params) -> Tensor:
    scaled = tf.image.resize_nearest_neighbor(
        mask[None], tf.cast(info[:2], tf.int32), half_pixel_centers=params.half_pixel_centers
    )
    window = box[None] / tf.constant(params.padded_size * 2, tf.float32)
    whole = _to_padded_size(tf.minimum(scaled, 1), params)
    crop = tf.image.crop_and_resize(whole, window, [0], [params.gt_mask_size] * 2)
    return tf.pad(crop[0, :, :, 0], [[MASK_BORDER] * 2] * 2)


def _to_padded_size(images: Tensor, params: Params) -> Tensor:
    below, beside = (
        side - tf.shape(images)[axis] for axis, side in enumerate(params.padded_size, 1)
    )
    padded = tf.pad(images, [[0, 0], [0, below], [0, beside], [0, 0]])
    return tf.reshape(padded, [-1, *params.padded_size, images.shape[-1]])


def _mirrored(image: Tensor, is_mirrored: Tensor) -> Tensor:
    return tf.cond(is_mirrored, lambda: tf.reverse(image, [1]), lambda: image)


def _padded(rows: Tensor) -> Tensor:
    margins = [[0, MAX_OBJECTS - tf.shape(rows)[0]], *[[0, 0]] * (rows.shape.rank - 1)]
    return tf.ensure_shape(
        tf.pad(rows, margins, constant_values=-1), [MAX_OBJECTS, *rows.shape[1:]]
    )
