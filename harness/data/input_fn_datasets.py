"""Turns the tensors that an `input_fn` returns back into a Dataset.

Much TF1 code ends with `iterator.get_next()`, or uses `numpy_input_fn`. Only a Dataset can be
shared out among ranks, saved with a checkpoint, and begun again for each evaluation.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from harness.compat import (
    Tensor,
    element_tensors,
    iterator_handle,
    noting_iterators,
    replacing_array_queues,
    tf,
)
from harness.nn.copying import copy_ops
from harness.nn.dependencies import ancestors, descendants

# A Dataset's function can hold none of these: they are fed, are state, or are TF1's control flow.
_UNMOVABLE = frozenset(
    {"Enter", "Placeholder", "PlaceholderWithDefault", "Switch", "VarHandleOp", "VariableV2"}
)


def as_dataset(call_input_fn: Callable[[], Any]) -> Any:
    """Calls an `input_fn`, and converts the tensors that it returns into a Dataset if possible.

    That is possible if they come from `numpy_input_fn`, `pandas_input_fn` or one `get_next` of an
    iterator that needs no hook to initialize it, and depend on no placeholder, variable or TF1
    control flow. Any other result, such as a Dataset, is returned unchanged. `call_input_fn` takes
    no arguments.
    """
    with noting_iterators() as iterators, replacing_array_queues(_ArrayQueue):
        returned = call_input_fn()
    if not iterators or hasattr(returned, "element_spec"):
        return returned
    leaves = tf.nest.flatten(returned, expand_composites=True)
    behind = ancestors(x.op for x in leaves if isinstance(x, tf.Tensor))
    reads = [op for op in behind if op.type.startswith(("IteratorGetNext", "QueueDequeue"))]
    if [op.type for op in reads] != ["IteratorGetNext"]:
        return returned
    if any(op.type in _UNMOVABLE for op in behind):
        return returned
    for iterator, dataset in iterators:
        if iterator_handle(iterator) is reads[0].inputs[0] and _starts_by_itself(iterator):
            return _mapped(dataset, reads[0], behind, returned)
    return returned


def _starts_by_itself(iterator: Any) -> bool:
    """Returns whether a tf.data iterator is ready in a new session without a hook's help.

    It is if it is a one-shot iterator, or if its initializer is among the table initializers.
    """
    is_one_shot = iterator_handle(iterator).op.type == "OneShotIterator"
    return is_one_shot or iterator.initializer in tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)


def _mapped(dataset: Any, read: Any, behind: list[Any], returned: Any) -> Any:
    """Returns `dataset`, mapped through copies of the ops that an `input_fn` ran after `get_next`.

    Args:
        dataset: The Dataset that the `input_fn`'s iterator reads.
        read: That iterator's `IteratorGetNext` op.
        behind: All the ops that `returned` depends on.
        returned: The tensors that the `input_fn` returned. Each new element has their structure.
    """
    # A stateful op, such as a random one, has to run for each batch even if it reads none.
    stateful = [op for op in behind if op.op_def.is_stateful and not _makes_resource(op)]
    moved = set(descendants(stateful)).intersection(behind) - {read}

    def finish(*parts: Any) -> Any:
        element = parts if isinstance(dataset.element_spec, tuple) else parts[0]
        copies = dict(zip(read.outputs, element_tensors(dataset, element), strict=True))
        for original, copy in copies.items():
            copy.set_shape(original.shape)
        copies = copy_ops(moved, copies)
        batch = tf.nest.map_structure(
            lambda x: copies.get(x, x) if isinstance(x, tf.Tensor) else x,
            returned,
            expand_composites=True,
        )
        return _without_lists(batch)

    return dataset.map(tf.autograph.experimental.do_not_convert(finish))


def _makes_resource(op: Any) -> bool:
    return any(output.dtype == tf.resource for output in op.outputs)


def _without_lists(batch: Any) -> Any:
    """Returns the batch with its lists turned into tuples, since a Dataset would stack a list."""
    if isinstance(batch, Mapping):
        return {key: _without_lists(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return tuple(map(_without_lists, batch))
    return batch


class _ArrayQueue:
    """Replaces the queue of `numpy_input_fn` and `pandas_input_fn` with a Dataset.

    Unlike a queue, a Dataset can be split among ranks and saved with a checkpoint. The arguments
    are those that Estimator makes the queue with: `data` is a dict of arrays or a DataFrame, and
    `capacity` is ignored. As with the queue, the rows repeat `num_epochs * num_threads` times, or
    forever if `num_epochs` is None.
    """

    def __init__(
        self,
        data: Any,
        capacity: int,
        shuffle: bool,
        num_threads: int,
        num_epochs: int | None,
        **unused: Any,
    ) -> None:
        self._columns = [np.asarray(data[name]) for name in data]
        count = len(self._columns[0])
        rows = tf.data.Dataset.range(count)
        rows = rows.shuffle(count) if shuffle else rows
        # Each of the queue's threads makes all the epochs.
        self._rows = rows.repeat(num_epochs and num_epochs * num_threads)

    def dequeue_many(self, size: int) -> list[Tensor]:
        """Returns the tensors of the next batch of exactly `size` rows."""
        return self._next(self._rows.batch(size, drop_remainder=True))

    def dequeue_up_to(self, size: int) -> list[Tensor]:
        """Returns the tensors of the next batch. The last may have fewer than `size` rows."""
        return self._next(self._rows.batch(size))

    def _next(self, batches: Any) -> list[Tensor]:
        """Returns the tensors of the next batch as the queue would: row indices, then each column.

        `batches` is a Dataset of batches of row indices.
        """

        def take(rows: Any) -> list[Any]:
            return [column[rows] for column in self._columns]

        def load(rows: Tensor) -> tuple[Tensor, ...]:
            # As constants, the arrays would go into every stored graph, which holds at most 2 GB.
            types = [tf.as_dtype(column.dtype) for column in self._columns]
            values = tf.py_func(take, [rows], types, stateful=False)
            for value, column in zip(values, self._columns, strict=True):
                value.set_shape(rows.shape.concatenate(column.shape[1:]))
            return (rows, *values)

        loaded = batches.map(tf.autograph.experimental.do_not_convert(load)).prefetch(2)
        return list(tf.data.make_one_shot_iterator(loaded).get_next())
