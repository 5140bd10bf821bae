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
    """Returns whether the gradient is an `IndexedSlices`."""
    return isinstance(gradient, tf.IndexedSlices)


def values_of(gradient: Gradient) -> Tensor:
    """Returns the values of an `IndexedSlices`, or a dense gradient itself."""
    return gradient.values if is_sparse(gradient) else gradient


def with_values(gradient: Gradient, values: Tensor) -> Gradient:
    """Returns a gradient like this one, sparse or dense, that holds `values` instead."""
    if is_sparse(gradient):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def times(gradient: Gradient, factor: Tensor | float) -> Gradient:
    """Returns the gradient multiplied by a scalar. A sparse one stays sparse."""
    values = values_of(gradient)
    return with_values(gradient, values * tf.cast(factor, values.dtype))


def merged(gradient: Gradient) -> Gradient:
    """Returns an `IndexedSlices` with its duplicate rows summed, or a dense gradient unchanged.

    Norms and optimizers need each row only once.
    """
    if not is_sparse(gradient):
        return gradient
    rows, places = tf.unique(gradient.indices)
    values = tf.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    if not tf.executing_eagerly():
        # On a GPU, XLA would add the rows in another order on each rank.
        keep_out_of_xla(values.op)
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def has_each_row_once(gradient: Gradient) -> bool:
    """Returns whether a gradient is an `IndexedSlices` whose indices come from `tf.unique`.

    Those of `embedding_lookup_sparse` do. It inspects the graph's ops and not the values, so False
    does not mean that there are duplicates.
    """
    if not is_sparse(gradient):
        return False
    rows = gradient.indices
    while rows.op.type in _RENUMBERS_ROWS:
        rows = rows.op.inputs[int(rows.op.type.startswith("Select"))]
    return bool(rows.op.type == "Unique" and rows.value_index == 0)


def dense_bytes(gradients: list[Gradient], variables: list[Variable], float16: bool) -> int:
    """Returns how many bytes of dense gradients an all-reduce sends.

    Sparse gradients are not counted, since their size is not known beforehand.

    Args:
        gradients: The gradients to all-reduce.
        variables: The variable of each gradient, which gives its size.
        float16: Whether they are sent as float16, and not as float32.
    """
    pairs = zip(gradients, variables, strict=True)
    sizes = (v.shape.num_elements() or 0 for gradient, v in pairs if not is_sparse(gradient))
    return (2 if float16 else 4) * sum(sizes)


class RunningSum:
    """Accumulates a tensor or an `IndexedSlices` over the micro-batches of one weight update.

    Each micro-batch is one `session.run`. The attribute `total` is the sum including this one's
    `term`, and the op `store`, which the caller must run, keeps that in local variables for the
    next. A sparse sum only concatenates the rows that it was given.

    Args:
        term: This micro-batch's value, such as a gradient.
        shape: The dense shape of `term`.
        is_first: A boolean scalar that is true in an update's first micro-batch, to restart the
            sum.
    """

    def __init__(self, term: Gradient, shape: list[int], is_first: Tensor) -> None:
        if not is_sparse(term):
            kept = _local(term.dtype, shape)
            self.total = tf.where_v2(is_first, tf.zeros([], term.dtype), kept) + term
            self.store = kept.assign(self.total, read_value=False)
            return
        parts, stores = [], []
        for new, row_shape in ((term.values, shape[1:]), (term.indices, [])):
            kept = _local(new.dtype, [None, *row_shape])
            earlier = kept.read_value()
            count = tf.where_v2(is_first, 0, tf.shape(earlier)[0])
            parts.append(tf.concat([earlier[:count], new], 0))
            stores.append(kept.assign(parts[-1], read_value=False))
        self.total, self.store = tf.IndexedSlices(*parts, term.dense_shape), tf.group(stores)


def _local(dtype: tf.DType, shape: list[Any]) -> Variable:
    with tf.init_scope():
        return tf.Variable(
            lambda: tf.zeros([size or 0 for size in shape], dtype),
            trainable=False,
            collections=[tf.GraphKeys.LOCAL_VARIABLES],
            name="running_sum",
            use_resource=True,
            shape=shape,
        )
