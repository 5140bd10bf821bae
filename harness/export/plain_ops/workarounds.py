"""Ops that a converter gets wrong, in a form that it gets right."""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node, setting


def one_hot(node: Node, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Any:
    """ONNX takes an index of -1 for the last class, where TensorFlow takes it for none."""
    if setting(node, "axis").i != -1:
        return [tf.one_hot(indices, depth, on, off, setting(node, "axis").i)]
    return [tf.where_v2(tf.equal(tf.cast(indices, tf.int32)[..., None], tf.range(depth)), on, off)]


def squeeze(node: Node, x: Tensor) -> Any:
    """TFLite's converter loses the axes of one that follows a transpose."""
    if not (axes := node.attr["squeeze_dims"].list.i) or x.shape.rank is None:
        return [tf.squeeze(x, list(axes))]
    dropped = {axis % x.shape.rank for axis in axes}
    return [x[tuple(0 if axis in dropped else slice(None) for axis in range(x.shape.rank))]]


def sigmoid(node: Node, x: Tensor) -> Any:
    """In a quantized model, TFLite rounds its result to 256 steps, and all that shares a loop.

    The converter knows the usual formula too, so this is another.
    """
    return [tf.exp(-tf.log(1 + tf.exp(-x)))]


def softmax(node: Node, x: Tensor) -> Any:
    """For the same reason as `sigmoid`."""
    x -= tf.reduce_max(x, -1, keepdims=True)
    return [tf.exp(x - tf.log(tf.reduce_sum(tf.exp(x), -1, keepdims=True)))]
