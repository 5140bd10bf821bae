"""`tf.contrib.crf`: a linear-chain conditional random field. Scores are [batch, time, tags]."""

from typing import Any

import numpy as np

from harness.compat import Tensor, tf


def crf_unary_score(tag_indices: Tensor, sequence_lengths: Tensor, inputs: Tensor) -> Tensor:
    return _sum_within(tf.gather(inputs, tag_indices, axis=2, batch_dims=2), sequence_lengths)


def crf_binary_score(
    tag_indices: Tensor, sequence_lengths: Tensor, transition_params: Tensor
) -> Tensor:
    tags = tf.convert_to_tensor(tag_indices)
    moves = tags[:, :-1] * tf.shape(transition_params, out_type=tags.dtype)[0] + tags[:, 1:]
    scores = tf.gather(tf.reshape(transition_params, [-1]), moves)
    return _sum_within(scores, tf.convert_to_tensor(sequence_lengths) - 1)


def crf_sequence_score(
    inputs: Tensor, tag_indices: Tensor, sequence_lengths: Tensor, transition_params: Tensor
) -> Tensor:
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_multitag_sequence_score(
    inputs: Tensor, tag_bitmap: Tensor, sequence_lengths: Tensor, transition_params: Tensor
) -> Tensor:
    allowed = tf.where_v2(tag_bitmap, inputs, -np.inf)
    return crf_log_norm(allowed, sequence_lengths, transition_params)


def crf_log_norm(inputs: Tensor, sequence_lengths: Tensor, transition_params: Tensor) -> Tensor:
    def extend(alphas: Tensor, scores: Tensor) -> Tensor:
        return scores + tf.reduce_logsumexp(alphas[..., None] + transition_params, 1)

    total = tf.reduce_logsumexp(_forward(extend, inputs, sequence_lengths)[-1], 1)
    return tf.where(tf.greater(sequence_lengths, 0), total, tf.zeros_like(total))


def crf_log_likelihood(
    inputs: Tensor, tag_indices: Tensor, sequence_lengths: Tensor, transition_params: Any = None
) -> tuple[Tensor, Any]:
    if transition_params is None:
        transition_params = tf.get_variable("transitions", [int(inputs.shape[2])] * 2)
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params


def crf_decode(
    potentials: Tensor, transition_params: Tensor, sequence_length: Tensor
) -> tuple[Tensor, Tensor]:
    """The best tags, which are 0 beyond each length, and their score."""
    moves, lengths = tf.convert_to_tensor(transition_params), tf.to_int32(sequence_length)

    def extend(best: Tensor, scores: Tensor) -> Tensor:
        return scores + tf.reduce_max(best[..., None] + moves, 1)

    def go_back(following: Tensor, now: Any) -> Tensor:
        best, time = now
        onward = tf.gather(tf.transpose(moves), following)
        return tf.argmax(tf.where(time + 1 < lengths, best + onward, best), 1, output_type=tf.int32)

    best = _forward(extend, potentials, lengths)
    steps = tf.shape(best)[0]
    last = tf.argmax(best[-1], 1, output_type=tf.int32)
    tags = tf.transpose(tf.scan(go_back, (best, tf.range(steps)), last, reverse=True))
    tags *= tf.sequence_mask(tf.maximum(lengths, 1), steps, tf.int32)
    return tags, tf.reduce_max(best[-1], 1)


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[Any], Any]:
    """For one sequence, in NumPy."""
    best, sources = score[0], []
    for scores in score[1:]:
        paths = best[:, None] + transition_params
        best = (scores + paths.max(0)).astype(score.dtype)
        sources.append(paths.argmax(0).astype(np.int32))
    tags = [best.argmax()]
    for source in reversed(sources):
        tags.append(source[tags[-1]])
    return tags[::-1], best.max()


def _sum_within(scores: Tensor, lengths: Tensor) -> Tensor:
    return tf.reduce_sum(scores * tf.sequence_mask(lengths, tf.shape(scores)[1], scores.dtype), 1)


def _forward(extend: Any, inputs: Tensor, lengths: Tensor) -> Tensor:
    """The state after each step, time first. It stands still once a sequence has ended."""
    scores, lengths = tf.transpose(inputs, [1, 0, 2]), tf.to_int32(lengths)

    def step(state: Tensor, now: Any) -> Tensor:
        goes_on = (now[1] > 0) & (now[1] < lengths)
        return tf.ensure_shape(tf.where(goes_on, extend(state, now[0]), state), state.shape)

    return tf.scan(step, (scores, tf.range(tf.shape(scores)[0])), scores[0])
