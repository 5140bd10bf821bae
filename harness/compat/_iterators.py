"""Finds the Datasets and the arrays behind the tensors that a user's `input_fn` returns."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from harness.patching import Patch, When, within

_ITERATORS = Patch(
    When.PLAIN_MODEL_FN,
    within(
        "tensorflow.compat.v1.data.Dataset", "_make_one_shot_iterator _make_initializable_iterator"
    ),
    "Finds the Dataset behind an `input_fn` that returns an iterator's tensors, so that it can be "
    "split among the ranks and resumed.",
)
_ARRAY_QUEUES = Patch(
    When.PLAIN_MODEL_FN,
    "tensorflow_estimator.python.estimator.inputs.queues.feeding_functions._enqueue_data",
    "Makes `numpy_input_fn` and `pandas_input_fn` read from a Dataset instead of a queue, so that "
    "they can be split among the ranks and resumed.",
)


@contextlib.contextmanager
def noting_iterators() -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list that collects `(iterator, dataset)` for each TF1 iterator made in the block."""
    made = []

    def make(original: Callable[..., Any], dataset: Any, *arguments: Any) -> Any:
        made.append((original(dataset, *arguments), dataset))
        return made[-1][0]

    with _ITERATORS.wrapping(make):
        yield made


@contextlib.contextmanager
def replacing_array_queues(make_queue: Callable[..., Any]) -> Iterator[None]:
    """Makes `numpy_input_fn` and `pandas_input_fn` get their queue from `make_queue` in a block.

    `make_queue` replaces Estimator's private `_enqueue_data`, and takes the same arguments. That
    lets harness read the arrays through a Dataset, which can be sharded and resumed.
    """
    with _ARRAY_QUEUES.scope():
        _ARRAY_QUEUES.set(make_queue)
        yield


def element_tensors(dataset: Any, element: Any) -> list[Any]:
    """Returns an element of a Dataset as the flat list of tensors that IteratorGetNext outputs."""
    from tensorflow.python.data.util import structure

    return list(structure.to_tensor_list(dataset.element_spec, element))
