"""Brings the rows that a sparse update will change into a CPU's cache, just before it.

The update's kernels wait for memory row by row, and a gather asks for many rows at once.
"""

from collections.abc import Sequence
from typing import Any

from harness.compat import Tensor, in_branch_of, reroute, tf

# A smaller table is in the cache already.
_MIN_BYTES = 4 << 20


def after_fetching(indices: Tensor, handles: Sequence[Tensor]) -> Tensor:
    """The same indices, once those rows of each large variable have been read."""
    for handle in handles:
        if handle.op.type != "VarHandleOp":
            continue
        dtype, shape = handle.op.get_attr("dtype"), tf.TensorShape(handle.op.get_attr("shape"))
        if (shape.num_elements() or 0) * dtype.size >= _MIN_BYTES:
            rows = tf.raw_ops.ResourceGather(resource=handle, indices=indices, dtype=dtype)
            # Grappler would remove a gather that is only waited for.
            indices = indices[: tf.shape(rows)[0]]
    return indices


def add_to(graph: Any) -> None:
    """For the sparse updates of TensorFlow's optimizers."""
    for op in graph.get_operations():
        if op.type.startswith("ResourceSparseApply"):
            named = dict(zip((x.name for x in op.op_def.input_arg), op.inputs, strict=True))
            with in_branch_of(op):
                reroute(named["indices"], after_fetching(named["indices"], op.inputs), [op])
