"""The Estimator `model_fn` of the small convnets."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.convnet.config import PROGRAMS, Settings
from harness.models.convnet.network import Network
from harness.models.images import batches
from harness.optim.optimizers import Adam, Momentum, Optimizer, RmsProp
from harness.optim.schedules import WarmUpThenSteps
from harness.spec import ModelFn
from harness.training.train_op import Recipe

_SHIFT_PIXELS = 4


def model_fn_builder(settings: Settings) -> ModelFn:
    """Returns the Estimator `model_fn` that trains and evaluates a convnet with these settings."""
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
