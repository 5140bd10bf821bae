"""Converts between serialized `tf.train.Example`s and one array for each of their features."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats import example

_PADDINGS = {"string": "", "int64": -1, "float32": float(np.finfo(np.float32).min)}


class Feature(NamedTuple):
    """One feature of a `tf.train.Example`, as a graph's ParseExample op declares it."""

    name: str
    dtype: str
    # The shape in one example. None means a variable-length list, parsed as a sparse tensor.
    shape: list[int | None] | None
    # The values to use if an example lacks this feature.
    default: list[Any] | None = None

    @property
    def dims(self) -> list[int | None]:
        """The feature's dimensions in one example, with None for a variable length."""
        return [None] if self.shape is None else self.shape

    @property
    def padding(self) -> Any:
        """The value that pads variable-length lists when the feature is fed as a dense tensor."""
        return _PADDINGS[self.dtype]


def serialize(values: Iterable[tuple[Feature, Any]]) -> bytes:
    """Returns a serialized `tf.train.Example` that holds the given (`Feature`, array) pairs.

    Padding values are removed from variable-length features.
    """
    by_type: dict[str, dict[str, Any]] = {kind: {} for kind in ("int64", "float32", "string")}
    for feature, value in values:
        padding = (b"", feature.padding) if feature.shape is None else ()
        by_type[feature.dtype][feature.name] = [
            x for x in np.ravel(value).tolist() if x not in padding
        ]
    return example.encode(by_type["int64"], by_type["float32"], by_type["string"])


def columns(inputs: Mapping[str, Feature], examples: Iterable[bytes]) -> dict[str, Any]:
    """Parses serialized examples into one padded batch array for each input.

    Args:
        inputs: For each input's name, the feature that it takes.
        examples: The serialized `tf.train.Example`s.
    """
    decoded, found = list(map(example.decode, examples)), {}
    for name, feature in inputs.items():
        rows = [x[feature.name][1] if feature.name in x else feature.default or [] for x in decoded]
        longest = max(1, *map(len, rows))
        filler = (feature.default or [feature.padding])[0]
        rows = [[*row, *[filler] * (longest - len(row))] for row in rows]
        found[name] = as_array(rows, feature.dtype).reshape(
            len(rows), *(x or -1 for x in feature.dims)
        )
    return found


def as_array(values: Any, dtype: str) -> Any:
    """Returns `values` as a NumPy array of `dtype`. Strings become bytes, as in TensorFlow."""
    if dtype != "string":
        return np.asarray(values).astype(dtype)
    encode = np.frompyfunc(lambda x: x if isinstance(x, bytes) else x.encode(), 1, 1)
    return np.asarray(encode(np.asarray(values, object)), object)
