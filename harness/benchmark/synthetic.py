"""Generates random `tf.train.Example` records that match a model's input schema."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.formats import example, tfrecord
from harness.data.input import Input
from harness.data.schema import Feature

_DISTINCT_RECORDS = 64


def is_possible(wanted: Input) -> bool:
    """Returns whether valid random records for a benchmark can be made from a schema alone.

    `wanted` is a model's declaration of its training input, whose schema lists the features of a
    record. The answer is False if the schema has no features, or has encoded bytes such as JPEGs,
    variable-length features, or a check across features (`audit`).
    """
    features = wanted.schema.features
    return (
        bool(features)
        and not wanted.schema.audit
        and all(feature.length and (feature.kind != "bytes" or feature.raw) for feature in features)
    )


def write(wanted: Input, path: Path, at_least: int) -> None:
    """Writes a TFRecord file of random `tf.train.Example`s to `path`, for a benchmark to train on.

    Args:
        wanted: A model's declaration of its training input, whose schema the records follow.
        path: The file to write.
        at_least: The smallest number of records to write. The same 64 records are repeated.
    """
    rng = np.random.default_rng(0)
    distinct = [_record(wanted.schema.features, rng) for _ in range(_DISTINCT_RECORDS)]
    with path.open("wb") as file:
        file.writelines(itertools.islice(itertools.cycle(distinct), max(at_least, len(distinct))))


def _record(features: tuple[Feature, ...], rng: np.random.Generator) -> bytes:
    integers, floats, strings = (
        {x.name: _values(x, rng) for x in features if x.kind == kind and x.default is None}
        for kind in ("int64", "float", "bytes")
    )
    return tfrecord.frame(example.encode(integers, floats, strings))


def _values(feature: Feature, rng: np.random.Generator) -> Any:
    count = feature.length.value if feature.length else 0
    if raw := feature.raw:
        scale = 256 if raw.dtype == "uint8" else 1
        return (scale * rng.random(raw.count)).astype(raw.dtype).tobytes()
    if feature.kind == "float":
        # Avoid 0, since the feature may be a loss weight.
        return rng.uniform(0.5, 1, count).tolist()
    choices = feature.below.value if feature.below else 1
    # A list of 0s and 1s may be a mask. Use only 1s, since a model may skip the work for each 0.
    lowest = 1 if choices == 2 and count > 1 else 0
    return (feature.first + rng.integers(lowest, choices, count)).tolist()
