"""The masked-LM and next-sentence heads, and their `model_fn`."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, estimator, tf
from harness.models.bert.config import AlbertConfig, BertConfig
from harness.models.bert.dialects import Optimization
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import Layers
from harness.models.bert.layout import PackedLayout
from harness.models.bert.recipe import training_spec
from harness.nn import metrics
from harness.nn.packing import Packing, outside_xla
from harness.spec import ModelFn

_PREDICTION_COUNTS = 8


def model_fn_builder(config: BertConfig, optimization: Optimization, manual_fp16: bool) -> ModelFn:
    """Returns the `model_fn` that trains and evaluates the masked-LM and next-sentence tasks.

    Args:
        config: The encoder's architecture.
        optimization: The optimizer and learning rate schedule.
        manual_fp16: Whether layer norm uses the larger epsilon of NVIDIA's --manual_fp16. This
            argument does not set the dtype.
    """
    pair_task = "sentence_order" if isinstance(config, AlbertConfig) else "next_sentence"

    def model_fn(features: Mapping[str, Tensor], labels: None, mode: str, params: Any) -> Any:
        context = params["context"]
        words, sentences = _forward(features, Layers(config, context.compute), manual_fp16)
        mlm_loss = tf.reduce_sum(words.losses * words.weights) / (
            tf.reduce_sum(words.weights) + 1e-5
        )
        nsp_loss = tf.reduce_mean(sentences.losses)
        loss = mlm_loss + nsp_loss

        if mode == estimator.ModeKeys.TRAIN:
            logged = {"mlm_loss": mlm_loss, "nsp_loss": nsp_loss}
            return training_spec(context, optimization, loss, features["input_mask"], **logged)
        scores = {**words.metrics("masked_lm"), **sentences.metrics(pair_task)}
        return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=scores)

    return model_fn


class _Classification:
    """The cross-entropy losses and evaluation metrics of one pretraining task."""

    def __init__(self, logits: Tensor, labels: Tensor, weights: Tensor = 1.0) -> None:
        self._logits, self._labels, self.weights = logits, labels, weights
        self.losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)

    def metrics(self, name: str) -> dict[str, Any]:
        right = tf.equal(tf.argmax(self._logits, -1, output_type=tf.int32), self._labels)
        return {
            f"{name}_accuracy": metrics.mean(right, self.weights),
            f"{name}_loss": metrics.mean(self.losses, self.weights),
        }


def _forward(
    features: Mapping[str, Tensor], layers: Layers, manual_fp16: bool
) -> tuple[_Classification, _Classification]:
    compute, size = layers.compute, layers.config.hidden_size
    with outside_xla():
        used = tf.not_equal(features["masked_lm_weights"], 0.0)
        # The heads read [CLS] and the masked positions, so the last layer computes no others.
        wanted = tf.pad(tf.where_v2(used, features["masked_lm_positions"], 0), [[0, 0], [1, 0]])
    encoder = Encoder(layers, PackedLayout(features["input_mask"], wanted, compute), manual_fp16)
    outputs = tf.reshape(encoder.encode(features, wanted), [-1, wanted.shape[1], size])

    sizes = 1 if compute.whole_graph_compiled else _PREDICTION_COUNTS
    slots = Packing(tf.reshape(used, [-1]), tf.size(used), sizes)
    masked = slots.pack(tf.reshape(outputs[:, 1:], [-1, size]))
    ids, weights = (
        tf.gather(tf.reshape(features[name], [-1]), slots.rows)
        for name in ("masked_lm_ids", "masked_lm_weights")
    )
    pair_logits = sentence_logits(encoder.pool(outputs[:, 0]), layers)
    return (
        _Classification(word_logits(masked, encoder), ids, weights),
        _Classification(pair_logits, features["next_sentence_labels"][:, 0]),
    )


def word_logits(x: Tensor, encoder: Encoder) -> Tensor:
    """Returns the masked-LM logits [rows, vocabulary size] for hidden states `x` [rows, hidden].

    The head uses the word embeddings of `encoder` as its output matrix.
    """
    scope, layers, config = "cls/predictions", encoder.layers, encoder.layers.config
    x = layers.activated(x, f"{scope}/transform/dense", config.embedding_width)
    x = layers.norm(x, f"{scope}/transform")
    logits = layers.multiply(x, encoder.word_table, transpose_b=True)
    return tf.nn.bias_add(logits, layers.vector(f"{scope}/output_bias", config.vocab_size))


def sentence_logits(pooled: Tensor, layers: Layers) -> Tensor:
    """Returns the next-sentence logits [batch, 2] for the pooled output.

    In ALBERT they predict the sentence order.
    """
    return layers.scores(pooled, "cls/seq_relationship/", 2)
