"""`Feature`: one feature of the `tf.train.Example`s that a graph takes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats import example

_PADDINGS = {"string": "", "int64": -1, "float32": float(np.finfo(np.float32).min)}


class Feature(NamedTuple):
    """As the graph's parser declares it."""

    name: str
    dtype: str
    # That of one example. None is a list of any length, which the graph gets as a sparse tensor.
    shape: list[int | None] | None
    # The values that stand in if an example lacks it.
    default: list[Any] | None = None

    @property
    def sides(self) -> list[int | None]:
        return [None] if self.shape is None else self.shape

    @property
    def padding(self) -> Any:
        """What fills up a short list, where the feature is an input of its own."""
        return _PADDINGS[self.dtype]


def serialize(values: Iterable[tuple[Feature, Any]]) -> bytes:
    """One example. A list's padding is left out."""
    by_type: dict[str, dict[str, Any]] = {kind: {} for kind in ("int64", "float32", "string")}
    for feature, value in values:
        padding = (b"", feature.padding) if feature.shape is None else ()
        by_type[feature.dtype][feature.name] = [
            x for x in np.ravel(value).tolist() if x not in padding
        ]
    return example.encode(by_type["int64"], by_type["float32"], by_type["string"])


def columns(inputs: Mapping[str, Feature], examples: Iterable[bytes]) -> dict[str, Any]:
    """The reverse of `serialize`: a batch for each of these inputs."""
    decoded, found = list(map(example.decode, examples)), {}
    for name, feature in inputs.items():
        rows = [x[feature.name][1] if feature.name in x else feature.default or [] for x in decoded]
        longest = max(1, *map(len, rows))
        filler = (feature.default or [feature.padding])[0]
        rows = [[*row, *[filler] * (longest - len(row))] for row in rows]
        found[name] = as_array(rows, feature.dtype).reshape(
            len(rows), *(x or -1 for x in feature.sides)
        )
    return found


def as_array(values: Any, dtype: str) -> Any:
    """Strings become bytes, as TensorFlow gives them."""
    if dtype != "string":
        return np.asarray(values).astype(dtype)
    encode = np.frompyfunc(lambda x: x if isinstance(x, bytes) else x.encode(), 1, 1)
    return np.asarray(encode(np.asarray(values, object)), object)
