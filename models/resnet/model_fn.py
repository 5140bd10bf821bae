"""ResNet's Estimator `model_fn`: preprocessing, loss, optimizer and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.images import batches
from harness.models.images.datasets import Layout
from harness.models.resnet import preprocessing
from harness.models.resnet.config import Schedule, Settings
from harness.models.resnet.network import ResNet, normalise
from harness.nn.compute import Compute
from harness.nn.convolution import ConvLayers
from harness.optim import schedules
from harness.optim.optimizers import Lars, Momentum, Optimizer
from harness.spec import ModelFn
from harness.training.train_op import Recipe


def model_fn_builder(settings: Settings) -> ModelFn:
    """Returns the Estimator `model_fn` that trains and evaluates a ResNet with these settings."""
    config = settings.config

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, compute = params["context"], params["context"].compute
        # CPU kernels are fastest, and some only exist, with the channels last.
        is_nchw = settings.data_format == "NCHW" and compute.on_gpu
        # A `Compute` without a seed builds layers in inference mode, which freezes batch norm.
        layers = ConvLayers(
            dataclasses.replace(compute, seed=None) if settings.freeze_backbone else compute,
            is_nchw,
        )

        def logits_of(images: Tensor) -> Tensor:
            choices = (settings.weight_init, settings.quant_delay, settings.head_stddev)
            network = ResNet(config, layers, settings.serving_config, *choices)
            return network.logits(normalise(images, config))

        images, classes = _pixels(features, settings, compute)
        if mode != estimator.ModeKeys.TRAIN:
            logits = logits_of(images)
            hits = {f"top{k}_accuracy": tf.nn.in_top_k(logits, classes, k) for k in (1, 5)}
            loss, scores = batches.scores(logits, classes, **hits)
            return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores)

        targets = tf.one_hot(classes, config.num_classes) * (1 - settings.label_smoothing)
        targets += settings.label_smoothing / config.num_classes
        if settings.mixup:
            images, targets = batches.mixup(images, targets, settings.mixup, compute)
        losses = tf.nn.softmax_cross_entropy_with_logits_v2(targets, logits_of(images))
        logged = {"cross_entropy": tf.reduce_mean(losses), "l2_loss": _l2_loss(settings)}
        loss = logged["cross_entropy"] + logged["l2_loss"]
        recipe = Recipe(
            _optimizer(settings),
            learning_rate(settings.schedule),
            clip_norm=None,
            gradient_factor=lambda name: float(_is_trained(name, settings)),
            warm_up_remedy="Lower --lr_warmup_epochs",
        )
        train_op = context.train_op.minimize(loss, recipe, logged)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def learning_rate(schedule: Schedule) -> Callable[[Tensor], Tensor]:
    """Returns the function that maps the global step to the learning rate."""
    warm_up = (schedule.peak_rate, schedule.warmup_steps)
    if schedule.kind == "cosine":
        return schedules.WarmUpThenCosine(*warm_up, schedule.decay_steps)
    if schedule.kind == "polynomial":
        return schedules.WarmUpThenQuadratic(*warm_up, schedule.decay_steps)
    return schedules.WarmUpThenSteps(*warm_up, schedule.boundaries)


def _pixels(
    features: Mapping[str, Tensor], settings: Settings, compute: Compute
) -> tuple[Tensor, Tensor]:
    """Returns the batch's RGB images, from 0 to 255 and at the network's size, and their labels.

    Args:
        features: The batch from the input pipeline.
        settings: The job's settings, which give the input's format, image size and augmentation.
        compute: Says whether the graph is for training, and holds the seed for random augmentation.
    """
    form = settings.train_form if compute.training else settings.eval_form
    size = settings.serving_config.image_size
    assert form is not None
    if form == "synthetic":
        return _synthetic(tf.size(features["number"]), settings)
    images, classes = preprocessing.rgb_batch(features, form, size)
    is_whole = isinstance(form, Layout) or settings.config.architecture.small
    if compute.training and settings.augment and is_whole:
        images = batches.shift_and_mirror(images, settings.crop_padding, compute)
    return images, classes


def _synthetic(count: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    batch, size = settings.batch_size, settings.serving_config.image_size
    classes = min(settings.config.num_classes, 1000)
    values = {
        "images": tf.random.stateless_truncated_normal([batch, size, size, 3], [0, 0], 127, 60),
        "labels": tf.random.stateless_uniform([batch], [0, 1], 0, classes, tf.int64),
    }
    images, labels = (
        tf.get_local_variable(f"synthetic/{name}", initializer=value)[:count]
        for name, value in values.items()
    )
    return images, tf.cast(labels, tf.int32)


def _is_trained(name: str, settings: Settings) -> bool:
    return not settings.freeze_backbone or name.startswith(settings.config.head)


def _is_norm(name: str) -> bool:
    return "/BatchNorm/" in name


def _l2_loss(settings: Settings) -> Tensor:
    """Returns `settings.weight_decay` times the L2 loss of the variables that are being trained.

    As in NVIDIA's code, it covers biases but not batch norm. It is 0 with the LARS optimizer, which
    applies weight decay itself.
    """
    if settings.optimizer == "lars" or not settings.weight_decay:
        return tf.constant(0.0)
    trained = (x for x in tf.trainable_variables() if _is_trained(x.name, settings))
    weights = [weight for weight in trained if not _is_norm(weight.name)]
    return settings.weight_decay * batches.half_square_sum(weights, settings.single_l2_loss_op)


def _optimizer(settings: Settings) -> Optimizer:
    if settings.optimizer == "momentum":
        return Momentum(settings.momentum)
    return Lars(
        settings.momentum,
        settings.weight_decay,
        skips=lambda name: _is_norm(name) or name.endswith("/bias"),
    )
