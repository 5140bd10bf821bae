"""The decoders and losses of `legacy_seq2seq`, which take a list with a tensor for each step."""

from collections.abc import Callable, Sequence
from typing import Any

from harness.compat import Tensor, tf
from harness.legacy.contrib.rnn.base import _linear, width

Steps = Sequence[Tensor]
Decoded = tuple[list[Tensor], Any]


def _extract_argmax_and_embed(
    embedding: Any, output_projection: Any = None, update_embedding: bool = True
) -> Callable[[Tensor, int], Tensor]:
    def embed(previous: Tensor, _: int) -> Tensor:
        logits = tf.nn.xw_plus_b(previous, *output_projection) if output_projection else previous
        embedded = tf.nn.embedding_lookup(embedding, tf.argmax(logits, 1))
        return embedded if update_embedding else tf.stop_gradient(embedded)

    return embed


def _unroll(step: Any, inputs: Steps, state: Any, loop_function: Any) -> Decoded:
    outputs: list[Tensor] = []
    for number, x in enumerate(inputs):
        if number:
            tf.get_variable_scope().reuse_variables()
        if number and loop_function:
            with tf.variable_scope("loop_function"):
                x = loop_function(outputs[-1], number)
        output, state = step(x, state)
        outputs.append(output)
    return outputs, state


def rnn_decoder(
    decoder_inputs: Steps,
    initial_state: Any,
    cell: Any,
    loop_function: Any = None,
    scope: Any = None,
) -> Decoded:
    with tf.variable_scope(scope or "rnn_decoder"):
        return _unroll(cell, decoder_inputs, initial_state, loop_function)


def attention_decoder(
    decoder_inputs: Steps,
    initial_state: Any,
    attention_states: Tensor,
    cell: Any,
    output_size: int | None = None,
    num_heads: int = 1,
    loop_function: Any = None,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    size, memory = width(attention_states), attention_states

    def read(state: Any, reuse: Any) -> list[Tensor]:
        found = []
        for number, (keys, vector) in enumerate(heads):
            with tf.variable_scope(f"Attention_{number}", reuse=reuse):
                query = _linear(state, size, True)[:, None]
            weights = tf.nn.softmax(tf.reduce_sum(vector * tf.tanh(keys + query), 2))
            found.append(tf.reduce_sum(weights[..., None] * memory, 1))
        return found

    def step(x: Tensor, state: Any) -> Any:
        output, state = cell(_linear([x, *contexts], width(x), True), state)
        contexts[:] = read(state, initial_state_attention or None)
        with tf.variable_scope("AttnOutputProjection"):
            return _linear([output, *contexts], output_size or cell.output_size, True), state

    with tf.variable_scope(scope or "attention_decoder", dtype=dtype):
        heads = [
            (
                tf.tensordot(memory, tf.get_variable(f"AttnW_{n}", [1, 1, size, size])[0, 0], 1),
                tf.get_variable(f"AttnV_{n}", [size]),
            )
            for n in range(num_heads)
        ]
        nothing = [tf.zeros_like(memory[:, 0])] * num_heads
        contexts = read(initial_state, None) if initial_state_attention else nothing
        return _unroll(step, decoder_inputs, initial_state, loop_function)


def _embedded(ids: Steps, shape: Any, feeds_back: bool, *feedback: Any) -> tuple[Steps, Any]:
    """The embedded steps, and the loop function."""
    table = tf.get_variable("embedding", shape)
    loop_function = _extract_argmax_and_embed(table, *feedback) if feeds_back else None
    return [tf.nn.embedding_lookup(table, step) for step in ids], loop_function


def embedding_rnn_decoder(
    decoder_inputs: Steps,
    initial_state: Any,
    cell: Any,
    num_symbols: int,
    embedding_size: int,
    output_projection: Any = None,
    feed_previous: bool = False,
    update_embedding_for_previous: bool = True,
    scope: Any = None,
) -> Decoded:
    with tf.variable_scope(scope or "embedding_rnn_decoder"):
        feedback = (feed_previous, output_projection, update_embedding_for_previous)
        inputs, loop = _embedded(decoder_inputs, [num_symbols, embedding_size], *feedback)
        return rnn_decoder(inputs, initial_state, cell, loop)


def embedding_attention_decoder(
    decoder_inputs: Steps,
    initial_state: Any,
    attention_states: Tensor,
    cell: Any,
    num_symbols: int,
    embedding_size: int,
    num_heads: int = 1,
    output_size: int | None = None,
    output_projection: Any = None,
    feed_previous: bool = False,
    update_embedding_for_previous: bool = True,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    with tf.variable_scope(scope or "embedding_attention_decoder", dtype=dtype):
        feedback = (feed_previous, output_projection, update_embedding_for_previous)
        inputs, loop = _embedded(decoder_inputs, [num_symbols, embedding_size], *feedback)
        return attention_decoder(
            *(inputs, initial_state, attention_states, cell, output_size, num_heads, loop),
            initial_state_attention=initial_state_attention,
        )


def sequence_loss_by_example(
    logits: Steps,
    targets: Steps,
    weights: Steps,
    average_across_timesteps: bool = True,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> Tensor:
    def usual(labels: Tensor, logits: Tensor) -> Tensor:
        flat = tf.reshape(labels, [-1])
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=flat, logits=logits)

    with tf.name_scope(name, "sequence_loss_by_example"):
        loss_of, steps = softmax_loss_function or usual, zip(logits, targets, weights, strict=True)
        total = tf.add_n([loss_of(labels=y, logits=x) * weight for x, y, weight in steps])
        return total / (tf.add_n(list(weights)) + 1e-12) if average_across_timesteps else total


def sequence_loss(
    logits: Steps,
    targets: Steps,
    weights: Steps,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> Tensor:
    with tf.name_scope(name, "sequence_loss"):
        options = (average_across_timesteps, softmax_loss_function)
        total = tf.reduce_sum(sequence_loss_by_example(logits, targets, weights, *options))
        batch = tf.cast(tf.shape(targets[0])[0], total.dtype)
        return total / batch if average_across_batch else total


def model_with_buckets(
    encoder_inputs: Steps,
    decoder_inputs: Steps,
    targets: Steps,
    weights: Steps,
    buckets: Sequence[tuple[int, int]],
    seq2seq: Any,
    softmax_loss_function: Any = None,
    per_example_loss: bool = False,
    name: str | None = None,
) -> tuple[list[Any], list[Tensor]]:
    """One copy of the model for each pair of lengths, all with the same variables."""
    if len(encoder_inputs) < buckets[-1][0] or min(len(targets), len(weights)) < buckets[-1][1]:
        raise ValueError(f"The last bucket is {buckets[-1]}. Give at least that many steps.")
    loss_of: Any = sequence_loss_by_example if per_example_loss else sequence_loss
    outputs, losses = [], []
    with tf.name_scope(name, "model_with_buckets"):
        for number, (source, target) in enumerate(buckets):
            with tf.variable_scope(tf.get_variable_scope(), reuse=True if number else None):
                outputs.append(seq2seq(encoder_inputs[:source], decoder_inputs[:target])[0])
                steps = (outputs[-1], targets[:target], weights[:target])
                losses.append(loss_of(*steps, softmax_loss_function=softmax_loss_function))
    return outputs, losses
