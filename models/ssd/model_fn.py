"""SSD's Estimator `model_fn`, with its losses, optimizer and learning-rate schedule."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.detection import boxes as geometry
from harness.models.detection import features as feature_maps
from harness.models.detection import objects
from harness.models.detection import serving as detectors
from harness.models.ssd.config import EXTRACTOR, PREDICTOR, SsdConfig
from harness.models.ssd.network import Ssd, detect
from harness.nn import metrics
from harness.optim import schedules
from harness.optim.optimizers import Momentum
from harness.spec import ModelFn
from harness.training.train_op import Recipe

_SLIMS_WEIGHT_DECAY = 1e-4


def model_fn_builder(
    config: SsdConfig, training: Any, freezes_backbone_norms: bool, uses_random_images: bool
) -> ModelFn:
    """Returns the Estimator `model_fn` that trains, evaluates or times SSD.

    Args:
        config: The model's settings, from its pipeline.config.
        training: The pipeline's `train_config` message.
        freezes_backbone_norms: Whether training leaves the backbone's batch norms unchanged.
        uses_random_images: Whether to only run inference on random pixels, for a benchmark.
    """

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context = params["context"]
        network = Ssd(config, context.compute, freezes_backbone_norms)
        if uses_random_images:
            images = tf.random.uniform([tf.shape(features["number"])[0], *config.size, 3], 0, 255)
            found = detect(*network.heads(network.pyramid(images)), config)
            return estimator.EstimatorSpec(estimator.ModeKeys.PREDICT, detectors.outputs(found))
        codes, logits = network.heads(network.pyramid(features["image"]))
        parts = losses(codes, logits, features, config)
        if training.add_regularization_loss:
            parts["Loss/regularization_loss"] = feature_maps.l2_loss(
                lambda name: _decay(name, config)
            )
        loss = tf.reduce_sum(list(parts.values()))
        parts["Loss/total_loss"] = loss
        if mode == estimator.ModeKeys.TRAIN:
            train_op = context.train_op.minimize(loss, _recipe(training), parts)
            return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
        predictions = {
            **detectors.outputs(detect(codes, logits, config)),
            **objects.truth_of(features),
        }
        parts["learning_rate"] = learning_rate(training)(tf.train.get_global_step())
        means = {name: metrics.mean(value) for name, value in parts.items()}
        return estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=means)

    return model_fn


def losses(
    codes: Tensor, logits: Tensor, targets: Mapping[str, Tensor], config: SsdConfig
) -> dict[str, Tensor]:
    """Returns a batch's weighted localization and classification losses, keyed by summary name.

    Args:
        codes: The predicted box regression values, of shape [batch, anchors, 4].
        logits: Shape [batch, anchors, classes + 1].
        targets: The batched results of `inputs.targets`.
        config: The model, which gives the loss settings.
    """
    ssd, stated = config.ssd, config.ssd.loss
    gaps = geometry.huber(
        codes - targets["box_targets"], stated.localization_loss.weighted_smooth_l1.delta
    )
    of_boxes = tf.reduce_sum(tf.reduce_sum(gaps, -1) * targets["box_weights"])
    classes = targets["classes"]
    is_wanted = tf.equal(classes[..., None], tf.range(ssd.num_classes + 1))
    if ssd.encode_background_as_zeros:
        is_wanted &= classes[..., None] > 0
    each = _class_losses(logits, is_wanted, stated.classification_loss)
    of_classes = tf.reduce_sum(tf.reduce_sum(each, -1) * targets["class_weights"])
    count = (
        tf.maximum(tf.reduce_sum(targets["box_weights"]), 1.0)
        if ssd.normalize_loss_by_num_matches
        else 1.0
    )
    code_size = 4 if ssd.normalize_loc_loss_by_codesize else 1
    return {
        "Loss/localization_loss": stated.localization_weight * of_boxes / (count * code_size),
        "Loss/classification_loss": stated.classification_weight * of_classes / count,
    }


def _class_losses(logits: Tensor, is_wanted: Tensor, stated: Any) -> Tensor:
    # With the sign flipped for true classes, softplus is the cross-entropy, and sigmoid is the
    # error probability.
    wrong = tf.where_v2(is_wanted, -logits, logits)
    each = tf.nn.softplus(wrong)
    if not stated.HasField("weighted_sigmoid_focal"):
        return each
    focal = stated.weighted_sigmoid_focal
    if focal.gamma == 2:
        each *= tf.square(tf.sigmoid(wrong))
    else:
        # tf.pow would have no finite gradient at 0, so use exp(gamma * log p).
        each *= tf.exp(focal.gamma * (wrong - each))
    if focal.HasField("alpha"):
        each *= tf.where_v2(is_wanted, focal.alpha, 1 - focal.alpha)
    return each


def _decay(name: str, config: SsdConfig) -> float:
    if not name.endswith(("/weights", "/kernel")):
        return 0.0
    extractor = config.ssd.feature_extractor
    is_backbone = name.startswith(EXTRACTOR) and "/fpn/" not in name
    if is_backbone and not extractor.override_base_feature_extractor_hyperparams:
        return _SLIMS_WEIGHT_DECAY
    regularizer = (
        config.predictor if name.startswith(PREDICTOR) else extractor
    ).conv_hyperparams.regularizer
    return float(regularizer.l2_regularizer.weight * regularizer.HasField("l2_regularizer"))


def learning_rate(training: Any) -> Callable[[Tensor], Tensor]:
    """Returns the function that maps the global step to the learning rate.

    `training` is the pipeline.config's `train_config` message, whose optimizer has a constant,
    cosine or manual-step schedule.
    """
    stated = training.optimizer.momentum_optimizer.learning_rate
    if stated.HasField("cosine_decay_learning_rate"):
        cosine = stated.cosine_decay_learning_rate
        hold_until = cosine.warmup_steps + cosine.hold_base_rate_steps
        spans = (cosine.warmup_steps, cosine.total_steps, hold_until)
        return schedules.WarmUpThenCosine(
            cosine.learning_rate_base, *spans, first=cosine.warmup_learning_rate
        )
    if not stated.HasField("manual_step_learning_rate"):
        return schedules.WarmUpThenSteps(stated.constant_learning_rate.learning_rate, 0)
    manual = stated.manual_step_learning_rate
    # In the Object Detection API the new rate applies at the boundary step, not after it.
    boundaries = tuple(entry.step - 1 for entry in manual.schedule)
    rates = tuple(entry.learning_rate for entry in manual.schedule)
    first = manual.initial_learning_rate
    if manual.warmup and rates:
        return schedules.WarmUpThenSteps(
            rates[0], boundaries[0] + 1, boundaries, rates, first=first
        )
    return schedules.WarmUpThenSteps(first, 0, boundaries, rates)


def _recipe(training: Any) -> Recipe:
    def is_trained(name: str) -> float:
        wanted = training.update_trainable_variables or [""]
        is_frozen = any(re.search(pattern, name) for pattern in training.freeze_variables)
        return float(any(re.search(pattern, name) for pattern in wanted) and not is_frozen)

    optimizer = Momentum(training.optimizer.momentum_optimizer.momentum_optimizer_value)
    return Recipe(
        optimizer, learning_rate(training), training.gradient_clipping_by_norm or None, is_trained
    )
