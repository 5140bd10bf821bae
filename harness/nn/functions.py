"""Element-wise maths in plain ops, for use inside fused kernels and in exported graphs."""

import math
from collections.abc import Callable

from harness.compat import Tensor, tf


def gelu(x: Tensor) -> Tensor:
    """Returns the GELU of `x`, by the tanh approximation."""
    return 0.5 * x * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def exact_gelu(x: Tensor) -> Tensor:
    """Returns the GELU of `x`, computed with erf."""
    return 0.5 * x * (1.0 + tf.erf(x * math.sqrt(0.5)))  # Converters lack the Erfc of tf.nn.gelu.


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_erf": exact_gelu,
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "linear": tf.identity,
}


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Normalizes `x` over its last axis, and then scales it by `gamma` and shifts it by `beta`."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return centred * tf.rsqrt(variance + epsilon) * gamma + beta


def dropout(x: Tensor, key: Tensor, rate: float, hashed: bool) -> Tensor:
    """Applies dropout with a mask that depends only on `key`, so that backprop can recompute it.

    Args:
        x: The activations.
        key: A seed from `Compute.random_key`.
        rate: The fraction of elements to drop.
        hashed: Whether the mask comes from a hash of each index, or from a stateless random op.
    """
    if not rate:
        return x
    if hashed:
        keep = _hashed_bits(x, key) >= tf.constant(int(rate * 2**32), tf.uint32)
    else:
        keep = tf.random.stateless_uniform(tf.shape(x), key) >= rate
    return tf.where_v2(keep, x * (1 / (1 - rate)), tf.zeros([], x.dtype))


def _hashed_bits(x: Tensor, key: Tensor) -> Tensor:
    """Returns a random uint32 for each element of `x`, by hashing its index with the seed `key`.

    Only the shape of `x` is used, and `key` is two int32 values. Dropout takes its mask from these
    bits, because XLA's own random generator would cost more than the layer.
    """
    bits = tf.bitcast(tf.reshape(tf.range(tf.size(x)), tf.shape(x)), tf.uint32)
    first, second = (tf.bitcast(half, tf.uint32) for half in tf.unstack(key, 2))
    xor = tf.bitwise.bitwise_xor
    for salt, multiplier in ((first, 0x9E3779B1), (second, 0x7FEB352D)):
        bits = xor(bits, salt) * tf.constant(multiplier, tf.uint32)
        bits = xor(bits, tf.bitwise.right_shift(bits, tf.constant(15, tf.uint32)))
    return bits * tf.constant(0x846CA68B, tf.uint32)
