"""The convnets' `model_fn` and inference graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.bundle import Input, ModelFn, Serving, ToInputs
from harness.compat import Tensor, estimator, tf
from harness.data.schema import Bound
from harness.errors import InputError
from harness.models.convnet import data
from harness.models.convnet.classifier import Settings
from harness.models.convnet.config import MAX_CLASSES, PROGRAMS, ConvnetConfig
from harness.models.convnet.networks import Network
from harness.models.images import batches
from harness.models.images.predicting import image_predictor
from harness.nn.compute import Compute
from harness.training.optimizers import Adam, Momentum, Optimizer, RmsProp
from harness.training.schedules import WarmUpThenSteps
from harness.training.train_op import Recipe

_SHIFT_PIXELS = 4


def model_fn_builder(settings: Settings) -> ModelFn:
    config = settings.config

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, compute = params["context"], params["context"].compute
        images, classes = batches.unpack(features, settings.layouts[context.role])
        if compute.training and settings.augment:
            images = batches.shift_and_mirror(images, _SHIFT_PIXELS, compute)
        logits = Network(config, compute).logits(images / (255 / PROGRAMS[config.network].white))
        right = batches.is_right(logits, classes)
        if mode != estimator.ModeKeys.TRAIN:
            loss, scores = batches.scores(logits, classes, accuracy=right)
            return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores)

        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=classes, logits=logits)
        loss = cross_entropy = tf.reduce_mean(losses)
        if settings.weight_decay:
            kernels = [v for v in tf.trainable_variables() if v.op.name.endswith("/kernel")]
            loss += settings.weight_decay * batches.half_square_sum(kernels)
        totals = {
            "loss": tf.reduce_sum(losses),
            "right": tf.math.count_nonzero(right),
            "images": tf.size(classes),
        }
        recipe = Recipe(_optimizer(settings), WarmUpThenSteps(settings.learning_rate, 0), None)
        train_op = context.train_op.minimize(loss, recipe, {"cross_entropy": cross_entropy}, totals)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def _optimizer(settings: Settings) -> Optimizer:
    if settings.optimizer == "sgd":
        return Momentum(settings.momentum)
    return Adam() if settings.optimizer == "adam" else RmsProp()


def serving(config: ConvnetConfig) -> Serving:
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
                f"{flag}: the images have shape {split.layout.shape}, and the model takes "
                f"{config.shape}. Give those of its own data set."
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
    )
