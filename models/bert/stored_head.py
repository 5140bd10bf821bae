"""Finds out what the head of a BERT checkpoint computes, when the checkpoint has no manifest.

TF1 programs call the head of a sentence classifier and that of a tagger `output_weights` alike,
and give them the same shape. Only the graph in the `.meta` file tells them apart.
"""

import collections
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError
from harness.storage.run_files import meta_graph_of

CLASSIFIER, MULTI_LABEL, TAGGER = "classifier", "multi_label", "tagger"
_WEIGHTS, _POOLER = "output_weights", "bert/pooler/dense/kernel"
_KNOWN_WEIGHTS = re.compile(r"bert/|cls/(predictions|seq_relationship)/|(cls/tags/)?output_[wb]")
# Ops that hand their first input's values on.
_COPIES = {"Identity", "ReadVariableOp", "Reshape", "Squeeze", "Cast", "StopGradient", "Switch"}
# The ops that a dropout applies to its input, and which of their inputs that is.
_DROPOUT_OPS = {"Mul": 0, "RealDiv": 0, "Select": 1, "SelectV2": 1}
_DROPOUT_SCOPE = re.compile(r"(^|/)dropout(_\d+)?/")
_ADDITIONS = {"BiasAdd", "Add", "AddV2"}
_ANY_GRAPH = (
    "Export its own graph with harness.freeze --output_node_names (--list_nodes suggests some), "
    "or only its encoder with --pooling."
)


def define_flags(flags: FlagSet) -> None:
    flags.choice(
        "bert_head",
        None,
        (CLASSIFIER, MULTI_LABEL, TAGGER),
        "What output_weights is, in a checkpoint with no manifest. Default: as its .meta graph.",
    )


def kind(found: CheckpointInfo, flags: Flags) -> str | None:
    """Which head to build for a checkpoint that has no manifest. None if it is none of those."""
    if flags.pooling or "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    if f"cls/tags/{_WEIGHTS}" in found.shapes:
        return TAGGER
    if len(found.shapes.get(_WEIGHTS, ())) != 2:
        if flags.bert_head:
            raise InputError(f"--bert_head: {found.prefix} has no {_WEIGHTS}. Drop the flag.")
        if not any(name.startswith("cls/squad/") for name in found.shapes):
            _require_known_weights(found)
        return None
    if flags.bert_head:
        return str(flags.bert_head)
    head = _from_graph(found.prefix)
    # An optimizer keeps slots only for the weights that the loss depends on, and no tagger's
    # loss depends on the pooler.
    if head is None and any(name.startswith(f"{_POOLER}/") for name in found.shapes):
        head = CLASSIFIER
        _require_known_weights(found)
    if head is None:
        raise InputError(
            f"{found.prefix} has no .meta graph that shows whether {_WEIGHTS} scores whole texts "
            f"or each token. Copy that file too, or give --bert_head={CLASSIFIER}, {MULTI_LABEL} "
            f"or {TAGGER}."
        )
    if head == TAGGER:  # A CRF's transitions, for one, would change the tags.
        _require_known_weights(found)
    return head


def _require_known_weights(found: CheckpointInfo) -> None:
    for name, shape in sorted(found.shapes.items()):
        is_slot = name.rpartition("/")[0] in found.shapes
        if shape and not is_slot and not _KNOWN_WEIGHTS.match(name):
            raise InputError(
                f"{found.prefix} has the weight {name}, which is in none of the heads that "
                f"harness builds for BERT. {_ANY_GRAPH}"
            )


@functools.cache
def _from_graph(prefix: str) -> str | None:
    """None if there is no graph, or if it does not have the head."""
    from harness.export.sources import graph_files  # It imports TensorFlow.

    if not (path := meta_graph_of(Path(prefix))).is_file():
        return None
    graph = _Graph(graph_files.read_graph(path, Path(prefix)).proto.graph_def)
    if not (products := graph.products_with(_WEIGHTS)):
        return None
    poolers = graph.products_with(_POOLER)
    sources = [source for product in products for source in graph.sources(product.input[0])]
    readers = [reader for product in products for reader in graph.readers(product)]
    has_softmax = any("Softmax" in reader.op for reader in readers)
    is_sigmoid = any("logistic_loss" in reader.name for reader in readers) or (
        any(reader.op == "Sigmoid" for reader in readers) and not has_softmax
    )
    if all(graph.is_pooled(source, poolers) for source in sources):
        return MULTI_LABEL if is_sigmoid else CLASSIFIER
    # The pooler takes the first token's slice of the last layer's output.
    slices = [source for pooler in poolers for source in graph.sources(pooler.input[0])]
    last_layers = {x.name for part in slices if part.input for x in graph.sources(part.input[0])}
    if all(source.name in last_layers for source in sources) and not is_sigmoid:
        return TAGGER
    raise InputError(
        f"in {path}, {_WEIGHTS} is applied to {sources[0].name}, and is neither a classifier of "
        f"the pooled output nor a softmax over each token's tags. {_ANY_GRAPH}"
    )


class _Graph:
    """The forward pass of a GraphDef, followed through the ops that only hand values on."""

    def __init__(self, graph_def: Any) -> None:
        self._nodes = {node.name: node for node in graph_def.node}
        self._readers = collections.defaultdict(list)
        for node in graph_def.node:
            for tensor in () if "gradients" in node.name else node.input:
                self._readers[tensor.partition(":")[0]].append(node)

    def products_with(self, variable: str) -> list[Any]:
        """The matrix products that apply a variable."""
        found = self.readers(self._nodes[variable]) if variable in self._nodes else ()
        return [node for node in found if "MatMul" in node.op or node.op == "Einsum"]

    def readers(self, node: Any) -> Iterator[Any]:
        """The ops that compute something from a node's value, with or without a bias added."""
        waiting, seen = [node], set()
        while waiting:
            for reader in self._readers[waiting.pop().name]:
                if reader.op not in {*_COPIES, *_ADDITIONS, "Transpose"}:
                    yield reader
                elif reader.name not in seen:
                    seen.add(reader.name)
                    waiting.append(reader)

    def sources(self, tensor: str) -> Iterator[Any]:
        """The ops that computed a tensor's values, before any dropout. A `tf.cond` has several."""
        waiting, seen = [tensor], set()
        while waiting:
            node = self._producer(waiting.pop())
            if node.name in seen:
                continue
            seen.add(node.name)
            if node.op == "Merge":
                waiting += node.input
            elif node.op in _COPIES:
                waiting.append(node.input[0])
            elif node.op == "SelectV2" and self._ops(node.input[:2]) == ["GreaterEqual", "Mul"]:
                waiting.append(self._producer(node.input[1]).input[0])  # A dropout with no scope.
            elif node.op in _DROPOUT_OPS and _DROPOUT_SCOPE.search(node.name):
                waiting.append(node.input[_DROPOUT_OPS[node.op]])
            else:
                yield node

    def is_pooled(self, node: Any, poolers: list[Any]) -> bool:
        """Whether a node is the activation that follows one of the pooler's matrix products."""
        following = {reader.name for pooler in poolers for reader in self.readers(pooler)}
        return node.op == "Tanh" and node.name in following

    def _producer(self, tensor: str) -> Any:
        return self._nodes[tensor.lstrip("^").partition(":")[0]]

    def _ops(self, tensors: list[str]) -> list[str]:
        return [self._producer(tensor).op for tensor in tensors]
