"""Splits the backward pass into buckets of ops, so that all-reduces overlap with computation."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from harness.compat import Variable, set_xla_scope, tf, wait_for

# The number of buckets. On a GPU each costs a separate XLA cluster, and on a CPU almost nothing.
_ON_GPU, _ON_CPU = 4, 8
# Ops in a loop, or in a branch that is not taken, cannot wait for others or be waited for.
_BRANCHING = {"Switch", "RefSwitch", "Merge", "RefMerge"}


def overlap_exchange(
    backward: Sequence[Any], gradients: Sequence[Any], variables: Sequence[Variable], on_gpu: bool
) -> None:
    """Orders the backward pass, so that all-reduces start while it still runs. No value changes.

    It edits the ops in place, and does nothing if the backward pass has TF1 control flow.

    Args:
        backward: The ops that `tf.gradients` made, in their order.
        gradients: What `tf.gradients` returned.
        variables: The variable of each gradient.
        on_gpu: If true, each consecutive group of backward ops gets an XLA scope of its own.
            Otherwise each group gets control dependencies on the gradients of the group before.
    """
    if any(op.type in _BRANCHING for op in backward):
        return
    sizes: collections.Counter[Any] = collections.Counter()
    results = collections.defaultdict(list)
    for gradient, variable in zip(gradients, variables, strict=True):
        if gradient is not None:
            tensor = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            # Biases do not count: a split after one would leave its kernel's gradient outside any
            # XLA cluster.
            sizes[tensor.op] += variable.shape.num_elements() if variable.shape.rank > 1 else 0
            results[tensor.op].append(tensor)
    buckets = _cut(backward, sizes, _ON_GPU if on_gpu else _ON_CPU)
    if on_gpu:
        # An XLA cluster releases its outputs only when all of them are computed.
        for number, bucket in enumerate(buckets):
            for op in bucket:
                set_xla_scope(op, f"bucket_{number}")
        return
    # One op runs at a time, and TensorFlow may put off all weights' gradients until the end.
    earlier: set[Any] = set()
    for bucket, following in itertools.pairwise(buckets):
        earlier.update(bucket)
        # Wait for the tensors and not their ops, which a oneDNN workaround may replace.
        done = tf.group([tf.identity(x) for op in bucket for x in results[op]], name="bucket")
        for op in following:
            if any(x.op in earlier for x in op.inputs):
                wait_for(op, done)


def _cut(ops: Sequence[Any], sizes: Mapping[Any, int], count: int) -> list[list[Any]]:
    """Splits the backward pass `ops` into about `count` consecutive lists, the all-reduce buckets.

    `sizes` maps an op to the number of gradient elements that it outputs. Each list gets about the
    same total.
    """
    share, found = max(1, sum(sizes.values()) / count), 0
    buckets: list[list[Any]] = [[]]
    for op in ops:
        if found >= share:
            buckets.append([])
            found = 0
        buckets[-1].append(op)
        found += sizes.get(op, 0)
    return buckets
