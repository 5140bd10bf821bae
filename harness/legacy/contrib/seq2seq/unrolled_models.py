"""The whole encoder-decoders of `legacy_seq2seq`."""

import copy
from collections.abc import Callable
from typing import Any

from harness.compat import tf
from harness.legacy.contrib.rnn.wrappers import EmbeddingWrapper, OutputProjectionWrapper
from harness.legacy.contrib.seq2seq import unrolled_decoders as decoders
from harness.legacy.contrib.seq2seq.unrolled_decoders import Decoded, Steps


def basic_rnn_seq2seq(
    encoder_inputs: Steps,
    decoder_inputs: Steps,
    cell: Any,
    dtype: Any = tf.float32,
    scope: Any = None,
) -> Decoded:
    with tf.variable_scope(scope or "basic_rnn_seq2seq"):
        _, state = tf.nn.static_rnn(copy.deepcopy(cell), encoder_inputs, dtype=dtype)
        return decoders.rnn_decoder(decoder_inputs, state, cell)


def tied_rnn_seq2seq(
    encoder_inputs: Steps,
    decoder_inputs: Steps,
    cell: Any,
    loop_function: Any = None,
    dtype: Any = tf.float32,
    scope: Any = None,
) -> Decoded:
    with tf.variable_scope("combined_tied_rnn_seq2seq"):
        scope = scope or "tied_rnn_seq2seq"
        _, state = tf.nn.static_rnn(cell, encoder_inputs, dtype=dtype, scope=scope)
        tf.get_variable_scope().reuse_variables()
        return decoders.rnn_decoder(decoder_inputs, state, cell, loop_function, scope)


def embedding_rnn_seq2seq(
    encoder_inputs: Steps,
    decoder_inputs: Steps,
    cell: Any,
    num_encoder_symbols: int,
    num_decoder_symbols: int,
    embedding_size: int,
    output_projection: Any = None,
    feed_previous: Any = False,
    dtype: Any = None,
    scope: Any = None,
) -> Decoded:
    def decode(feeds_back: bool, updates: bool) -> Decoded:
        sizes = (num_decoder_symbols, embedding_size)
        return decoders.embedding_rnn_decoder(
            decoder_inputs, state, cell, *sizes, output_projection, feeds_back, updates
        )

    with tf.variable_scope(scope or "embedding_rnn_seq2seq", dtype=dtype):
        _, state = _encode(cell, encoder_inputs, num_encoder_symbols, embedding_size)
        cell = cell if output_projection else OutputProjectionWrapper(cell, num_decoder_symbols)
        return _fed_or_not(decode, feed_previous)


def embedding_attention_seq2seq(
    encoder_inputs: Steps,
    decoder_inputs: Steps,
    cell: Any,
    num_encoder_symbols: int,
    num_decoder_symbols: int,
    embedding_size: int,
    num_heads: int = 1,
    output_projection: Any = None,
    feed_previous: Any = False,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    def decode(feeds_back: bool, updates: bool) -> Decoded:
        return decoders.embedding_attention_decoder(
            *(decoder_inputs, state, tf.stack(outputs, 1), cell, num_decoder_symbols),
            *(embedding_size, num_heads, None, output_projection, feeds_back, updates),
            initial_state_attention=initial_state_attention,
        )

    with tf.variable_scope(scope or "embedding_attention_seq2seq", dtype=dtype):
        outputs, state = _encode(cell, encoder_inputs, num_encoder_symbols, embedding_size)
        cell = cell if output_projection else OutputProjectionWrapper(cell, num_decoder_symbols)
        return _fed_or_not(decode, feed_previous)


def _encode(cell: Any, ids: Steps, symbols: int, size: int) -> Any:
    own = EmbeddingWrapper(copy.deepcopy(cell), symbols, size)
    return tf.nn.static_rnn(own, ids, dtype=tf.get_variable_scope().dtype)


def _fed_or_not(decode: Callable[[bool, bool], Decoded], feed_previous: Any) -> Decoded:
    """`feed_previous` may be a tensor. Then the fed-back embeddings get no gradient."""
    if isinstance(feed_previous, bool):
        return decode(feed_previous, True)

    def branch(feeds_back: bool) -> Decoded:
        with tf.variable_scope(tf.get_variable_scope(), reuse=None if feeds_back else True):
            return decode(feeds_back, False)

    outputs, state = tf.cond(
        feed_previous, lambda: branch(True), lambda: branch(False), strict=True
    )
    return outputs, state
