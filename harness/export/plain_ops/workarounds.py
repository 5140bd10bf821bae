"""Equivalent forms of ops that the ONNX or TFLite converter would convert wrongly."""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node, setting


def one_hot(node: Node, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Any:
    """Builds a replacement for a OneHot node in which an index of -1 gives no class in ONNX too.

    ONNX's own op would take -1 for the last class, so this compares the indices with a range.
    """
    axis, indices = setting(node, "axis").i, tf.cast(indices, tf.int32)
    # The classes lie along `axis`, and are broadcast over the dimensions after it.
    later = 0 if axis == -1 else tf.rank(indices) - axis
    classes = tf.reshape(tf.range(depth), tf.pad([depth], [[0, later]], constant_values=1))
    return [tf.where_v2(tf.equal(tf.expand_dims(indices, axis), classes), on, off)]


def squeeze(node: Node, x: Tensor) -> Any:
    """Builds a replacement for a Squeeze node as a slice, for TFLite.

    TFLite's converter loses the axes of a Squeeze that follows a transpose. If the node lists no
    axes, or the rank of `x` is unknown, this builds an ordinary Squeeze.
    """
    if not (axes := node.attr["squeeze_dims"].list.i) or x.shape.rank is None:
        return [tf.squeeze(x, list(axes))]
    dropped = {axis % x.shape.rank for axis in axes}
    return [x[tuple(0 if axis in dropped else slice(None) for axis in range(x.shape.rank))]]


def sigmoid(node: Node, x: Tensor) -> Any:
    """Builds Sigmoid from Exp and Log, so that it stays float in a quantized TFLite model.

    TFLite would round a Sigmoid's output to 256 levels, along with everything in the same loop. The
    converter also recognises 1 / (1 + exp(-x)), so this uses another formula.
    """
    return [tf.exp(-tf.log(1 + tf.exp(-x)))]


def softmax(node: Node, x: Tensor) -> Any:
    """Builds Softmax from Exp and Log, so that it stays float in a quantized TFLite model.

    TFLite would round the output of its own Softmax to 256 levels, which blurs a detector's scores.
    """
    x -= tf.reduce_max(x, -1, keepdims=True)
    return [tf.exp(x - tf.log(tf.reduce_sum(tf.exp(x), -1, keepdims=True)))]
