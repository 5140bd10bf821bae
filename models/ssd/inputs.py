"""SSD's tf.data preprocessing: decodes, augments and resizes an image, and computes its targets."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import matching, objects
from harness.models.detection.objects import Objects
from harness.models.detection.records import Layout
from harness.models.detection.text_protos import choice
from harness.models.ssd import colours
from harness.models.ssd.config import SsdConfig

Example = tuple[Tensor, Objects]


def for_training(
    features: Mapping[str, Tensor],
    key: Tensor,
    config: SsdConfig,
    layout: Layout,
    options: Iterable[Any],
) -> dict[str, Tensor]:
    """Returns one record's augmented, resized image and its training targets for every anchor.

    Args:
        features: The record's parsed features.
        key: The seed of the stateless random ops.
        config: The model, which gives the image size and the anchors.
        layout: The valid classes, any label map, and the largest number of objects to use.
        options: The pipeline's `data_augmentation_options`, applied in order.
    """
    image, found = objects.decode(features, layout)
    steps = [option.ListFields()[0] for option in options]
    keys = objects.split_key(key, len(steps) + 1)
    for (field, settings), own_key in zip(steps, keys, strict=False):
        image, found = _augmented(field.name, settings, (image, found), own_key)
    assert layout.max_objects is not None
    image = resized(image[None], config)[0]
    return {"image": image, **targets(found.first(layout.max_objects), config)}


def for_evaluation(
    features: Mapping[str, Tensor], config: SsdConfig, layout: Layout
) -> dict[str, Tensor]:
    """Returns one record's resized image, anchor targets, and ground truth for the metrics.

    Args:
        features: The record's parsed features.
        config: The model, which gives the image size and the anchors.
        layout: The valid classes and any label map, for reading the record's objects.
    """
    image, found = objects.decode(features, layout)
    truth = objects.for_scoring(features, image, found)
    return {"image": resized(image[None], config)[0], **targets(found, config), **truth}


def resized(images: Tensor, config: SsdConfig) -> Tensor:
    """Resizes images to the model's input size, without keeping their aspect ratio.

    As in TF1, the resize op does not use half-pixel centres.
    """
    method = choice(config.ssd.image_resizer.fixed_shape_resizer, "resize_method").lower()
    return getattr(tf.image, f"resize_{method}")(tf.cast(images, tf.float32), config.size)


def targets(found: Objects, config: SsdConfig) -> dict[str, Tensor]:
    """Matches one image's ground-truth objects, `found`, to the anchors of the model `config`.

    Returns tensors with one row per anchor: the index of its object (`matches`), its targets
    (`classes`, `box_targets`), and their weights in the loss (`class_weights`, `box_weights`).
    """
    settings, anchors = config.ssd.matcher.argmax_matcher, tf.constant(config.anchors)
    matcher = matching.Matcher(
        settings.matched_threshold, settings.unmatched_threshold, settings.force_match_for_each_row
    )
    matches = matcher.match(found.boxes, anchors, found.weights > 0)
    box_weights = matching.pick(found.weights, matches, [0.0])
    is_negative = tf.equal(matches, matching.NEGATIVE)
    found_targets = {
        "matches": matches,
        "classes": matching.pick(found.classes, matches, [0]),
        "class_weights": tf.where_v2(is_negative, config.ssd.negative_class_weight, box_weights),
        "box_targets": matching.box_targets(
            found.boxes, anchors, matches, geometry.Coder(config.box_scales)
        ),
        "box_weights": box_weights,
    }
    for value in found_targets.values():
        value.set_shape([len(config.anchors), *value.shape[1:]])
    return found_targets


def _augmented(name: str, settings: Any, example: Example, key: Tensor) -> Example:
    if wanted := colours.changes(name, settings):
        return colours.augmented(example[0], wanted, key), example[1]
    chance_key, crop_key = objects.split_key(key, 2)
    if name == "random_crop_image":
        chance, change = 1 - settings.random_coef, functools.partial(_cropped, settings, crop_key)
    else:
        chance, change = 0.5, functools.partial(_turned, name)
    image, columns = tf.cond(
        objects.with_chance(chance, chance_key), lambda: change(*example), lambda: example
    )
    return tf.ensure_shape(image, [None, None, 3]), Objects(*columns)


def _turned(name: str, image: Tensor, found: Objects) -> Example:
    if name == "random_horizontal_flip":
        return image[:, ::-1], found._replace(boxes=geometry.mirror(found.boxes))
    top, left, bottom, right = tf.unstack(found.boxes, 4, 1)
    if name == "random_vertical_flip":
        return image[::-1], found._replace(boxes=tf.stack([1 - bottom, left, 1 - top, right], 1))
    boxes = tf.stack([1 - right, top, 1 - left, bottom], 1)
    return tf.transpose(image, [1, 0, 2])[::-1], found._replace(boxes=boxes)


def _cropped(settings: Any, key: Tensor, image: Tensor, found: Objects) -> Example:
    begin, extent, windows = tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=tf.shape(image),
        bounding_boxes=found.boxes[None],
        min_object_covered=settings.min_object_covered,
        seed=key,
        aspect_ratio_range=[settings.min_aspect_ratio, settings.max_aspect_ratio],
        area_range=[settings.min_area, settings.max_area],
        max_attempts=100,
        use_image_if_no_bounding_boxes=True,
    )
    window = windows[0, 0]
    share = geometry.intersection(found.boxes, window[None])[:, 0] / geometry.area(found.boxes)
    moved = (found.boxes - tf.tile(window[:2], [2])) / tf.tile(geometry.sides(window), [2])
    found = found._replace(boxes=geometry.clip(moved, [1.0, 1.0]))
    return tf.slice(image, begin, extent), found.where(
        (share > 0) & (share >= settings.overlap_thresh)
    )
