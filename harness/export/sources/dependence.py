"""Tells which tensors hold a value for each example, and which hold statistics of a whole batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from harness.export.graph.editable import Graph, Node, node_of, port_of
from harness.export.graph.folding import BATCH_NORMS
from harness.export.sources.graph_files import feeders

REDUCTIONS = {"Mean", "Sum", "Max", "Min", "Prod", "EuclideanNorm"}
SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}


def is_training_norm(node: Node) -> bool:
    return node.op in BATCH_NORMS and bool(node.attr["is_training"].b)


def pools_first_axis(graph: Graph, node: Node) -> bool:
    if node.op == "MatMul":
        return "transpose_a" in node.attr and bool(node.attr["transpose_a"].b)
    if node.op not in REDUCTIONS:
        return bool(node.op == "UnsortedSegmentSum")
    # Axes that are computed are those of a reduction over everything.
    axes = np.ravel(graph.values.get(graph.origin(node.input[1]), 0))
    return 0 in axes or -(graph.saved_shape(node.input[0]).rank or 0) in axes


@dataclass(frozen=True)
class Dependence:
    """How the nodes of a graph depend on the values of its inputs. Shapes do not count."""

    graph: Graph
    per_example: frozenset[str]
    # Nodes that depend on the inputs only through a reduction across the batch.
    pooled: frozenset[str]

    def is_statistic(self, tensor: str) -> bool:
        return node_of(tensor) in self.pooled or _is_fused_statistic(self.graph, tensor)

    def is_per_example(self, tensor: str) -> bool:
        return node_of(tensor) in self.per_example and not self.is_statistic(tensor)


def analyse(graph: Graph) -> Dependence:
    readers: dict[str, list[tuple[str, Node]]] = {}
    for node in graph.nodes.values():
        for tensor in node.input if node.op not in SHAPE_OPS else ():
            if tensor[0] != "^":
                readers.setdefault(node_of(tensor), []).append((tensor, node))
    pools: list[str] = []

    def reached(sources: Iterable[str], stops_at_pools: bool) -> frozenset[str]:
        found = set(pending := list(sources))
        while pending:
            for tensor, node in readers.get(pending.pop(), ()):
                is_pool = _is_fused_statistic(graph, tensor) or pools_first_axis(graph, node)
                if stops_at_pools and is_pool:
                    pools.append(node.name)
                elif node.name not in found:
                    found.add(node.name)
                    pending.append(node.name)
        return frozenset(found)

    fed = (
        node.name
        for node in graph.nodes.values()
        if feeders(node) or (node.op == "Placeholder" and node.attr["shape"].shape.dim)
    )
    per_example = reached([*graph.inputs, *fed], stops_at_pools=True)
    return Dependence(graph, per_example, reached(pools, stops_at_pools=False) - per_example)


def _is_fused_statistic(graph: Graph, tensor: str) -> bool:
    return port_of(tensor) in (1, 2) and is_training_norm(graph.producer(tensor))
