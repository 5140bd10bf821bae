"""BERT's dense, attention and normalization layers.

Matmuls are separate ops. The elementwise work between them is in small functions that XLA can fuse.
Those functions compute in float32, and return the dtype of their input.
"""

import zlib
from typing import Any

from harness.compat import Tensor, tf
from harness.models.bert.config import BertConfig
from harness.nn import barriers, functions
from harness.nn.compute import Compute

# The standard deviation of a new fine-tuning head's weights, whatever the config says.
HEAD_STDDEV = 0.02
MASKED_SCORE = -10000.0


class Layers:
    """Creates BERT's variables under their original names, and applies its layers.

    Most methods take and return [rows, width] matrices, with a row for each token.

    Args:
        config: The model's architecture.
        compute: The precision, kernel fusion and training mode to build for.
    """

    def __init__(self, config: BertConfig, compute: Compute) -> None:
        self.config, self.compute = config, compute
        # Cast by hand: the automatic mixed precision rewrite would keep each layer's output in
        # float32, which costs GPU memory bandwidth.
        self.dtype = compute.rewritten_dtype or compute.dtype
        # Layers that share weights reuse these tensors, or an export would store duplicates.
        self._joined: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}

    def matrix(self, name: str, rows: int, columns: int, stddev: float | None = None) -> Tensor:
        """Returns the [rows, columns] variable `name`, initialized from a truncated normal.

        `stddev` defaults to the config's `initializer_range`.
        """
        # Seeded by name, so that initial values do not depend on the rest of the graph.
        seed = zlib.crc32(name.encode())
        deviation = self.config.initializer_range if stddev is None else stddev
        normal = tf.truncated_normal_initializer(stddev=deviation, seed=seed)
        return self._variable(name, [rows, columns], normal)

    def vector(self, name: str, size: int, fill: float = 0.0) -> Tensor:
        """Returns the 1-D variable `name`, initialized to the constant `fill`."""
        return self._variable(name, [size], tf.constant_initializer(fill))

    def _variable(self, name: str, shape: list[int], initializer: object) -> Tensor:
        """Returns the variable `name` as a tensor, creating the variable unless it exists.

        ALBERT needs the reuse, because its layers share weights and may ask for them more than
        once.
        """
        scope = tf.get_variable_scope()
        with tf.variable_scope(scope, reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
            return tf.convert_to_tensor(tf.get_variable(name, shape, initializer=initializer))

    def dense(self, x: Tensor, *names: str, units: int) -> Tensor:
        """Applies several dense layers to `x` in one matmul, and concatenates their outputs.

        `names` are the layers' variable scopes, and `units` is the output size of each layer. No
        activation function is applied.
        """
        result, bias = self._dense_without_bias(x, names, units)
        return tf.nn.bias_add(result, tf.cast(bias, x.dtype))

    def scores(self, x: Tensor, prefix: str, count: int, stddev: float | None = None) -> Tensor:
        """Applies a task's output layer to `x` [rows, width], and returns [rows, count] logits.

        The layer's variables are named `prefix` plus "output_weights", which is stored transposed
        as [count, width], and `prefix` plus "output_bias". `stddev` is that of the initial weights,
        and defaults to the config's `initializer_range`.
        """
        weights = self.matrix(f"{prefix}output_weights", count, x.shape[-1], stddev)
        result = self.multiply(x, weights, transpose_b=True)
        return tf.nn.bias_add(result, self.vector(f"{prefix}output_bias", count))

    def multiply(self, x: Tensor, matrix: Tensor, transpose_b: bool = False) -> Tensor:
        """Returns `matmul(x, matrix)` in the dtype of `x`.

        On a GPU with mixed precision, the matmul runs in 16 bits even if `x` is float32.
        """
        dtype = self.dtype if self.compute.on_gpu else x.dtype
        result = tf.matmul(tf.cast(x, dtype), tf.cast(matrix, dtype), transpose_b=transpose_b)
        return tf.cast(result, x.dtype)

    def activated(self, x: Tensor, name: str, units: int) -> Tensor:
        """Applies the dense layer in the variable scope `name`, then the config's activation."""
        kind = self.config.hidden_act
        if self.compute.needs_barriers:
            return barriers.recomputed(
                functions.ACTIVATIONS[kind], self.dense(x, name, units=units)
            )
        inputs = self._dense_without_bias(x, (name,), units)
        return self.compute.fuser.differentiable(_activate, *inputs, name=kind)

    def residual(self, x: Tensor, skip: Tensor, dense: str, norm: str, epsilon: float) -> Tensor:
        """Returns `layer_norm(skip + dropout(dense(x)))`, which ends each Transformer sublayer.

        `dense` and `norm` are the variable scopes of the dense layer and the layer normalization,
        and `epsilon` is the normalization's.
        """
        size = self.config.hidden_size
        terms, weights = (
            (*self._dense_without_bias(x, (dense,), size), skip),
            self._norm_weights(norm, size),
        )
        key, dropout = self.compute.random_key(), self._dropout(self.config.hidden_dropout_prob)
        if self.compute.needs_barriers:
            summed = barriers.barrier(tf.cast(_sum(*terms, key, **dropout), x.dtype))
            return barriers.layer_norm(summed, *weights, epsilon)
        return self.compute.fuser.differentiable(
            _residual, *terms, *weights, key, epsilon=epsilon, **dropout
        )

    def norm(self, x: Tensor, scope: str, dropout_rate: float = 0.0) -> Tensor:
        """Applies the layer normalization `SCOPE/LayerNorm`, followed by optional dropout."""
        weights = self._norm_weights(f"{scope}/LayerNorm", x.shape[-1])
        settings = {"epsilon": self.config.norm_epsilon, **self._dropout(dropout_rate)}
        key = self.compute.random_key()
        return self.compute.fuser.differentiable(_norm, x, *weights, key, **settings)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Applies dropout in training, and returns `x` unchanged otherwise."""
        return functions.dropout(x, self.compute.random_key(), **self._dropout(rate))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Returns scaled dot-product attention, with dropout on the probabilities in training.

        `query`, `key`, `value` and the result are [batch, heads, length, head size]. `mask` is
        [batch, key length], with 0 for padding.
        """
        probabilities = self.compute.fuser.differentiable(
            _attention_probabilities,
            tf.matmul(query, key, transpose_b=True),
            mask,
            self.compute.random_key(),
            scale=(self.config.hidden_size / self.config.num_attention_heads) ** -0.5,
            **self._dropout(self.config.attention_probs_dropout_prob),
        )
        return tf.matmul(probabilities, value)

    def _dense_without_bias(
        self, x: Tensor, names: tuple[str, ...], units: int
    ) -> tuple[Tensor, Tensor]:
        """Multiplies `x` by the concatenated kernels of the dense layers with the scopes `names`.

        Each layer has `units` outputs. Returns the product and the concatenated biases separately,
        so that the caller can fuse the addition with later ops.
        """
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


def _float32(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


def _activate(x: Tensor, bias: Tensor, *, name: str) -> Tensor:
    return tf.cast(functions.ACTIVATIONS[name](_float32(x) + bias), x.dtype)


def _sum(
    x: Tensor, bias: Tensor, skip: Tensor, key: Tensor, *, rate: float, hashed: bool
) -> Tensor:
    return functions.dropout(_float32(x) + bias, key, rate, hashed) + _float32(skip)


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
    penalty = (1.0 - _float32(mask))[:, None, None, :] * MASKED_SCORE
    probabilities = tf.nn.softmax(_float32(scores) * scale + penalty)
    return tf.cast(functions.dropout(probabilities, key, rate, hashed), scores.dtype)
