"""Counts the FLOPs of the matmuls and convolutions that a training step runs."""

import math
from collections.abc import Iterable
from typing import Any

from harness.compat import Tensor, tf
from harness.nn.dependencies import ancestors

# For each convolution op: where its kernel and its output image are among its inputs and outputs,
# and how many of the kernel's last axes count output channels.
_CONVOLUTIONS = {
    f"{kind}{part}": (kernel, image, output_axes)
    for kind, output_axes in (("Conv2D", 1), ("DepthwiseConv2dNative", 2))
    for part, kernel, image in (("", 1, -1), ("BackpropInput", 1, 2), ("BackpropFilter", -1, 2))
}
# For each matmul op, the attributes that transpose its two inputs.
_MATMULS = {
    "MatMul": ("transpose_a", "transpose_b"),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}
# If the graph has one of these ops, a count without its FLOPs would mislead.
_UNCOUNTABLE = {"Einsum", "Conv", "Conv3D", "Enter", "While", "StatelessWhile"}


def flops_behind(targets: Iterable[Any]) -> Tensor | None:
    """Returns a scalar tensor with the FLOPs of the matmuls and convolutions behind `targets`.

    `targets` are ops, and every op that they depend on counts. It returns None if there is no
    matmul or convolution among those, or if some cannot be counted, as in a loop.
    """
    terms = []
    with tf.name_scope("flops"):
        for op in ancestors(targets):
            is_counted = op.type in _CONVOLUTIONS or op.type in _MATMULS
            if op.type in _UNCOUNTABLE or (is_counted and not op.graph.is_fetchable(op)):
                return None
            if is_counted:
                terms.append(_convolution(op) if op.type in _CONVOLUTIONS else _matmul(op))
        if not terms:
            return None
        sizes, factors = (
            tf.cast(tf.stack(column), tf.float64) for column in zip(*terms, strict=True)
        )
        return 2 * tf.reduce_sum(sizes * factors)


def _convolution(op: Any) -> tuple[Tensor, Any]:
    kernel, image, output_axes = _CONVOLUTIONS[op.type]
    tensors = [*op.inputs, op.outputs[0]]
    dimensions = (_dimension(tensors[kernel], axis) for axis in range(4 - output_axes))
    return tf.size(tensors[image], out_type=tf.int64), math.prod(dimensions)


def _matmul(op: Any) -> tuple[Tensor, Any]:
    """Returns two factors whose product is the number of a matmul's multiply-adds.

    It uses static dimensions where it can, so that few ops are added to the step.
    """
    (a, b), (turns_a, turns_b) = op.inputs, map(op.get_attr, _MATMULS[op.type])
    columns = _dimension(b, -2 if turns_b else -1)
    if op.type == "MatMul" and isinstance(columns, int):
        return tf.size(a, out_type=tf.int64), columns
    return tf.size(op.outputs[0], out_type=tf.int64), _dimension(a, -2 if turns_a else -1)


def _dimension(tensor: Tensor, axis: int) -> Any:
    known = tf.dimension_value(tensor.shape[axis]) if tensor.shape.rank else None
    return tf.shape(tensor, out_type=tf.int64)[axis] if known is None else known
