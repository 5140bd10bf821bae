"""Edits a user's training graph so that every GPU computes its update bit for bit alike.

All ranks get the same gradients from the all-reduce, and each then updates its own weights. XLA
could make their results differ in the last bit. It chooses a matmul's kernel by timing it, it
compiles a cluster or runs it as plain ops by the shapes that a rank has seen, and it fuses a
cluster otherwise when only rank 0 fetches a summary from it. So the update runs with TensorFlow's
own kernels. The optimizers of `TrainOp` lie inside a `tf.cond`, where none of that reaches them.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from harness.compat import Tensor, keep_out_of_xla, reroute, tf
from harness.nn.dependencies import EXCHANGES, may_write
from harness.optim import sparse

_ADDS_ROWS = re.compile("(Resource)?Scatter(Add|Sub)")


def edit_graph(batch: Sequence[Tensor]) -> None:
    """Edits the default graph, which is finished. `batch` has the inputs of its `model_fn`."""
    exchanges = [op for op in tf.get_default_graph().get_operations() if op.type in EXCHANGES]
    writes = filter(may_write, _reached(exchanges, _consumers))
    update = _reached(writes, _producers) - _reached([x.op for x in batch], _consumers)
    for op in sorted(update, key=lambda op: op.name):
        keep_out_of_xla(op)
        if _ADDS_ROWS.fullmatch(op.type):
            _merge_rows_first(op)


def _merge_rows_first(op: Any) -> None:
    """A GPU adds rows that have the same index atomically, in no fixed order."""
    _, indices, values = op.inputs
    if indices.op.type == "Unique" or indices.shape.rank != 1 or values.shape.rank == 0:
        return
    merged = sparse.merged(tf.IndexedSlices(values, indices))
    reroute(indices, merged.indices, [op])
    reroute(values, merged.values, [op])


def _consumers(op: Any) -> list[Any]:
    return [other for tensor in op.outputs for other in tensor.consumers()]


def _producers(op: Any) -> list[Any]:
    return [tensor.op for tensor in op.inputs]


def _reached(starts: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    """These ops, and all that values connect them with on this side of an exchange."""
    pending, seen = list(starts), set()
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [other for other in neighbours(op) if other.type not in EXCHANGES]
    return seen
