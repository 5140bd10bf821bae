"""Mask R-CNN's Estimator `model_fn`, with its weight decay and optimizer."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.detection import features as feature_maps
from harness.models.detection import objects
from harness.models.detection.backbones import Backbone
from harness.models.mask_rcnn.config import Params, Training
from harness.models.mask_rcnn.forward import ForwardPass
from harness.models.mask_rcnn.network import MaskRcnn
from harness.optim.optimizers import Momentum
from harness.optim.schedules import WarmUpThenSteps
from harness.spec import ModelFn
from harness.training.train_op import Recipe

Decay = tuple[tuple[int, ...], tuple[float, ...]]


def model_fn_builder(
    params: Params, backbone: Backbone, training: Training, decay: Decay
) -> ModelFn:
    """Returns the Estimator `model_fn` that trains and evaluates Mask R-CNN.

    Args:
        params: The model's hyperparameters.
        backbone: Describes the model's ResNet.
        training: The optimizer's settings, and which backbone layers are trained.
        decay: The steps after which the learning rate changes, and the rate after each.
    """

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, given: Any) -> Any:
        context = given["context"]
        network = MaskRcnn(params, backbone, context.compute, training)
        batch = ForwardPass(
            network, params, context.compute, features["image"], features["image_info"]
        )
        if mode != estimator.ModeKeys.TRAIN:
            predictions = {**batch.outputs(skips_padding=True), **objects.truth_of(features)}
            return estimator.EstimatorSpec(estimator.ModeKeys.PREDICT, predictions)
        parts = batch.losses(features)
        parts["L2 loss"] = l2_loss(training.l2_weight_decay)
        loss = tf.reduce_sum(list(parts.values()))
        sums = {
            "Total loss": loss,
            "RPN total loss": parts["RPN score loss"] + parts["RPN box loss"],
            "FastRCNN total loss": parts["FastRCNN class loss"] + parts["FastRCNN box loss"],
        }
        train_op = context.train_op.minimize(loss, recipe(training, decay), {**parts, **sums})
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def l2_loss(rate: float) -> Tensor:
    """Returns the L2 loss of all trainable kernels, multiplied by `rate`."""
    return feature_maps.l2_loss(lambda name: rate * name.endswith("/kernel"))


def recipe(training: Training, decay: Decay) -> Recipe:
    """Returns the momentum optimizer, learning-rate schedule and gradient clipping for training.

    As in NVIDIA's code, the gradients of biases and batch norm offsets are doubled.

    Args:
        training: The momentum, initial learning rate, warm-up and clipping norm.
        decay: The steps after which the learning rate changes, and the rate after each.
    """
    schedule = WarmUpThenSteps(
        training.init_learning_rate,
        training.warmup_steps,
        *decay,
        first=training.warmup_learning_rate,
    )
    limit = training.global_gradient_clip_ratio
    return Recipe(
        Momentum(training.momentum),
        schedule,
        limit if limit > 0 else None,
        lambda name: 2.0 if name.endswith(("/bias", "/beta")) else 1.0,
    )
