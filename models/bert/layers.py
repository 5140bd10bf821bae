"""BERT's layers. Matrix products stay apart, and the work between them is in fusable kernels.

Kernels compute in float32, whatever the type of their input, and return that type.
"""

import zlib
from typing import Any

from harness.compat import Tensor, tf
from harness.models.bert.config import BertConfig
from harness.nn import fences, functions
from harness.nn.compute import Compute

# The deviation that a fine-tuning head starts with, whatever the config says.
HEAD_SPREAD = 0.02
MASKED_SCORE = -10000.0


class Layers:
    """Makes variables under the originals' names, and applies them to [rows, width] tensors."""

    def __init__(self, config: BertConfig, compute: Compute) -> None:
        self.config, self.compute = config, compute
        # The rewrite would keep every layer's output in float32, which costs a GPU bandwidth.
        self.dtype = compute.rewritten_dtype or compute.dtype
        # Layers that share weights must also share their copies, or an export would repeat them.
        self._joined: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}

    def matrix(self, name: str, rows: int, columns: int, spread: float | None = None) -> Tensor:
        # Seeded by name, so that initial values do not depend on the rest of the graph.
        seed = zlib.crc32(name.encode())
        deviation = self.config.initializer_range if spread is None else spread
        normal = tf.truncated_normal_initializer(stddev=deviation, seed=seed)
        return self._variable(name, [rows, columns], normal)

    def vector(self, name: str, size: int, fill: float = 0.0) -> Tensor:
        return self._variable(name, [size], tf.constant_initializer(fill))

    def _variable(self, name: str, shape: list[int], initializer: object) -> Tensor:
        """A pruned last layer asks again for ALBERT's shared weights, in other groupings."""
        scope = tf.get_variable_scope()
        with tf.variable_scope(scope, reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
            return tf.convert_to_tensor(tf.get_variable(name, shape, initializer=initializer))

    def dense(self, x: Tensor, *names: str, units: int) -> Tensor:
        """Several layers on one input, side by side, in one product."""
        product, bias = self._product(x, names, units)
        return tf.nn.bias_add(product, tf.cast(bias, x.dtype))

    def scores(self, x: Tensor, prefix: str, count: int, spread: float | None = None) -> Tensor:
        """A head's last layer, whose matrix is stored with a row for each score."""
        weights = self.matrix(f"{prefix}output_weights", count, x.shape[-1], spread)
        product = self.multiply(x, weights, transpose_b=True)
        return tf.nn.bias_add(product, self.vector(f"{prefix}output_bias", count))

    def multiply(self, x: Tensor, matrix: Tensor, transpose_b: bool = False) -> Tensor:
        """The heads hold float32, but on a GPU their products too take the narrow type."""
        dtype = self.dtype if self.compute.on_gpu else x.dtype
        product = tf.matmul(tf.cast(x, dtype), tf.cast(matrix, dtype), transpose_b=transpose_b)
        return tf.cast(product, x.dtype)

    def activated(self, x: Tensor, name: str, units: int) -> Tensor:
        kind = self.config.hidden_act
        if self.compute.needs_fences:
            return fences.recomputed(functions.ACTIVATIONS[kind], self.dense(x, name, units=units))
        inputs = self._product(x, (name,), units)
        return self.compute.fuser.differentiable(_activate, *inputs, name=kind)

    def residual(self, x: Tensor, skip: Tensor, dense: str, norm: str, epsilon: float) -> Tensor:
        """norm(skip + dropout(dense(x)))"""
        size = self.config.hidden_size
        terms, weights = (*self._product(x, (dense,), size), skip), self._norm_weights(norm, size)
        key, dropout = self.compute.random_key(), self._dropout(self.config.hidden_dropout_prob)
        if self.compute.needs_fences:
            summed = fences.fence(tf.cast(_sum(*terms, key, **dropout), x.dtype))
            return fences.layer_norm(summed, *weights, epsilon)
        return self.compute.fuser.differentiable(
            _residual, *terms, *weights, key, epsilon=epsilon, **dropout
        )

    def norm(self, x: Tensor, scope: str, dropout_rate: float = 0.0) -> Tensor:
        weights = self._norm_weights(f"{scope}/LayerNorm", x.shape[-1])
        settings = {"epsilon": self.config.norm_epsilon, **self._dropout(dropout_rate)}
        key = self.compute.random_key()
        return self.compute.fuser.differentiable(_norm, x, *weights, key, **settings)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return functions.dropout(x, self.compute.random_key(), **self._dropout(rate))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """All are [batch, heads, length, head size], but `mask`, which is [batch, key length]."""
        probabilities = self.compute.fuser.differentiable(
            _attention_probabilities,
            tf.matmul(query, key, transpose_b=True),
            mask,
            self.compute.random_key(),
            scale=(self.config.hidden_size / self.config.num_attention_heads) ** -0.5,
            **self._dropout(self.config.attention_probs_dropout_prob),
        )
        return tf.matmul(probabilities, value)

    def _product(self, x: Tensor, names: tuple[str, ...], units: int) -> tuple[Tensor, Tensor]:
        if names not in self._joined:
            kernels = [self.matrix(f"{name}/kernel", x.shape[-1], units) for name in names]
            biases = [self.vector(f"{name}/bias", units) for name in names]
            self._joined[names] = tf.cast(tf.concat(kernels, 1), x.dtype), tf.concat(biases, 0)
        kernel, bias = self._joined[names]
        return self.multiply(x, kernel), bias

    def _norm_weights(self, scope: str, size: int) -> tuple[Tensor, Tensor]:
        if scope not in self._norms:
            gamma = self.vector(f"{scope}/gamma", size, fill=1.0)
            self._norms[scope] = gamma, self.vector(f"{scope}/beta", size)
        return self._norms[scope]

    def _dropout(self, rate: float) -> dict[str, Any]:
        rate = rate if self.compute.training else 0.0
        return {"rate": rate, "hashed": self.compute.hashes_dropout}


def _wide(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


def _activate(x: Tensor, bias: Tensor, *, name: str) -> Tensor:
    return tf.cast(functions.ACTIVATIONS[name](_wide(x) + bias), x.dtype)


def _sum(
    x: Tensor, bias: Tensor, skip: Tensor, key: Tensor, *, rate: float, hashed: bool
) -> Tensor:
    return functions.dropout(_wide(x) + bias, key, rate, hashed) + _wide(skip)


def _residual(
    x: Tensor,
    bias: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor,
    key: Tensor,
    *,
    epsilon: float,
    rate: float,
    hashed: bool,
) -> Tensor:
    summed = _sum(x, bias, skip, key, rate=rate, hashed=hashed)
    return tf.cast(functions.layer_norm(summed, gamma, beta, epsilon), x.dtype)


def _norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    key: Tensor,
    *,
    epsilon: float,
    rate: float,
    hashed: bool,
) -> Tensor:
    return functions.dropout(functions.layer_norm(x, gamma, beta, epsilon), key, rate, hashed)


def _attention_probabilities(
    scores: Tensor, mask: Tensor, key: Tensor, *, scale: float, rate: float, hashed: bool
) -> Tensor:
    penalty = (1.0 - _wide(mask))[:, None, None, :] * MASKED_SCORE
    probabilities = tf.nn.softmax(_wide(scores) * scale + penalty)
    return tf.cast(functions.dropout(probabilities, key, rate, hashed), scores.dtype)
