"""The transformations of `tf.contrib.data` that became arguments or methods of a dataset."""

from collections.abc import Callable
from typing import Any

from harness.compat import tf

Transformation = Callable[[Any], Any]


def batch_and_drop_remainder(batch_size: Any) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: Any, padded_shapes: Any, padding_values: Any = None
) -> Transformation:
    return lambda dataset: dataset.padded_batch(batch_size, padded_shapes, padding_values, True)


def sloppy_interleave(map_func: Any, cycle_length: Any, block_length: Any = 1) -> Any:
    return tf.data.experimental.parallel_interleave(map_func, cycle_length, block_length, True)


def sliding_window_batch(
    window_size: Any, stride: Any = None, window_shift: Any = None, window_stride: Any = 1
) -> Transformation:
    shift = next(value for value in (window_shift, stride, 1) if value is not None)

    def stack(*parts: Any) -> Any:
        return tf.data.Dataset.zip(parts if len(parts) > 1 else parts[0]).batch(window_size)

    return lambda dataset: dataset.window(window_size, shift, window_stride, True).flat_map(stack)
