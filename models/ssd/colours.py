"""The Object Detection API's colour augmentations, on pixels from 0 to 255."""

from typing import Any, NamedTuple

from harness.compat import Tensor, tf
from harness.models.detection import objects

_LUMA = (0.2989, 0.5870, 0.1140)


class Change(NamedTuple):
    """One colour adjustment, by an amount that is sampled uniformly between `low` and `high`."""

    kind: str
    low: float
    high: float


_DISTORTIONS = {
    "brightness": (-32 / 255, 32 / 255),
    "contrast": (0.5, 1.5),
    "hue": (-0.2, 0.2),
    "saturation": (0.5, 1.5),
}
_ORDERINGS = (
    ("brightness", "saturation", "hue", "contrast"),
    ("brightness", "contrast", "saturation", "hue"),
)


def changes(name: str, settings: Any) -> list[Change]:
    """Returns the colour adjustments that one entry of `data_augmentation_options` asks for.

    Args:
        name: The option's name, such as "random_adjust_hue".
        settings: The option's protobuf message.

    Returns:
        The adjustments in order, or an empty list if the option is a flip, rotation or crop.
    """
    kind = name.removeprefix("random_").removeprefix("adjust_")
    if kind == "distort_color":
        return [Change(x, *_DISTORTIONS[x]) for x in _ORDERINGS[settings.color_ordering]]
    if kind in ("brightness", "hue"):
        return [Change(kind, -settings.max_delta, settings.max_delta)]
    if kind in ("contrast", "saturation"):
        return [Change(kind, settings.min_delta, settings.max_delta)]
    if kind == "pixel_value_scale":
        return [Change(kind, settings.minval, settings.maxval)]
    if kind == "rgb_to_gray":  # An amount below 0 turns it grey.
        return [Change(kind, -settings.probability, 1 - settings.probability)]
    return []


def augmented(image: Tensor, wanted: list[Change], key: Tensor) -> Tensor:
    """Returns a float32 RGB image, from 0 to 255, after a series of random colour adjustments.

    Args:
        image: One RGB image, from 0 to 255.
        wanted: The adjustments in order, each with the range that its amount is sampled from.
        key: The seed of the stateless random ops.
    """
    image = tf.cast(image, tf.float32)
    for (kind, low, high), own in zip(wanted, objects.split_key(key, len(wanted)), strict=True):
        shape = tf.shape(image) if kind == "pixel_value_scale" else []
        image = adjusted(image, kind, tf.random.stateless_uniform(shape, own, low, high))
    return tf.ensure_shape(image, [None, None, 3])


def adjusted(image: Tensor, kind: str, amount: Tensor) -> Tensor:
    """Returns an RGB image, from 0 to 255, with one colour adjustment applied.

    For the `kind`s "brightness", "contrast", "hue" and "saturation", `amount` is the argument of
    `tf.image.adjust_KIND`, on pixels from 0 to 1. "pixel_value_scale" multiplies the pixels by
    `amount`, and "rgb_to_gray" turns the image grey if `amount` is negative.
    """
    if kind == "rgb_to_gray":
        return tf.where_v2(amount < 0, tf.reduce_sum(image * _LUMA, -1, keepdims=True), image)
    if kind == "pixel_value_scale":
        return tf.clip_by_value(image * amount, 0, 255)
    return tf.clip_by_value(255 * getattr(tf.image, f"adjust_{kind}")(image / 255, amount), 0, 255)
