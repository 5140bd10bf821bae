"""Emulates float16 for a user's graph on a CPU, which has no fast float16 kernels.

Grappler's own emulation, `auto_mixed_precision_cpu`, crashes on ordinary training graphs.
"""

from collections.abc import Iterable
from typing import Any

from harness.compat import Tensor, in_branch_of, reroute, tf
from harness.graph_edits.rule import Rule

_OP_TYPES = ("BatchMatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum", "MatMul")


class EmulatedFloat16(Rule):
    """A graph edit that imitates a GPU's float16 mixed precision on a CPU.

    The inputs and the output of each float32 matmul and convolution are cast to float16 and back.
    The op itself still computes in float32.
    """

    def select(self, graph: Any) -> Iterable[Any]:
        ops = (op for op in graph.get_operations() if op.type.startswith(_OP_TYPES))
        return (op for op in ops if op.outputs[0].dtype == tf.float32)

    def edit(self, op: Any) -> None:
        result, readers = op.outputs[0], op.outputs[0].consumers()
        with in_branch_of(op):
            for tensor in [x for x in op.inputs if x.dtype.base_dtype == tf.float32]:
                reroute(tensor, _rounded(tensor), [op])
            reroute(result, _rounded(result), readers)


def _rounded(x: Tensor) -> Tensor:
    return tf.cast(tf.cast(x, tf.float16), tf.float32)
