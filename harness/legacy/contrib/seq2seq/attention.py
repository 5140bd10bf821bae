"""Attention mechanisms, which score a memory against a query.

Speech models subclass these and call their private parts, so those keep their names too.
"""

import functools
from typing import Any

import numpy as np

from harness.compat import Tensor, tf


class AttentionMechanism:
    """The base of all mechanisms."""


class _BaseAttentionMechanism(AttentionMechanism):
    def __init__(
        self,
        query_layer: Any,
        memory: Any,
        probability_fn: Any,
        memory_sequence_length: Any = None,
        memory_layer: Any = None,
        check_inner_dims_defined: bool = True,
        score_mask_value: Any = None,
        custom_key_value_fn: Any = None,
        name: str | None = None,
    ) -> None:
        self.query_layer, self.memory_layer, self.dtype = (
            query_layer,
            memory_layer,
            memory_layer.dtype,
        )
        values, lengths = tf.convert_to_tensor(memory), memory_sequence_length
        is_real = None if lengths is None else tf.sequence_mask(lengths, tf.shape(values)[1])
        if is_real is not None:
            values *= tf.cast(is_real, values.dtype)[(..., *[None] * (values.shape.rank - 2))]
        padding = tf.cast(-np.inf if score_mask_value is None else score_mask_value, self.dtype)

        def probabilities(score: Tensor, previous: Tensor) -> Tensor:
            masked = score if is_real is None else tf.where_v2(is_real, score, padding)
            return probability_fn(masked, previous)

        self._probability_fn, self._keys, self._values = probabilities, memory_layer(values), values
        if custom_key_value_fn:
            self._keys, self._values = custom_key_value_fn(self._keys, self._values)
        self._batch_size, self._alignments_size = (
            size or tf.shape(self._keys)[n] for n, size in enumerate(self._keys.shape.as_list()[:2])
        )

    keys = property(lambda self: self._keys)
    values = property(lambda self: self._values)
    batch_size = property(lambda self: self._batch_size)
    alignments_size = property(lambda self: self._alignments_size)
    state_size = property(lambda self: self._alignments_size)

    def initial_alignments(self, batch_size: Any, dtype: Any) -> Tensor:
        return tf.zeros([batch_size, self._alignments_size], dtype)

    def initial_state(self, batch_size: Any, dtype: Any) -> Tensor:
        return self.initial_alignments(batch_size, dtype)


def _dense(units: int, name: str, dtype: Any) -> Any:
    return tf.layers.Dense(units, name=name, use_bias=False, dtype=dtype or tf.float32)


def _luong_score(query: Tensor, keys: Tensor, scale: Any = None) -> Tensor:
    """`scale` is a switch, or the factor itself."""
    score = tf.matmul(query[:, None], keys, transpose_b=True)[:, 0]
    if scale is True:
        scale = tf.get_variable("attention_g", (), query.dtype, tf.ones_initializer())
    return score if scale is None or scale is False else scale * score


def _bahdanau_score(processed_query: Tensor, keys: Tensor, normalize: bool) -> Tensor:
    units, dtype = int(keys.shape[2]), keys.dtype
    vector, total = tf.get_variable("attention_v", [units], dtype), keys + processed_query[:, None]
    if normalize:
        gain = tf.get_variable("attention_g", (), dtype, tf.constant_initializer(units**-0.5))
        total += tf.get_variable("attention_b", [units], dtype, tf.zeros_initializer())
        vector = gain * vector * tf.rsqrt(tf.reduce_sum(tf.square(vector)))
    return tf.reduce_sum(vector * tf.tanh(total), 2)


class LuongAttention(_BaseAttentionMechanism):
    """Multiplicative attention."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "LuongAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            _dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
        )
        self._num_units, self._scale, self._name = num_units, bool(scale), name

    def __call__(self, query: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with tf.variable_scope(None, "luong_attention"):
            score = _luong_score(query, self._keys, self._scale)
        return (alignments := self._probability_fn(score, state)), alignments


class BahdanauAttention(_BaseAttentionMechanism):
    """Additive attention."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "BahdanauAttention",
    ) -> None:
        super().__init__(
            _dense(num_units, "query_layer", dtype),
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            _dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
        )
        self._num_units, self._normalize, self._name = num_units, normalize, name

    def __call__(self, query: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with tf.variable_scope(None, "bahdanau_attention"):
            score = _bahdanau_score(self.query_layer(query), self._keys, self._normalize)
        return (alignments := self._probability_fn(score, state)), alignments


def hardmax(logits: Tensor, name: str | None = None) -> Tensor:
    logits = tf.convert_to_tensor(logits)
    return tf.one_hot(tf.argmax(logits, -1), tf.shape(logits)[-1], dtype=logits.dtype, name=name)


def safe_cumprod(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    x = tf.convert_to_tensor(x)
    logarithms = tf.log(tf.clip_by_value(x, np.finfo(x.dtype.as_numpy_dtype).tiny, 1))
    return tf.exp(tf.cumsum(logarithms, *arguments, **options))


def monotonic_attention(p_choose_i: Tensor, previous_attention: Tensor, mode: str) -> Tensor:
    """The chance of stopping at each place, having set out from the previous one."""
    stop, before = map(tf.convert_to_tensor, (p_choose_i, previous_attention))
    if mode == "parallel":
        passed = safe_cumprod(1 - stop, axis=1, exclusive=True)
        return stop * passed * tf.cumsum(before / tf.clip_by_value(passed, 1e-10, 1.0), axis=1)
    if mode == "hard":
        stop *= tf.cumsum(before, axis=1)
        return stop * tf.cumprod(1 - stop, axis=1, exclusive=True)
    if mode != "recursive":
        raise ValueError(f"mode is {mode!r}. Give 'recursive', 'parallel' or 'hard'.")
    onward = tf.concat([tf.ones_like(stop[:, :1]), 1 - stop[:, :-1]], 1)
    columns = (tf.transpose(onward), tf.transpose(before))
    reached = tf.scan(lambda last, now: now[0] * last + now[1], columns, tf.zeros_like(stop[:, 0]))
    return stop * tf.transpose(reached)


def _monotonic(score: Tensor, previous: Tensor, noise: float, seed: Any, mode: str) -> Tensor:
    if noise > 0:
        score += noise * tf.random_normal(tf.shape(score), dtype=score.dtype, seed=seed)
    stop = tf.cast(score > 0, score.dtype) if mode == "hard" else tf.sigmoid(score)
    return monotonic_attention(stop, previous, mode)


class _BaseMonotonicAttentionMechanism(_BaseAttentionMechanism):
    _score_bias_init: float

    def initial_alignments(self, batch_size: Any, dtype: Any) -> Tensor:
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self._alignments_size, dtype=dtype)

    def _attend(self, score: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        start = tf.constant_initializer(self._score_bias_init)
        score += tf.get_variable("attention_score_bias", (), score.dtype, start)
        return (alignments := self._probability_fn(score, state)), alignments


class BahdanauMonotonicAttention(_BaseMonotonicAttentionMechanism):
    """Additive attention that only moves forward."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "BahdanauMonotonicAttention",
    ) -> None:
        super().__init__(
            _dense(num_units, "query_layer", dtype),
            memory,
            functools.partial(_monotonic, noise=sigmoid_noise, seed=sigmoid_noise_seed, mode=mode),
            memory_sequence_length,
            _dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
        )
        self._normalize, self._score_bias_init = bool(normalize), score_bias_init

    def __call__(self, query: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with tf.variable_scope(None, "bahdanau_monotonic_attention"):
            score = _bahdanau_score(self.query_layer(query), self._keys, self._normalize)
            return self._attend(score, state)


class LuongMonotonicAttention(_BaseMonotonicAttentionMechanism):
    """Multiplicative attention that only moves forward."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "LuongMonotonicAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            functools.partial(_monotonic, noise=sigmoid_noise, seed=sigmoid_noise_seed, mode=mode),
            memory_sequence_length,
            _dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
        )
        self._scale, self._score_bias_init = bool(scale), score_bias_init

    def __call__(self, query: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        with tf.variable_scope(None, "luong_monotonic_attention"):
            score = _luong_score(query, self._keys, self._scale)
            return self._attend(score, state)
