"""The head that scores each token's tags, and its `model_fn`."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import Optimization
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import HEAD_STDDEV
from harness.models.bert.recipe import training_spec
from harness.models.bert.tag.config import IGNORED, Head
from harness.nn import metrics
from harness.spec import ModelFn

_DROPOUT = 0.1


def tag_logits(features: Mapping[str, Tensor], encoder: Encoder, head: Head) -> Tensor:
    """Runs `encoder` on `features`, applies the output layer, and returns [tokens, labels] logits.

    The tokens of the whole batch form the first dimension. `head` gives the output layer's labels
    and variable names.
    """
    layers, rows = encoder.layers, encoder.encode(features)
    encoder.pool(rows)  # The pooler is unused, but the originals' checkpoints have its variables.
    return layers.scores(layers.dropout(rows, _DROPOUT), head.prefix, len(head.rows), HEAD_STDDEV)


def model_fn_builder(
    config: BertConfig, head: Head, optimization: Optimization, manual_fp16: bool
) -> ModelFn:
    """Returns the `model_fn` that trains, evaluates and runs a BERT tagger.

    Args:
        config: The encoder's architecture.
        head: Describes the output layer, including its labels.
        optimization: The optimizer and learning rate schedule.
        manual_fp16: Whether layer norm uses the larger epsilon of NVIDIA's --manual_fp16. This
            argument does not set the dtype.
    """

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, mask = params["context"], features["input_mask"]
        # NVIDIA's loss includes padding, so it cannot be skipped.
        encoder = Encoder.for_batch(config, context.compute, mask, not head.is_nvidias, manual_fp16)
        layout, logits = encoder.layout, tag_logits(features, encoder, head)
        logits = tf.reshape(layout.to_grid(logits), [-1, layout.length, len(head.rows)])
        targets = features["label_ids"][:, : layout.length]
        weights = tf.cast(tf.not_equal(targets, IGNORED), tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=tf.maximum(targets, 0), logits=logits
        )
        loss = tf.math.divide_no_nan(tf.reduce_sum(losses * weights), tf.reduce_sum(weights))
        if mode == estimator.ModeKeys.TRAIN:
            return training_spec(context, optimization, loss, mask)
        predictions = {
            "tag_ids": tf.argmax(tf.gather(logits, head.tag_rows, axis=2), -1),
            "starts_word": features["starts_word"][:, : layout.length],
        }
        if mode == estimator.ModeKeys.PREDICT:
            return estimator.EstimatorSpec(mode, predictions)
        found = {"eval_loss": metrics.mean(losses, weights)}
        return estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=found)

    return model_fn
