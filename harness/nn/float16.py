"""Float16 for a user's graph on a CPU, which has no fast kernels for it.

Grappler's own emulation, `auto_mixed_precision_cpu`, crashes on ordinary training graphs.
"""

from typing import Any

from harness.compat import Tensor, in_branch_of, reroute, tf

_PRODUCTS = ("BatchMatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum", "MatMul")


def round_products(graph: Any) -> None:
    """What goes into a product, and what comes out, is rounded and overflows as on a GPU."""
    for op in graph.get_operations():
        if op.type.startswith(_PRODUCTS) and op.outputs[0].dtype == tf.float32:
            result, readers = op.outputs[0], op.outputs[0].consumers()
            with in_branch_of(op):
                for tensor in [x for x in op.inputs if x.dtype.base_dtype == tf.float32]:
                    reroute(tensor, _rounded(tensor), [op])
                reroute(result, _rounded(result), readers)


def _rounded(x: Tensor) -> Tensor:
    return tf.cast(tf.cast(x, tf.float16), tf.float32)
