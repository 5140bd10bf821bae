"""Turns lookup tables into constants and stateless ops, so that an export needs no initializer."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.export.graph import editable as graphs
from harness.export.graph import splicing
from harness.export.graph.editable import Graph, Node

TABLES = {
    f"{kind}{version}"
    for kind in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    )
    for version in ("", "V2")
}
READS = {"LookupTableFind", "LookupTableFindV2", "LookupTableSize", "LookupTableSizeV2"}

# The name suffix of the node that outputs a key's row: counted from 1, or 0 for a missing key.
_ROW = "row_of_key"


class Contents(NamedTuple):
    """The contents of a lookup table, as two NumPy arrays: its keys, and the value of each key."""

    keys: Any
    values: Any


def freeze(graph: Graph, contents: Mapping[str, Contents]) -> None:
    """Replaces each lookup and size op of a table with ordinary ops on constants.

    Args:
        graph: The graph to change in place.
        contents: The keys and values of each table, by the name of the table's node.
    """
    for node in [node for node in graph.nodes.values() if node.op in READS]:
        keys, values = contents[graph.origin(node.input[0])]
        if keys.size != len(keys):
            raise InputError(
                f"the node {node.name} ({node.op}) looks up keys that are vectors, and only tables "
                f"with scalar keys can be frozen. Pass {node.name} in --input_node_names, and do "
                "the lookup outside the exported model."
            )
        # A dense hash table also exports its empty buckets, which all have the same key.
        keys, places = np.unique(keys.ravel(), return_index=True)
        values = values[places]

        def build(node: Node, *inputs: Tensor, keys: Any = keys, values: Any = values) -> Any:
            return [_find(keys, values, *inputs) if inputs else tf.constant(len(keys), tf.int64)]

        shapes = [False, None, None][: 3 if "Find" in node.op else 1]
        splicing.splice(graph, node, build, shapes)


def _find(keys: Any, values: Any, wanted: Tensor, default: Tensor) -> Tensor:
    """Builds a hash-table lookup from ordinary ops, and returns the values for the keys `wanted`.

    `keys` and `values` are the table's contents as NumPy arrays, and a key that is not among them
    gets `default`. The keys are stored sorted by hash bucket, so each lookup compares only a small
    window of them.
    """
    count = next(n for n in itertools.count(max(len(keys), 2)) if _is_prime(n))
    with tf.Graph().as_default(), graphs.session() as session:
        fed = tf.placeholder(wanted.dtype)
        buckets = session.run(_bucket(fed, count), {fed: keys})
    order, sizes = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=count)
    width = int(sizes.max(initial=1))
    starts = np.minimum(np.cumsum(sizes) - sizes, len(keys) - width).astype(np.int32)
    shape = list(values.shape[1:] if default.shape.rank != 0 else ())
    if not len(keys):
        return tf.broadcast_to(default, tf.concat([tf.shape(wanted), tf.shape(default)], 0))
    window = tf.expand_dims(tf.gather(starts, _bucket(wanted, count)), -1) + np.arange(
        width, dtype="i4"
    )
    held = tf.gather(tf.constant(keys[order], wanted.dtype), window)
    is_match = tf.equal(held, tf.expand_dims(wanted, -1))
    row = tf.reduce_max(tf.cast(is_match, tf.int32) * (window + 1), -1, name=_ROW)
    rows = tf.constant(values[order].reshape(-1, *shape), default.dtype)
    return tf.gather(tf.concat([tf.reshape(default, [1, *shape]), rows], 0), row)


def _bucket(keys: Tensor, count: int) -> Tensor:
    if keys.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(keys, count)
    # Runtimes differ on the sign of a negative number's remainder.
    return (keys % count + count) % count


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))


def string_lookups(graph: Graph) -> Iterator[tuple[Node, str, Any]]:
    """Yields the string lookups that `freeze` built, so that ONNX can use its own lookup op.

    Each item is the node that outputs the position of each string among the keys (from 1, or 0 if
    it is missing), the name of the tensor that is looked up, and the array of the table's keys.
    """
    for node in list(graph.nodes.values()):
        if node.op == "Max" and node.name.endswith(_ROW):
            comparison = node
            while comparison.op != "Equal":
                comparison = graph.producer(comparison.input[0])
            held, wanted = (graph.producer(tensor).input[0] for tensor in comparison.input[:2])
            if comparison.attr["T"].type == tf.string:
                yield node, wanted, graph.values[graph.origin(held)]
