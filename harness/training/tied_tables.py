"""Splits the gradient of a table that is both a model's first layer and its last.

The last layer's share is the first gradient of the backward pass, and the lookup's is the last.
Rows that no rank looked up are thus final at once, and their exchange need not wait for the rest.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from harness.cluster.base import Cluster
from harness.compat import Tensor, tf
from harness.nn.packing import Packing

# A smaller table is exchanged in less time than it takes the ranks to agree on its rows.
_MIN_WEIGHTS = 1 << 20
# How many sizes the two parts may have. Ever new ones would fragment the heap.
_SIZES = 100


class SplitGradient(NamedTuple):
    """A table's gradient in two parts, each with the same rows on every rank."""

    # The op of the backward pass that `early` is taken from.
    source: Any
    early: Tensor
    late: Tensor
    rows: Sequence[Tensor]
    shape: Any


def split(gradients: Sequence[Any], backward: Collection[Any], cluster: Cluster) -> list[Any]:
    """Changes only those that are the sum of a dense term and that of `nn.packing.take_rows`."""
    return [_split(x, backward, cluster, f"used_rows_{n}") for n, x in enumerate(gradients)]


def _split(gradient: Any, backward: Collection[Any], cluster: Cluster, name: str) -> Any:
    if isinstance(gradient, tf.IndexedSlices) or gradient.op.type != "AddN":
        return gradient
    lookups = [x for x in gradient.op.inputs if x.op.type == "UnsortedSegmentSum"]
    others = [x for x in gradient.op.inputs if x.op.type != "UnsortedSegmentSum"]
    size = gradient.shape.num_elements() or 0
    if (len(lookups), len(others)) != (1, 1) or size < _MIN_WEIGHTS:
        return gradient
    (dense,), (values, ids, _), count = others, lookups[0].op.inputs, gradient.shape[0]
    if ids.op in backward:  # The backward pass is to wait for `early`, and so for these.
        return gradient
    uses = tf.unsorted_segment_sum(tf.ones_like(ids, tf.float32), ids, count)
    is_used = tf.cast(Packing(cluster.average(uses, name) > 0, count, _SIZES).selected, tf.int32)
    unused, used = rows = tf.dynamic_partition(tf.range(count), is_used, 2)
    places = tf.gather(tf.cumsum(is_used, exclusive=True), ids)
    late = tf.gather(dense, used) + tf.unsorted_segment_sum(values, places, tf.size(used))
    return SplitGradient(dense.op, tf.gather(dense, unused), late, rows, gradient.shape)


def pieces(gradients: Sequence[Any]) -> list[Any]:
    """What the ranks exchange: each gradient, or its two parts."""
    return [
        piece
        for x in gradients
        for piece in ((x.early, x.late) if isinstance(x, SplitGradient) else (x,))
    ]


def joined(gradients: Sequence[Any], exchanged: Sequence[Any]) -> list[Any]:
    """Whole gradients again, from what became of their `pieces`."""
    rest = iter(exchanged)
    return [
        tf.ensure_shape(tf.dynamic_stitch(x.rows, [next(rest), next(rest)]), x.shape)
        if isinstance(x, SplitGradient)
        else next(rest)
        for x in gradients
    ]
