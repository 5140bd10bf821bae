"""Counts the arithmetic of the matrix products and convolutions that a step really runs."""

import math
from collections.abc import Iterable
from typing import Any

from harness.compat import Tensor, tf
from harness.nn.dependencies import ancestors

# For each kind of convolution: its kernel, its output image, and how many of the kernel's last
# axes count outputs.
_CONVOLUTIONS = {
    f"{kind}{part}": (kernel, image, output_axes)
    for kind, output_axes in (("Conv2D", 1), ("DepthwiseConv2dNative", 2))
    for part, kernel, image in (("", 1, -1), ("BackpropInput", 1, 2), ("BackpropFilter", -1, 2))
}
# The attributes that transpose each side.
_PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}
# A count that left out their work would mislead.
_UNCOUNTABLE = {"Einsum", "Conv", "Conv3D", "Enter", "While", "StatelessWhile"}


def flops_behind(ends: Iterable[Any]) -> Tensor | None:
    """For the ops that these ones depend on. None if there are none, or some cannot be counted."""
    terms = []
    with tf.name_scope("flops"):
        for op in ancestors(ends):
            is_counted = op.type in _CONVOLUTIONS or op.type in _PRODUCTS
            if op.type in _UNCOUNTABLE or (is_counted and not op.graph.is_fetchable(op)):
                return None
            if is_counted:
                terms.append(_convolution(op) if op.type in _CONVOLUTIONS else _product(op))
        if not terms:
            return None
        sizes, factors = (tf.cast(tf.stack(side), tf.float64) for side in zip(*terms, strict=True))
        return 2 * tf.reduce_sum(sizes * factors)


def _convolution(op: Any) -> tuple[Tensor, Any]:
    kernel, image, output_axes = _CONVOLUTIONS[op.type]
    tensors = [*op.inputs, op.outputs[0]]
    sides = (_side(tensors[kernel], axis) for axis in range(4 - output_axes))
    return tf.size(tensors[image], out_type=tf.int64), math.prod(sides)


def _product(op: Any) -> tuple[Tensor, Any]:
    """One op at run time, unless neither the inner nor the last side is known beforehand."""
    (a, b), (turns_a, turns_b) = op.inputs, map(op.get_attr, _PRODUCTS[op.type])
    columns = _side(b, -2 if turns_b else -1)
    if op.type == "MatMul" and isinstance(columns, int):
        return tf.size(a, out_type=tf.int64), columns
    return tf.size(op.outputs[0], out_type=tf.int64), _side(a, -2 if turns_a else -1)


def _side(tensor: Tensor, axis: int) -> Any:
    known = tf.dimension_value(tensor.shape[axis]) if tensor.shape.rank else None
    return tf.shape(tensor, out_type=tf.int64)[axis] if known is None else known
