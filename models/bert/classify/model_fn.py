"""The classification and regression head, and its `model_fn`."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.classify.config import Settings
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import HEAD_SPREAD, Layers
from harness.models.bert.layout import PackedLayout, first_positions
from harness.models.bert.recipe import recipe
from harness.nn import metrics
from harness.spec import ModelFn

_DROPOUT = 0.1


def class_logits(pooled: Tensor, layers: Layers, labels: Sequence[str]) -> Tensor:
    return layers.scores(layers.dropout(pooled, _DROPOUT), "", len(labels) or 1, HEAD_SPREAD)


def probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    return tf.sigmoid(logits) if multi_label else tf.nn.softmax(logits)


def model_fn_builder(settings: Settings) -> ModelFn:
    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, mask = params["context"], features["input_mask"]
        layers, first = Layers(settings.config, context.compute), first_positions(mask)
        encoder = Encoder(layers, PackedLayout(mask, first, context.compute), settings.manual_fp16)
        logits = class_logits(
            encoder.pool(encoder.encode(features, first)), layers, settings.labels
        )
        is_real = tf.cast(features["is_real_example"][:, 0], tf.float32)
        if mode == estimator.ModeKeys.PREDICT:
            scores = probabilities(logits, settings.multi_label) if settings.labels else logits
            return estimator.EstimatorSpec(mode, {"scores": scores, "is_real": is_real})
        targets = features["label_ids"][:, 0]
        if settings.multi_label:
            targets, answers = features["label_ids"], tf.cast(logits > 0, tf.int32)
            each = tf.nn.sigmoid_cross_entropy_with_logits(
                labels=tf.to_float(targets), logits=logits
            )
            losses = tf.reduce_mean(each, -1)
        elif settings.labels:
            answers = tf.argmax(logits, -1, output_type=tf.int32)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=targets, logits=logits)
        else:
            answers = logits[:, 0]
            losses = tf.square(answers - targets)
        loss = tf.reduce_mean(losses)
        if mode == estimator.ModeKeys.TRAIN:
            totals = {"tokens": tf.reduce_sum(mask)}
            train_op = context.train_op.minimize(loss, recipe(settings.optimization), totals=totals)
            return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
        found = {
            name: _metric(name, answers, targets, losses, is_real) for name in settings.metrics
        }
        return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=found)

    return model_fn


def _metric(name: str, answers: Tensor, targets: Tensor, losses: Tensor, weights: Tensor) -> Any:
    if answers.shape.rank == 2 and name == "eval_accuracy":  # All of a text's labels must be right.
        return metrics.mean(tf.reduce_all(tf.equal(answers, targets), 1), weights)
    if answers.shape.rank == 2 and name == "eval_f1":
        return metrics.f1(answers, targets, tf.broadcast_to(weights[:, None], tf.shape(answers)))
    if name == "eval_accuracy":
        return metrics.mean(tf.equal(answers, targets), weights)
    if name == "eval_f1":
        return metrics.f1(answers, targets, weights)
    if name in ("eval_loss", "MSE"):
        return metrics.mean(losses, weights)
    return metrics.correlation(answers, targets, weights)
