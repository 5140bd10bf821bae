"""The classification and regression head, and its `model_fn`."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import Optimization
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import HEAD_STDDEV, Layers
from harness.models.bert.layout import PackedLayout, first_positions
from harness.models.bert.recipe import training_spec
from harness.nn import metrics
from harness.spec import ModelFn

_DROPOUT = 0.1


def class_logits(pooled: Tensor, layers: Layers, labels: Sequence[str]) -> Tensor:
    """Applies dropout and the output layer to BERT's `pooled` output, and returns the logits.

    `layers` creates the variables. The result is [batch, classes], with a column for each class
    name in `labels`. If `labels` is empty, the task is regression and there is one column.
    """
    return layers.scores(layers.dropout(pooled, _DROPOUT), "", len(labels) or 1, HEAD_STDDEV)


def probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    """Converts logits to probabilities: by a sigmoid if `multi_label`, or else by a softmax."""
    return tf.sigmoid(logits) if multi_label else tf.nn.softmax(logits)


def model_fn_builder(
    config: BertConfig,
    classes: Sequence[str],
    multi_label: bool,
    metric_names: Sequence[str],
    optimization: Optimization,
    manual_fp16: bool,
) -> ModelFn:
    """Returns the `model_fn` that trains, evaluates and runs a BERT classifier.

    Args:
        config: The encoder's architecture.
        classes: The class names. Empty for regression.
        multi_label: Whether a text may have any number of classes.
        metric_names: The evaluation metrics to compute.
        optimization: The optimizer and learning rate schedule.
        manual_fp16: Whether layer norm uses the larger epsilon of NVIDIA's --manual_fp16. This
            argument does not set the dtype, which comes from `params["context"].compute`.
    """

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, mask = params["context"], features["input_mask"]
        layers, first = Layers(config, context.compute), first_positions(mask)
        encoder = Encoder(layers, PackedLayout(mask, first, context.compute), manual_fp16)
        logits = class_logits(encoder.pool(encoder.encode(features, first)), layers, classes)
        is_real = tf.cast(features["is_real_example"][:, 0], tf.float32)
        if mode == estimator.ModeKeys.PREDICT:
            scores = probabilities(logits, multi_label) if classes else logits
            return estimator.EstimatorSpec(mode, {"scores": scores, "is_real": is_real})
        targets = features["label_ids"][:, 0]
        if multi_label:
            targets, answers = features["label_ids"], tf.cast(logits > 0, tf.int32)
            each = tf.nn.sigmoid_cross_entropy_with_logits(
                labels=tf.to_float(targets), logits=logits
            )
            losses = tf.reduce_mean(each, -1)
        elif classes:
            answers = tf.argmax(logits, -1, output_type=tf.int32)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=targets, logits=logits)
        else:
            answers = logits[:, 0]
            losses = tf.square(answers - targets)
        loss = tf.reduce_mean(losses)
        if mode == estimator.ModeKeys.TRAIN:
            return training_spec(context, optimization, loss, mask)
        found = {name: _metric(name, answers, targets, losses, is_real) for name in metric_names}
        return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=found)

    return model_fn


def _metric(name: str, answers: Tensor, targets: Tensor, losses: Tensor, weights: Tensor) -> Any:
    """Returns one entry of `eval_metric_ops`: a metric's value and its update op.

    Args:
        name: "eval_accuracy", "eval_f1", or "eval_loss" or "MSE" for the mean loss. Any other name
            gives the correlation of `answers` and `targets`.
        answers: The predicted classes or scores. For a multi-label task they are [batch, classes]
            zeros and ones, and accuracy counts an example only if all of them are right.
        targets: The true values, in the same shape.
        losses: Each example's loss.
        weights: 1 for each real example, and 0 for one that only pads the batch.
    """
    is_multi_label = answers.shape.rank == 2
    if name == "eval_accuracy":
        right = tf.equal(answers, targets)
        return metrics.mean(tf.reduce_all(right, 1) if is_multi_label else right, weights)
    if name == "eval_f1":
        each = tf.broadcast_to(weights[:, None], tf.shape(answers)) if is_multi_label else weights
        return metrics.f1(answers, targets, each)
    if name in ("eval_loss", "MSE"):
        return metrics.mean(losses, weights)
    return metrics.correlation(answers, targets, weights)
