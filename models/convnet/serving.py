"""The convnets' inference graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.data.input import Input
from harness.data.schema import Bound
from harness.errors import InputError
from harness.export import labels
from harness.models.convnet import data
from harness.models.convnet.config import MAX_CLASSES, PROGRAMS, ConvnetConfig
from harness.models.convnet.network import Network
from harness.models.images import batches
from harness.models.images.predicting import image_predictor
from harness.nn.compute import Compute
from harness.spec import Serving, ToInputs


def serving(config: ConvnetConfig) -> Serving:
    """Describes a convnet's inference graph, which maps NHWC `image` to `logits` and `scores`.

    The returned `Serving` builds that graph on demand, for a SavedModel or `harness.freeze`.
    `scores` is the softmax of `logits`. Pixels run from 0 to 255 for the cifar10 network, and from
    0 to 1 for the others.
    """
    white = PROGRAMS[config.network].white

    def sample(batch: int, random: np.random.Generator) -> dict[str, Any]:
        return {"image": white * random.random((batch, *config.shape), np.float32)}

    def build(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits = Network(config, Compute()).logits(inputs["image"])
        return {"logits": logits, "scores": tf.nn.softmax(logits, name="scores")}

    def records(flag: str, place: str, held_out: bool) -> tuple[Input, ToInputs]:
        split = data.split_at(flag, place, "eval" if held_out else "train", "auto")
        if split.layout.shape != config.shape:
            raise InputError(
                f"{flag}: the images have shape {split.layout.shape}, but the model takes "
                f"{config.shape}. Point {flag} at the data set that the model was trained on."
            )
        wanted = split.input(1, Bound(MAX_CLASSES))
        return wanted, lambda x: {"image": batches.unpack(x, split.layout)[0] / (255 / white)}

    def prepare(encoded: Tensor) -> Tensor:
        image = tf.ensure_shape(
            tf.io.decode_image(encoded, 3, expand_animations=False), [None, None, 3]
        )
        image = tf.image.resize_images(image[None], config.shape[:2], tf.image.ResizeMethod.AREA)
        image = tf.cast(image, tf.float32) / (255 / white)
        return tf.image.rgb_to_grayscale(image) if config.channels == 1 else image

    return Serving(
        sample,
        build,
        scores="scores",
        preprocessing={"layout": "NHWC", "range": [0, white]},
        records=records,
        predictor=image_predictor(prepare, "image", "scores"),
        assets={labels.NAME: None},
    )
