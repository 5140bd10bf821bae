"""Decodes a detection record into tensors: its image and its ground-truth objects."""

from collections.abc import Mapping
from typing import NamedTuple

from harness.compat import Tensor, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import records
from harness.models.images.batches import decode_rgb


class Objects(NamedTuple):
    """An image's ground-truth objects, one per row. Boxes run from 0 to 1, and classes from 1."""

    boxes: Tensor
    classes: Tensor
    is_crowd: Tensor
    weights: Tensor
    # In pixels, or 0 if the record does not say.
    areas: Tensor
    # PNGs, or empty strings.
    masks: Tensor

    def where(self, keep: Tensor) -> "Objects":
        """Returns the objects that the boolean mask `keep` selects."""
        return Objects(*(tf.boolean_mask(column, keep) for column in self))

    def first(self, count: int) -> "Objects":
        """Returns the first `count` objects."""
        return Objects(*(column[:count] for column in self))


def decode(features: Mapping[str, Tensor], layout: records.Layout) -> tuple[Tensor, Objects]:
    """Returns a record's decoded uint8 RGB image and its ground-truth objects.

    Objects with an invalid box or class are dropped silently, since the checks in `records.Layout`
    have already reported them.

    Args:
        features: The parsed features of one record in the Object Detection API's format.
        layout: The number of classes, and any label map in which to look class names up.
    """
    boxes = tf.stack([features[edge] for edge in records.EDGES], -1)
    count = tf.shape(boxes)[0]

    def column(name: str, default: float | str) -> Tensor:
        values = features.get(name, tf.constant([], tf.string))
        return tf.concat([values, tf.fill([count], tf.constant(default, values.dtype))], 0)[:count]

    classes = column(records.LABEL, 0)
    if layout.label_map:
        texts, numbers = zip(*layout.label_map.ids.items(), strict=True)
        is_named = tf.cast(tf.equal(column(records.TEXT, "")[:, None], texts), tf.int32)
        uses_text = tf.size(features[records.TEXT]) > 0
        if not layout.prefers_text:
            uses_text &= tf.equal(tf.size(features[records.LABEL]), 0)
        classes = tf.where_v2(uses_text, tf.reduce_max(is_named * numbers, 1), classes)
    is_near = tf.reduce_all(tf.abs(boxes - 0.5) <= 0.5 + records.MAX_OVERSHOOT, 1)
    boxes = geometry.clip(boxes, [1.0, 1.0])
    keep = is_near & tf.reduce_all(geometry.sides(boxes) > 0, 1)
    keep &= (classes > 0) & (classes <= layout.num_classes)
    classes = classes if layout.has_classes else tf.ones_like(classes)
    others = (column(records.WEIGHT, 1.0), column(records.AREA, 0.0), column(records.MASK, ""))
    objects = Objects(boxes, classes, column(records.CROWD, 0) > 0, *others)
    return decode_rgb(features[records.IMAGE][0]), objects.where(keep)


def for_scoring(
    features: Mapping[str, Tensor], image: Tensor, objects: Objects
) -> dict[str, Tensor]:
    """Returns the `truth/` features, which carry an image's ground truth to `scoring.rows`.

    Objects and masks are serialized to strings, so that images with different numbers of objects
    can be batched.

    Args:
        features: The parsed record, which gives the image's id and its encoded bytes.
        image: The decoded image, before any resizing. Only its size is used.
        objects: The image's ground-truth boxes, classes and masks.
    """
    columns = (objects.classes, objects.is_crowd, objects.areas)
    table = tf.concat([objects.boxes, *(tf.cast(x, tf.float32)[:, None] for x in columns)], 1)
    return {
        "truth/objects": tf.io.serialize_tensor(table),
        "truth/masks": tf.io.serialize_tensor(objects.masks),
        "truth/size": tf.shape(image)[:2],
        "truth/id": tf.strings.reduce_join(features[records.SOURCE_ID][:1], 0),
        "truth/image": features[records.IMAGE][0],
    }


def truth_of(features: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the features whose names begin with `truth/`, which hold a batch's ground truth.

    A `model_fn` adds them to its predictions, from which the COCO metrics are computed.
    """
    return {name: value for name, value in features.items() if name.startswith("truth/")}


def with_chance(chance: float, key: Tensor) -> Tensor:
    """Returns a random boolean scalar that is true with probability `chance`, seeded by `key`."""
    return tf.random.stateless_uniform([], key) < chance


def split_key(key: Tensor, count: int) -> list[Tensor]:
    """Splits the seed of a stateless random op into `count` independent seeds."""
    return list(tf.unstack(tf.random.experimental.stateless_split(key, count), count))
