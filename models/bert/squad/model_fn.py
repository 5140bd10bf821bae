"""The head that points at an answer's two ends, and its `model_fn`."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import Optimization
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import HEAD_SPREAD, MASKED_SCORE, Layers
from harness.models.bert.layout import PackedLayout, PaddedLayout, first_positions
from harness.models.bert.recipe import recipe
from harness.spec import ModelFn

ENDS = ("start", "end")


def end_logits(
    rows: Tensor, mask: Tensor, layout: PaddedLayout, layers: Layers, skip_padding: bool
) -> dict[str, Tensor]:
    """Each is [batch, max length]."""
    scores = layout.to_grid(layers.scores(rows, "cls/squad/", len(ENDS), HEAD_SPREAD))
    scores = tf.reshape(scores, [-1, layout.length, len(ENDS)])
    if isinstance(layout, PackedLayout):
        scores = tf.pad(scores, [[0, 0], [0, mask.shape[1] - layout.length], [0, 0]])
    if skip_padding:
        real = tf.cast(mask, tf.float32)[:, :, None]
        scores = scores * real + (1 - real) * MASKED_SCORE
    return {f"{end}_logits": scores[:, :, number] for number, end in enumerate(ENDS)}


def model_fn_builder(
    config: BertConfig, optimization: Optimization, skip_padding: bool, manual_fp16: bool
) -> ModelFn:
    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context, mask = params["context"], features["input_mask"]
        layers = Layers(config, context.compute)
        layout = (
            PackedLayout(mask, first_positions(mask), context.compute)
            if skip_padding
            else PaddedLayout(mask)
        )
        encoder = Encoder(layers, layout, manual_fp16)
        rows = encoder.encode(features)
        encoder.pool(rows)  # Nothing reads the pooler, but the originals' checkpoints have it.
        logits = end_logits(rows, mask, layout, layers, skip_padding)
        if mode != estimator.ModeKeys.TRAIN:
            predictions = {"unique_ids": features["unique_ids"][:, 0], **logits}
            return estimator.EstimatorSpec(estimator.ModeKeys.PREDICT, predictions)
        losses = [
            tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels=features[f"{end}_positions"][:, 0], logits=logits[f"{end}_logits"]
            )
            for end in ENDS
        ]
        loss, totals = tf.reduce_mean(losses), {"tokens": tf.reduce_sum(mask)}
        train_op = context.train_op.minimize(loss, recipe(optimization), totals=totals)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn
