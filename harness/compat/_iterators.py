"""Lets us see the Datasets and the arrays behind the tensors that a user's `input_fn` returns."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

_QUEUES = "tensorflow_estimator.python.estimator.inputs.queues.feeding_functions"


@contextlib.contextmanager
def noting_iterators() -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list that gets each TF1 iterator that the block makes, with its Dataset."""
    from tensorflow.python.data.ops.dataset_ops import DatasetV1

    made = []

    def noting(name: str) -> Any:
        original = getattr(DatasetV1, name)

        def make(dataset: Any, *arguments: Any) -> Any:
            made.append((original(dataset, *arguments), dataset))
            return made[-1][0]

        return mock.patch.object(DatasetV1, name, make)

    with noting("_make_one_shot_iterator"), noting("_make_initializable_iterator"):
        yield made


def replacing_array_queues(make_queue: Callable[..., Any]) -> Any:
    """A context in which `numpy_input_fn` and `pandas_input_fn` get their queue from this."""
    return mock.patch.object(importlib.import_module(_QUEUES), "_enqueue_data", make_queue)


def element_tensors(dataset: Any, element: Any) -> list[Any]:
    """An element of the Dataset, in the form of the outputs of an IteratorGetNext op."""
    from tensorflow.python.data.util import structure

    return list(structure.to_tensor_list(dataset.element_spec, element))
