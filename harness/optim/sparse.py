"""Arithmetic on gradients that leaves an `IndexedSlices` sparse."""

from typing import Any

from harness.compat import Tensor, Variable, keep_out_of_xla, tf

# A tensor, or an `IndexedSlices`.
Gradient = Any

# What an embedding lookup does to its ids, also to find their places in a partitioned variable.
_RENUMBERS_ROWS = frozenset(
    {
        "Cast",
        "DynamicPartition",
        "FloorDiv",
        "FloorMod",
        "Identity",
        "Reshape",
        "Select",
        "SelectV2",
    }
)


def is_sparse(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def values_of(gradient: Gradient) -> Tensor:
    return gradient.values if is_sparse(gradient) else gradient


def with_values(gradient: Gradient, values: Tensor) -> Gradient:
    if is_sparse(gradient):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def times(gradient: Gradient, factor: Tensor | float) -> Gradient:
    values = values_of(gradient)
    return with_values(gradient, values * tf.cast(factor, values.dtype))


def merged(gradient: Gradient) -> Gradient:
    """With each row once, as norms and optimizers need it."""
    if not is_sparse(gradient):
        return gradient
    rows, places = tf.unique(gradient.indices)
    values = tf.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    if not tf.executing_eagerly():
        # On a GPU, XLA would add the rows in another order on each rank.
        keep_out_of_xla(values.op)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def has_each_row_once(gradient: Gradient) -> bool:
    """Whether its rows come from `tf.unique`, as those of `embedding_lookup_sparse` do."""
    if not is_sparse(gradient):
        return False
    rows = gradient.indices
    while rows.op.type in _RENUMBERS_ROWS:
        rows = rows.op.inputs[int(rows.op.type.startswith("Select"))]
    return bool(rows.op.type == "Unique" and rows.value_index == 0)


def dense_bytes(gradients: list[Gradient], variables: list[Variable], float16: bool) -> int:
    """What an all-reduce sends of them. The size of a sparse one is not known beforehand."""
    pairs = zip(gradients, variables, strict=True)
    sizes = (v.shape.num_elements() or 0 for gradient, v in pairs if not is_sparse(gradient))
    return (2 if float16 else 4) * sum(sizes)


class RunningSum:
    """A sum over micro-batches, in local variables. A sparse one keeps only the rows it was given.

    `total` includes this micro-batch's `term`, and `store` keeps that for the next.
    """

    def __init__(self, term: Gradient, shape: list[int], is_first: Tensor) -> None:
        if not is_sparse(term):
            kept = _local(term.dtype, shape)
            self.total = tf.where_v2(is_first, tf.zeros([], term.dtype), kept) + term
            self.store = kept.assign(self.total, read_value=False)
            return
        parts, stores = [], []
        for new, sides in ((term.values, shape[1:]), (term.indices, [])):
            kept = _local(new.dtype, [None, *sides])
            earlier = kept.read_value()
            count = tf.where_v2(is_first, 0, tf.shape(earlier)[0])
            parts.append(tf.concat([earlier[:count], new], 0))
            stores.append(kept.assign(parts[-1], read_value=False))
        self.total, self.store = tf.IndexedSlices(*parts, term.dense_shape), tf.group(stores)


def _local(dtype: tf.DType, shape: list[Any]) -> Variable:
    with tf.init_scope():
        return tf.Variable(
            lambda: tf.zeros([side or 0 for side in shape], dtype),
            trainable=False,
            collections=[tf.GraphKeys.LOCAL_VARIABLES],
            name="running_sum",
            use_resource=True,
            shape=shape,
        )
