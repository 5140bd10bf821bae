"""Layers with XLA optimization barriers, which control what is stored for the backward pass.

When XLA compiles a whole step without them, it stores the float32 values inside a 16-bit layer, and
a GPU's step is then limited by memory bandwidth.
"""

from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, optimization_barrier, tf


def barrier(x: Tensor) -> Tensor:
    """Returns `x` unchanged, through an XLA optimization barrier in both passes.

    XLA then stores the tensor and its gradient in their own dtype, and does not fuse across them.
    """
    return tf.custom_gradient(
        lambda x: (optimization_barrier(x)[0], lambda dy: optimization_barrier(dy)[0])
    )(x)


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns the element-wise `function(x)`, computed in float32 and cast back to `x`'s dtype.

    The backward pass computes it again from `x`, behind an XLA optimization barrier. So XLA stores
    only `x`, and none of the float32 values.
    """

    def widely(x: Tensor) -> Tensor:
        return tf.cast(function(tf.cast(x, tf.float32)), x.dtype)

    @tf.custom_gradient
    def run(x: Tensor) -> Any:
        def gradient(upstream: Tensor) -> Tensor:
            upstream, again = map(tf.identity, optimization_barrier(upstream, x))
            return barrier(tf.gradients(widely(again), again, upstream)[0])

        return widely(x), gradient

    return run(x)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Returns the layer norm of `x` [rows, width], computed in float32.

    Only `x` and each row's mean and scale are stored for the backward pass.
    """

    @tf.custom_gradient
    def norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Any:
        wide = tf.cast(x, tf.float32)
        mean = _row_mean(wide)
        scale = tf.rsqrt(_row_mean(tf.square(wide - mean)) + epsilon)

        def gradient(upstream: Tensor) -> Any:
            upstream, again = (
                tf.cast(each, tf.float32) for each in optimization_barrier(upstream, x)
            )
            normed, weighted = (again - mean) * scale, upstream * gamma
            dx = scale * (weighted - _row_mean(weighted) - normed * _row_mean(weighted * normed))
            return tf.cast(dx, x.dtype), *(
                tf.reduce_sum(d, 0) for d in (upstream * normed, upstream)
            )

        return optimization_barrier(tf.cast((wide - mean) * scale * gamma + beta, x.dtype))[
            0
        ], gradient

    return norm(x, gamma, beta)


def _row_mean(x: Tensor) -> Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
