"""Edits a user's training graph so that every GPU computes its update bit for bit alike.

All ranks get the same gradients from the all-reduce, and each then updates its own weights. XLA
could make their results differ in the last bit. It chooses a matmul's kernel by timing it, it
compiles a cluster or runs it as plain ops by the shapes that a rank has seen, and it fuses a
cluster otherwise when only rank 0 fetches a summary from it. So the update runs with TensorFlow's
own kernels. The optimizers of `TrainOp` lie inside a `tf.cond`, where none of that reaches them.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from harness.compat import Tensor, keep_out_of_xla, reroute, tf
from harness.graph_edits.rule import Rule
from harness.nn.dependencies import EXCHANGES, consumers, may_write, producers, within_rank
from harness.optim import sparse

_ADDS_ROWS = re.compile("(Resource)?Scatter(Add|Sub)")


class EqualUpdates(Rule):
    """A graph edit that makes the GPUs of all ranks compute bit-identical weight updates.

    Without it, the ranks' weights could drift apart. It keeps the ops that follow the all-reduce
    and update the weights out of XLA, whose kernels may differ between ranks. It also sums the rows
    of equal index before each scatter-add or scatter-sub, which would add them in any order.

    Args:
        batch: The tensors that the `model_fn` was given. What depends on them before the
            all-reduce is the forward and backward pass, which stays in XLA.
    """

    def __init__(self, batch: Sequence[Tensor]) -> None:
        self._batch = [tensor.op for tensor in batch]

    def select(self, graph: Any) -> Iterable[Any]:
        exchanges = [op for op in graph.get_operations() if op.type in EXCHANGES]
        writes = filter(may_write, within_rank(exchanges, consumers))
        update = within_rank(writes, producers) - within_rank(self._batch, consumers)
        return sorted(update, key=lambda op: op.name)

    def edit(self, op: Any) -> None:
        keep_out_of_xla(op)
        if _ADDS_ROWS.fullmatch(op.type):
            _merge_rows_first(op)


def _merge_rows_first(op: Any) -> None:
    """Edits the inputs of a `ScatterAdd` or `ScatterSub` op, so that each index occurs only once.

    The rows of equal index are summed beforehand. On a GPU the op itself would add them in any
    order, and so round differently on each rank.
    """
    _, indices, values = op.inputs
    if indices.op.type == "Unique" or indices.shape.rank != 1 or values.shape.rank == 0:
        return
    merged = sparse.merged(tf.IndexedSlices(values, indices))
    reroute(indices, merged.indices, [op])
    reroute(values, merged.values, [op])
