"""Rewrites string ops for ONNX, which can look strings up but cannot compare or hash them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.compat import tf
from harness.errors import InputError
from harness.export.graph import editable as graphs
from harness.export.graph import tables
from harness.export.graph.editable import Arrays, Graph
from harness.export.plain_ops import feature_columns

# The name suffix of the extra input that takes the hashes of another input's strings.
FINGERPRINT = "_fingerprint64"

# A long-deprecated op, used here to mark a lookup. Its `num_buckets` numbers the vocabulary.
_LOOKUP = "StringToHashBucket"
# Ops that only rearrange or select the values of their first input.
_REARRANGING = {
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "StridedSlice", "Tile"),
    *("Gather", "GatherV2", "GatherNd"),
}


def mark_lookups(graph: Graph) -> list[Any]:
    """Replaces string lookups, and comparisons with a constant string, with marker ops.

    The graph is changed in place. tf2onnx cannot convert the original ops, but `handlers` makes it
    turn each marker into ONNX's CategoryMapper. Returns the vocabulary of each marker, to be passed
    to `handlers`.
    """
    vocabularies = []

    def look_up(name: str, tensor: str, words: Any) -> str:
        vocabularies.append(words)
        name = graph.unused_name(f"{name}/row")
        return graph.put(name, _LOOKUP, [tensor], num_buckets=len(vocabularies))

    for node, tensor, words in list(tables.string_lookups(graph)):
        row = look_up(node.name, tensor, words)
        graph.put(node.name, "Cast", [row], SrcT=tf.int64, DstT=tf.int32)
    graph.prune()
    for node in list(graph.nodes.values()):
        if node.op in ("Equal", "NotEqual") and node.attr["T"].type == tf.string:
            word = graph.values.get(graph.origin(node.input[1]))
            if word is not None and word.ndim == 0:
                row = look_up(node.name, node.input[0], np.ravel(word))
                truth = graph.put(f"{row}/truth", "Cast", [row], SrcT=tf.int64, DstT=tf.bool)
                types = {"T": tf.bool} if node.op == "Equal" else {}
                graph.put(node.name, "Identity" if types else "LogicalNot", [truth], **types)
    return vocabularies


def handlers(vocabularies: Sequence[Any]) -> Mapping[str, Any]:
    """Returns the tf2onnx custom op handlers that turn the marked lookups into CategoryMappers.

    `vocabularies` is the result of `mark_lookups`. Each ONNX CategoryMapper maps a string to its
    position in its vocabulary, counted from 1, or to 0 if it is not there.
    """

    def category_mapper(converted: Any, node: Any, *_: Any) -> None:
        words = vocabularies[node.get_attr_value("num_buckets") - 1]
        node.type, node.domain = "CategoryMapper", "ai.onnx.ml"
        node.attr.clear()
        node.set_attr("cats_strings", list(words))
        node.set_attr("cats_int64s", list(range(1, len(words) + 1)))
        node.set_attr("default_int64", 0)

    return {_LOOKUP: (category_mapper, [])} if vocabularies else {}


def take_fingerprints(graph: Graph) -> None:
    """Makes the ops that hash strings read precomputed hashes from new int64 inputs.

    The graph is changed in place, because ONNX cannot hash strings. For a string input NAME,
    whoever runs the exported model must feed FarmHash's Fingerprint64 of each string as
    NAME_fingerprint64.
    """
    for node in list(graph.nodes.values()):
        if node.op in ("StringToHashBucketFast", "SparseCross"):
            for place, tensor in enumerate(graphs.data_inputs(node)):
                if graph.type_of(tensor) == tf.string:
                    node.input[place] = _fingerprints_of(graph, tensor, node)


def _fingerprints_of(graph: Graph, tensor: str, hashing: Any) -> str:
    """Returns the name of an int64 tensor that holds the hashes of the string tensor `tensor`.

    ONNX cannot hash strings, so this adds a graph input for the hashes of the string input that
    `tensor` comes from, and repeats on it any ops, such as Reshape, that lie between the two. If
    the strings are computed in any other way, it raises an `InputError` that names `hashing`, the
    node that needs the hashes.
    """
    source, name = graph.producer(tensor), tensor + FINGERPRINT
    if name in graph.nodes:
        return name
    if tensor in graph.inputs:
        graph.inputs = [*graph.inputs, name]
        return graph.put(name, "Placeholder", dtype=tf.int64, shape=source.attr["shape"])
    if source.op not in _REARRANGING:
        raise InputError(
            f"the node {hashing.name} ({hashing.op}) hashes strings that are computed by "
            f"{source.name} ({source.op}), and ONNX has no op to hash strings. Make {tensor} an "
            "input with --input_node_names, or use another --format."
        )
    inputs = [_fingerprints_of(graph, source.input[0], hashing), *source.input[1:]]
    types = {"Tparams" if "Gather" in source.op else "T": tf.int64}
    return graph.put(name, source.op, inputs, **{**source.attr, **types})


def with_fingerprints(batch: Arrays, names: Sequence[str]) -> dict[str, Any]:
    """Returns the ONNX Runtime feeds for the inputs `names`, computing any string hashes.

    `batch` holds the arrays by input name. An input NAME_fingerprint64 that it lacks gets the
    hashes of the strings in `batch[NAME]`. Bytes are decoded to str, which ONNX Runtime requires.
    """
    feeds = {}
    for name in names:
        if name not in batch and name.endswith(FINGERPRINT):
            with tf.Graph().as_default(), graphs.session() as session:
                words = tf.constant(batch[name.removesuffix(FINGERPRINT)], tf.string)
                feeds[name] = session.run(feature_columns.fingerprint(words))
        elif batch[name].dtype == object:
            feeds[name] = np.asarray(np.frompyfunc(bytes.decode, 1, 1)(batch[name]), object)
        else:
            feeds[name] = batch[name]
    return feeds
