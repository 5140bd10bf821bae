"""The embeddings, Transformer layers and pooler of BERT and ALBERT."""

from collections.abc import Mapping

from harness.compat import Tensor, tf
from harness.models.bert.config import BertConfig, Block
from harness.models.bert.layers import Layers
from harness.models.bert.layout import PackedLayout, PaddedLayout, first_positions
from harness.nn.compute import Compute

_MANUAL_FP16_NORM_EPSILON = 1e-4


class Encoder:
    """Builds the BERT or ALBERT network that maps token ids to hidden states.

    Args:
        layers: Creates the variables and applies each layer.
        layout: Decides which token positions become rows of the [rows, hidden] activations.
        manual_fp16: Whether to use the larger layer norm epsilon of NVIDIA's --manual_fp16.
    """

    def __init__(self, layers: Layers, layout: PaddedLayout, manual_fp16: bool = False) -> None:
        self.layers, self.layout = layers, layout
        self._config = config = layers.config
        self._epsilon = _MANUAL_FP16_NORM_EPSILON if manual_fp16 else config.norm_epsilon
        self.word_table = layers.matrix(
            "bert/embeddings/word_embeddings", config.vocab_size, config.embedding_width
        )

    @classmethod
    def for_batch(
        cls,
        config: BertConfig,
        compute: Compute,
        mask: Tensor,
        skips_padding: bool,
        manual_fp16: bool = False,
    ) -> "Encoder":
        """Returns an encoder for one batch. Call its `encode` to build the forward pass.

        Args:
            config: The model's architecture.
            compute: The precision, kernel fusion and training mode to build for.
            mask: The batch's `input_mask`, [batch, length].
            skips_padding: Whether to leave padded positions out of the computation, which is
                faster.
            manual_fp16: Whether to use the larger layer norm epsilon of NVIDIA's --manual_fp16. It
                does not set the dtype.
        """
        layout = (
            PackedLayout(mask, first_positions(mask), compute)
            if skips_padding
            else PaddedLayout(mask)
        )
        return cls(Layers(config, compute), layout, manual_fp16)

    def encode(self, features: Mapping[str, Tensor], wanted: Tensor | None = None) -> Tensor:
        """Builds the forward pass, and returns the last layer's output as float32 [rows, hidden].

        Args:
            features: `input_ids` and `segment_ids`, each [batch, length].
            wanted: [batch, count] token positions. If given, the last layer computes only those,
                and the result has batch * count rows. Otherwise it has a row for each token of the
                batch, where `self.layout` decides whether padding is included.
        """
        x = self._first_rows(features)
        *blocks, last = self._config.blocks()
        for block in blocks:
            x = self._layer(x, block, None)
        return tf.cast(self._layer(x, last, wanted), tf.float32)

    def every_layer(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        """Builds the forward pass, and returns the output of each Transformer layer, in order.

        `features` holds `input_ids` and `segment_ids`. Each output is [rows, hidden], with the
        tokens of the whole batch as rows.
        """
        found = [self._first_rows(features)]
        for block in self._config.blocks():
            found.append(self._layer(found[-1], block, None))
        return found[1:]

    def pool(self, first_tokens: Tensor) -> Tensor:
        """Applies BERT's pooler, a dense layer with tanh, to the hidden states of [CLS]."""
        size = self._config.hidden_size
        return tf.tanh(self.layers.dense(first_tokens, "bert/pooler/dense", units=size))

    def _first_rows(self, features: Mapping[str, Tensor]) -> Tensor:
        x = tf.cast(self._embed(features), self.layers.dtype)
        if (size := self._config.hidden_size) != self._config.embedding_width:
            x = self.layers.dense(x, "bert/encoder/embedding_hidden_mapping_in", units=size)
        return x

    def _embed(self, features: Mapping[str, Tensor]) -> Tensor:
        config, layers, layout = self._config, self.layers, self.layout
        scope, size, ids = "bert/embeddings", config.embedding_width, features["input_ids"]
        types = layers.matrix(f"{scope}/token_type_embeddings", config.type_vocab_size, size)
        places = layers.matrix(f"{scope}/position_embeddings", config.max_position_embeddings, size)
        x = layout.lookup(self.word_table, layout.rows_of(ids))
        x += layout.lookup(types, layout.rows_of(features["segment_ids"]))
        x += layout.lookup(places, layout.rows_of(tf.zeros_like(ids) + tf.range(ids.shape[1])))
        return layers.norm(x, scope, config.hidden_dropout_prob)

    def _layer(self, x: Tensor, block: Block, wanted: Tensor | None) -> Tensor:
        layers, layout, size = self.layers, self.layout, self._config.hidden_size
        names = [f"{block.attention}/self/{part}" for part in ("query", "key", "value")]
        if wanted is None:
            grid = layout.to_grid(layers.dense(x, *names, units=size))
            query, key, value = self._split_heads(grid, layout.length, parts=3)
        else:
            grid = layout.to_grid(layers.dense(x, *names[1:], units=size))
            key, value = self._split_heads(grid, layout.length, parts=2)
            x = layout.at(x, wanted)
            grid = layers.dense(x, names[0], units=size)
            (query,) = self._split_heads(grid, wanted.shape[1], parts=1)
        heads = layers.attend(query, key, value, layout.mask)
        context = tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [-1, size])
        if wanted is None:
            context = layout.from_grid(context)

        dense = f"{block.attention}/output/dense"
        x = layers.residual(context, x, dense, block.attention_norm, self._epsilon)
        inner = layers.activated(x, block.intermediate, self._config.intermediate_size)
        return layers.residual(inner, x, block.output, block.output_norm, self._epsilon)

    def _split_heads(self, grid: Tensor, length: Tensor, parts: int) -> list[Tensor]:
        """Splits fused query, key or value projections into `parts` tensors for attention.

        `grid` is [batch * length, parts * hidden]. Each result is
        [batch, heads, length, head size].
        """
        heads = self._config.num_attention_heads
        split = tf.reshape(grid, [-1, length, parts, heads, self._config.hidden_size // heads])
        return list(tf.unstack(tf.transpose(split, [2, 0, 3, 1, 4]), parts))
