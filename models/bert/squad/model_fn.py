"""The SQuAD head, which predicts an answer's start and end positions, and its `model_fn`."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import Optimization
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import HEAD_STDDEV, MASKED_SCORE
from harness.models.bert.layout import PackedLayout
from harness.models.bert.recipe import training_spec
from harness.spec import ModelFn

_BOUNDARIES = ("start", "end")


def span_logits(
    rows: Tensor, mask: Tensor, encoder: Encoder, skip_padding: bool
) -> dict[str, Tensor]:
    """Applies the SQuAD output layer, and returns a dict of `start_logits` and `end_logits`.

    Each is [batch, max length].

    Args:
        rows: The result of `encoder.encode`, with one row of hidden states per token.
        mask: The batch's `input_mask`, with 0 for padding.
        encoder: The encoder that computed `rows`.
        skip_padding: Whether padded positions get a very low logit, so that no answer is there.
    """
    layers, layout = encoder.layers, encoder.layout
    scores = layout.to_grid(layers.scores(rows, "cls/squad/", len(_BOUNDARIES), HEAD_STDDEV))
    scores = tf.reshape(scores, [-1, layout.length, len(_BOUNDARIES)])
    if isinstance(layout, PackedLayout):
        scores = tf.pad(scores, [[0, 0], [0, mask.shape[1] - layout.length], [0, 0]])
    if skip_padding:
        real = tf.cast(mask, tf.float32)[:, :, None]
        scores = scores * real + (1 - real) * MASKED_SCORE
    return {f"{end}_logits": scores[:, :, number] for number, end in enumerate(_BOUNDARIES)}


def model_fn_builder(
    config: BertConfig, optimization: Optimization, skip_padding: bool, manual_fp16: bool
) -> ModelFn:
    """Returns the `model_fn` that trains a SQuAD model, or predicts its start and end logits.

    Args:
        config: The encoder's architecture.
        optimization: The optimizer and learning rate schedule.
        skip_padding: Whether padded positions are left out of the computation and of the softmax.
        manual_fp16: Whether layer norm uses the larger epsilon of NVIDIA's --manual_fp16. This
            argument does not set the dtype.
    """

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, mask = params["context"], features["input_mask"]
        encoder = Encoder.for_batch(config, context.compute, mask, skip_padding, manual_fp16)
        rows = encoder.encode(features)
        # The pooler is unused, but the originals' checkpoints have its variables.
        encoder.pool(rows)
        logits = span_logits(rows, mask, encoder, skip_padding)
        if mode != estimator.ModeKeys.TRAIN:
            predictions = {"unique_ids": features["unique_ids"][:, 0], **logits}
            return estimator.EstimatorSpec(estimator.ModeKeys.PREDICT, predictions)
        losses = [
            tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels=features[f"{end}_positions"][:, 0], logits=logits[f"{end}_logits"]
            )
            for end in _BOUNDARIES
        ]
        return training_spec(context, optimization, tf.reduce_mean(losses), mask)

    return model_fn
