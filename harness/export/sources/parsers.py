"""Finds the features that a graph parses from `tf.train.Example`s, and can make them inputs."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.compat import Tensor, tf
from harness.errors import InputError
from harness.export.features import Feature
from harness.export.graph import flow, splicing
from harness.export.graph.editable import Graph, Node

_PARSERS = ("ParseExample", "ParseExampleV2")


def find(graph: Graph, name: str) -> Node | None:
    """Returns the ParseExample node that reads the input `name`, or None."""
    parsers = (node for node in graph.nodes.values() if node.op in _PARSERS)
    return next((node for node in parsers if graph.origin(node.input[0]) == name), None)


def features(graph: Graph, parser: Node) -> Iterator[tuple[Feature, str]]:
    """Yields a `Feature`, and the name of its values tensor, for each feature that `parser` parses.

    `parser` is a ParseExample node. Sparse features come first. Raises `InputError` if a feature is
    ragged, or its key or default is not a constant.
    """
    sparse, dense = (parser.attr[key].list.type for key in ("sparse_types", "Tdense"))
    constants = flow.constant_values(graph, [x for x in parser.input[2:] if x[0] != "^"])
    if not constants or (parser.op != "ParseExample" and len(constants[2])):
        raise InputError(
            f"the node {parser.name} ({parser.op}) parses ragged features, or features whose keys "
            "are not constants, which cannot be exported. Pass the parsed tensors in "
            "--input_node_names, so that the export starts after the parser."
        )
    names = constants[: len(sparse) + len(dense)]
    names = names if parser.op == "ParseExample" else [*constants[0], *constants[1]]
    names = [np.asarray(name).item().decode(errors="replace") for name in names]
    for n, dtype in enumerate(sparse):
        yield Feature(names[n], tf.as_dtype(dtype).name, None), f"{parser.name}:{len(sparse) + n}"
    for n, dtype in enumerate(dense):
        shape = tf.TensorShape(parser.attr["dense_shapes"].list.shape[n]).as_list()
        default = np.ravel(constants[len(constants) - len(dense) + n]).tolist()
        feature = Feature(names[len(sparse) + n], tf.as_dtype(dtype).name, shape, _plain(default))
        yield feature, f"{parser.name}:{3 * len(sparse) + n}".removesuffix(":0")


def _plain(default: list[Any]) -> list[Any] | None:
    """Returns a feature's default with str in place of bytes, for JSON, or None if it is empty."""
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in default] or None


def cut(graph: Graph, parser: Node) -> dict[str, Feature]:
    """Replaces a ParseExample node and its input with one placeholder for each feature.

    The graph is changed in place, for formats that cannot parse `tf.train.Example`s. A sparse
    feature is then fed as a padded dense tensor. Returns the features by the names of their new
    placeholders.
    """
    found, examples = {}, graph.origin(parser.input[0])
    for feature, _ in features(graph, parser):
        name = graph.unused_name(re.sub(r"^_|[^\w.]", "x", feature.name, flags=re.ASCII))
        shape = tf.TensorShape([None, *feature.dims])
        graph.put(name, "Placeholder", dtype=tf.as_dtype(feature.dtype), shape=shape)
        found[name] = feature

    def build(node: Node, *inputs: Tensor) -> list[Tensor]:
        pairs = list(zip(found.values(), inputs, strict=True))
        sparse = [_sparse(x, feature.padding) for feature, x in pairs if feature.shape is None]
        dense = [x for feature, x in pairs if feature.shape is not None]
        return [*(x[part] for part in range(3) for x in sparse), *dense]

    parser.input[:] = found
    splicing.splice(graph, parser, build, [[None, *feature.dims] for feature in found.values()])
    graph.inputs = [*(name for name in graph.inputs if name != examples), *found]
    graph.prune()
    return found


def _sparse(padded: Tensor, padding: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the indices, values and dense shape of a padded tensor, without its padding."""
    places = tf.where(tf.not_equal(padded, padding))
    return places, tf.gather_nd(padded, places), tf.shape(padded, out_type=tf.int64)
