"""Traces the beams of a beam search back from their ends, as TF1's GatherTree op did."""

from typing import Any

from harness.compat import Tensor, tf


def pick(x: Tensor, beams: Tensor) -> Tensor:
    """Returns `x[b, beams[b, k]]` for each example b and beam k of a beam search.

    `x` is [batch, beams, ...], and the indices `beams` are [batch, beams].
    """
    return tf.gather(x, beams, axis=1, batch_dims=1)


def ancestors(parent_ids: Tensor, lengths: Tensor) -> Tensor:
    """Returns the index that each final beam of a beam search had at each step.

    Args:
        parent_ids: [steps, batch, beams], like the result. For each beam at each step, the beam of
            the step before that it continues.
        lengths: [batch]. The number of steps that each example took. From its last step on, each
            beam has its own index.
    """
    steps, batch, beams = tf.unstack(tf.shape(parent_ids))
    own = tf.tile(tf.range(beams)[None], [batch, 1])

    def go_back(places: Tensor, now: Any) -> Tensor:
        return tf.ensure_shape(tf.where(now[1] < lengths, pick(now[0], places), own), own.shape)

    earlier = tf.scan(go_back, (parent_ids, tf.range(steps)), own, reverse=True)
    return tf.concat([earlier[1:], own[None]], 0)


def gather_tree(
    step_ids: Tensor,
    parent_ids: Tensor,
    max_sequence_lengths: Any,
    end_token: Any,
    name: Any = None,
) -> Tensor:
    """Returns each final beam's tokens as [steps, batch, beams], like TF1's `gather_tree`.

    Everything after a beam's first `end_token` is filled with that token.
    """
    step_ids, lengths = tf.convert_to_tensor(step_ids), tf.to_int32(max_sequence_lengths)
    ids = tf.gather(step_ids, ancestors(parent_ids, lengths), axis=2, batch_dims=2)
    is_beyond = tf.range(tf.shape(ids)[0])[:, None, None] >= lengths[:, None]
    has_ended = tf.cumsum(tf.to_int32(tf.equal(ids, end_token))) > 0
    ids = tf.where_v2(is_beyond | has_ended, tf.cast(end_token, ids.dtype), ids)
    return tf.ensure_shape(ids, step_ids.shape, name)
