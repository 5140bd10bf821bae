"""Beam search. Its tensors are [batch, beam, ...], and the cell sees [batch * beam, ...]."""

from typing import Any, NamedTuple

import numpy as np

from harness.compat import Tensor, tf
from harness.legacy.contrib.seq2seq import helpers
from harness.legacy.contrib.seq2seq.attention_wrapper import AttentionWrapperState
from harness.legacy.contrib.seq2seq.decoding import Decoder
from harness.nn.beams import ancestors, gather_tree, pick


class BeamSearchDecoderState(NamedTuple):
    """The beams between two steps."""

    cell_state: Any
    log_probs: Tensor
    finished: Tensor
    lengths: Tensor
    accumulated_attention_probs: Any


class BeamSearchDecoderOutput(NamedTuple):
    """What each beam took at a step, and the beam that it came from."""

    scores: Any
    predicted_ids: Any
    parent_ids: Any


class FinalBeamSearchDecoderOutput(NamedTuple):
    """The whole sequences, best beam first, and the steps that they were traced from."""

    predicted_ids: Tensor
    beam_search_decoder_output: BeamSearchDecoderOutput


def tile_batch(t: Any, multiplier: int, name: Any = None) -> Any:
    def tile(x: Tensor) -> Tensor:
        x = tf.convert_to_tensor(x)
        size, *rest = x.shape.as_list()
        tiled = tf.gather(x, tf.range(tf.shape(x)[0] * multiplier) // multiplier)
        return tf.ensure_shape(tiled, [size and size * multiplier, *rest])

    return tf.nest.map_structure(tile, t)


def _attention_of(cell_state: Any) -> Tensor:
    """The mean over all mechanisms."""
    parts = [cell_state] if isinstance(cell_state, AttentionWrapperState) else cell_state
    states = [x for x in parts if isinstance(x, AttentionWrapperState)]
    if not states:
        raise ValueError("coverage_penalty_weight needs a cell with an AttentionWrapper.")
    return tf.reduce_mean([tf.reduce_mean(tf.nest.flatten(x.alignments), 0) for x in states], 0)


class BeamSearchDecoder(Decoder):
    """A decoder that keeps the best `beam_width` sequences. Give it a tiled state and memory."""

    def __init__(
        self,
        cell: Any,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        initial_state: Any,
        beam_width: int,
        output_layer: Any = None,
        length_penalty_weight: Any = 0.0,
        coverage_penalty_weight: Any = 0.0,
        reorder_tensor_arrays: bool = True,
    ) -> None:
        self._cell, self._output_layer, self._beam_width = cell, output_layer, beam_width
        self._embedding_fn = helpers._embedder(embedding)
        self._end_token, self._batch_size = tf.to_int32(end_token), tf.size(start_tokens)
        self._length_penalty_weight = length_penalty_weight
        self._coverage_penalty_weight = coverage_penalty_weight
        self._covers = tf.get_static_value(tf.convert_to_tensor(coverage_penalty_weight)) != 0
        self._reorder_tensor_arrays = reorder_tensor_arrays
        self._initial_cell_state = tf.nest.map_structure(self._split, initial_state)
        self._start_tokens = tf.tile(tf.to_int32(start_tokens)[:, None], [1, beam_width])

    batch_size = property(lambda self: self._batch_size)

    @property
    def tracks_own_finished(self) -> bool:
        return True

    @property
    def output_size(self) -> Any:
        return BeamSearchDecoderOutput(*[tf.TensorShape([self._beam_width])] * 3)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_cell_state)[0].dtype
        return BeamSearchDecoderOutput(dtype, tf.int32, tf.int32)

    def _regrouped(self, x: Any, axes: int, leading: list[Any]) -> Any:
        if isinstance(x, tf.TensorArray) or x.shape.rank < axes:
            return x
        result = tf.reshape(x, tf.concat([leading, tf.shape(x)[axes:]], 0))
        known = [tf.get_static_value(tf.convert_to_tensor(size)) for size in leading]
        result.set_shape(tf.TensorShape(known).concatenate(x.shape[axes:]))
        return result

    def _split(self, x: Any) -> Any:
        return self._regrouped(x, 1, [self._batch_size, self._beam_width])

    def _merge(self, x: Any) -> Any:
        return self._regrouped(x, 2, [self._batch_size * self._beam_width])

    def initialize(self, name: Any = None) -> Any:
        # All beams begin alike, so only the first may go on.
        finished = tf.zeros_like(self._start_tokens) + tf.range(self._beam_width) > 0
        log_probs = tf.cast(tf.where_v2(finished, -np.inf, 0.0), self.output_dtype.scores)
        cell_state, lengths = self._initial_cell_state, tf.zeros_like(finished, tf.int64)
        covered = tf.zeros_like(_attention_of(cell_state)) if self._covers else ()
        state = BeamSearchDecoderState(cell_state, log_probs, finished, lengths, covered)
        return finished, self._embedding_fn(self._start_tokens), state

    def step(self, time: Tensor, inputs: Any, state: Any, name: Any = None) -> Any:
        each = tf.nest.map_structure
        stepped = self._cell(each(self._merge, inputs), each(self._merge, state.cell_state))
        logits, cell_state = each(self._split, stepped)
        logits = logits if self._output_layer is None else self._output_layer(logits)
        words, dtype = tf.shape(logits)[-1], logits.dtype
        is_end, has_ended = tf.equal(tf.range(words), self._end_token), state.finished[..., None]
        only_end = tf.where_v2(is_end, tf.zeros([], dtype), dtype.min)
        totals = state.log_probs[..., None] + tf.where_v2(
            has_ended, only_end, tf.nn.log_softmax(logits)
        )
        lengths = state.lengths[..., None] + tf.to_int64(~is_end & ~has_ended)
        weight = tf.cast(self._length_penalty_weight, dtype)
        scores, covered = totals / ((5 + tf.cast(lengths, dtype)) / 6) ** weight, ()
        if self._covers:
            attended = _attention_of(cell_state) * tf.cast(~has_ended, dtype)
            covered = state.accumulated_attention_probs + attended
            scores += self._coverage_penalty(covered) * tf.cast(has_ended, dtype)

        def flat(x: Tensor) -> Tensor:
            return tf.reshape(x, [self._batch_size, -1])

        scores, chosen = tf.nn.top_k(flat(scores), self._beam_width)
        ids, parents = chosen % words, chosen // words

        def inherit(x: Any) -> Any:
            is_per_beam = not isinstance(x, tf.TensorArray) and x.shape.rank >= 2
            return tf.ensure_shape(pick(x, parents), x.shape) if is_per_beam else x

        had_ended = inherit(state.finished)
        state = BeamSearchDecoderState(
            each(inherit, cell_state),
            tf.ensure_shape(pick(flat(totals), chosen), state.log_probs.shape),
            had_ended | tf.equal(ids, self._end_token),
            inherit(state.lengths) + tf.to_int64(~had_ended),
            each(inherit, covered),
        )
        outputs = BeamSearchDecoderOutput(scores, ids, parents)
        return outputs, state, self._embedding_fn(ids), state.finished

    def _coverage_penalty(self, covered: Tensor) -> Tensor:
        """Padding gets no attention, and is not penalised."""
        shares = tf.where(tf.equal(covered, 0), tf.ones_like(covered), tf.minimum(covered, 1))
        return self._coverage_penalty_weight * tf.reduce_sum(tf.log(shares), 2, keepdims=True)

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Tensor) -> Any:
        lengths = tf.to_int32(tf.reduce_max(final_state.lengths, 1))

        def traced(x: Any) -> Any:
            """An array of steps, such as the alignment history, becomes a tensor in beam order."""
            if not isinstance(x, tf.TensorArray):
                return x
            steps, places = x.stack(), ancestors(outputs.parent_ids, lengths)
            is_real = tf.range(tf.shape(places)[0])[:, None, None] < tf.to_int32(
                final_state.lengths
            )
            places = tf.where_v2(is_real, places, tf.range(self._beam_width))
            by_beam = tf.reshape(steps, tf.concat([tf.shape(places), [-1]], 0))
            return tf.reshape(tf.gather(by_beam, places, axis=2, batch_dims=2), tf.shape(steps))

        if self._reorder_tensor_arrays:
            cell_state = tf.nest.map_structure(traced, final_state.cell_state)
            final_state = final_state._replace(cell_state=cell_state)
        ids = gather_tree(outputs.predicted_ids, outputs.parent_ids, lengths, self._end_token)
        return FinalBeamSearchDecoderOutput(ids, outputs), final_state
