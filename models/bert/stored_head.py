"""Finds out whether a BERT checkpoint from another program is a text classifier or a tagger.

Exporting it needs that, and only harness's own checkpoints record it. TF1 programs call the output
layer of both kinds `output_weights`, and give it the same shape. The graph in the `.meta` file
tells them apart.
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
# Ops that pass on the values of their first input unchanged.
_COPIES = {"Identity", "ReadVariableOp", "Reshape", "Squeeze", "Cast", "StopGradient", "Switch"}
# The ops that a dropout applies to its input, and which of their inputs that is.
_DROPOUT_OPS = {"Mul": 0, "RealDiv": 0, "Select": 1, "SelectV2": 1}
_DROPOUT_SCOPE = re.compile(r"(^|/)dropout(_\d+)?/")
_ADDITIONS = {"BiasAdd", "Add", "AddV2"}
_ANY_GRAPH = (
    "To export the checkpoint's own graph, run harness.freeze with --output_node_names "
    "(--list_nodes suggests names). To export only the encoder, pass --pooling."
)


def define_flags(flags: FlagSet) -> None:
    """Defines --bert_head."""
    flags.choice(
        "bert_head",
        None,
        (CLASSIFIER, MULTI_LABEL, TAGGER),
        "The kind of head that the variable output_weights belongs to, in a checkpoint that "
        "another program wrote. Default: inferred from the checkpoint's .meta graph.",
    )


def kind(found: CheckpointInfo, flags: Flags) -> str | None:
    """Returns the kind of output layer in `found`, a BERT checkpoint that another program wrote.

    The result is CLASSIFIER, MULTI_LABEL or TAGGER. It comes from --bert_head, or is inferred from
    the variables and the `.meta` graph. It is None if the checkpoint has none of these, or if
    --pooling asks for embeddings instead. Raises `InputError` if the head is unknown or ambiguous.
    """
    if flags.pooling or "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    if f"cls/tags/{_WEIGHTS}" in found.shapes:
        return TAGGER
    if len(found.shapes.get(_WEIGHTS, ())) != 2:
        if flags.bert_head:
            raise InputError(
                f"--bert_head was given, but {found.prefix} has no {_WEIGHTS} matrix, so it has "
                "no classifier or tagger head. Remove --bert_head."
            )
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
            f"{found.prefix} has no .meta graph that shows whether its {_WEIGHTS} layer "
            "classifies whole texts or tags each token. Copy the .meta file next to the "
            f"checkpoint, or pass --bert_head={CLASSIFIER}, {MULTI_LABEL} or {TAGGER}."
        )
    if head == TAGGER:  # Unknown weights, such as a CRF's transitions, would change the tags.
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
    """Returns CLASSIFIER, MULTI_LABEL or TAGGER, by how a `.meta` graph uses `output_weights`.

    `prefix` is the checkpoint's. Returns None if there is no `.meta` file, or if no matmul in it
    reads that variable. Raises `InputError` if the graph uses the variable in any other way.
    """
    from harness.export.sources import graph_files  # It imports TensorFlow.

    if not (path := meta_graph_of(Path(prefix))).is_file():
        return None
    graph = _Graph(graph_files.read_graph(path, Path(prefix)).proto.graph_def)
    if not (matmuls := graph.matmuls_with(_WEIGHTS)):
        return None
    poolers = graph.matmuls_with(_POOLER)
    sources = [source for matmul in matmuls for source in graph.sources(matmul.input[0])]
    readers = [reader for matmul in matmuls for reader in graph.readers(matmul)]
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
        f"the BERT head in {path} is not supported: {_WEIGHTS} is applied to {sources[0].name}, "
        "so it is neither a classifier of the pooled output nor a softmax over each token's tags. "
        f"{_ANY_GRAPH}"
    )


class _Graph:
    """Finds producers and consumers in a GraphDef's forward pass, skipping ops like Identity."""

    def __init__(self, graph_def: Any) -> None:
        self._nodes = {node.name: node for node in graph_def.node}
        self._readers = collections.defaultdict(list)
        for node in graph_def.node:
            for tensor in () if "gradients" in node.name else node.input:
                self._readers[tensor.partition(":")[0]].append(node)

    def matmuls_with(self, variable: str) -> list[Any]:
        """Returns the MatMul and Einsum nodes that use the variable named `variable`.

        They may use it through ops such as Identity, Cast and Transpose.
        """
        found = self.readers(self._nodes[variable]) if variable in self._nodes else ()
        return [node for node in found if "MatMul" in node.op or node.op == "Einsum"]

    def readers(self, node: Any) -> Iterator[Any]:
        """Yields the forward-pass NodeDefs that consume the output of `node`.

        Additions, transposes and ops that only pass a value on, such as Identity, Reshape and Cast,
        are not yielded. Their own consumers are yielded in their place.
        """
        waiting, seen = [node], set()
        while waiting:
            for reader in self._readers[waiting.pop().name]:
                if reader.op not in {*_COPIES, *_ADDITIONS, "Transpose"}:
                    yield reader
                elif reader.name not in seen:
                    seen.add(reader.name)
                    waiting.append(reader)

    def sources(self, tensor: str) -> Iterator[Any]:
        """Yields the NodeDefs that compute the tensor named `tensor`.

        It looks back through dropout, and through ops that only pass a value on, such as Identity,
        Reshape and Cast. The output of a `tf.cond` has one source for each branch.
        """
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
        """Returns whether `node` is BERT's pooled output: a Tanh after a MatMul in `poolers`."""
        following = {reader.name for pooler in poolers for reader in self.readers(pooler)}
        return node.op == "Tanh" and node.name in following

    def _producer(self, tensor: str) -> Any:
        return self._nodes[tensor.lstrip("^").partition(":")[0]]

    def _ops(self, tensors: list[str]) -> list[str]:
        return [self._producer(tensor).op for tensor in tensors]
